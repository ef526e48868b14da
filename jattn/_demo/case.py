"""One row of the report: a call, and the float64 values that a sample of its result is compared with."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jattn._backends.family import BackendName

DTYPE = jnp.bfloat16
PAGE = 16
ROWS = 32  # checked against float64: the last ones, of the last head
_DIRECTIONS = 16


class Sizes(NamedTuple):
    batch: int
    length: int
    heads: int
    dim: int
    backend: BackendName | None


class Case(NamedTuple):
    """`function(state, *arguments)` returns the output and the next state, which is donated."""

    name: str
    size: str
    function: Callable[..., tuple[Any, Any]]
    state: Any
    arguments: tuple[Any, ...]
    sample: Callable[[Any, Any], Any]  # takes from the output and the state what `expected` stands for
    expected: Any

    def measure(self) -> tuple[float, float]:
        """Returns the relative error and the median seconds per call."""
        function = jax.jit(self.function, donate_argnums=0)
        seconds = []
        out, state = function(self.state, *self.arguments)
        error = np.linalg.norm(wide(self.sample(out, state)) - self.expected) / np.linalg.norm(self.expected)
        for _ in range(7):
            started = time.perf_counter()
            _, state = jax.block_until_ready(function(state, *self.arguments))
            seconds.append(time.perf_counter() - started)
        return float(error), statistics.median(seconds)


def wide(x: Any) -> Any:
    return np.asarray(x).astype(np.float64)


def normals(*shapes: tuple[int, ...]) -> list[Any]:
    return [jax.random.normal(jax.random.key(i), shape, DTYPE) for i, shape in enumerate(shapes)]


def last_rows(out: Any, count: int = ROWS) -> Any:
    return out.reshape(-1, *out.shape[-2:])[-count:, -1]


def last_head(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Returns the part of q, k and v that the checked rows depend on."""
    return wide(q[-1, -ROWS:, -1]), wide(k[-1, :, -1]), wide(v[-1, :, -1])


def softmax_reference(q: Any, k: Any, v: Any) -> Any:
    logits = np.where(np.tri(len(q), len(k), len(k) - len(q)), q @ k.T / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights @ v / weights.sum(axis=1, keepdims=True)


def forward_case(name: str, size: str, op: Callable[..., Any], arguments: tuple[Any, ...], expected: Any) -> Case:
    """`expected` has the last rows of the op's first result."""

    def function(_state: None, *arguments: Any) -> tuple[Any, None]:
        return jax.tree.leaves(op(*arguments))[0], None

    return Case(name, size, function, None, arguments, lambda out, _: last_rows(out, len(expected)), expected)


def gradient_case(name: str, op: Callable[..., Any], qkv: Sequence[Any], reference: Callable[..., Any]) -> Case:
    """The loss takes the checked rows. Gradients are compared with float64 differences along random directions."""
    rng = np.random.default_rng(0)
    d_out = jax.random.normal(jax.random.key(3), (ROWS, qkv[2].shape[-1]), DTYPE)
    sample = last_head(*qkv)
    directions = [[rng.standard_normal(x.shape) for x in sample] for _ in range(_DIRECTIONS)]

    def loss(*arguments: Any) -> Any:
        return jnp.vdot(last_rows(op(*arguments)), d_out, preferred_element_type=jnp.float32)

    def slope(direction: list[Any]) -> float:
        above, below = (reference(*(x + h * d for x, d in zip(sample, direction, strict=True))) for h in (1e-5, -1e-5))
        return float(np.vdot(above - below, wide(d_out)) / 2e-5)

    def project(gradients: Any, _: Any) -> Any:
        sampled = last_head(*gradients)
        return [sum(map(np.vdot, sampled, direction)) for direction in directions]

    gradient = jax.grad(loss, (0, 1, 2))
    expected = np.array([slope(direction) for direction in directions])
    return Case(name, "gradient", lambda _, *xs: (gradient(*xs), None), None, tuple(qkv), project, expected)
