"""Says of a tile of pairs whether masks hide all of it, none or perhaps some, without asking about each pair.

First each operand is reduced to its least and greatest value in each tile. Those bound the masks' formulas.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import clamp, divide
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems import intervals, scalar_ops
from pallas_kernels.problems.intervals import Bounds
from pallas_kernels.problems.pair_functions import Axis, Operand, PairFunction
from pallas_kernels.problems.patches import Patch


class TileShape(NamedTuple):
    """Both sides divide a block of a block mask, and tiles start at their multiples within a request."""

    queries: int
    keys: int

    def along(self, axis: Axis) -> int:
        """Returns how many entries of an operand's axis one tile spans."""
        return {"query": self.queries, "query row": self.queries, "key": self.keys, "key row": self.keys}.get(axis, 1)

    def extremes_type(self, operand: Operand) -> jax.ShapeDtypeStruct | None:
        """Returns the type of an operand's extremes, least first, or None if it has one value in each tile."""
        if operand.axes is None or all(self.along(axis) == 1 for axis in operand.sizes):
            return None
        shape = (-(-size // self.along(axis)) for axis, size in zip(operand.axes, operand.values.shape, strict=True))
        held = scalar_ops.held_type(operand.values.dtype)
        return jax.ShapeDtypeStruct((2, *shape), jnp.int32 if held.kind == "b" else held)


type Extremes = Sequence[Sequence[Ref | None]]
"""For each operand of each mask."""


def as_bounds(values: Array, dtype: Any) -> Bounds:
    """Returns what single values bring to extremes of that type. NaN may be anything."""
    values = scalar_ops.converted(values, dtype)
    if dtype.kind != "f":
        return Bounds(values, values)
    return Bounds(jnp.where(values == values, values, -jnp.inf), jnp.where(values == values, values, jnp.inf))


def classify(masks: Sequence[PairFunction], extremes: Extremes, shape: TileShape, corners: Patch) -> Bounds:
    """Returns whether all pairs of each tile are visible, and whether any may be. `corners` has their first pairs."""
    kinds = [_of_mask(mask, own, shape, corners) for mask, own in zip(masks, extremes, strict=True)]
    is_full, may_be_seen = kinds[0]
    for kind in kinds[1:]:
        is_full &= kind.low
        may_be_seen &= kind.high
    return Bounds(is_full, may_be_seen)


def _of_mask(mask: PairFunction, extremes: Sequence[Ref | None], shape: TileShape, corners: Patch) -> Bounds:
    spread = corners.spread
    inputs: dict[Hashable, Any] = {
        "query": Bounds(spread(corners.queries.number), spread(corners.queries.number + shape.queries - 1)),
        "key": Bounds(spread(corners.keys.number), spread(corners.keys.number + shape.keys - 1)),
    }
    types = {step.detail: step.dtype for step in mask.formula.steps if step.name == "input"}
    for number, (operand, own) in enumerate(zip(mask.operands, extremes, strict=True)):
        if operand.axes is None:
            inputs[number] = operand.values
        elif number in types:
            ends = _of_operand(operand, own, shape, corners)
            inputs[number] = Bounds(*(scalar_ops.converted(end, types[number]) for end in ends))
    return intervals.bound(mask.formula, inputs, corners.take, spread)


def _of_operand(operand: Operand, extremes: Ref | None, shape: TileShape, corners: Patch) -> Bounds:
    assert operand.axes is not None
    place = operand.place(corners)
    if extremes is None:
        return Bounds(*[corners.take(operand.values, place)] * 2)

    def at(rounding: Callable[[Axis], int]) -> Bounds:
        index: list[Int] = []
        for axis, first, size in zip(operand.axes or (), place, extremes.shape[1:], strict=True):
            index.append(clamp(divide(first + rounding(axis), shape.along(axis)), 0, size - 1))
        return Bounds(*(corners.take(extremes, (end, *index)) for end in range(2)))

    first = at(lambda _: 0)
    if not operand.axes[0].endswith("row"):
        return first
    # A packed request starts anywhere, so its tile may reach into the next run of rows.
    last = at(lambda axis: shape.along(axis) - 1)
    return Bounds(jnp.minimum(first.low, last.low), jnp.maximum(first.high, last.high))
