"""Moves 64 value columns of a state between memory and a warpgroup's accumulators, where they lie transposed."""

from jax import Array

from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, Fragment
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.memory.tiles import panels_for


def state_tile(problem: Recurrence) -> Fragment:
    return Fragment(PANEL, panels_for(problem.k.shape[-1]) * PANEL)


def load_state(problem: Recurrence, earlier: Ref | None, source: Array, head: Array, column: Int) -> Array:
    tile = state_tile(problem)
    if earlier is None:
        return tile.full(0.0)
    return indexed.gather(earlier, (source, head, *_elements(problem, column)), tile.layout).astype(F32)


def store_state(problem: Recurrence, states: Ref | None, slot: Array, head: Array, column: Int, state: Array) -> None:
    if states is not None:
        index = slot, head, *_elements(problem, column)
        indexed.scatter(states, index, state, state_tile(problem).layout, apart=2 if problem.transposed else 3)


def _elements(problem: Recurrence, column: Int) -> tuple[Array, Array]:
    tile = state_tile(problem)
    return problem.oriented(tile.column_numbers(), tile.per_row(tile.row_numbers() + column))
