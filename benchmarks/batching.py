"""What `vmap` and packing cost, beside the same work as one plain batch."""

import argparse
import contextlib
import functools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # there is a process for each few pairs

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks import measuring, timing
from benchmarks.tables import Rows, Tables

_TOKENS = 128  # of one mapped call
_HEADS = 4
_DIM = 64
_REQUESTS = 40_000
_PAGE = 16
_ROUNDS = 3


class Form(NamedTuple):
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    updates: bool = False  # whether the first input is donated, and the last result is its new value


type Pair = tuple[Form, Form]
"""The form in question, and the plain batch."""


def _normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(len(shape)), shape, dtype)


def _with_gradients(form: Form, count: int) -> Form:
    """Adds the backward pass to the first `count` inputs. The results serve as their own cotangents."""

    def both_passes(*inputs: Any) -> Any:
        results, back = jax.vjp(lambda *wanted: form.function(*wanted, *inputs[count:]), *inputs[:count])
        return results, back(results)

    return Form(both_passes, form.inputs)


def _mapped(op: str, calls: int, *, backward: bool) -> Pair:
    x = _normal(calls, _TOKENS, _HEADS, _DIM)
    pair: Pair
    differentiated = 3
    if op == "attention":
        attend = functools.partial(jattn.dot_product_attention, is_causal=True)
        pair = Form(jax.vmap(attend), (x, x, x)), Form(attend, (x, x, x))
    elif op == "varlen_attention":
        offsets = jnp.tile(jnp.array([0, 30, 90, _TOKENS]), (calls, 1))
        joined = jnp.append(offsets[:, :-1] + jnp.arange(calls)[:, None] * _TOKENS, calls * _TOKENS)
        rows = x.reshape(-1, _HEADS, _DIM)
        attend = functools.partial(jattn.varlen_attention, causal=True)
        pair = Form(jax.vmap(attend), (x, x, x, offsets, offsets)), Form(attend, (rows, rows, rows, joined, joined))
    elif op == "linear_attention":
        recur = functools.partial(jattn.linear_attention, decay=0.05)
        pair = Form(jax.vmap(recur), (x[:, None],) * 3), Form(recur, (x, x, x))
    elif op == "paged_attention":
        q = x[:, :1]
        cache = jattn.PagedKVCache(*[_normal(calls * 32, _PAGE, _HEADS, _DIM)] * 2)
        table = jnp.arange(cache.num_pages).reshape(calls, -1)
        lengths = jnp.full(calls, 32 * _PAGE)
        mapped = jax.vmap(jattn.paged_attention, (0, None, 0, 0))
        one_each = q[:, None], cache, table[:, None], lengths[:, None]
        pair = Form(mapped, one_each), Form(jattn.paged_attention, (q, cache, table, lengths))
        differentiated = 1
    elif op == "apply_rotary":
        angles = jattn.rotary_tables(_TOKENS, _DIM)
        rotate = jax.vmap(jattn.apply_rotary, (0, None, None))
        pair = Form(rotate, (x[:, None], *angles)), Form(jattn.apply_rotary, (x, *angles))
        differentiated = 1
    else:
        parts = _normal(calls, 2, _TOKENS, _HEADS, _DIM), _normal(calls, 2, _TOKENS, _HEADS, dtype=jnp.float32)
        parts_first = tuple(x.swapaxes(0, 1) for x in parts)
        pair = Form(jax.vmap(jattn.merge_states), parts), Form(jattn.merge_states, parts_first)
        differentiated = 2
    return (_with_gradients(pair[0], differentiated), _with_gradients(pair[1], differentiated)) if backward else pair


