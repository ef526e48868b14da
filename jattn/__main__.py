"""`python -m jattn`: shows the device and the backend, and checks and times every op there."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn import _backend
from jattn._traits import Traits
from pallas_kernels.primitive import Target

_DTYPE = jnp.bfloat16
_MOST_ERROR = 1e-2
_PAGE = 16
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


def _linear_reference(q: Any, k: Any, v: Any, decay: float) -> Any:
    age = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    return np.where(age >= 0, q @ k.T * np.exp(-decay * abs(age)), 0) @ v / np.sqrt(q.shape[-1])


def _cases(batch: int, length: int, heads: int, dim: int, backend: Any) -> Iterator[Case]:
    kv_heads, decay, on = heads // 4, 0.01, {"backend": backend}
    q, k, v = (
        jax.random.normal(jax.random.key(i), (batch, length, n, dim), _DTYPE)
        for i, n in enumerate((heads, kv_heads, kv_heads))
    )
    last_q, last_k, last_v = _wide(q[-1, -_ROWS:, -1]), _wide(k[-1, :, -1]), _wide(v[-1, :, -1])
    softmax, size, steps = (
        _softmax_reference(last_q, last_k, last_v),
        f"{batch} x {length} tokens",
        f"{batch} x 1 token",
    )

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
    pages, empty = (table, jnp.full(batch, length)), jattn.PagedKVCache.empty(table.size, _PAGE, kv_heads, dim, _DTYPE)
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

    halves = [
        jattn.attention(q, k[:, keys], v[:, keys], causal=True, q_offset=-keys.start, return_lse=True, **on)
        for keys in (slice(0, length // 2), slice(length // 2, length))
    ]
    yield stateless("merge_states", f"2 x {size}", jattn.merge_states, tuple(zip(*halves, strict=True)), softmax)

    linear = _linear_reference(last_q, last_k, last_v, decay)
    yield stateless("linear_attention", size, jattn.linear_attention, (q, k, v, decay), linear)
    _, pool = jattn.linear_attention(q, k, v, decay, q_lens=[length - 1] * batch, **on)

    def step(pool: Any, *xs: Any) -> tuple[Any, Any]:
        return jattn.segmented_linear_attention(xs[0], xs[1], xs[2], decay, pool, xs[3], **on)

    arguments = *(x[:, -1:] for x in (q, k, v)), jnp.arange(batch)
    yield Case("segmented_linear_attention", steps, step, pool, arguments, rows(1), linear[-1:])


def _measure(case: Case) -> tuple[float, float]:
    """Returns the relative error and the median seconds per call."""
    function, seconds = jax.jit(case.function, donate_argnums=0), []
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
    backend, reason = _backend.choose(target, Traits(jnp.dtype(_DTYPE), (dim,)))
    print(f"device:  {device.device_kind}, JAX {jax.__version__}")
    print(f"backend: {backend}, because {reason or 'this is a Hopper GPU and the inputs are 16-bit'}")
    print(f"inputs:  bfloat16, {heads} heads on {heads // 4}, head dim {dim}\n")
    print(f"{'op':<28}{'size':<22}{'error':>9}{'time':>13}")
    errors = []
    for case in _cases(batch, length, heads, dim, backend):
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
