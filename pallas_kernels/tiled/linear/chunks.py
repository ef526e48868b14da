"""What the kernels that scan over chunks of 64 tokens share: fetching chunks, and adding them to a state.

A state is held transposed, 64 value columns on its rows. A decay is only ever multiplied by a distance >= 0,
so no exponential can overflow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.integers import divide_up, split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.fragments import LOG2E, PANEL, ROWS, SQUARE, Fragment
from pallas_kernels.device.machine import Window, machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.scores import Constant
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles

CHUNK = ROWS

_LEAST_UNIT = 2.0**-40  # so that a sum divided by it stays within float32
_EXPONENT_BITS = 0x7F800000


def allocate_pipeline(width: int, dtype: DTypeLike, stages: int = 2) -> Pipeline:
    return Pipeline.allocate(Tiles.allocate(stages, CHUNK, width, dtype), stages, copies=tiles.panels_for(width))


def tokens_in_chunk(problem: Recurrence, remaining: Array) -> Array:
    """Where all chunks are known to be full this is a constant, and the code for a last short one drops out."""
    tokens = problem.tokens
    stops_anywhere = problem.checkpoints is not None and problem.checkpoints.tracked
    are_full = tokens.is_regular and tokens.longest % CHUNK == 0 and not stops_anywhere
    return jnp.int32(CHUNK) if are_full else jnp.minimum(remaining, CHUNK)


def unit_for(largest: Array, least_unit: float = _LEAST_UNIT) -> Array:
    """Returns the power of two by which values up to that size are divided, to lie at the top of float16's range."""
    unit = jnp.maximum(largest * 2.0**-14, least_unit)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(unit, jnp.int32) & _EXPONENT_BITS, F32)


class RoundedState(NamedTuple):
    """A state in shared memory, as an operand. A sum can outgrow float16, so there each value column is scaled."""

    tiles: Tiles
    scales: Ref | None

    @classmethod
    def allocate(cls, key_dim: int, dtype: DTypeLike) -> "RoundedState":
        return cls(
            Tiles.allocate(1, PANEL, key_dim, dtype), plgpu.SMEM((PANEL,), F32) if dtype == jnp.float16 else None
        )

    def publish(self, state: Array) -> None:
        if self.scales is not None:
            scales = jnp.maximum(jnp.abs(state).max(axis=1) * 2.0**-14, 1.0)
            self.scales[...] = scales
            state *= Fragment(*state.shape).per_row(1 / scales)
        self.tiles.write(0, state)
        machine().publish()

    def read(self, queries: Tiles, slot: Int) -> Array:
        return self.restored(tiles.row_products(queries, slot, self.tiles, 0))

    def restored(self, out: Array) -> Array:
        """Takes the columns' scales out of the queries' product with the tile."""
        if self.scales is None:
            return out
        return out * SQUARE.per_column(plgpu.load(self.scales, layout=SQUARE.column_layout, optimized=False))


class RoundedWeights(NamedTuple):
    """A float32 tile as the left operand of a product, such as the queries' weights for a chunk's values.

    It can leave the range of float16 where the output does not, so there each row is scaled into it, by a power of two.
    The sum that the product adds to is held in the same units meanwhile.
    """

    values: Array
    units: Array | None  # of the rows

    @classmethod
    def of(cls, weights: Array, dtype: DTypeLike, least_unit: float = _LEAST_UNIT) -> "RoundedWeights":
        if dtype != jnp.float16:
            return cls(weights.astype(dtype), None)
        units = unit_for(jnp.abs(weights).max(axis=1), least_unit)
        return cls(cls(weights, units).scaled(weights).astype(dtype), units)

    def scaled(self, out: Array) -> Array:
        return out if self.units is None else out * Fragment(*out.shape).per_row(1 / self.units)

    def restored(self, out: Array) -> Array:
        return out if self.units is None else out * Fragment(*out.shape).per_row(self.units)

    def add_values(self, out: Array, values: Tiles, slot: Int) -> Array:
        return self.restored(tiles.add_weighted_rows(self.scaled(out), self.values, values, slot))


