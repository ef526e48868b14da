"""The rules that each op's arguments must keep.

A rule is skipped if one of its operands is on the device, so each is given no more than it reads.
"""

from dataclasses import replace
from typing import Any

from jax import Array

from jattn._inputs.checks import numbers, pages
from jattn._inputs.checks import tokens as token_rules
from jattn._inputs.checks.modes import of_whole_call, require
from jattn._inputs.checks.pages import Pages
from jattn._transforms import sharding
from pallas_kernels.problems.appends import NewLatents, NewTokens, Paths
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import LatentKeys, PagedKeys
from pallas_kernels.problems.quantised import Epilogue
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.scores import Constant, Scalar
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.trees import Tree


@of_whole_call
def attention(problem: Attention) -> None:
    _attention(problem, "cu_seqlens_q")


@of_whole_call
def append(keys: PagedKeys, new: NewTokens | NewLatents) -> None:
    _append(keys, new)


@of_whole_call
def append_and_attention(keys: PagedKeys, new: NewTokens, problem: Attention) -> None:
    _append(keys, new)
    _attention(problem, "cu_seqlens")


@of_whole_call
def rotation(turns: Rotation, tokens: Segments) -> None:
    _segments(tokens, "cu_seqlens", "q_lens")
    _rotation(turns, tokens)


@of_whole_call
def merge(epilogue: Epilogue | None) -> None:
    _epilogue(epilogue)


@of_whole_call
def commit(keys: PagedKeys, paths: Paths) -> None:
    require(pages.lengths_fit, keys.lengths, keys.capacity)
    require(token_rules.paths_are_in_trees, paths.accepted, paths.sizes)
    is_local = sharding.varies_more(keys.table, (keys.lengths, paths))
    require(pages.trees_have_pages, Pages.of(keys), paths, is_local)


@of_whole_call
def linear(problem: Recurrence, pool: Array | None) -> None:
    _linear(problem, pool, writes=True)


@of_whole_call
def drafts(problem: Recurrence, pool: Array, tree: Tree | None, snapshots: Array | None) -> None:
    tokens = problem.tokens
    _linear(problem, pool, writes=False)
    if tree is not None:
        _tree(tree, tokens)
        require(token_rules.are_few_enough, tokens, problem.slots, tree.size, f"tree_mask has {tree.size} nodes")
    if snapshots is not None:
        steps = snapshots.shape[1]
        require(token_rules.are_few_enough, tokens, problem.slots, steps, f"snapshots has {steps} steps")
    if problem.snapshot_rows is not None:
        _snapshot_rows(problem)
        require(token_rules.writers_differ, "snapshot_rows", problem.snapshot_rows, tokens, problem.slots, None)


@of_whole_call
def replay(problem: Recurrence, pool: Array, accepted: Array) -> None:
    _linear(problem, pool, writes=True)
    require(token_rules.accepted_were_verified, accepted, problem.tokens, problem.slots)


@of_whole_call
def restore(problem: Recurrence, pool: Array) -> None:
    tokens = problem.tokens
    require(token_rules.accepted_were_verified, tokens.lengths, replace(tokens, lengths=None), problem.slots)
    _slots(problem, pool, writes=True)
    if problem.snapshot_rows is not None:
        _snapshot_rows(problem)


def _attention(problem: Attention, offsets_name: str) -> None:
    keys = problem.keys
    visibility = problem.visibility
    _segments(problem.queries, offsets_name, "q_lens")
    _options(problem)
    if not isinstance(keys, PagedKeys):
        _segments(keys.segments, "cu_seqlens_k", "kv_lens")
        return
    _cache(keys)
    if visibility.tree is not None:
        _tree(visibility.tree, problem.queries)
    if keys.shared is not None:
        require(numbers.within, "shared_prefix_len", keys.shared, keys.capacity)
    tree = visibility.tree
    earlier_nodes = 0 if tree is None else tree.earlier
    view = replace(visibility, tree=None)
    require(pages.visible_keys_have_pages, Pages.of(keys), problem.queries, view, earlier_nodes)


