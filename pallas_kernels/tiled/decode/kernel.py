"""Flash attention for a few queries on many keys, with the keys split among blocks (split-KV).

A block takes one part of the keys for one KV head, and writes that part's output and log-sum-exp (LSE):

    lse [rows]            = log(sum(exp(logits(q [rows, dim] @ k [part, dim].T))))
    out [rows, value dim] = exp(logits - lse) @ v [part, value dim]

Its 64 rows, or 16 on a quantised cache, are tokens times the query heads of that KV head (GQA), so each key is read
once. Tiles have 64 or 128 keys. In `decode` the rows are one request's, as in Flash-Decoding (Dao et al., 2023). In
`decode_prefix` they come from the whole batch, as in Hydragen (Juravsky et al., 2024). `merge_splits` ends both.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split, unravel
from pallas_kernels.core.sizes import fixed, if_less, least, most
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.online_softmax import QueryRows
from pallas_kernels.portable.merge import Outlet
from pallas_kernels.portable.merge_splits import MergeTiling, ShortRequests, merge_splits
from pallas_kernels.portable.split_keys import Cuts, SplitBlock, launch_split
from pallas_kernels.portable.split_plan import MIN_TILES, SplitPlan
from pallas_kernels.problems.attention import Attention, Request, Results
from pallas_kernels.problems.merge import Part as Partials
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.summary import SHORT
from pallas_kernels.tiled.decode.block import BLOCKS_PER_MULTIPROCESSOR, DecodeBlock, Shared, UnquantisedKeys
from pallas_kernels.tiled.decode.quantised_block import QuantisedKeys
from pallas_kernels.tiled.decode.splitting import Splitting
from pallas_kernels.tiled.memory.kv_stream import KeyStream

_MAX_TREE_TILES = 8  # of rows. Each reads the keys again, from the L2 cache
_WAVES = 1.8  # under 2, so that equal requests which fill the chip about twice stay whole
_FEW_PARTS = 2  # cutting a request into no more would save less than the merge costs
_FEW_PARTS_IF_FULL = 8  # likewise, if whole requests already fill the chip
_MOST_BLOCKS = 2**13
_MANY_PARTS = 16


def _method(problem: Attention) -> Any:
    return QuantisedKeys if problem.keys.is_quantised else UnquantisedKeys


@dataclass(frozen=True)
class _Rows:
    """Shares out `count` tokens, times the heads, among blocks."""

    problem: Attention
    count: int

    @property
    def tokens(self) -> int:
        """The number of tokens in one block."""
        return max(1, fixed(min(self.count, _method(self.problem).height // self.problem.group)))

    @property
    def turns(self) -> int:
        """The number of blocks that share the tokens of one KV head."""
        return pl.cdiv(self.count, self.tokens)

    @property
    def grid(self) -> tuple[int, int, int]:
        """Blocks go by KV head, by tile of a large group's heads, and by tile of tokens."""
        problem = self.problem
        return problem.keys.heads, pl.cdiv(problem.group, _method(problem).height), self.turns

    def of_block(self, request: Request, head: Array, overflow: Array, turn: Array) -> QueryRows:
        problem = self.problem
        height = _method(self.problem).height
        first_token = turn * self.tokens if self.turns > 1 else 0
        return QueryRows(
            problem.scores, request, first_token, head * problem.group + overflow * height, self.tokens, height
        )


def keys_in_tile(problem: Attention) -> int:
    return _method(problem).keys(problem)


