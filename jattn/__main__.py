"""`python -m jattn`: shows the device and the backend, and checks and times the core ops and gradients there."""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn._backends import dispatch
from jattn._backends.family import Call
from jattn._softmax.options import Options
from pallas_kernels.core.target import Target

_DTYPE = jnp.bfloat16
_MOST_ERROR = 1e-2
_PAGE = 16
_DECAY = 0.01
_DIRECTIONS = 16
_ROWS = 32  # checked against float64: the last ones, of the last head


class Case(NamedTuple):
    """`function(state, *arguments)` returns the output and the next state, which is donated."""

    name: str
    size: str
    function: Callable[..., tuple[Any, Any]]
    state: Any
    arguments: tuple[Any, ...]
    sample: Callable[[Any, Any], Any]  # takes from the output and the state what `expected` stands for
    expected: Any


def _wide(x: Any) -> Any:
    return np.asarray(x).astype(np.float64)


def _softmax_reference(q: Any, k: Any, v: Any) -> Any:
    logits = np.where(np.tri(len(q), len(k), len(k) - len(q)), q @ k.T / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights @ v / weights.sum(axis=1, keepdims=True)


def _linear_reference(q: Any, k: Any, v: Any) -> Any:
    age = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    return np.where(age >= 0, q @ k.T * np.exp(-_DECAY * abs(age)), 0) @ v / np.sqrt(q.shape[-1])


def _inputs(batch: int, length: int, heads: int, dim: int) -> list[Any]:
    counts = heads, heads // 4, heads // 4
    return [jax.random.normal(jax.random.key(i), (batch, length, n, dim), _DTYPE) for i, n in enumerate(counts)]


def _last_head(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    """Returns the part of q, k and v that the checked rows depend on."""
    return _wide(q[-1, -_ROWS:, -1]), _wide(k[-1, :, -1]), _wide(v[-1, :, -1])


def _halves(q: Any, k: Any, v: Any, *, backend: Any) -> tuple[Any, ...]:
    """The outputs and the LSEs of causal attention over each half of the keys."""
    parts = [
        jattn.attention(q, k[:, keys], v[:, keys], causal=True, q_offset=-keys.start, return_lse=True, backend=backend)
        for keys in (slice(0, k.shape[1] // 2), slice(k.shape[1] // 2, None))
    ]
    return tuple(zip(*parts, strict=True))


def _cases(batch: int, length: int, heads: int, dim: int, backend: Any) -> Iterator[Case]:
    q, k, v = _inputs(batch, length, heads, dim)
    kv_heads = heads // 4
    on = {"backend": backend}
    last_q, last_k, last_v = _last_head(q, k, v)
    softmax = _softmax_reference(last_q, last_k, last_v)
    size = f"{batch} x {length} tokens"
    steps = f"{batch} x 1 token"

    def rows(count: int) -> Callable[[Any, Any], Any]:
        return lambda out, _: out.reshape(-1, heads, dim)[-count:, -1]

    def stateless(name: str, size: str, op: Callable[..., Any], arguments: tuple[Any, ...], expected: Any) -> Case:
        return Case(
            name,
            size,
            lambda _, *xs: (jax.tree.leaves(op(*xs, **on))[0], None),
            None,
            arguments,
            rows(len(expected)),
            expected,
        )

    yield stateless("attention", size, lambda *xs, **on: jattn.attention(*xs, causal=True, **on), (q, k, v), softmax)
    offsets = jnp.array([0, length // 3, (batch - 1) * length, batch * length])
    packed = *(x.reshape(-1, *x.shape[2:]) for x in (q, k, v)), offsets, offsets
    yield stateless(
        "varlen_attention",
        f"{batch * length} tokens in 3",
        lambda *xs, **on: jattn.varlen_attention(*xs, causal=True, **on),
        packed,
        softmax,
    )

    table = jnp.asarray(np.random.default_rng(0).permutation(batch * length // _PAGE).reshape(batch, -1))
    pages = (table, jnp.full(batch, length))
    empty = jattn.PagedKVCache.empty(table.size, _PAGE, kv_heads, dim, _DTYPE)
    cache = jattn.append_kv(empty, k, v, *pages, **on)
    yield Case(
        "append_kv",
        size,
        lambda *xs: (None, jattn.append_kv(*xs, **on)),
        empty,
        (k, v, *pages),
        lambda _, cache: cache.v[table[-1, -1], :, -1],
        last_v[-_PAGE:],
    )
    yield stateless("paged_attention", size, jattn.paged_attention, (q, cache, *pages), softmax)
    yield stateless("paged_attention", steps, jattn.paged_attention, (q[:, -1:], cache, *pages), softmax[-1:])

    yield stateless("merge_states", f"2 x {size}", jattn.merge_states, _halves(q, k, v, **on), softmax)

    linear = _linear_reference(last_q, last_k, last_v)
    yield stateless("linear_attention", size, jattn.linear_attention, (q, k, v, _DECAY), linear)
    _, pool = jattn.linear_attention(q, k, v, _DECAY, q_lens=[length - 1] * batch, **on)

    def step(pool: Any, *xs: Any) -> tuple[Any, Any]:
        return jattn.segmented_linear_attention(xs[0], xs[1], xs[2], _DECAY, pool, xs[3], **on)

    arguments = *(x[:, -1:] for x in (q, k, v)), jnp.arange(batch)
    yield Case("segmented_linear_attention", steps, step, pool, arguments, rows(1), linear[-1:])


def _gradient_cases(batch: int, length: int, heads: int, dim: int, backend: Any) -> Iterator[Case]:
    """The loss takes the checked rows. Gradients are compared with float64 differences along random directions."""
    q, k, v = _inputs(batch, length, heads, dim)
    on = {"backend": backend}
    rng = np.random.default_rng(0)
    d_out = jax.random.normal(jax.random.key(3), (_ROWS, dim), _DTYPE)
    sample = _last_head(q, k, v)
    directions = [[rng.standard_normal(x.shape) for x in sample] for _ in range(_DIRECTIONS)]
    table = np.arange(batch * length // _PAGE).reshape(batch, -1)
    lengths = np.full(batch, length)

    def packed(*xs: Any) -> Any:
        offsets = np.arange(batch + 1) * length
        q, k, v = (x.reshape(-1, *x.shape[2:]) for x in xs)
        return jattn.varlen_attention(q, k, v, offsets, offsets, causal=True, deterministic=True, **on)

    def paged(q: Any, k: Any, v: Any) -> Any:
        cache = jattn.PagedKVCache.empty(table.size, _PAGE, k.shape[2], dim, _DTYPE)
        return jattn.paged_attention(q, jattn.append_kv(cache, k, v, table, lengths, **on), table, lengths, **on)

    def merged(*xs: Any) -> Any:
        outs, lses = _halves(*xs, **on)
        return jattn.merge_states(outs, lses, **on)[0]

    def pooled(q: Any, k: Any, v: Any) -> Any:
        pool = jnp.zeros((batch, k.shape[2], dim, dim))
        return jattn.segmented_linear_attention(q, k, v, _DECAY, pool, np.arange(batch), **on)[0]

    def case(name: str, op: Callable[..., Any], reference: Callable[..., Any]) -> Case:
        def loss(*xs: Any) -> Any:
            return jnp.vdot(op(*xs).reshape(-1, heads, dim)[-_ROWS:, -1], d_out, preferred_element_type=jnp.float32)

        def slope(direction: list[Any]) -> float:
            above, below = (
                reference(*(x + h * d for x, d in zip(sample, direction, strict=True))) for h in (1e-5, -1e-5)
            )
            return float(np.vdot(above - below, _wide(d_out)) / 2e-5)

        def project(gradients: Any, _: Any) -> Any:
            sampled = _last_head(*gradients)
            return [sum(map(np.vdot, sampled, direction)) for direction in directions]

        gradient = jax.grad(loss, (0, 1, 2))
        expected = np.array([slope(direction) for direction in directions])
        return Case(name, "gradient", lambda _, *xs: (gradient(*xs), None), None, (q, k, v), project, expected)

    yield case("attention", functools.partial(jattn.attention, causal=True, **on), _softmax_reference)
    yield case("varlen_attention", packed, _softmax_reference)
    yield case("append_kv, paged_attention", paged, _softmax_reference)
    yield case("attention, merge_states", merged, _softmax_reference)
    yield case("linear_attention", lambda q, k, v: jattn.linear_attention(q, k, v, _DECAY, **on)[0], _linear_reference)
    yield case("segmented_linear_attention", pooled, _linear_reference)


def _measure(case: Case) -> tuple[float, float]:
    """Returns the relative error and the median seconds per call."""
    function = jax.jit(case.function, donate_argnums=0)
    seconds = []
    out, state = function(case.state, *case.arguments)
    error = np.linalg.norm(_wide(case.sample(out, state)) - case.expected) / np.linalg.norm(case.expected)
    for _ in range(7):
        started = time.perf_counter()
        _, state = jax.block_until_ready(function(state, *case.arguments))
        seconds.append(time.perf_counter() - started)
    return float(error), statistics.median(seconds)


def main() -> int:
    device = jax.devices()[0]
    target = Target.of("cuda" if hasattr(device, "compute_capability") else device.platform, [device])
    batch, length, heads, dim = (2, 512, 8, 64) if target.platform == "cpu" else (4, 4096, 32, 128)
    q = jnp.zeros((1, 1, heads, dim), _DTYPE)
    family, obstacle = dispatch.choose(Call("attention", (Options().dense(q, q, q),)), target)
    backend = family.backend
    reason = f"backend 'mosaic' {obstacle}" if obstacle else "this is a Hopper GPU and the inputs are 16-bit"
    print(f"device:  {device.device_kind}, JAX {jax.__version__}")
    print(f"backend: {backend}, because {reason}")
    print(f"inputs:  bfloat16, {heads} heads on {heads // 4}, head dim {dim}\n")
    print(f"{'op':<28}{'call':<22}{'error':>9}{'time':>13}")
    errors = []
    sizes = batch, length, heads, dim, backend
    for case in itertools.chain(_cases(*sizes), _gradient_cases(*sizes)):
        error, seconds = _measure(case)
        errors.append(error)
        print(f"{case.name:<28}{case.size:<22}{error:>9.1e}{seconds * 1e3:>10.3f} ms", flush=True)
    print(
        "\nErrors are relative to float64, of which rounding to bfloat16 alone is about 2e-03. Times include dispatch."
    )
    if not all(error < _MOST_ERROR for error in errors):
        print(f"FAILED: an error is not below {_MOST_ERROR}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
