"""The rules that each op's arguments must keep.

A rule is skipped if one of its operands is on the device, so each is given no more than it reads.
"""

from dataclasses import replace
from typing import Any

import jax
from jax import Array

from jattn._inputs.checks import numbers, pages
from jattn._inputs.checks import tokens as token_rules
from jattn._inputs.checks.modes import of_whole_call, require
from jattn._inputs.checks.pages import Pages
from jattn._transforms import sharding
from pallas_kernels.problems.appends import NewLatents, NewTokens, Paths
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.keys import LatentKeys, PagedKeys, SlotKeys
from pallas_kernels.problems.quantised import Epilogue
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.rules import Delta
from pallas_kernels.problems.scores import Constant, Scalar
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.selection import Selection
from pallas_kernels.problems.state_pool import StatePool
from pallas_kernels.problems.trees import Tree


@of_whole_call
def attention(problem: Attention) -> None:
    _attention(problem, "cu_seqlens_q")


@of_whole_call
def selection(problem: Selection) -> None:
    keys = problem.keys
    _segments(problem.queries, "cu_seqlens_q", "")
    require(pages.ends_fit, problem.ends, problem.queries, keys.capacity)
    if isinstance(keys, PagedKeys):
        require(pages.ranges_have_pages, Pages.of(keys), problem.starts, problem.ends, problem.queries)


@of_whole_call
def append(keys: PagedKeys, new: NewTokens | NewLatents) -> None:
    _append(keys, new)


@of_whole_call
def append_to_slots(keys: SlotKeys) -> None:
    _scales(keys)
    require(pages.slots_are_places, keys.lengths, keys.k.shape[0], keys.page_size)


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
def linear(problem: Recurrence) -> None:
    _linear(problem, writes=True)


@of_whole_call
def linear_along_axis(own: Recurrence, everywhere: Segments) -> None:
    """`own` has one device's share of the requests."""
    _segments(everywhere, "cu_seqlens", "q_lens")
    _linear(own, writes=True)


@of_whole_call
def drafts(problem: Recurrence, tree: Tree | None, snapshots: Array | None) -> None:
    tokens = problem.tokens
    pool = problem.pool
    assert pool is not None
    _linear(problem, writes=False)
    if tree is not None:
        _draft_tree(tree, tokens, pool)
    if snapshots is not None:
        steps = snapshots.shape[1]
        require(token_rules.are_few_enough, tokens, pool.slots, steps, f"snapshots has {steps} steps")
    if pool.snapshot_rows is not None:
        _snapshot_rows(pool)
        require(token_rules.writers_differ, "snapshot_rows", pool.snapshot_rows, tokens, pool.slots, None)


@of_whole_call
def replay(problem: Recurrence, accepted: Array) -> None:
    assert problem.pool is not None
    _linear(problem, writes=True)
    require(token_rules.accepted_were_verified, accepted, problem.tokens, problem.pool.slots)


@of_whole_call
def restore(tokens: Segments, pool: StatePool) -> None:
    require(token_rules.accepted_were_verified, tokens.lengths, replace(tokens, lengths=None), pool.slots)
    _slots(tokens, pool, writes=True)
    if pool.snapshot_rows is not None:
        _snapshot_rows(pool)


@of_whole_call
def convolution(problem: Convolution) -> None:
    tokens = problem.tokens
    pool = problem.pool
    _segments(tokens, "cu_seqlens", "q_lens")
    if pool is None:
        return
    _slots(tokens, pool, writes=not problem.accepts_alike)
    if problem.accepts_alike:
        require(token_rules.writers_differ_unless_verifying, problem.accepted, tokens, pool.slots, pool.has_state)
    if problem.tree is not None:
        _draft_tree(problem.tree, tokens, pool)
    if problem.accepted is not None:
        require(token_rules.accepted_were_verified, problem.accepted, tokens, pool.slots)
    if problem.tree is not None and problem.counts_accepted:
        require(token_rules.are_no_counts, problem.accepted)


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
    if problem.chosen is not None:
        require(pages.indices_fit, problem.chosen, problem.queries, keys.capacity)
        require(pages.chosen_keys_have_pages, Pages.of(keys), problem.chosen, problem.queries, visibility)
        return
    tree = visibility.tree
    earlier_nodes = 0 if tree is None else tree.earlier
    view = replace(visibility, tree=None, masks=())
    require(pages.visible_keys_have_pages, Pages.of(keys), problem.queries, view, earlier_nodes)


def _options(problem: Attention) -> None:
    scores = problem.scores
    visibility = problem.visibility
    _scalar(numbers.finite, "scale", scores.scale)
    _scalar(numbers.finite_and_not_negative, "softcap", scores.softcap)
    if scores.dropout is not None:
        _scalar(numbers.rate, "dropout_rate", scores.dropout.rate)
    for operand in (operand for mask in visibility.masks for operand in mask.operands if operand.values.dtype != bool):
        if operand.name == "mask":
            require(numbers.zero_or_one, "mask", operand.values)
        elif "key block" in (operand.axes or ()):
            require(numbers.kinds, "mask.kinds", operand.values)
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
    _scales(keys)


def _scales(keys: PagedKeys) -> None:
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
    places = replace(turns, cos=None, sin=None, ends=ends)
    if jax.tree.leaves((places, tokens)):  # else the shapes say it all, and `apply_rotary` has checked those
        require(token_rules.positions_have_angles, places, tokens, turns.cos.shape[0])


def _linear(problem: Recurrence, *, writes: bool) -> None:
    tokens = problem.tokens
    rule = problem.rule
    slots = None if problem.pool is None else problem.pool.slots
    _segments(tokens, "cu_seqlens", "q_lens")
    _scalar(numbers.finite, "scale", problem.scale)
    if rule.form == "head":
        require(numbers.not_negative, "decay", rule.decay)
    else:
        require(token_rules.gates_are_not_negative, "decay", rule.decay, tokens, slots)
    if isinstance(rule, Delta):
        require(token_rules.gates_are_not_negative, "beta", rule.strength, tokens, slots)
    if problem.pool is not None:
        _slots(tokens, problem.pool, writes=writes)


def _slots(tokens: Segments, pool: StatePool, *, writes: bool) -> None:
    limit = f"pool's {pool.size} slots"
    require(numbers.below, "slots", pool.slots, pool.size, limit)
    if writes:
        require(token_rules.writers_differ, "slots", pool.slots, tokens, pool.slots, pool.has_state)
    if (checkpoints := pool.checkpoints) is not None:
        require(numbers.below, "checkpoint_slots", checkpoints.slots, pool.size, limit)
        require(token_rules.checkpoints_are_between_chunks, checkpoints, pool.slots)
        require(token_rules.checkpoints_are_reached, checkpoints, tokens, pool.slots)
        require(token_rules.checkpoints_have_own_slots, checkpoints, pool.slots)


def _draft_tree(tree: Tree, tokens: Segments, pool: StatePool) -> None:
    _tree(tree, tokens)
    require(token_rules.are_few_enough, tokens, pool.slots, tree.size, f"tree_mask has {tree.size} nodes")


def _snapshot_rows(pool: StatePool) -> None:
    count = pool.snapshot_count
    require(numbers.below, "snapshot_rows", pool.snapshot_rows, count, f"{count} rows of snapshots")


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