def _most_tokens(problem: Attention) -> int:
    return max(1, min(SHORT, ROWS // problem.group))


def choose_splitting(problem: Attention, target: Target) -> Splitting:
    """One request's parts are equal, and fill the chip once. Uneven ones are cut finer, so that none ends late."""
    queries = problem.queries
    keys = keys_in_tile(problem)
    capacity = problem.keys.capacity
    tokens = _most_tokens(problem) if queries.is_packed else fixed(min(queries.longest, _most_tokens(problem)))
    if problem.split_size is not None:
        every = pl.cdiv(problem.split_size, keys)
        return Splitting(tokens, keys, queries.count * (pl.cdiv(capacity, every * keys) - 1), every)
    if problem.visibility.tree is not None and not queries.is_packed:
        idle = queries.rows * problem.heads < ROWS * target.multiprocessors  # `prefill` would fill under half the chip
        tokens = fixed(queries.longest) if idle and _Rows(problem, queries.longest).turns <= _MAX_TREE_TILES else tokens
    slots = BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
    usual = 1 if queries.is_packed else tokens
    filling = int((1 if queries.count == 1 else _WAVES) * slots) // math.prod(_Rows(problem, usual).grid)
    possible = pl.cdiv(capacity, MIN_TILES * keys)
    shared = 0
    scores = problem.scores
    tells_requests_apart = scores.slopes is not None or scores.dropout is not None or problem.pair_functions
    if problem.keys.shared is not None and not tells_requests_apart:
        shared = most(1, least(slots // math.prod(_Rows(problem, queries.count * usual).grid), possible))
    elif _needs_no_plan(queries) and possible <= if_less(filling, queries.count, _FEW_PARTS_IF_FULL, _FEW_PARTS):
        return Splitting(tokens, keys, 0)
    extra = most(1, least(filling, queries.count * possible))
    at_once = None if queries.count == 1 else slots // math.prod(_Rows(problem, usual).grid)
    return Splitting(tokens, keys, extra, None, shared, at_once)


def _needs_no_plan(queries: Segments) -> bool:
    """Returns whether each request can have a block, with no rows of padding left for a merge to write.

    A small packed batch is planned all the same, since its decodes may be too few to fill the chip.
    """
    return queries.is_regular or (queries.summary is not None and queries.lengths is None and queries.sources is None)


def decode(problem: Attention, splitting: Splitting, results: Any) -> Results:
    """Writes the first `splitting.tokens` rows of each request that is no longer."""
    per_part = _Rows(problem, splitting.tokens)
    grid = (splitting.most_parts(problem), *per_part.grid)
    planner = None if splitting.is_trivial else splitting.planner(problem)
    most_blocks = _MOST_BLOCKS if splitting.every else math.prod(grid)
    cuts = Cuts(planner, math.prod(grid), splitting.most_rows(problem), most_blocks, math.prod(per_part.grid))
    meets_prompts = planner is None and problem.queries.is_packed  # a plan would give those no part

    def body(block: SplitBlock) -> None:
        problem = block.problem
        shared: Shared = block.shared

        def serve(task: Array, first_step: Int) -> Array:
            number, kv_head, *place = unravel(task, grid)
            request, tiles, is_first, is_partial, first_row = splitting.share(problem, block.plan, number)
            outlet = Outlet(block.results, problem.epilogue, is_partial, block.partials)
            rows = _Rows(problem, splitting.tokens).of_block(request, kv_head, *place)

            def locate(row: Array, _layout: Any) -> tuple[Array, Array, Array]:
                token, head = rows.token_and_head(row)
                live = (token < request.length) & (head < (kv_head + 1) * problem.group)
                return jnp.where(live, request.source + token, -1), head, jnp.where(live, first_row + token, -1)

            stream = KeyStream(shared.k, shared.v, request, tiles, first_step)
            own = DecodeBlock(problem, rows, kv_head, stream, locate, is_first, outlet)
            exists = rows.first_token < request.length
            if meets_prompts:
                exists &= splitting.decodes(request)
            pl.when(exists if meets_prompts or per_part.turns > 1 else True)(
                lambda: _method(problem).attend(own, shared.queries)
            )
            return first_step + jnp.where(exists, tiles.total, 0)

        block.each_task(serve)

    scratch = _method(problem).allocate(problem)
    made = launch_split("decode", body, problem, cuts, None if splitting.shared else results, scratch=scratch)
    if made.plan is None:
        return made.results
    if splitting.shared:
        made = made._replace(results=results, partials=_decode_prefix(problem, splitting, made.plan, made.partials))
    return merge_splits(problem, made, ShortRequests(splitting.tokens), _merge_tiling(problem, splitting))


def _merge_tiling(problem: Attention, splitting: Splitting) -> MergeTiling:
    """Small tiles spread a long merge out."""
    parts = 8 if splitting.every else pl.cdiv(splitting.extra, problem.queries.count) + splitting.shared
    if parts < _MANY_PARTS:
        return MergeTiling(Fragment.streaming(problem.value_dim), parts, (4, 8))
    return MergeTiling(Fragment.streaming(problem.value_dim, run=1), parts, (20, 34, 64))


def _decode_prefix(problem: Attention, splitting: Splitting, plan: SplitPlan, partials: Partials) -> Partials:
    """Adds the parts of the shared prefix, for the requests that see all of it."""
    packed = problem.queries.is_packed
    count = problem.queries.rows if packed else problem.queries.count * splitting.tokens
    grid = splitting.shared, *_Rows(problem, count).grid

    def body(inputs: tuple[Attention, SplitPlan], partials: Partials, shared: Shared) -> None:
        problem, _plan = inputs
        part, kv_head, *place = unravel(block_index(), grid)
        tiles, parts = splitting.prefix(problem)
        zero = part * 0
        length = part * 0 + count
        everyone = Request(
            index=zero,
            start=zero,
            source=zero,
            span=length,
            length=length,
            position=zero,
            key_end=tiles.total * tiles.size,
        )
        rows = _Rows(problem, count).of_block(everyone, kv_head, *place)

        def find(problem: Attention, slot: Array) -> tuple[Request, Array, Array]:
            """Returns a token's request, its number there, and whether it takes part."""
            number, token = (problem.queries.owner(slot), slot) if packed else split(slot, splitting.tokens)
            request = problem.request(number)
            token -= request.start if packed else 0
            return request, token, (token >= 0) & (token < request.length) & splitting.shares(problem, request)

        def locate(row: Array, layout: Any) -> tuple[Array, Array, Array]:
            slot, head = rows.token_and_head(row)
            by_row, plan_by_row = indexed.with_vector_indexing(inputs, layout)
            request, token, live = find(by_row, slot)
            live &= head < (kv_head + 1) * problem.group
            result = plan_by_row.rows[request.index] - (part + 1) * request.length + token
            return jnp.where(live, request.source + token, -1), head, jnp.where(live, result, -1)

        # In a packed batch, most tiles of rows may belong to prompts.
        @pl.when((part < parts) & (_holds_decodes(problem, splitting, rows) if packed else True))
        def _() -> None:
            stream = KeyStream(shared.k, shared.v, everyone, tiles.part(part, zero + splitting.shared))
            outlet = Outlet(None, is_partial=True, partials=partials)
            block = DecodeBlock(
                problem, rows, kv_head, stream, locate, takes_sinks=False, outlet=outlet, is_shared=True
            )
            _method(problem).attend(block, shared.queries)

    inputs = replace(problem, scores=replace(problem.scores, sinks=None)), plan
    scratch = _method(problem).allocate(problem)
    return launch(
        "decode_prefix", body, inputs, partials, blocks=math.prod(grid), scratch=scratch, manual_barriers=True
    )


def _holds_decodes(problem: Attention, splitting: Splitting, rows: QueryRows) -> Array:
    """Returns false only if the rows lie within one prompt, or after the last request."""
    first = jnp.asarray(rows.first_token)
    number = problem.queries.owner(first)
    start = problem.queries.start(number)
    length = problem.queries.length(number)
    within = (length > splitting.tokens) & (first + rows.tokens <= start + length)
    return ~within & (first < problem.queries.start(problem.queries.count))
