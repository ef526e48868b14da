"""A consumer of `chunk_gradients`: its tiles, and how it exchanges sums with the other, if there is one."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import SQUARE, STRIP, Fragment, add_strips, strips_of
from pallas_kernels.device.machine import machine
from pallas_kernels.tiled.gated.gates import TOKEN_LANES
from pallas_kernels.tiled.gated_backward.layout import Gate, Partial
from pallas_kernels.tiled.gated_backward.tasks import Gradients, Head, Task
from pallas_kernels.tiled.linear.chunks import CHUNK, unit_for

HALF_SQUARE = Fragment(CHUNK, CHUNK // 2)
"""Of a square of tokens, which has the readers on its rows and the writers on its columns."""


class Side(NamedTuple):
    """The writers of one `HALF_SQUARE`."""

    number: Int
    is_last: bool = True  # among those of its consumer

    @property
    def first(self) -> Int:
        return self.number * HALF_SQUARE.columns

    @property
    def writers(self) -> Any:
        return pl.ds(self.first, HALF_SQUARE.columns)

    def where_ahead(self, compare: Callable[[Array, int], Array], values: Array) -> Array:
        """Keeps the entries for which `compare(reader, writer)` holds, and zeroes the rest."""
        strip = Fragment(CHUNK, STRIP)
        ahead = strip.per_row(warp_products.block_rows() - self.first) - strip.column_numbers()
        kept = [jnp.where(compare(ahead, i * STRIP), own, 0.0) for i, own in enumerate(strips_of(values))]
        return jnp.concatenate(kept, axis=1)


type Halves = list[list[Array]]
"""For each of a consumer's sides, a `HALF_SQUARE` for each reader."""


class KeyGradients(NamedTuple):
    """A consumer's columns of the gradients of q and k, summed over the heads so far. The norms count as constants."""

    q: Array
    k: Array


class Consumer(NamedTuple):
    task: Task
    number: Array
    gradients: Gradients
    key_slot: Array

    def afresh(self) -> "Consumer":
        """Makes ptxas compute the addresses that follow where they are used. Hoisted out of loops, they would spill."""
        return self._replace(number=intrinsics.uniform(self.number), key_slot=intrinsics.uniform(self.key_slot))

    @property
    def column(self) -> Array:
        """Its first key column."""
        return self.task.key_column(self.number)

    @property
    def sides(self) -> list[Side]:
        """A single consumer takes both in turn."""
        return [Side(self.number)] if self.task.layout.consumers == 2 else [Side(0, is_last=False), Side(1)]

    def weights(self) -> list[Ref]:
        """Returns each reader's weights, transposed. The index is traced, for the same reason as in `afresh`."""
        first = intrinsics.uniform(self.number) >> 1
        return [self.task.shared.weights.panel(first + reader, 0) for reader in range(self.task.layout.readers)]

    def queries(self, panel: Int | None = None) -> Ref:
        """Returns one of the task's panels of q, by default its own."""
        return self.task.shared.keys.tiles.panel(self.key_slot, self.number if panel is None else panel)

    def keys(self, panel: Int | None = None) -> Ref:
        return self.queries(self.task.layout.consumers + (self.number if panel is None else panel))

    def own_queries(self) -> Array:
        """Returns its panel of q in float32."""
        return self._widened(self.number)

    def own_keys(self) -> Array:
        return self._widened(self.task.layout.consumers + self.number)

    def query_norms(self) -> Any:
        """Returns, along the rows, the factors that normalise q, or 1."""
        return self._norms(0, SQUARE.row_layout, slice(None))

    def query_scales(self) -> Any:
        return self.query_norms() * self.task.inputs.problem.scale[0]

    def key_norms(self, layout: Any = SQUARE.row_layout, tokens: Any = slice(None)) -> Any:
        return self._norms(1, layout, tokens)

    def strengths(self, head: Head, layout: Any = SQUARE.row_layout, tokens: Any = slice(None)) -> Any:
        """Returns the factors on what the tokens write, which include their keys' norms, or 1."""
        if self.task.inputs.problem.rule.strength is None:
            return self.key_norms(layout, tokens)
        strengths = plgpu.load(head.gate(Gate.STRENGTH).at[tokens], layout=layout, optimized=False)
        return strengths * self.key_norms(layout, tokens)

    def open_exchange(self) -> None:
        """Waits until what was exchanged last has been read."""
        plgpu.barrier_wait(self.task.shared.barriers.parted)

    def meet(self) -> None:
        """Waits until all consumers have written their shares."""
        machine().publish()
        plgpu.barrier_arrive(self.task.shared.barriers.met)
        plgpu.barrier_wait(self.task.shared.barriers.met)

    def close_exchange(self) -> None:
        plgpu.barrier_arrive(self.task.shared.barriers.parted)

    def share(self, which: Partial, vector: Array) -> None:
        self.task.shared.partials[self.number, int(which)] = vector

    def total(self, which: Partial, layout: Any) -> Array:
        return functools.reduce(operator.add, self._shares(which, layout))

    def publish_weights(self, halves: Halves) -> Array | None:
        """Opens an exchange with its share of each reader's weights. Returns their unit if they are float16."""
        weights = self.task.shared.weights
        unit = None
        self.open_exchange()
        if weights.dtype == jnp.float16:
            largest = functools.reduce(jnp.maximum, (jnp.abs(half) for own in halves for half in own))
            self.share(Partial.LARGEST, largest.max(axis=1))
            self.meet()
            unit = unit_for(
                functools.reduce(jnp.maximum, self._shares(Partial.LARGEST, TOKEN_LANES.column_layout)).max()
            )
        tiles = self.weights()
        for side, own in zip(self.sides, halves, strict=True):
            for tile, half in zip(tiles, own, strict=True):
                machine().store_transposed(tile.at[side.writers], in_units(half, unit).astype(weights.dtype))
        return unit

    def store_panel(self, destination: Ref, rows: Array, head: Int, values: Array) -> None:
        """Stores its own key columns of a gradient."""
        index = SQUARE.per_row(rows), head, SQUARE.column_numbers() + self.column
        indexed.scatter(
            destination, index, values, SQUARE.layout, runs=destination.shape[-1] % SQUARE.run == 0, apart=2
        )

    def _norms(self, which: int, layout: Any, tokens: Any) -> Any:
        if not self.task.inputs.problem.normalize:
            return 1.0
        return plgpu.load(self.task.shared.norms.at[self.number, which, tokens], layout=layout, optimized=False)

    def _widened(self, panel: Array) -> Array:
        return intrinsics.widened(self.task.shared.keys.tiles.read_square(self.key_slot, panel), SQUARE)

    def _shares(self, which: Partial, layout: Any) -> list[Array]:
        partials = self.task.shared.partials
        return [
            plgpu.load(partials.at[i, int(which)], layout=layout, optimized=False)
            for i in range(self.task.layout.consumers)
        ]


def along_rows(vector: Ref) -> Array:
    return plgpu.load(vector, layout=SQUARE.row_layout, optimized=False)


def row_sums(tile: Array) -> Array:
    return add_strips(tile[:, :STRIP], tile[:, STRIP:]).sum(axis=1)


def in_units(values: Array, unit: Array | None) -> Array:
    return values if unit is None else values * (1 / unit)


def from_units(values: Array, unit: Array | None) -> Array:
    return values if unit is None else values * unit
