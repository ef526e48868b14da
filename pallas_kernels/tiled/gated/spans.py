"""Cuts long sequences into spans exactly, so that a few of them fill the chip.

A run of tokens maps the state before it to the state after it, which is transposed here, as in the scanners:

    after [value dim, dim] = before @ kept + added

One kernel finds that map for each *part* of a sequence before its last span, all at once. `added` is a scan from zero.
With plain writes `kept` is diagonal. With the delta rule it is a scan from the identity, on values of zero, so it takes
`dim` more value columns. A second kernel chains the maps, and the scan of each span then starts from its own state.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, divide, divide_up, unravel
from pallas_kernels.core.sizes import capped, if_less, least
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, SQUARE
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.layout import Layout, Shared, heads_per_block
from pallas_kernels.tiled.gated.roles import launch_roles
from pallas_kernels.tiled.gated.run import Run
from pallas_kernels.tiled.gated.scanner import Scanner
from pallas_kernels.tiled.gated.solver import Solver
from pallas_kernels.tiled.gated.strip import Strip
from pallas_kernels.tiled.linear.chunks import CHUNK
from pallas_kernels.tiled.linear.states import load_state, state_tile
from pallas_kernels.tiled.linear.tasks import ScanTask
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for

FEWEST_TOKENS = 2048
"""The shortest part."""
MOST_PERCENT = 9
"""The memory that the maps may take, as a share of that of the inputs and the output."""
_FEWEST_SPANS = 3  # finding the maps about doubles the work
_MOST_SPANS = 16  # their maps are chained one by one


def span_size(target: Target, problem: Recurrence, *, recalls: bool) -> int | None:
    """Returns the tokens in a span, or None if whole sequences do as well."""
    tokens = problem.tokens
    sequences = 1 if tokens.is_packed else tokens.count
    blocks = problem.heads // heads_per_block(problem, recalls=recalls) * pl.cdiv(panels_for(problem.v.shape[-1]), 2)
    most = least(target.multiprocessors // (sequences * blocks), _MOST_SPANS, tokens.longest // FEWEST_TOKENS)
    if most < _FEWEST_SPANS:
        return None
    arrays = problem.q, problem.k, problem.v, problem.out_type()
    budget = MOST_PERCENT * sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays) // 100
    shortest = 0  # of the spans whose maps fit
    for spans in range(_FEWEST_SPANS, capped(most, _MOST_SPANS) + 1):
        size = pl.cdiv(tokens.longest, spans * 2 * CHUNK) * 2 * CHUNK
        nbytes = _maps_type(problem, size, recalls=recalls).size * jnp.dtype(F32).itemsize
        shortest = if_less(most, spans, shortest, if_less(budget, nbytes, shortest, size))
    return shortest or None


def _maps_type(problem: Recurrence, size: int, *, recalls: bool) -> jax.ShapeDtypeStruct:
    columns = state_tile(problem).columns
    rows = panels_for(problem.v.shape[-1]) * PANEL + columns * recalls
    return jax.ShapeDtypeStruct((Spans(None, None, size).schedule(problem).tasks, problem.heads, rows, columns), F32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spans:
    """There is an entry for each part of a sequence that is longer than `size`.

    Its first rows hold `added`, and once the maps are chained the state after the part. Those of the sequence's last
    part hold its initial state, since the last span may overwrite a pool's slot before the first has read it.
    """

    maps: Ref  # [parts, heads, value columns and, for the delta rule, key columns, key columns]
    diagonals: Ref | None  # [parts, heads, key columns]
    size: int = field(metadata={"static": True})

    @property
    def part(self) -> int:
        """The tokens in a part. Halves of spans share the chip more evenly."""
        return if_less(self.size, 2 * FEWEST_TOKENS, self.size, self.size // 2)

    def schedule(self, problem: Recurrence) -> TileSchedule:
        return TileSchedule(problem.tokens, self.part, skip=self.size)

    def cuts(self, sequence: LinearRequest) -> Array:
        return sequence.length > self.size

    def mapped_parts(self, sequence: LinearRequest) -> Array:
        """Returns how many parts come before a sequence's last span."""
        return divide(jnp.maximum(sequence.length - 1, 0), self.size) * (self.size // self.part)

    def last_part(self, sequence: LinearRequest) -> Array:
        return divide_up(sequence.length, self.part) - 1

    def first_state(self, problem: Recurrence, task: ScanTask, head: Array, column: Array) -> Array:
        """Returns the state that a span starts from, or zeros if its sequence is not cut."""
        part = choose(task.first_token == 0, self.last_part(task.sequence), divide(task.first_token, self.part) - 1)
        is_used = self.cuts(task.sequence) & (column < problem.v.shape[-1])
        entry = choose(~is_used, -1, self.schedule(problem).first_task(task.request) + part)
        return self.load(problem, entry, head, column)

    def load(self, problem: Recurrence, entry: Array, head: Array, row: Int) -> Array:
        tile = state_tile(problem)
        return indexed.load_rows(self.maps, (entry, head, tile.row_numbers() + row), tile)

    def store(self, problem: Recurrence, entry: Array, head: Array, row: Int, values: Array) -> None:
        tile = state_tile(problem)
        indexed.store_rows(self.maps, (entry, head, tile.row_numbers() + row), values, tile, apart=2)


def span_states(problem: Recurrence, correction: Correction | None, states: Any, size: int) -> Spans:
    """`states` is the pool, or else what the call returns."""
    inputs = replace(problem, q=None), None if problem.pool is None else states
    return _chain_maps(inputs, _map_parts(inputs, correction, size))


type Inputs = tuple[Recurrence, Ref | None]


class _Part(NamedTuple):
    run: Run
    sequence: LinearRequest
    entry: Array
    first_strip: Array
    is_first: Array
    has_work: Array


def _map_parts(inputs: Inputs, correction: Correction | None, size: int) -> Spans:
    """A sequence's first part starts from its initial state, and needs no `kept`."""
    problem, _ = inputs
    tile = state_tile(problem)
    value_rows = panels_for(problem.v.shape[-1]) * PANEL
    maps = _maps_type(problem, size, recalls=correction is not None)
    parts, _, rows, _ = maps.shape
    layout = Layout.of(problem, recalls=correction is not None, scanners=min(rows // PANEL, 2))
    blank = Spans(None, None, size)
    grid = parts, problem.heads, pl.cdiv(rows, layout.scanners * PANEL)

    def own_part(problem: Recurrence, shared: Shared) -> _Part:
        task, head, strips = unravel(block_index(), grid)
        work = blank.schedule(problem).locate(task)
        sequence = problem.sequence(work.request)
        number = divide(work.first_token, blank.part)
        first_strip = strips * layout.scanners
        is_needed = (number < blank.mapped_parts(sequence)) & ((number > 0) | (first_strip * PANEL < value_rows))
        run = Run(
            problem, layout, shared, intrinsics.uniform(sequence.start + work.first_token), task * 0 + blank.part, head
        )
        entry = blank.schedule(problem).first_task(work.request) + number
        return _Part(run, sequence, entry, first_strip, number == 0, work.exists & is_needed)

    def solve(inputs: Inputs, _spans: Spans, shared: Shared, number: Array) -> None:
        part = own_part(inputs[0], shared)
        pl.when(part.has_work)(Solver(part.run, correction, number).solve)

    def scan(inputs: Inputs, spans: Spans, shared: Shared, number: Array) -> None:
        problem, pool = inputs
        part = own_part(problem, shared)
        head = part.run.head
        strip = Strip(part.run, correction, number, (part.first_strip + number) * PANEL)
        scanner = Scanner(strip)

        def step(chunk: Array, carry: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            state, diagonal = carry
            state, fade = scanner.step(chunk, state)
            return state, None if diagonal is None else diagonal * fade

        @pl.when(part.has_work)
        def _() -> None:
            strip.prime()
            source = choose(~part.is_first, -1, part.sequence.source)
            state = load_state(problem, problem.earlier_states(pool), source, head, strip.column)
            diagonal = None
            if layout.recalls:
                state = jnp.where(tile.minus_columns(tile.row_numbers() + strip.column - value_rows) == 0, 1.0, state)
            else:
                diagonal = plgpu.layout_cast(jnp.ones(tile.columns, F32), tile.column_layout)
            state, diagonal = lax.fori_loop(0, part.run.chunks, step, (state, diagonal))
            spans.store(problem, part.entry, head, strip.column, state)
            if diagonal is not None:
                index = choose(strip.column > 0, -1, part.entry), head, tile.column_vector_numbers()
                indexed.scatter(spans.diagonals, index, diagonal, tile.column_layout, runs=True)
            scanner.finish()

    spans = Spans(
        maps=maps,
        diagonals=None if layout.recalls else jax.ShapeDtypeStruct((*grid[:2], tile.columns), F32),
        size=size,
    )
    return launch_roles("maps", layout, correction, (scan, solve), inputs, spans, blocks=math.prod(grid))


def _chain_maps(inputs: Inputs, spans: Spans) -> Spans:
    """A block takes 64 value columns of one head through the parts of one sequence."""
    problem, _ = inputs
    tile = state_tile(problem)
    strips = panels_for(problem.v.shape[-1])
    grid = TileSchedule(problem.tokens, spans.size, skip=spans.size).tasks, problem.heads, strips

    def body(inputs: tuple[Inputs, Ref | None], maps: Ref, scratch: Tiles | None) -> None:
        (problem, pool), diagonals = inputs
        own = replace(spans, maps=maps, diagonals=diagonals)
        task, head, strip = unravel(block_index(), grid)
        work = TileSchedule(problem.tokens, spans.size, skip=spans.size).locate(task)
        sequence = problem.sequence(work.request)
        first = own.schedule(problem).first_task(work.request)
        column = strip * PANEL

        def add_band(entry: Array, number: Array, state: Array) -> Array:
            """Adds the share of before @ kept that comes from 64 of the key columns."""
            assert scratch is not None
            band = number * PANEL
            before = indexed.load_rows(maps, (entry - 1, head, SQUARE.row_numbers() + column), SQUARE, band)
            kept = own.load(problem, entry, head, strips * PANEL + band)
            return _add_product(state, before, kept, scratch)

        def chain(entry: Array) -> None:
            state = own.load(problem, entry, head, column)
            if scratch is None:
                index = entry, head, tile.column_vector_numbers()
                diagonal = indexed.gather(diagonals, index, tile.column_layout, runs=True)
                state += own.load(problem, entry - 1, head, column) * tile.per_column(diagonal)
            else:
                state = lax.fori_loop(0, tile.columns // PANEL, functools.partial(add_band, entry), state)
            own.store(problem, entry, head, column, state)

        @pl.when(work.exists & (work.first_token == 0) & own.cuts(sequence))
        def _() -> None:
            initial = load_state(problem, problem.earlier_states(pool), sequence.source, head, column)
            own.store(problem, first + own.last_part(sequence), head, column, initial)
            pl.loop(first + 1, first + own.mapped_parts(sequence))(chain)

    scratch = Tiles.allocate(2, CHUNK, tile.columns, jnp.bfloat16) if spans.diagonals is None else None
    operands = inputs, spans.diagonals
    maps = launch(
        "chain_maps", body, operands, spans.maps, blocks=math.prod(grid), scratch=scratch, manual_barriers=True
    )
    return replace(spans, maps=maps)


def _add_product(total: Array, left: Array, right: Array, scratch: Tiles) -> Array:
    """Returns total + left @ right for float32 operands, each of which goes in as a rounded part and its remainder."""

    def in_two(values: Array) -> tuple[Array, Array]:
        rounded = lax.optimization_barrier(values.astype(scratch.dtype))
        return rounded, (values - rounded.astype(F32)).astype(scratch.dtype)

    for slot, part in enumerate(in_two(right)):
        scratch.write_without_barriers(slot, part)
    machine().publish()
    rounded, remainder = in_two(left)
    for part, slot in ((rounded, 0), (rounded, 1), (remainder, 0)):
        total = tiles.add_weighted_rows(total, part, scratch, slot)
    intrinsics.join_warps()  # the scratch may now be overwritten
    return total