def _packed(op: str, entries: int = 1) -> Pair:
    """Each request has one new token. A page table has so many entries, of which a request uses the first."""
    offsets = jnp.arange(_REQUESTS + 1)
    q = _normal(_REQUESTS, 1, 8, 128)
    k = _normal(_REQUESTS, 1, 2, 128)
    table = jnp.pad(offsets[:-1, None], [(0, 0), (0, entries - 1)], constant_values=-1)
    pages = table, jnp.full(_REQUESTS, _PAGE)

    def cache() -> jattn.PagedKVCache:
        return jattn.PagedKVCache(*(_normal(_REQUESTS, _PAGE, 2, 128) for _ in "kv"))

    def both(function: Callable[..., Any], *inputs: Any, tokens: tuple[int, ...], updates: bool = False) -> Pair:
        """`function` takes the offsets or None last. The inputs at the places `tokens` are [batch, 1, ...]."""
        flat = [x[:, 0] if i in tokens else jax.tree.map(jnp.copy, x) if updates else x for i, x in enumerate(inputs)]
        return Form(function, (*flat, offsets), updates), Form(function, (*inputs, None), updates)

    def decode(q: Any, cache: Any, pages: Any, offsets: Any) -> Any:
        return jattn.paged_attention(q, cache, *pages, cu_seqlens_q=offsets)

    def decode_latents(q: Any, q_rope: Any, cache: Any, pages: Any, offsets: Any) -> Any:
        return jattn.mla_attention(q, q_rope, cache, *pages, scale=0.1, cu_seqlens_q=offsets)

    def append(cache: Any, k: Any, pages: Any, offsets: Any) -> Any:
        return (jattn.append_kv(cache, k, k, *pages, cu_seqlens=offsets),)

    def rotate(q: Any, angles: Any, offsets: Any) -> Any:
        return jattn.apply_rotary(q, *angles, cu_seqlens=offsets)

    def step(pool: Any, x: Any, slots: Any, offsets: Any) -> Any:
        return jattn.segmented_linear_attention(x, x, x, 0.05, pool, slots, cu_seqlens=offsets)

    def attend(q: Any, k: Any, offsets: Any) -> Any:
        return jattn.attention(q, k, k) if offsets is None else jattn.varlen_attention(q, k, k, offsets, offsets)

    if op == "paged_attention":
        return both(decode, q, cache(), pages, tokens=(0,))
    if op == "mla_attention":
        latents = jattn.LatentCache(_normal(_REQUESTS, _PAGE, 576))
        return both(decode_latents, _normal(_REQUESTS, 1, 8, 512), q[..., :64], latents, pages, tokens=(0, 1))
    if op == "append_kv":
        return both(append, cache(), k, pages, tokens=(1,), updates=True)
    if op == "apply_rotary":
        return both(rotate, q, jattn.rotary_tables(1, 128), tokens=(0,))
    if op == "segmented_linear_attention":
        pool = _normal(_REQUESTS, 2, _DIM, _DIM, dtype=jnp.float32)
        return both(step, pool, k[..., :_DIM], offsets[:-1], tokens=(1,), updates=True)
    return both(attend, q, k, tokens=(0, 1))


_MAPPED_OPS = "attention", "varlen_attention", "paged_attention", "linear_attention", "apply_rotary", "merge_states"
_PACKED_OPS = "paged_attention", "mla_attention", "varlen_attention", "segmented_linear_attention", "append_kv"
MAPPED = {
    f"`{op}`, {calls} calls{', both passes' * backward}": functools.partial(_mapped, op, calls, backward=backward)
    for op in _MAPPED_OPS
    for backward in (False, True)
    for calls in (64, 512)
}
PACKED = {f"`{op}`": functools.partial(_packed, op) for op in (*_PACKED_OPS, "apply_rotary")}
PACKED["`paged_attention`, with a table for 8,192 keys"] = functools.partial(_packed, "paged_attention", 512)

_prepared: dict[str, list[Callable[[], Any]]] = {}  # in a worker


def _compiled(form: Form) -> Callable[[], Any]:
    function = jax.jit(form.function, donate_argnums=(0,) * form.updates)
    inputs = list(form.inputs)

    def call() -> Any:
        results = function(*inputs)
        if form.updates:
            inputs[0] = results[-1]
        return results

    return call


@measuring.time_limit(600)
def _prepare(name: str) -> None:
    """Compiles both forms, and checks that they give the same."""
    _prepared[name] = calls = list(map(_compiled, (MAPPED | PACKED)[name]()))
    for own, plain in zip(*(jax.tree.leaves(call()) for call in calls), strict=True):
        if own.shape != plain.shape and own.shape[:2] == plain.shape[1::-1]:  # the gradient of stacked parts
            plain = plain.swapaxes(0, 1)
        own, plain = (x.astype(jnp.float32).ravel() for x in (own, plain))
        if not np.asarray(jnp.linalg.norm(own - plain) <= 1e-2 * jnp.linalg.norm(plain)):
            raise ArithmeticError(f"the two forms of {name} differ")


@measuring.time_limit(60)
def _time(name: str) -> list[float]:
    rounds = [list(map(timing.microseconds, calls)) for calls in [_prepared.pop(name)] * _ROUNDS]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def measure(names: list[str], jobs: int) -> dict[str, list[float]]:
    """Several processes compile at once, and then have the GPU in turn."""
    with contextlib.ExitStack() as stack:
        pool = [stack.enter_context(measuring.worker()) for _ in range(jobs)]
        workers = {name: pool[i % jobs] for i, name in enumerate(names)}
        for future in [worker.submit(_prepare, name) for name, worker in workers.items()]:
            future.result()
        return {name: worker.submit(_time, name).result() for name, worker in workers.items()}


def _rows(times: dict[str, list[float]], names: Any, columns: tuple[str, str]) -> Rows:
    return {
        name: dict(zip(columns, times[name], strict=True)) | {"Ratio": times[name][0] / times[name][1]}
        for name in names
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batching", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results-batching.json"))
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile at once")
    options = parser.parse_args()
    try:
        report = Tables(parser.prog, measuring.in_a_process(timing.setting))
    except timing.NoHopperError as error:
        parser.error(str(error))
    times = measure([*MAPPED, *PACKED], options.jobs)
    report.add("Device time under `vmap`, µs", _rows(times, MAPPED, ("Mapped", "Batched")), options.output)
    report.add("Device time of 40,000 single tokens, µs", _rows(times, PACKED, ("Packed", "As [B, 1]")), options.output)


if __name__ == "__main__":
    main()
