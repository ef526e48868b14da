"""Lets a warpgroup pass a float32 tile to another through shared memory, and two add up their shares of one.

The same thread of each holds the same elements. So a share is stored thread by thread, in pieces of 16 bytes, and all
of a thread's pieces are at constant distances from one address. A swizzled tile would keep eight in registers.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device.fragments import LANES, WARPS, Fragment
from pallas_kernels.device.intrinsics import as_fragment, fresh_thread_in_warpgroup, runs_of
from pallas_kernels.device.packed_words import run_ptx, times
from pallas_kernels.tiled.memory.copies import run_for_effect, shared_address

_PIECE = 4  # numbers
_PIECE_BYTES = 4 * _PIECE
_PITCH = WARPS * LANES * _PIECE_BYTES  # from one of a thread's pieces to the next


def summed(share: Array, me: Array, scratch: Ref, join: Callable[[], None]) -> Array:
    """Gives both warpgroups the same bits. `scratch` has a tile for each, and is free again after the next barrier."""
    store(scratch.at[me], share)
    join()
    return share + load(scratch.at[1 - me])


def store(ref: Ref, share: Array) -> None:
    if jax_private.interpreting():
        return ref.set(share)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA))
    def run(_: Any, memory: ir.Value, share: Any) -> None:
        address = _own_address(memory)
        for i, piece in enumerate(itertools.batched(itertools.chain(*runs_of(share)), _PIECE)):
            ptx = f"st.shared.v4.f32 [$0 + {i * _PITCH}], {{$1, $2, $3, $4}};"
            run_for_effect(ptx, [address, *piece], "r,f,f,f,f")

    run(ref, share)


def load(ref: Ref) -> Array:
    """Returns the tile that `store` has put there."""
    if jax_private.interpreting():
        return ref[...]
    tile = Fragment(*ref.shape)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(),), return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.dtype(F32), tile.layout)
    )
    def run(_: Any, memory: ir.Value) -> Any:
        address = _own_address(memory)
        numbers = []
        for offset in range(0, 4 * tile.rows * tile.columns, _PITCH):
            ptx = f"ld.shared.v4.f32 {{$0, $1, $2, $3}}, [$4 + {offset}];"
            numbers += run_ptx(ptx, [ir.F32Type.get()] * _PIECE, [address], "=f,=f,=f,=f,r,~{memory}")
        return as_fragment(list(map(list, itertools.batched(numbers, tile.run))), tile)

    return run(ref)


def _own_address(memory: ir.Value) -> ir.Value:
    return arith.addi(shared_address(memory), times(fresh_thread_in_warpgroup(), _PIECE_BYTES))
