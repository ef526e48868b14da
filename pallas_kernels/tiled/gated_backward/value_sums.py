"""The products of one head's chunk that sum over the value columns. They are the same for any kind of decay.

    reads     [64, dim] = cotangent @ state.T        for each reader: d_out for q, and d_v for the delta rule's k
    pairs      [64, 64] = cotangent @ written.T      likewise
    writes    [64, dim] = written @ d_state.T
    crossing      [dim] = sum(state * d_state)

`d_state` is the gradient of the state after the chunk. A consumer takes its share of each one's columns.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array

from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics, warp_products
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.tiled.gated.run import Pairs, products
from pallas_kernels.tiled.gated_backward.consumer import Consumer, Halves, Side, from_units, in_units
from pallas_kernels.tiled.gated_backward.layout import Part
from pallas_kernels.tiled.gated_backward.records import Record
from pallas_kernels.tiled.gated_backward.tasks import Head


class ValueSums(NamedTuple):
    reads: list[Array]
    pairs: Halves  # empty if the strips are held, for `held_pairs`
    writes: Array
    crossing: Array  # along a square's rows


class _Product(NamedTuple):
    left: Ref
    right: Ref
    unit: Array | None


def value_sums(consumer: Consumer, head: Head, after_first_strip: Callable[[], None] = lambda: None) -> ValueSums:
    layout = head.task.layout
    sums, crossing = _add_strip(consumer.afresh(), head, 0, [], SQUARE.row_vector(0.0))
    after_first_strip()
    for strip in range(1, layout.strips):
        sums, crossing = _add_strip(consumer.afresh(), head, strip, sums, crossing)
    pairs = [list(own) for own in itertools.batched(sums[layout.readers + 1 :], layout.readers)]
    return ValueSums(sums[: layout.readers], pairs, sums[layout.readers], crossing)


def held_pairs(head: Head, side: Side, others: Sequence[Pairs]) -> tuple[list[Array], list[Array]]:
    """Returns one side's pairs of strips that are held. The `others` are taken at the same time."""
    task = head.task
    pipeline = task.shared.values
    strips = range(task.layout.strips)
    by_strip = [_pairs(head, side, strip, intrinsics.uniform(pipeline.slot(head.step(strip)))) for strip in strips]
    by_reader = list(zip(*by_strip, strict=True))
    if by_strip[0][0].unit is None:
        made = products(*others, *([(x.left, x.right) for x in own] for own in by_reader))
        pairs = list(made[len(others) :])
    else:
        made = products(*others)
        pairs = functools.reduce(_add_products, by_strip, [])
    return pairs, list(made[: len(others)])


def release_strips(head: Head) -> None:
    for strip in range(head.task.layout.strips):
        head.task.shared.values.release(head.step(strip))


def _add_strip(
    consumer: Consumer, head: Head, strip: int, sums: list[Array], crossing: Array
) -> tuple[list[Array], Array]:
    task = head.task
    pipeline = task.shared.values
    slot = intrinsics.uniform(pipeline.wait(head.step(strip)))
    pipeline.tiles.keep_first_rows(slot, task.tokens, first_panel=task.layout.panel_of(Part.WRITTEN))
    part = functools.partial(pipeline.tiles.panel, slot)
    own_panels = [task.layout.panel_of(which) + consumer.number for which in (Part.STATE, Part.D_STATE)]
    state, d_state = map(part, own_panels)
    records = task.inputs.history.states, task.inputs.d_states, task.inputs.history.writes
    state_unit, d_state_unit, written_unit = (_unit(record, head, strip) for record in records)

    # Products from shared memory take all of its bandwidth, so these loads would not run beside them.
    left, right = (pipeline.tiles.read_square(slot, panel, transposed=True) for panel in own_panels)
    crossing += from_units(warp_products.row_dots([(left, right)]), _times(state_unit, d_state_unit))

    operands = [_Product(part(which), state, state_unit) for which in task.layout.cotangents]
    operands.append(_Product(part(task.layout.panel_of(Part.WRITTEN)), d_state, _times(written_unit, d_state_unit)))
    if task.layout.holds_strips:
        return _add_products(sums, operands), crossing
    operands += [product for side in consumer.sides for product in _pairs(head, side, strip, slot)]
    sums = _add_products(sums, operands)
    if not task.layout.lends_stage or strip < task.layout.strips - 1:
        pipeline.release(head.step(strip))
    return sums, crossing


def _pairs(head: Head, side: Side, strip: int, slot: Array) -> list[_Product]:
    task = head.task
    part = functools.partial(task.shared.values.tiles.panel, slot)
    written = part(task.layout.panel_of(Part.WRITTEN)).at[side.writers].T
    unit = _unit(task.inputs.history.writes, head, strip)
    return [_Product(part(which), written, unit) for which in task.layout.cotangents]


def _add_products(sums: list[Array], operands: list[_Product]) -> list[Array]:
    """Without `sums`, they start from zero."""
    starts = [in_units(own, x.unit) for own, x in zip(sums, operands, strict=False)]
    made = products(*([(x.left, x.right)] for x in operands), starts=starts)
    return [from_units(own, x.unit) for own, x in zip(made, operands, strict=True)]


def _unit(record: Record | None, head: Head, strip: int) -> Array | None:
    return None if record is None else record.unit(head.task.entry, head.number, strip)


def _times(unit: Array | None, other: Array | None) -> Array | None:
    return other if unit is None else from_units(unit, other)
