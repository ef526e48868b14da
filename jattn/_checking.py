"""The checking mode, which names bad index values. Outside it they are made harmless, silently."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn import _sharding
from jattn._xla import _rows
from pallas_kernels.append import NewTokens
from pallas_kernels.commit import Paths
from pallas_kernels.keys import LatentKeys, PagedKeys
from pallas_kernels.latent_append import NewLatents
from pallas_kernels.problem import Attention
from pallas_kernels.recurrence import Recurrence
from pallas_kernels.rotary import Rotation
from pallas_kernels.score import Constant, Scalar
from pallas_kernels.segments import Segments
from pallas_kernels.trees import Tree

_mode = jax.make_user_context(False)  # part of jit's cache key, so a function compiled without checks is compiled again
_open_blocks: list[list[str]] = []


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """Checks the indices, trees, scales and decays of every jattn call made inside the block.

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


def _on_replicas(check: Callable[..., None]) -> Callable[..., None]:
    """Checks index one array by another, which Explicit shardings do not allow. They read only the small ones."""

    def small(x: Any) -> Any:
        return _sharding.replicated(x) if isinstance(x, Array) and x.ndim <= 3 else x

    return lambda *operands, **options: check(*jax.tree.map(small, operands), **options)


@_on_replicas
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
    if problem.epilogue is not None:
        _check_scalar("out_scale", problem.epilogue.scale, positive=True)
    for name in "qkv":
        if (descale := getattr(problem.descales, name, None)) is not None:
            _require(f"{name}_descale", descale, (descale >= 0) & jnp.isfinite(descale), "must be finite and >= 0")
    if not isinstance(keys, PagedKeys):
        return _check_segments(keys.segments, "cu_seqlens_k", "kv_lens")
    _check_codings(keys)
    if visibility.tree is not None:
        _check_tree(visibility.tree, problem.queries)
    if keys.shared is not None:
        keys = jax.tree.map(jnp.asarray, keys)
        _require(
            "shared_prefix_len",
            keys.shared[0],
            (keys.shared[0] >= 0) & (keys.shared[0] <= keys.capacity),
            f"must be in [0, {keys.capacity}]",
        )
        shared = jnp.arange(keys.table.shape[1]) < keys.shared_entries()
        same = ~shared | (keys.table < 0) | (keys.table == keys.table[0])
        _require("page_table", keys.table, same, "must be the first row's, or negative, within shared_prefix_len")
        keys = replace(keys, table=jnp.where(shared, keys.table[0], keys.table))
    request = jax.tree.map(jnp.asarray, problem).request(jnp.arange(problem.queries.count)[:, None])
    first, end = request.live_keys()
    visible = _check_pages(keys, first, jnp.where(request.length > 0, end, 0))
    _require("page_table", keys.table, ~visible | (keys.table >= 0), "must be >= 0 for a page with visible keys")


@_on_replicas
def check_append(keys: PagedKeys, appended: NewTokens | NewLatents) -> None:
    keys, tokens = jax.tree.map(jnp.asarray, (keys, appended.tokens))
    _check_segments(tokens, "cu_seqlens", "q_lens")
    _check_codings(keys)
    new = tokens.length(jnp.arange(tokens.count))
    _check_pages(keys, (keys.lengths - new)[:, None], jnp.where(new > 0, keys.lengths, 0)[:, None])
    _require("kv_lens", keys.lengths, keys.lengths >= new, "must count the new tokens too")
    if tokens.rows and keys.capacity:
        page, row = keys.destination(tokens, jnp.arange(tokens.rows))
        assert page is not None
        shared = _repeated(page, row) & (page < keys.k.shape[0])
        _require("the page of new token", page, ~shared, "page_table must not send two new tokens to one place")
    if appended.rotation is not None:
        check_rotation(appended.rotation, tokens)


@_on_replicas
def check_latent_append(keys: PagedKeys, new: NewLatents) -> None:
    check_append(keys, new)
    if (descale := new.q_descale) is not None:
        _require("q_descale", descale, (descale > 0) & jnp.isfinite(descale), "must be finite and positive")


@_on_replicas
def check_rotation(rotation: Rotation, tokens: Segments) -> None:
    rotation, tokens = jax.tree.map(jnp.asarray, (rotation, tokens))
    _check_segments(tokens, "cu_seqlens", "q_lens")
    if rotation.tree is not None:
        _check_tree(rotation.tree, tokens)
    if rotation.starts is not None:
        _require("q_offset", rotation.starts, rotation.starts >= 0, "must be >= 0")
    if tokens.rows:
        position, rows = _rows.positions(rotation, tokens), len(rotation.cos)
        _require("the position of token", position, position < rows, f"must be below the {rows} rows of cos and sin")


@_on_replicas
def check_commit(keys: PagedKeys, paths: Paths) -> None:
    keys, paths = jax.tree.map(jnp.asarray, (keys, paths))
    sizes = jnp.broadcast_to(paths.sizes, keys.lengths.shape)
    moves = _check_path(paths.accepted, sizes)
    _require("tree_sizes", sizes, ~moves | (sizes <= keys.lengths), "must not be above kv_lens")
    used = _check_pages(keys, (keys.lengths - sizes)[:, None], jnp.where(moves, keys.lengths, 0)[:, None])
    _require("page_table", keys.table, ~used | (keys.table >= 0), "must be >= 0 for a page with a tree's keys")


