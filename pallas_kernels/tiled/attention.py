"""Chooses and runs the kernels for one call of softmax attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.sizes import if_less
from pallas_kernels.core.target import Target
from pallas_kernels.portable.convert import convert
from pallas_kernels.portable.split_plan import MIN_TILES
from pallas_kernels.portable.trees import with_depths
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.conversion import Conversion
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.summary import SHORT
from pallas_kernels.tiled.decode.kernel import choose_splitting, decode, keys_in_tile
from pallas_kernels.tiled.memory.alignment import aligned_attention, cut_to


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
    return results._replace(out=cut_to(problem.value_dim, results.out))


def dequantised(target: Target, array: Array) -> Array:
    return convert(target, Conversion(array, jnp.dtype(jnp.bfloat16)))


def _attend(target: Target, problem: Attention, prefill: Prefill) -> Results:
    """Lengths are data, so a batch that may be mixed gets both kernels, and each skips the other's requests."""
    queries = problem.queries
    is_paged = isinstance(problem.keys, PagedKeys)
    if problem.return_remainder or problem.return_max_logit or problem.is_wide:
        return prefill(target, problem)
    if not is_paged and not _suits_decode(problem):
        return prefill(target, problem)
    splitting = choose_splitting(problem, target)
    all_short = not queries.is_packed and queries.longest <= splitting.tokens
    if not all_short and not (is_paged and (queries.is_packed or queries.lengths is not None)):
        return prefill(target, problem)
    results: Any = problem.result_types() if all_short else prefill(target, problem, skip=splitting.tokens)
    return decode(problem, splitting, results)


def _suits_decode(problem: Attention) -> bool:
    """Takes a call without pages. One guard covers both sizes, so that short and long prompts share a program."""
    if problem.queries.is_packed or problem.descales is not None:
        return False
    keys = if_less(SHORT, problem.queries.longest, 0, problem.keys.capacity)
    return keys > MIN_TILES * keys_in_tile(problem)
