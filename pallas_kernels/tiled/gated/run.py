"""A run of one head's tokens, as all warpgroups of a block see it, and the products that they take of its chunks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import jax_private
from pallas_kernels.core.integers import divide_up, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, SQUARE, STRIP, Fragment, strips_of
from pallas_kernels.device.machine import Window, machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.gated.layout import Factor, Layout, Shared
from pallas_kernels.tiled.linear.chunks import CHUNK, tokens_in_chunk
from pallas_kernels.tiled.memory.tiles import Tiles


class Run(NamedTuple):
    problem: Recurrence
    layout: Layout
    shared: Shared
    start: Array  # its first row
    length: Array
    head: Array
    member: Int = 0  # of the heads of q that read the state
    place: Int = 0  # of the head among the block's

    def beside(self, place: Int) -> "Run":
        """Returns the run of another of the block's heads, given that of its first."""
        return self if self.layout.heads == 1 else self._replace(head=self.head + place, place=place)

    def of_first_head(self) -> "Run":
        """The opposite of `beside`."""
        return self if self.layout.heads == 1 else self._replace(head=self.head - self.place, place=0)

    @property
    def chunks(self) -> Array:
        return divide_up(self.length, CHUNK)

    def finish(self) -> None:
        """Waits for all warpgroups, so that the next run may start from the first stages again."""
        intrinsics.join_warpgroups(self.shared.barriers.finished)


class Chunk(NamedTuple):
    run: Run
    number: Int

    @property
    def exists(self) -> Array:
        return self.number < self.run.chunks

    @property
    def position(self) -> Int:
        """Its place among the run's chunks. Its `number` is its turn in the scan."""
        return self.run.chunks - 1 - self.number if self.run.layout.reverse else self.number

    @property
    def tokens(self) -> Array:
        """The tokens of a chunk that exists."""
        return tokens_in_chunk(self.run.problem, self.run.length - self.position * CHUNK)

    @property
    def key_slot(self) -> Array:
        return split(self.number, self.run.layout.stages.keys)[1]

    @property
    def stage(self) -> Array:
        layout = self.run.layout
        return split(self.number, layout.stages.solved)[1] * layout.heads + self.run.place

    def later(self, chunks: int) -> "Chunk":
        return Chunk(self.run, self.number + chunks)

    def window(self, source: Ref, head: Int) -> Window:
        """Returns 64 rows, which may go on into the next request."""
        return Window(source, (pl.ds(self.run.start + self.position * CHUNK, CHUNK), head))

    def rows(self, tokens: Array) -> Array:
        """Returns the rows of the chunk's tokens with those numbers, and -1 past the last."""
        in_run = tokens + self.position * CHUNK
        return jnp.where(in_run < self.run.length, in_run + self.run.start, -1)

    def factor(self, which: Factor) -> Array:
        """Returns a square with the tokens' factors along its columns."""
        return along_columns(self.run.shared.factors.at[self.stage, int(which)])


def fetch_keys(chunk: Chunk) -> None:
    """Starts the copies of a chunk's keys and queries, if there is such a chunk."""
    run = chunk.run
    problem = run.problem
    shared = run.shared

    @pl.when(chunk.exists)
    def _() -> None:
        barrier = shared.barriers.keys_loaded.at[chunk.key_slot]
        shared.k.load(chunk.key_slot, 0, chunk.window(problem.k, problem.key_head(run.head)), barrier)
        if shared.q is not None:
            shared.q.load(chunk.key_slot, 0, chunk.window(problem.q, problem.query_head(run.head, run.member)), barrier)


def along_columns(vector: Ref) -> Array:
    return SQUARE.per_column(plgpu.load(vector, layout=SQUARE.column_layout, optimized=False))


type Pairs = Sequence[tuple[Any, Ref]]
"""Left and right operands, whose products are summed."""

type Meanwhile = Callable[[], Sequence[Any]]
"""Work that runs while a product is in flight."""


def products(*sums: Pairs, starts: Sequence[Array] = (), meanwhile: Meanwhile = tuple) -> tuple[Any, ...]:
    """Returns each sum of products, from zero or from its entry in `starts`, and then what `meanwhile` returns."""

    def multiply(*accumulators: Ref) -> tuple[Any, ...]:
        for accumulator, start in zip(accumulators, starts, strict=False):
            accumulator[...] = start
        for accumulator, pairs in zip(accumulators, sums, strict=True):
            for left, right in pairs:
                machine().multiply(accumulator, left, right)
        others = meanwhile()
        intrinsics.keep_zero()
        return *(accumulator[...] for accumulator in accumulators), *others

    if not sums:
        return tuple(meanwhile())
    if starts and jax_private.interpreting():  # it cannot store to an accumulator
        made = products(*sums, meanwhile=meanwhile)
        return *map(jnp.add, starts, made), *made[len(sums) :]
    return machine().with_sums(multiply, *((CHUNK, pairs[0][1].shape[1]) for pairs in sums))


def panels_of(tiles: Tiles, slot: Int) -> list[Ref]:
    return [tiles.panel(slot, panel) for panel in range(tiles.panels)]


def by_rows(left: Array | Sequence[Any], right: Sequence[Ref]) -> Pairs:
    """Returns the pairs for left @ right.T, panel by panel. `left` is a tile in registers, or its panels."""
    panels = left if isinstance(left, Sequence) else [left[:, i : i + PANEL] for i in range(0, left.shape[1], PANEL)]
    return [(own, other.T) for own, other in zip(panels, right, strict=True)]


def lower_triangle(square: Array) -> Array:
    """Keeps the diagonal too. The barrier stops the masks from being hoisted out of a loop, into registers."""
    strip = Fragment(CHUNK, STRIP)
    gap = lax.optimization_barrier(strip.per_row(strip.row_numbers()) - strip.column_numbers())
    kept = [jnp.where(gap >= i * STRIP, values, 0.0) for i, values in enumerate(strips_of(square))]
    return jnp.concatenate(kept, axis=1)
