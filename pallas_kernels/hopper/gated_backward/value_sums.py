"""The products of one head's chunk that sum over the value columns. They are the same for any kind of decay.

    reads     [64, dim] = cotangent @ state.T        for each reader: d_out for q, and d_v for the delta rule's k
    pairs      [64, 64] = cotangent @ written.T      likewise
    writes    [64, dim] = written @ d_state.T
    crossing      [dim] = sum(state * d_state)

`d_state` is the gradient of the state after the chunk. A consumer takes its share of each one's columns.
"""

from typing import NamedTuple

from jax import Array

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import intrinsics, warp_products
from pallas_kernels.hopper.gated.run import products
from pallas_kernels.hopper.gated_backward.consumer import Consumer, from_units, in_units
from pallas_kernels.hopper.gated_backward.layout import Part
from pallas_kernels.hopper.gated_backward.tasks import Head
from pallas_kernels.hopper.linear.chunks import SQUARE


class ValueSums(NamedTuple):
    reads: list[Array]
    pairs: list[Array]
    writes: Array
    crossing: Array  # along a square's rows


class _Product(NamedTuple):
    left: Ref
    right: Ref
    unit: Array | None


def value_sums(consumer: Consumer, head: Head) -> ValueSums:
    layout = head.task.layout
    sums: list[Array] | None = None
    crossing = SQUARE.row_vector(0.0)
    for strip in range(layout.strips):
        sums, crossing = _add_strip(consumer.afresh(), head, strip, sums, crossing)
    assert sums is not None
    return ValueSums(sums[: layout.readers], sums[layout.readers : -1], sums[-1], crossing)


def _add_strip(
    consumer: Consumer, head: Head, strip: int, sums: list[Array] | None, crossing: Array
) -> tuple[list[Array], Array]:
    task = head.task
    history = task.inputs.history
    pipeline = task.shared.values
    slot = intrinsics.uniform(pipeline.wait(head.step(strip)))
    pipeline.tiles.keep_first_rows(slot, task.tokens, first_panel=Part.WRITTEN)

    def part(which: Int) -> Ref:
        return pipeline.tiles.panel(slot, which)

    own_panels = [int(which) + consumer.number for which in (Part.STATE, Part.D_STATE)]
    state, d_state = map(part, own_panels)
    written = part(int(Part.WRITTEN))
    cotangents = [part(which) for which in range(Part.D_OUT, task.layout.parts)]
    place = task.entry, head.number, strip
    state_unit, d_state_unit = (record.unit(*place) for record in (history.states, task.inputs.d_states))
    written_unit = None if history.writes is None else history.writes.unit(*place)
    operands = [
        *(_Product(own, state, state_unit) for own in cotangents),
        *(_Product(own, written.at[consumer.own_writers].T, written_unit) for own in cotangents),
        _Product(written, d_state, _times(written_unit, d_state_unit)),
    ]

    def cross() -> list[Array]:
        left, right = (pipeline.tiles.read_square(slot, panel, transposed=True) for panel in own_panels)
        return [crossing + from_units(warp_products.row_dots([(left, right)]), _times(state_unit, d_state_unit))]

    starts = [] if sums is None else [in_units(own, x.unit) for own, x in zip(sums, operands, strict=True)]
    *made, crossing = products(*([(x.left, x.right)] for x in operands), starts=starts, meanwhile=cross)
    pipeline.release(head.step(strip))
    return [from_units(own, x.unit) for own, x in zip(made, operands, strict=True)], crossing


def _times(unit: Array | None, other: Array | None) -> Array | None:
    return other if unit is None else from_units(unit, other)
