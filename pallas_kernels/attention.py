"""Chooses and runs the kernels for one call of softmax attention."""

from typing import Any

from pallas_kernels.decode import choose_splitting, decode
from pallas_kernels.keys import PagedKeys
from pallas_kernels.merge import merge_splits
from pallas_kernels.plan import KEYS, MIN_TILES, make_plan
from pallas_kernels.prefill import prefill
from pallas_kernels.primitive import Target
from pallas_kernels.problem import Attention, Results


def attention(target: Target, problem: Attention) -> Results:
    """Lengths are data, so a batch that may be mixed gets both kernels, and each skips the other's requests."""
    queries, splitting = problem.queries, choose_splitting(problem, target)
    all_short = not queries.is_packed and queries.longest <= splitting.tokens
    if isinstance(problem.keys, PagedKeys):
        decodes = all_short or queries.is_packed or queries.lengths is not None
    else:
        decodes = all_short and problem.keys.capacity > MIN_TILES * KEYS
    if not decodes or problem.return_remainder:
        return prefill(target, problem)
    results: Any = problem.result_types() if all_short else prefill(target, problem, skip=splitting.tokens)
    plan = make_plan(problem, splitting)
    return merge_splits(decode(problem, splitting, plan), plan, queries, splitting.tokens, results)
