"""Scores keys as the indexer of DeepSeek-V3.2 (2025) does, for `top_k` to choose among them.

    products [64 keys, columns] = k [64, dim] @ q [columns, dim].T
    scores [64 keys, tokens]    = sum over a token's heads of weight * max(products, 0)

The columns are the heads of a few neighbouring tokens, up to 256 in all, so a thread sums most heads by itself. A block
takes one part of those tokens' keys. The scores of a long call are made and used a batch of rows at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, divide_up, split
from pallas_kernels.core.sizes import capped, fixed, least, most
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, ROWS, SQUARE, STRIP, Fragment, strips_of
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import Load, machine
from pallas_kernels.device.online_softmax import ROW_LAYOUT
from pallas_kernels.portable.top_k import top_k
from pallas_kernels.problems.selection import Selection
from pallas_kernels.tiled.decode.block import BLOCKS_PER_MULTIPROCESSOR, stages_for
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles, padded_width, row_products, tile_bytes

_MOST_COLUMNS = 256
_MOST_QUERY_ELEMENTS = 2**15  # of a block
_MOST_TOKENS = 8
_MOST_SCORES = 2**25  # at once, unless that would be too few rows
_FEWEST_ROWS = 512  # so that a decode needs no loop, which only XLA could run
_FEWEST_KEYS = 512  # in a part
_WAVES = 4


class Shared(NamedTuple):
    q: Tiles  # one for each 64 columns
    k: Pipeline


class _Tiling(NamedTuple):
    tokens: int
    heads: int  # with padding to whole strips

    @classmethod
    def choose(cls, problem: Selection) -> "_Tiling":
        rows, heads, dim = problem.q.shape
        heads += -heads % STRIP
        columns = min(_MOST_COLUMNS, _MOST_QUERY_ELEMENTS // padded_width(dim))
        mean_length = rows // problem.queries.count
        return cls(1 if mean_length < 2 else capped(mean_length, min(_MOST_TOKENS, columns // heads)), heads)

    @property
    def bands(self) -> int:
        return pl.cdiv(self.tokens * self.heads, ROWS)

    def place(self, first_row: Array, column: Array) -> tuple[Array, Array]:
        """Returns the row and the head that a column stands for."""
        token, head = split(column, self.heads)
        return first_row + token, head


def select_keys(target: Target, problem: Selection) -> Array:
    rows = problem.queries.rows
    at_once = most(_FEWEST_ROWS, _MOST_SCORES // problem.keys.capacity)
    if rows <= at_once:
        return top_k(target, problem, _scores(target, problem, None, rows), None, problem.result_type())

    def select(batch: Array, indices: Array) -> Array:
        first_row = (batch * at_once).reshape(1)
        return top_k(target, problem, _scores(target, problem, first_row, at_once), first_row, indices)

    at_once = fixed(at_once)
    return lax.fori_loop(0, pl.cdiv(fixed(rows), at_once), select, jnp.zeros_like(problem.result_type()))


def _scores(target: Target, problem: Selection, first_row: Array | None, rows: int) -> Array:
    """Returns [rows, capacity], of which only the scores in each row's range are written."""
    tiling = _Tiling.choose(problem)
    groups = pl.cdiv(rows, tiling.tokens)
    capacity = problem.keys.capacity
    wanted = _WAVES * BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // groups
    parts = most(1, least(wanted, capacity // _FEWEST_KEYS))

    def body(inputs: tuple[Selection, Ref | None], scores: Ref, shared: Shared) -> None:
        problem, first_row = inputs
        back, part = split(block_index(), parts)
        place = (groups - 1 - back) * tiling.tokens  # the last tokens of a prompt have the most keys
        row = place + (0 if first_row is None else first_row[0])
        block = _Block(problem, tiling, row, scores, place, shared)
        weights = block.load_queries()
        first, last = (problem.queries.owner(row + token) for token in (0, tiling.tokens - 1))
        lax.fori_loop(first, last + 1, functools.partial(block.score, weights, (part, parts)), row * 0)

    dim = problem.q.shape[-1]
    stages = stages_for(tile_bytes(ROWS, dim), tiling.bands * tile_bytes(ROWS, dim))
    q, k = (Tiles.allocate(count, ROWS, dim, problem.q.dtype) for count in (tiling.bands, stages))
    shared = Shared(q, Pipeline.allocate(k, stages, copies=machine().key_arrivals(problem.keys, k)))
    type_ = jax.ShapeDtypeStruct((rows, capacity), F32)
    inputs = problem, first_row
    return launch("key_scores", body, inputs, type_, blocks=groups * parts, scratch=shared, manual_barriers=True)


class _Block(NamedTuple):
    problem: Selection
    tiling: _Tiling
    row: Array  # of its first token, in q
    scores: Ref
    place: Array  # likewise, in the scores
    shared: Shared

    def load_queries(self) -> list[Array]:
        """Puts q in shared memory, and returns the weights of each band's columns."""
        q = self.shared.q
        weights = []
        for band in range(self.tiling.bands):
            index = self.tiling.place(self.row, SQUARE.row_numbers() + band * ROWS)
            q.write(band, indexed.load_rows(self.problem.q, index, Fragment(ROWS, q.panels * PANEL)))
            index = self.tiling.place(self.row, SQUARE.column_vector_numbers() + band * ROWS)
            weights.append(indexed.gather(self.problem.weights, index, SQUARE.column_layout).astype(F32))
        machine().publish()  # the tensor cores see q
        return weights

    def score(self, weights: list[Array], part: tuple[Array, int], request: Array, first_step: Array) -> Array:
        """Scores one part of a request's keys for those tokens that are its own. Returns the pipeline's next step."""
        pipeline = self.shared.k
        start = self.problem.queries.start(request)
        end = start + self.problem.queries.length(request)
        own_rows = jnp.maximum(start, self.row), jnp.minimum(end, self.row + self.tiling.tokens)
        first_tile, total = self._tiles(*own_rows, *part)
        by_key = indexed.with_vector_indexing(self.problem, ROW_LAYOUT)

        def load(i: Int) -> Load:
            return machine().key_loads(self.problem.keys, request, request * 0, (first_tile + i) * ROWS, ROWS).k

        pl.loop(0, jnp.minimum(pipeline.stages, total))(lambda i: pipeline.fill(first_step + i, load(i)))

        @pl.loop(0, total)
        def _(i: Array) -> None:
            ahead = load(jnp.minimum(i + pipeline.stages, total - 1))
            key = SQUARE.row_numbers() + (first_tile + i) * ROWS
            nan_or_zero = by_key.spoiled(SQUARE.row_vector(0.0), request, key)
            scores = self._sums(weights, pipeline.wait(first_step + i))
            machine().publish()  # every warp has finished with the slot before it is refilled
            pl.when(i + pipeline.stages < total)(lambda: pipeline.fill(first_step + i + pipeline.stages, ahead))
            for token, own in enumerate(scores):
                is_own = (self.row + token >= start) & (self.row + token < end)
                index = choose(is_own, self.place + token, -1), key
                indexed.scatter(self.scores, index, own + nan_or_zero, ROW_LAYOUT)

        return first_step + total

    def _tiles(self, first_row: Array, end_row: Array, part: Array, parts: int) -> tuple[Array, Array]:
        """Returns the first tile and the number of tiles, in one part of the keys that any of those rows has."""

        def widen(row: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            first, end, _ = self.problem.key_range(row)
            return jnp.minimum(so_far[0], choose(first < end, first, so_far[0])), jnp.maximum(so_far[1], end)

        first, end = lax.fori_loop(first_row, end_row, widen, (part * 0 + self.problem.keys.capacity, part * 0))
        total = jnp.maximum(divide_up(end, ROWS) - divide(first, ROWS), 0)
        share = divide_up(total, parts)
        return divide(first, ROWS) + part * share, jnp.maximum(jnp.minimum(share, total - part * share), 0)

    def _sums(self, weights: list[Array], slot: Array) -> list[Array]:
        """Returns each token's scores for a tile of keys."""
        totals: dict[int, Any] = {}
        for band, own in enumerate(weights):
            products = row_products(self.shared.k.tiles, slot, self.shared.q, band)
            for number, strip in enumerate(strips_of(jnp.maximum(products, 0.0) * SQUARE.per_column(own))):
                token = (band * ROWS + number * STRIP) // self.tiling.heads
                totals[token] = totals[token] + strip if token in totals else strip
        return [totals[token].sum(axis=1) for token in range(self.tiling.tokens)]
