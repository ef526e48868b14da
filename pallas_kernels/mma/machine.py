"""The `Machine` of every GPU from Ampere on: `cp.async` fills the tiles, and `mma.sync` multiplies them.

Only loads are asynchronous here. A product or a store is done when it has been started.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core import jax_private
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.machine import Card, Loads, Window, tracing_for
from pallas_kernels.hopper.machine import Hopper
from pallas_kernels.mma.products import Matrix, add_products
from pallas_kernels.problems.keys import Keys
from pallas_kernels.tiled.memory import copies, swizzled
from pallas_kernels.tiled.memory.copies import Panels, Rows
from pallas_kernels.tiled.memory.key_copy import KeyCopy
from pallas_kernels.tiled.memory.tiles import Tiles


def running(target: Target) -> AbstractContextManager[None]:
    """The interpreter knows Hopper's instructions alone, so it runs those, within the limits of the card."""
    if jax_private.interpreting():
        return tracing_for(Card(target, Hopper(target.shared_bytes, moves_registers=False)))
    return tracing_for(Card(target, Mma(target.shared_bytes)))


@dataclass
class _Sums:
    """They change while the kernel is traced, so a product may not be added within a branch or a loop of its own."""

    shape: tuple[int, ...]
    value: Array | None = None

    def __getitem__(self, _: EllipsisType) -> Array:
        return Fragment(*self.shape).full(0.0) if self.value is None else self.value

    def __setitem__(self, _: EllipsisType, value: Array) -> None:
        self.value = value


@dataclass(frozen=True)
class Mma:
    shared_bytes: int
    moves_registers = False
    takes_bands = False

    def with_sums[Result](self, function: Callable[..., Result], *shapes: tuple[int, int]) -> Result:
        return function(*map(_Sums, shapes))

    def add_to[Tree](self, starts: Tree, function: Callable[[Any], None]) -> Tree:
        sums = jax.tree.map(lambda start: _Sums(start.shape, start), starts)
        function(sums)
        return jax.tree.map(lambda own: own[...], sums)

    def multiply(self, sums: _Sums, left: Array | Ref, right: Ref) -> None:
        operand = left if isinstance(left, Array) else Matrix.of(left)
        (sums.value,) = add_products([sums.value], [operand], Matrix.of(right))

    def weigh_rows(self, sums: _Sums, weights: Sequence[Array], tiles: Tiles, slot: Int) -> None:
        (sums.value,) = add_products([sums.value], weights, Matrix.tile(tiles, slot))

    def ready(self, sums: _Sums, pending: int) -> Array:
        return sums[...]

    def store_transposed(self, rows: Ref, values: Array) -> None:
        swizzled.store_transposed(rows, values)

    def publish(self) -> None:
        intrinsics.join_warps()

    def load(self, panel: Ref, source: Window, column: Int, barrier: Ref) -> None:
        copies.fetch(Panels([panel]), _rows_of(source), column)
        copies.arrive_when_copied(barrier)

    def store(self, panel: Ref, destination: Window, column: Int) -> None:
        copies.store(Panels([panel]), _rows_of(destination), column)

    def send(self) -> None:
        pass

    def await_sent(self, pending: int = 0) -> None:
        intrinsics.join_warps()

    def keys_per_copy(self, keys: Keys) -> int:
        return ROWS

    def key_arrivals(self, keys: Keys, tiles: Tiles) -> int:
        return 1

    def key_loads(self, keys: Keys, request: Array, head: Array, first_key: Array, size: int) -> Loads:
        return KeyCopy.of(keys, request, head, first_key, size, (0, keys.capacity)).loads()


def _rows_of(window: Window) -> Rows:
    (axis,) = (i for i, entry in enumerate(window.place) if isinstance(entry, pl.Slice))
    origin = [entry.start if i == axis else entry for i, entry in enumerate(window.place)]
    return Rows.run(window.array, origin, axis, copies.row_numbers(window.rows), (0, window.rows))
