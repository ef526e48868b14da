"""Chooses and runs the kernels for the backward pass of softmax attention."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.target import Target
from pallas_kernels.hopper.backward import dkv_tiling
from pallas_kernels.hopper.backward.dbias import bias_gradient
from pallas_kernels.hopper.backward.dkv import key_gradients
from pallas_kernels.hopper.backward.dkv_parts import parts_type, sum_parts
from pallas_kernels.hopper.backward.dkv_tiling import KeyTiling
from pallas_kernels.hopper.backward.dq import query_gradient
from pallas_kernels.hopper.backward.dq_sums import QuerySums
from pallas_kernels.hopper.backward.row_terms import TermTable, row_terms
from pallas_kernels.hopper.memory.alignment import aligned, aligned_attention
from pallas_kernels.portable.list_tiles import list_tiles
from pallas_kernels.portable.order_tiles import order_tiles
from pallas_kernels.problems.backward import PAIR_SUMS, Backward, Gradients
from pallas_kernels.problems.keys import PagedKeys


def attention_gradients(target: Target, backward: Backward) -> Gradients:
    results = backward.results._replace(out=aligned(backward.results.out))
    d_out = aligned(backward.d_out)
    padded = replace(backward, problem=aligned_attention(backward.problem), results=results, d_out=d_out)
    gradients = _gradients(target, padded)
    return {name: gradients[name][..., : x.shape[-1]] for name, x in backward.gradient_types(backward.wanted).items()}


def _gradients(target: Target, backward: Backward) -> Gradients:
    """The fast pass takes five products per pair. A sweep of its own for q takes two more, and repeats its bits."""
    problem = backward.problem
    wanted = backward.wanted
    passes = dkv_tiling.passes(problem, wanted & {"k", "v"})
    fast = "q" in wanted and bool(passes) and dkv_tiling.can_add_query_gradient(problem)
    fast &= not backward.deterministic and not wanted & PAIR_SUMS
    table, sums, gradients = row_terms(backward, dkv_tiling.tokens_per_step(problem), with_sums=fast)
    for names in passes:
        if isinstance(problem.keys, PagedKeys):
            gradients |= _page_gradients(target, backward, table, names)
        else:
            made, sums = _row_gradients(target, backward, table, names, sums)
            gradients |= made
    if sums is not None:
        gradients["q"] = sums.finish(problem)
    elif wanted & (PAIR_SUMS | {"q"}):
        gradients |= query_gradient(target, backward, table)
    if "bias" in wanted:
        gradients["bias"] = bias_gradient(backward, table)
    return gradients


def _row_gradients(
    target: Target, backward: Backward, table: TermTable, names: frozenset[str], sums: QuerySums | None
) -> tuple[Gradients, QuerySums | None]:
    tiling = KeyTiling.choose(backward.problem, with_sums=sums is not None).spread(target, backward.problem)
    lists = list_tiles(backward.problem, tiling.shape, by_key=True)
    if lists is not None:
        lists = replace(lists, order=order_tiles(backward.problem, lists))
    types = backward.gradient_types(names)
    if tiling.parts == 1:
        return key_gradients(backward, table, tiling, lists, types, sums)
    part_types = {name: parts_type(types[name], tiling.parts) for name in types}
    parts, sums = key_gradients(backward, table, tiling, lists, part_types, sums)
    return {name: sum_parts(parts[name], types[name]) for name in types}, sums


def _page_gradients(target: Target, backward: Backward, table: TermTable, names: frozenset[str]) -> Gradients:
    """Requests add to float32 pages: all at once, or in their order if the bits must repeat."""
    tiling = KeyTiling.choose(backward.problem)
    tiling = tiling if backward.deterministic else tiling.spread(target, backward.problem)
    lists = list_tiles(backward.problem, tiling.shape, by_key=True)

    def add(request: Array | None, pages: Gradients) -> Gradients:
        only = None if request is None else request.reshape(1)
        return key_gradients(backward, table, tiling, lists, pages, None, only)[0]

    types = backward.gradient_types(names)
    pages = {name: jnp.zeros(types[name].shape) for name in types}
    pages = lax.fori_loop(0, backward.problem.queries.count, add, pages) if backward.deterministic else add(None, pages)
    return {name: pages[name].astype(types[name].dtype) for name in types}
