"""Sums the gradients of q and k over the heads of v that share them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.device.launch import block_index
from pallas_kernels.tiled.gated_backward.consumer import Consumer, KeyGradients
from pallas_kernels.tiled.gated_backward.layout import ChunkLayout
from pallas_kernels.tiled.gated_backward.records import IN_STRIPS, in_strips
from pallas_kernels.tiled.gated_backward.tasks import Head

type AddHead = Callable[[Consumer, Head, KeyGradients | None], KeyGradients]
"""Returns a head's share, added to the totals if there are any."""


def parking_type(layout: ChunkLayout, blocks: int) -> jax.ShapeDtypeStruct | None:
    """The array in which totals wait is small enough to stay in L2. A thread reads only what it wrote."""
    if not layout.parks_totals:
        return None
    return jax.ShapeDtypeStruct((blocks * layout.consumers, len(KeyGradients._fields), *IN_STRIPS), F32)


def sum_heads(
    consumer: Consumer, add_head: AddHead, parking: Ref | None, finish: Callable[[KeyGradients], None]
) -> None:
    task = consumer.task
    heads = task.layout.heads
    if heads == 1:
        return finish(add_head(consumer, Head(task, 0), None))
    if parking is None:
        zeros = KeyGradients(SQUARE.full(0.0), SQUARE.full(0.0))
        return finish(lax.fori_loop(0, heads, lambda place, sums: add_head(consumer, Head(task, place), sums), zeros))

    @pl.loop(0, heads)
    def _(place: Array) -> None:
        own = add_head(consumer, Head(task, place), None)
        lot = block_index() * task.layout.consumers + consumer.afresh().number
        earlier = [
            indexed.gather(parking, (choose(place == 0, -1, lot), i, *in_strips()), SQUARE.layout, runs=True)
            for i in (0, 1)
        ]
        totals = KeyGradients(*map(jnp.add, own, earlier))

        @pl.when(place < heads - 1)
        def _() -> None:
            for i, total in enumerate(totals):
                indexed.scatter(parking, (lot, i, *in_strips()), total, SQUARE.layout, runs=True)

        pl.when(place == heads - 1)(lambda: finish(totals))

    return None
