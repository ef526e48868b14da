"""Chooses and runs the kernels for one call of softmax attention."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from pallas_kernels.core.target import Target
from pallas_kernels.hopper.decode.kernel import choose_splitting, decode
from pallas_kernels.hopper.memory.alignment import aligned_attention
from pallas_kernels.hopper.prefill.kernel import prefill
from pallas_kernels.portable.convert import convert
from pallas_kernels.portable.split_plan import MIN_TILES
from pallas_kernels.portable.trees import with_depths
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.conversion import Conversion
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.quantised import FP8


def attention(target: Target, problem: Attention) -> Results:
    results = _attend(target, _prepared(target, aligned_attention(problem)))
    return results._replace(out=results.out[..., : problem.value_dim])


def _attend(target: Target, problem: Attention) -> Results:
    """Lengths are data, so a batch that may be mixed gets both kernels, and each skips the other's requests."""
    queries = problem.queries
    splitting = choose_splitting(problem, target)
    all_short = not queries.is_packed and queries.longest <= splitting.tokens
    if isinstance(problem.keys, PagedKeys):
        decodes = all_short or queries.is_packed or queries.lengths is not None
    else:
        decodes = all_short and problem.keys.capacity > MIN_TILES * splitting.keys and problem.descales is None
    if not decodes or problem.return_remainder or problem.return_max_logit:
        return prefill(target, problem)
    results: Any = problem.result_types() if all_short else prefill(target, problem, skip=splitting.tokens)
    return decode(problem, splitting, results)


def _prepared(target: Target, problem: Attention) -> Attention:
    """The tensor cores take fp8 only along the summed axis, so V is dequantised. TMA needs 16 bytes to a row."""

    def dequantised(x: Any) -> Any:
        return convert(target, Conversion(x, jnp.dtype(jnp.bfloat16)))

    keys = problem.keys
    tree = problem.visibility.tree
    if problem.q.dtype == FP8:
        if problem.q.shape[-1] % 16:
            problem = replace(problem, q=dequantised(problem.q))
            keys = replace(keys, k=dequantised(keys.k))
        problem = replace(problem, keys=replace(keys, v=dequantised(keys.v)))
    if tree is not None and problem.needs_depths:
        problem = replace(problem, visibility=replace(problem.visibility, tree=with_depths(tree, problem.queries)))
    return problem