def _options(problem: Attention) -> None:
    scores = problem.scores
    visibility = problem.visibility
    _scalar(numbers.finite, "scale", scores.scale)
    _scalar(numbers.finite_and_not_negative, "softcap", scores.softcap)
    if scores.dropout is not None:
        _scalar(numbers.rate, "dropout_rate", scores.dropout.rate)
    if scores.mask is not None and scores.mask.dtype != bool:
        require(numbers.zero_or_one, "mask", scores.mask)
    for name, side in (("window[0]", visibility.left), ("window[1]", visibility.right)):
        if side is not None:
            require(numbers.window_side, name, side)
    if visibility.kv_starts is not None:
        require(numbers.not_negative, "kv_starts", visibility.kv_starts)
    _epilogue(problem.epilogue)
    for name in "qkv":
        if (descale := getattr(problem.descales, name, None)) is not None:
            require(numbers.finite_and_not_negative, f"{name}_descale", descale)


def _append(keys: PagedKeys, new: NewTokens | NewLatents) -> None:
    _segments(new.tokens, "cu_seqlens", "q_lens")
    _cache(keys)
    require(pages.lengths_count_new_tokens, keys.lengths, new.tokens)
    require(pages.new_tokens_have_places, Pages.of(keys), new.tokens)
    if new.rotation is not None:
        _rotation(new.rotation, new.tokens)
    if isinstance(new, NewLatents) and new.q_descale is not None:
        require(numbers.finite_and_positive, "q_descale", new.q_descale)


def _cache(keys: PagedKeys) -> None:
    require(pages.lengths_fit, keys.lengths, keys.capacity)
    for name, coding in (("k_scale", keys.k_coding), ("v_scale", keys.v_coding)):
        if coding.scale is not None and not coding.per_token:
            label = "the cache's scale" if isinstance(keys, LatentKeys) else name
            require(numbers.finite_and_positive, label, coding.scale)


def _rotation(turns: Rotation, tokens: Segments) -> None:
    if turns.tree is not None:
        _tree(turns.tree, tokens)
    if turns.starts is not None:
        require(numbers.not_negative, "q_offset", turns.starts)
    ends = turns.ends if turns.positions is None else None
    require(token_rules.positions_have_angles, replace(turns, cos=None, sin=None, ends=ends), tokens, len(turns.cos))


def _linear(problem: Recurrence, pool: Array | None, *, writes: bool) -> None:
    _segments(problem.tokens, "cu_seqlens", "q_lens")
    _scalar(numbers.finite, "scale", problem.scale)
    require(numbers.not_negative, "decay", problem.decay)
    if pool is not None:
        _slots(problem, pool, writes=writes)


def _slots(problem: Recurrence, pool: Array, *, writes: bool) -> None:
    require(numbers.below, "slots", problem.slots, len(pool), f"pool's {len(pool)} slots")
    if writes:
        require(token_rules.writers_differ, "slots", problem.slots, problem.tokens, problem.slots, problem.has_state)


def _snapshot_rows(problem: Recurrence) -> None:
    count = problem.snapshot_count
    require(numbers.below, "snapshot_rows", problem.snapshot_rows, count, f"{count} rows of snapshots")


def _segments(tokens: Segments, offsets_name: str, lengths_name: str) -> None:
    if tokens.is_packed:
        require(token_rules.offsets_fit, offsets_name, replace(tokens, lengths=None, sources=None))
    if tokens.lengths is not None:
        require(token_rules.lengths_fit, lengths_name, replace(tokens, sources=None))


def _tree(tree: Tree, tokens: Segments) -> None:
    require(token_rules.is_tree, tree, tokens)


def _epilogue(epilogue: Epilogue | None) -> None:
    if epilogue is not None:
        _scalar(numbers.finite_and_positive, "out_scale", epilogue.scale)


def _scalar(rule: Any, name: str, value: Scalar | None) -> None:
    """A constant was checked when it was made."""
    if value is not None and not isinstance(value, Constant):
        require(numbers.of_one, rule, name, value)
