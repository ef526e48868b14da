"""The checking mode, which names bad index values. Outside it they are made harmless, silently."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.keys import PagedKeys
from pallas_kernels.problem import Attention
from pallas_kernels.recurrence import Recurrence
from pallas_kernels.score import Constant, Scalar
from pallas_kernels.segments import Segments

_mode = jax.make_user_context(False)  # part of jit's cache key, so a function compiled without checks is compiled again
_open_blocks: list[list[str]] = []


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Checks the offsets, lengths, pages, slots and decays of every jattn call made inside the block.

    A call on concrete values raises `ValueError` before it runs. Under `jax.jit` the program runs to its
    end, so that a donated cache comes back, and the error is raised on leaving the block.
    """
    faults: list[str] = []
    _open_blocks.append(faults)
    try:
        with _mode(True):
            yield
        jax.effects_barrier()
    finally:
        _open_blocks[:] = [block for block in _open_blocks if block is not faults]
    if faults:
        raise ValueError("\n".join(dict.fromkeys(faults)))


def enabled() -> bool:
    return _mode.value


def check_attention(problem: Attention) -> None:
    keys, visibility = problem.keys, problem.visibility
    _check_segments(problem.queries, "cu_seqlens_q", "q_lens")
    _check_scalar("scale", problem.scores.scale)
    if problem.scores.softcap is not None:
        _check_scalar("softcap", problem.scores.softcap, positive=True)
    if (dropout := problem.scores.dropout) is not None and not isinstance(rate := dropout.rate, Constant):
        _require("dropout_rate", rate[0], (rate[0] >= 0) & (rate[0] < 1), "must be at least 0 and below 1")
    if (mask := problem.scores.mask) is not None and mask.dtype != bool:
        _require("mask", mask, (mask == 0) | (mask == 1), "must be 0 or 1")
    for name, values in (("window[0]", visibility.left), ("window[1]", visibility.right)):
        if values is not None:
            _require(name, values[0], values[0] >= 0, "must be >= 0")
    if visibility.kv_starts is not None:
        _require("kv_starts", visibility.kv_starts, visibility.kv_starts >= 0, "must be >= 0")
    if not isinstance(keys, PagedKeys):
        return _check_segments(keys.segments, "cu_seqlens_k", "kv_lens")
    request = jax.tree.map(jnp.asarray, problem).request(jnp.arange(problem.queries.count)[:, None])
    first, end = request.live_keys()
    visible = _check_pages(keys, first, jnp.where(request.length > 0, end, 0))
    _require("page_table", keys.table, ~visible | (keys.table >= 0), "must be >= 0 for a page with visible keys")


def check_append(keys: PagedKeys, tokens: Segments) -> None:
    keys, tokens = jax.tree.map(jnp.asarray, (keys, tokens))
    _check_segments(tokens, "cu_seqlens", "q_lens")
    new = tokens.length(jnp.arange(tokens.count))
    _check_pages(keys, (keys.lengths - new)[:, None], jnp.where(new > 0, keys.lengths, 0)[:, None])
    _require("kv_lens", keys.lengths, keys.lengths >= new, "must count the new tokens too")
    if tokens.rows and keys.capacity:
        page, row = keys.destination(tokens, jnp.arange(tokens.rows))
        assert page is not None
        shared = _repeated(page, row) & (page < keys.k.shape[0])
        _require("the page of new token", page, ~shared, "page_table must not send two new tokens to one place")


def check_linear(problem: Recurrence, pool: Array | None) -> None:
    _check_segments(problem.tokens, "cu_seqlens", "q_lens")
    _check_scalar("scale", problem.scale)
    _require("decay", problem.decay, problem.decay >= 0, "must be >= 0")
    if pool is not None:
        slots = jnp.asarray(problem.slots)
        _require("slots", slots, slots < len(pool), f"must be below the pool's {len(pool)} slots")
        _require("slots", slots, (slots < 0) | ~_repeated(slots), "must not be used by two requests")


def _check_scalar(name: str, value: Scalar, *, positive: bool = False) -> None:
    if not isinstance(value, Constant):
        valid = jnp.isfinite(value[0]) & ((value[0] > 0) | (not positive))
        _require(name, value[0], valid, "must be finite" + " and positive" * positive)


def _check_segments(segments: Segments, offsets_name: str, lengths_name: str) -> None:
    segments = jax.tree.map(jnp.asarray, segments)
    if (offsets := segments.offsets) is not None:
        _require(offsets_name, offsets, (offsets >= 0) & (offsets <= segments.rows), f"must be in [0, {segments.rows}]")
        _require(
            offsets_name, offsets, jnp.diff(offsets, prepend=offsets[:1]) >= 0, "must not be below the entry before"
        )
    if (lengths := segments.lengths) is not None:
        valid = (lengths >= 0) & (lengths <= segments.span(jnp.arange(segments.count)))
        _require(lengths_name, lengths, valid, "must be between 0 and the rows that the request has")


def _check_pages(keys: PagedKeys, first: Array, end: Array) -> Array:
    """Returns which entries of the table hold keys in [first, end)."""
    valid = (keys.lengths >= 0) & (keys.lengths <= keys.capacity)
    _require("kv_lens", keys.lengths, valid, f"must be between 0 and the page table's capacity of {keys.capacity}")
    start, pages = jnp.arange(keys.table.shape[1]) * keys.page_size, keys.k.shape[0]
    used = jnp.maximum(start, first) < jnp.minimum(start + keys.page_size, end)
    _require("page_table", keys.table, ~used | (keys.table < pages), f"must be below the cache's {pages} pages")
    return used


def _repeated(*columns: Array) -> Array:
    """Marks each entry that equals an earlier one in every column."""
    order = jnp.lexsort(columns)
    same = functools.reduce(jnp.logical_and, (jnp.diff(column[order]) == 0 for column in columns))
    return jnp.zeros(len(order), bool).at[order[1:]].set(same)


def _require(name: str, values: Any, valid: Any, rule: str) -> None:
    def fault(values: Any, valid: Any) -> str | None:
        if np.all(valid):
            return None
        index = tuple(np.argwhere(~np.asarray(valid))[0].tolist())
        return f"{name}{list(index) or ''} is {np.asarray(values)[index]}, but {rule}"

    def record(values: Any, valid: Any) -> None:
        if message := fault(values, valid):
            if not _open_blocks:  # a program that was compiled inside a block, and runs outside
                raise ValueError(message)
            _open_blocks[-1].append(message)

    if isinstance(valid, jax.core.Tracer) or isinstance(values, jax.core.Tracer):  # jax.grad traces only floats
        jax.debug.callback(record, values, valid)
    elif message := fault(values, valid):
        raise ValueError(message)
