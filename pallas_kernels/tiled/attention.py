"""Chooses and runs the kernels for one call of softmax attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.portable.convert import convert
from pallas_kernels.portable.split_plan import MIN_TILES
from pallas_kernels.portable.trees import with_depths
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.conversion import Conversion
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.tiled.decode.kernel import choose_splitting, decode
from pallas_kernels.tiled.memory.alignment import aligned_attention


class Prefill(Protocol):
    def __call__(self, target: Target, problem: Attention, *, skip: int = 0) -> Results:
        """Attends. Requests of up to `skip` queries are left to another kernel, with their live rows."""


def attend(
    target: Target, problem: Attention, without_fp8: Callable[[Target, Attention], Attention], prefill: Prefill
) -> Results:
    """`without_fp8` dequantises those of q, k and v that the machine cannot multiply in fp8."""
    padded = aligned_attention(problem)
    if padded.q.dtype == FP8:
        padded = without_fp8(target, padded)
    tree = padded.visibility.tree
    if tree is not None and padded.needs_depths:
        padded = replace(padded, visibility=replace(padded.visibility, tree=with_depths(tree, padded.queries)))
    results = _attend(target, padded, prefill)
    return results._replace(out=results.out[..., : problem.value_dim])


def dequantised(target: Target, array: Array) -> Array:
    return convert(target, Conversion(array, jnp.dtype(jnp.bfloat16)))


def _attend(target: Target, problem: Attention, prefill: Prefill) -> Results:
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
