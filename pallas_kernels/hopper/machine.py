"""The `Machine` of compute capability 9.0: TMA copies the tiles, and `wgmma` multiplies them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import sized
from pallas_kernels.core.target import SHARED_BYTES, Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.device.launch import block_index
from pallas_kernels.device.machine import Card, Loads, Sums, Window, tracing_for
from pallas_kernels.hopper import key_copies
from pallas_kernels.problems.keys import Keys
from pallas_kernels.tiled.memory.tiles import Tiles


def running(target: Target) -> AbstractContextManager[None]:
    return tracing_for(Card(target, Hopper()))


@dataclass(frozen=True)
class Hopper:
    shared_bytes: int = SHARED_BYTES["9.0"]
    moves_registers: bool = True
    takes_bands = True

    def with_sums[Result](self, function: Callable[..., Result], *shapes: tuple[int, int]) -> Result:
        return pl.run_scoped(function, *(plgpu.ACC(shape, F32) for shape in shapes))

    def add_to[Tree](self, starts: Tree, function: Callable[[Any], None]) -> Tree:
        return pl.run_state(function)(jax.tree.map(plgpu.ACC.init, starts))

    def multiply(self, sums: Sums, left: Array | Ref, right: Ref) -> None:
        plgpu.wgmma(sums, left, right)

    def weigh_rows(self, sums: Sums, weights: Sequence[Array], tiles: Tiles, slot: Int) -> None:
        for own in weights:
            for band in range(tiles.rows // ROWS):
                plgpu.wgmma(sums, own[:, band * ROWS : (band + 1) * ROWS], tiles.band(slot, band))

    def ready(self, sums: Sums, pending: int) -> Array:
        return plgpu.wgmma_accumulator_load(sums, wait_n=pending)

    def store_transposed(self, rows: Ref, values: Array) -> None:
        rows.T[...] = values

    def publish(self) -> None:
        plgpu.commit_smem()

    def load(self, panel: Ref, source: Window, column: Int, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(_overhanging(source, column, panel), panel, barrier)

    def store(self, panel: Ref, destination: Window, column: Int) -> None:
        plgpu.copy_smem_to_gmem(panel, _overhanging(destination, column, panel), commit_group=False)

    def send(self) -> None:
        plgpu.commit_smem_to_gmem_group()

    def await_sent(self, pending: int = 0) -> None:
        plgpu.wait_smem_to_gmem(pending, wait_read_only=True)

    def keys_per_copy(self, keys: Keys) -> int:
        return key_copies.keys_per_copy(keys)

    def key_arrivals(self, keys: Keys, tiles: Tiles) -> int:
        return key_copies.tile_arrivals(keys, tiles)

    def key_loads(self, keys: Keys, request: Array, head: Array, first_key: Array, size: int) -> Loads:
        return key_copies.tile_loads(keys, request, head, first_key, size)


def _overhanging(window: Window, column: Int, panel: Ref) -> Ref:
    """A panel of a global array. Only a traced offset may cross the edge, where TMA reads zeros and writes none."""
    return sized.memory_of(window.array).at[window.place].at[:, pl.ds(block_index() * 0 + column, panel.shape[1])]