@_on_replicas
def check_drafts(problem: Recurrence, pool: Array, tree: Tree | None, snapshots: Any) -> None:
    check_linear(problem, pool, writes=False)
    tokens = jax.tree.map(jnp.asarray, problem.tokens)
    lengths = tokens.length(jnp.arange(tokens.count))
    if tree is not None:
        _check_tree(tree, tokens)
        _require("the length of request", lengths, lengths <= tree.size, f"tree_mask has {tree.size} nodes")
    if snapshots is not None:
        _require(
            "the length of request", lengths, lengths <= snapshots.shape[1], f"snapshots has {snapshots.shape[1]} steps"
        )
        _check_indices(
            "snapshot_rows", problem.snapshot_rows, f"{len(snapshots)} rows of snapshots", len(snapshots), True
        )


@_on_replicas
def check_replay(problem: Recurrence, pool: Array, accepted: Array) -> None:
    check_linear(problem, pool)
    tokens = jax.tree.map(jnp.asarray, problem.tokens)
    lengths = tokens.length(jnp.arange(tokens.count))
    if accepted.ndim == 2:
        _check_path(jnp.asarray(accepted), lengths)
    else:
        _require(
            "accepted", accepted, (accepted >= 0) & (accepted <= lengths), "must be between 0 and the request's tokens"
        )


@_on_replicas
def check_restore(problem: Recurrence, pool: Array) -> None:
    _check_segments(problem.tokens, "", "accepted")
    _check_indices("slots", problem.slots, f"pool's {len(pool)} slots", len(pool), True)
    count = problem.snapshot_count
    _check_indices("snapshot_rows", problem.snapshot_rows, f"{count} rows of snapshots", count, False)


@_on_replicas
def check_linear(problem: Recurrence, pool: Array | None, *, writes: bool = True) -> None:
    _check_segments(problem.tokens, "cu_seqlens", "q_lens")
    _check_scalar("scale", problem.scale)
    _require("decay", problem.decay, problem.decay >= 0, "must be >= 0")
    if pool is not None:
        _check_indices("slots", problem.slots, f"pool's {len(pool)} slots", len(pool), writes)


def _check_indices(name: str, indices: Any, limit: str, count: int, distinct: bool) -> None:
    if indices is not None:
        indices = jnp.asarray(indices)
        _require(name, indices, indices < count, f"must be below the {limit}")
        _require(
            name, indices, (indices < 0) | ~_repeated(indices) | (not distinct), "must not be used by two requests"
        )


def _check_codings(keys: PagedKeys) -> None:
    for name, coding in (("k", keys.k_coding), ("v", keys.v_coding)):
        if coding.scale is not None and not coding.per_token:
            _require(
                "the cache's scale" if isinstance(keys, LatentKeys) else f"{name}_scale",
                coding.scale,
                (coding.scale > 0) & jnp.isfinite(coding.scale),
                "must be finite and positive",
            )


def _check_tree(tree: Tree, tokens: Segments) -> None:
    """A node's row is its parent's, with the node itself added. A root has no parent."""
    tokens = jax.tree.map(jnp.asarray, tokens)
    mask, own = _rows.live_mask(tree, tokens), jnp.eye(tree.size, dtype=bool)
    _require("tree_mask", tree.mask, ~mask | (tree.mask == 1), "must be 0 or 1")
    sizes, common = mask.sum(axis=-1), mask.astype(jnp.int32) @ mask.astype(jnp.int32).mT
    parents = mask & ~mask.mT & (common == sizes[:, None]) & (sizes[..., None] == sizes[:, None] + 1)
    live = jnp.arange(tree.size) < tree.nodes(tokens.length(jnp.arange(tokens.count)))[:, None]
    valid = ~live | ((mask & own).any(axis=-1) & ((sizes == 1) | parents.any(axis=-1)))
    _require(
        "the sum of row tree_mask", sizes, valid, "is not a tree there: a row must be its parent's, and the node itself"
    )


def _check_path(accepted: Array, nodes: Array) -> Array:
    """Returns whether each request accepts anything."""
    on_path = jnp.cumsum(accepted < 0, axis=1) == 0
    _require("accepted", accepted, ~on_path | (accepted < nodes[:, None]), "must be a node of the request's tree")
    repeats = jnp.tril(accepted[..., None] == accepted[:, None], -1).any(axis=-1)
    _require("accepted", accepted, ~on_path | ~repeats, "must not be on the path twice")
    return on_path.any(axis=1)


def _check_scalar(name: str, value: Scalar, *, positive: bool = False) -> None:
    if not isinstance(value, Constant):
        valid = jnp.isfinite(value[0]) & ((value[0] > 0) | (not positive))
        _require(name, value[0], valid, "must be finite" + " and positive" * positive)


def _check_segments(segments: Segments, offsets_name: str, lengths_name: str) -> None:
    segments = jax.tree.map(jnp.asarray, segments)
    if segments.is_packed:
        offsets = segments.offset(...)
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
