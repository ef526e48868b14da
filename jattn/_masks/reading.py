"""Reads `mask`, `segment_ids` and `score`, and adds them to a call of softmax attention."""

from dataclasses import replace
from typing import Any

import jax
from jax import lax

from jattn._inputs import arguments, segment_ids
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import SegmentIds
from jattn._masks import tracing
from jattn._masks.block_mask import BlockMask
from jattn._masks.operands import Numbering, pair_function
from jattn._masks.steps import BOOL, INT32, Steps
from jattn._masks.tracing import Rule, Score, Traced
from jattn._transforms import sharding
from pallas_kernels.core import jax_private
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.pair_functions import Operand, PairFunction
from pallas_kernels.problems.patches import BLOCK

type Mask = Values | Rule | BlockMask


def with_mask(problem: Attention, mask: Mask | None) -> Attention:
    if mask is None:
        return problem
    if callable(mask):
        return problem if _is_empty(problem) else _hiding(problem, _of_call(problem, tracing.trace_rule("mask", mask)))
    if problem.queries.is_packed or isinstance(problem.keys, PagedKeys):
        raise TypeError(f"on packed or paged keys, mask must be a function of (b, h, i, j), got {type(mask).__name__}")
    if isinstance(mask, BlockMask):
        _require_fit(mask, _pairs(problem))
        return problem if _is_empty(problem) else _hiding(problem, _of_blocks(problem, mask))
    return _hiding(problem, of_array(arguments.mask(mask, _pairs(problem))))


def with_segment_ids(problem: Attention, ids: SegmentIds | None) -> Attention:
    if ids is None:
        return problem
    batch, _, queries, keys = _pairs(problem)
    return _hiding(problem, of_segments(*segment_ids.of_queries_and_keys(ids, (batch, queries), (batch, keys))))


def with_score(problem: Attention, score: Score | None) -> Attention:
    if score is not None and not callable(score):
        raise TypeError(
            f"score must be a function of (logit, b, h, i, j), got {type(score).__name__}: arrays are a bias"
        )
    if score is None or _is_empty(problem):
        return problem
    return replace(problem, scores=replace(problem.scores, function=_of_call(problem, tracing.trace_score(score))))


def of_array(mask: Any) -> PairFunction:
    """Returns the mask that shows the pairs whose entries in [requests, heads, queries, keys] are not 0."""
    steps = Steps()
    formula = steps.formula(steps.compare(lax.ne_p, steps.input(0, INT32), 0))
    return PairFunction(formula, (Operand(mask, ("request", "head", "query", "key"), "mask"),))


def of_segments(of_queries: Any, of_keys: Any) -> PairFunction:
    """Returns the mask that shows the pairs whose int32 ids, [requests, tokens], are equal."""
    steps = Steps()
    formula = steps.formula(steps.apply(lax.eq_p, steps.input(0, INT32), steps.input(1, INT32), dtype=BOOL))
    return PairFunction(formula, (Operand(of_queries, ("request", "query")), Operand(of_keys, ("request", "key"))))


def _hiding(problem: Attention, mask: PairFunction) -> Attention:
    return replace(problem, visibility=replace(problem.visibility, masks=(*problem.visibility.masks, mask)))


def _pairs(problem: Attention) -> tuple[int, int, int, int]:
    batch, length, heads, _ = problem.q.shape
    return batch, heads, length, problem.keys.k.shape[1]


def _is_empty(problem: Attention) -> bool:
    """With no pair to ask about, a function's arrays may be empty, and JAX refuses to index those."""
    return 0 in (problem.queries.count, problem.queries.rows, problem.keys.capacity)


def _of_call(problem: Attention, traced: Traced) -> PairFunction:
    queries = Numbering(problem.queries)
    if isinstance(problem.keys, PagedKeys):
        queries = Numbering(problem.queries, problem.keys.lengths, problem.visibility.q_offset)
    queries, keys = jax.tree.map(sharding.replicated, (queries, Numbering(problem.key_segments)))  # they are indexed
    return pair_function(traced, queries, keys, problem.heads)


def _of_blocks(problem: Attention, mask: BlockMask) -> PairFunction:
    steps = Steps()
    rule = None if mask.rule is None else _of_call(problem, mask.rule)
    operands = () if rule is None else rule.operands
    kind = steps.input(len(operands), INT32)
    visible = steps.compare(lax.ne_p, kind, 0)
    if rule is not None:
        is_allowed = steps.apply(lax.and_p, visible, *steps.extend(rule.formula))
        visible = steps.apply(lax.or_p, steps.compare(lax.eq_p, kind, 2), is_allowed)
    kinds = Operand(mask.kinds, ("request", "head", "query block", "key block"))
    return PairFunction(steps.formula(visible), (*operands, kinds))


def _require_fit(mask: BlockMask, pairs: tuple[int, int, int, int]) -> None:
    batch, heads, queries, keys = pairs
    blocks = -(-queries // BLOCK), -(-keys // BLOCK)
    if mask.rule is not None and mask.rule.formula.has_64_bits and not jax_private.keeps_64_bits():
        raise TypeError("the rule of mask computes with 64 bits, so the call needs jax_enable_x64 too")
    if mask.shape is not None and mask.rule is not None:
        sizes = zip(("request", "head"), "bh", mask.shape, pairs, strict=False)
        differing = [index for name, index, own, size in sizes if own != size and name in mask.rule.formula.inputs]
        if differing or mask.shape[2:] != (queries, keys):
            reason = f", and its rule reads {differing[0]}" if differing else ""
            raise ValueError(f"mask was built for {mask.shape}{reason}: build it for this call's {pairs}")
    shapes = dict.fromkeys((b, h, *blocks) for b in (batch, 1) for h in (heads, 1))
    arguments.require_shape("mask.kinds", mask.kinds, *shapes)
