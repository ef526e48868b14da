"""Chooses and runs the kernels for the backward pass of softmax attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.target import Target
from pallas_kernels.portable.list_tiles import list_tiles
from pallas_kernels.portable.order_tiles import order_tiles
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import PAIR_SUMS, Backward, Gradients
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.backward.dbias import bias_gradient
from pallas_kernels.tiled.backward.dkv_parts import parts_type, sum_parts
from pallas_kernels.tiled.backward.key_tiling import KeyTiling
from pallas_kernels.tiled.backward.row_terms import QuerySums, TermTable, row_terms
from pallas_kernels.tiled.memory.alignment import aligned, aligned_attention, cut_to


class KeyGradients(Protocol):
    def __call__(
        self,
        backward: Backward,
        table: TermTable,
        tiling: KeyTiling,
        lists: TileLists | None,
        gradients: Any,
        sums: Any,
        only: Array | None = None,
    ) -> tuple[Gradients, Any]:
        """Writes `gradients`, or with pages adds to them, for all requests or `only` one. Adds to `sums` if given.

        If the tiling has several parts, gradients that are not pages have a leading axis for them.
        """


class Kernels(NamedTuple):
    """What each machine has of its own."""

    key_tiling: Callable[[Attention, bool], KeyTiling]  # for the fast pass if the flag is set
    query_sums: Callable[[Backward], QuerySums | None]  # their types, or None if the fast pass cannot serve the call
    key_gradients: KeyGradients
    query_gradient: Callable[[Target, Backward, TermTable], Gradients]


def attention_gradients(target: Target, backward: Backward, kernels: Kernels) -> Gradients:
    return with_aligned_rows(backward, lambda padded: _gradients(target, padded, kernels))


def with_aligned_rows(backward: Backward, run: Callable[[Backward], Gradients]) -> Gradients:
    results = backward.results._replace(out=aligned(backward.results.out))
    d_out = aligned(backward.d_out)
    padded = replace(backward, problem=aligned_attention(backward.problem), results=results, d_out=d_out)
    gradients = run(padded)
    return {name: cut_to(x.shape[-1], gradients[name]) for name, x in backward.gradient_types(backward.wanted).items()}


def _gradients(target: Target, backward: Backward, kernels: Kernels) -> Gradients:
    """The fast pass takes five products per pair. A sweep of its own for q takes two more."""
    problem = backward.problem
    wanted = backward.wanted
    names = wanted & {"k", "v"}
    is_paged = isinstance(problem.keys, PagedKeys)
    fast = "q" in wanted and bool(names) and not is_paged and not wanted & PAIR_SUMS
    tokens = kernels.key_tiling(problem, False).tokens
    table, sums, gradients = row_terms(backward, tokens, kernels.query_sums(backward) if fast else None)
    if names and is_paged:
        gradients |= _page_gradients(target, backward, kernels, table, names)
    elif names:
        made, sums = _row_gradients(target, backward, kernels, table, names, sums)
        gradients |= made
    if sums is not None:
        gradients["q"] = sums.finish(problem)
    elif wanted & (PAIR_SUMS | {"q"}):
        gradients |= kernels.query_gradient(target, backward, table)
    if "bias" in wanted:
        gradients["bias"] = bias_gradient(backward, table)
    return gradients


def _row_gradients(
    target: Target,
    backward: Backward,
    kernels: Kernels,
    table: TermTable,
    names: frozenset[str],
    sums: QuerySums | None,
) -> tuple[Gradients, QuerySums | None]:
    tiling = kernels.key_tiling(backward.problem, sums is not None).spread(target, backward.problem)
    tiling = replace(tiling, takes_turns=backward.deterministic and sums is not None)
    lists = list_tiles(backward.problem, tiling.shape, by_key=True)
    if lists is not None:
        lists = replace(lists, order=order_tiles(backward.problem, lists))
    types = backward.gradient_types(names)
    if tiling.parts == 1:
        return kernels.key_gradients(backward, table, tiling, lists, types, sums)
    part_types = {name: parts_type(types[name], tiling.parts) for name in types}
    parts, sums = kernels.key_gradients(backward, table, tiling, lists, part_types, sums)
    return sum_parts(parts, types), sums


def _page_gradients(
    target: Target, backward: Backward, kernels: Kernels, table: TermTable, names: frozenset[str]
) -> Gradients:
    """Requests add to float32 pages: all at once, or in their order if the bits must repeat."""
    tiling = kernels.key_tiling(backward.problem, False)
    tiling = tiling if backward.deterministic else tiling.spread(target, backward.problem)
    lists = list_tiles(backward.problem, tiling.shape, by_key=True)

    def add(request: Array | None, pages: Gradients) -> Gradients:
        only = None if request is None else request.reshape(1)
        return kernels.key_gradients(backward, table, tiling, lists, pages, None, only)[0]

    types = backward.gradient_types(names)
    pages = {name: jnp.zeros(types[name].shape) for name in types}
    pages = lax.fori_loop(0, backward.problem.queries.count, add, pages) if backward.deterministic else add(None, pages)
    return {name: pages[name].astype(types[name].dtype) for name in types}