@dataclass(frozen=True)
class Chunks:
    """A run of one head's rows, in the order in which a scan visits them."""

    problem: LinearScan
    start: Array
    length: Array
    head: Array
    rate: Array  # the base-2 logarithm of what is left after one token

    @classmethod
    def of(cls, problem: LinearScan, start: Array, length: Array, head: Array) -> "Chunks":
        return cls(problem, start, length, head, -problem.decay_of(head) * LOG2E)

    @property
    def total(self) -> Array:
        return divide_up(self.length, CHUNK)

    def first_token(self, turn: Int) -> Int:
        return (self.total - 1 - turn if self.problem.reverse else turn) * CHUNK

    def count(self, turn: Int) -> Array:
        return tokens_in_chunk(self.problem, self.length - self.first_token(turn))

    def faded(self, distance: Array) -> Array:
        return jnp.exp2(self.rate * jnp.maximum(distance.astype(F32), 0))

    def joining(self, turn: Int) -> Array:
        """Returns, along a square's columns, the weight with which each token joins a state that is `scaled`."""
        if self.problem.reverse:
            return self.faded(-SQUARE.minus_columns(jnp.int32(-1))) * self.scaled(self.problem.scale[0])
        return self.faded(SQUARE.minus_columns(self.count(turn) - 1))

    def scaled(self, state: Any) -> Any:
        return state if self._unit is None else state * (1 / self._unit)

    def restored(self, state: Array) -> Array:
        return state if self._unit is None else state * self._unit

    @property
    def _unit(self) -> Any:
        """In reverse the scale is on the values that join, and one above 1 could take them out of float16's range."""
        scale = self.problem.scale
        if not self.problem.reverse or self.problem.k.dtype != jnp.float16:
            return None
        if isinstance(scale, Constant):
            return abs(scale.value) if abs(scale.value) > 1 else None
        return jnp.maximum(jnp.abs(scale[0]), 1.0)


class Stream(NamedTuple):
    """One operand's chunks. Each has a step for each of the `members` heads that share the state."""

    chunks: Chunks
    pipeline: Pipeline
    source: Ref
    members: int = 1
    first_column: Int = 0

    def fetch(self, step: Int) -> None:
        turn, member = split(step, self.members)
        chunks = self.chunks

        @pl.when(turn < chunks.total)
        def _() -> None:
            tokens = pl.ds(chunks.start + chunks.first_token(turn), CHUNK)
            rows = Window(self.source, (tokens, chunks.head * self.members + member))
            self.pipeline.fill(step, lambda tiles, slot, barrier: tiles.load(slot, 0, rows, barrier, self.first_column))

    def cleaned(self, step: Int, count: Array) -> Array:
        """Waits for a step, zeroes the rows past the run's end, and returns the slot."""
        slot = self.pipeline.wait(step)
        self.pipeline.tiles.keep_rows(slot, 0, count)
        return slot

    def transposed(self, slot: Array) -> Array:
        return plgpu.load(self.pipeline.tiles.panel(slot, 0).T, layout=SQUARE.layout)


def prime(streams: Sequence[Stream]) -> None:
    for step in range(streams[0].pipeline.stages):
        for stream in streams:
            stream.fetch(step)


def refill(step: Int, *streams: Stream) -> None:
    machine().publish()  # every warp has finished with the step's slots
    for stream in streams:
        stream.fetch(step + stream.pipeline.stages)


def issue_outer_products(state: Ref, values: Array, keys: Tiles, slot: Array, *, exact: bool) -> None:
    """Starts state += values @ keys. If `exact`, the values go in as a rounded part and its remainder."""
    rounded = lax.optimization_barrier(values.astype(keys.dtype))  # or it is converted twice, once slowly
    parts = [rounded, (values - rounded.astype(F32)).astype(keys.dtype)] if exact else [rounded]
    machine().weigh_rows(state, parts, keys, slot)


def add_outer_products(state: Array, values: Array, keys: Tiles, slot: Array, *, exact: bool = True) -> Array:
    return machine().add_to(state, lambda sums: issue_outer_products(sums, values, keys, slot, exact=exact))
