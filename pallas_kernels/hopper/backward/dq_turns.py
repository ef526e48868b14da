"""Makes the blocks of the fast backward pass add to q's gradient in the order of their keys, so that its bits repeat.

Each tile of one head's queries has a mark, which is the end of the keys that have added to it. A block waits until that
is its own first key. So it waits only for blocks with lower numbers, which a GPU has started before it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.core import jax_private, sized
from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import LANES, SCALAR_LAYOUT, WARPS
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.tiled.backward.key_rows import KeyRows, Place

_WAIT = """{
    .reg .b32 mark; .reg .pred is_early;
    again: ld.relaxed.gpu.s32 mark, [$0]; setp.lt.s32 is_early, mark, $1; @is_early bra again;
}"""
# Additions and marks all take effect in the L2 cache, so once the additions are complete a fence would only cost time.
_HAND_ON = "cp.async.bulk.wait_group 0; red.relaxed.gpu.max.s32 [$0], $1;"


def empty_marks(problem: Attention, tokens: int) -> Array:
    return jnp.zeros(TileSchedule(problem.queries, tokens).tasks * problem.heads, jnp.int32)


class Turns(NamedTuple):
    """One block's producer waits here before it sends a step's additions, and hands the turn on after them."""

    marks: Ref
    rows: KeyRows

    def hand_on(self, step: Array) -> None:
        """Raises a step's mark once its additions are complete. The thread that has sent them does that."""
        rows = self.rows
        end_key = rows.work.first_token + rows.tiling.shape.keys
        self._on_mark(
            _HAND_ON, rows.locate(step), end_key, functools.partial(mgpu.single_thread, mgpu.ThreadSubset.WARPGROUP)
        )

    def wait(self, step: Array) -> None:
        """Waits for a step's turn. The last warp polls, while the first may still be in `hand_on` for the step before.

        The tiles of keys that a tile of queries sees are neighbours, so only the first of them has no wait.
        """
        rows = self.rows
        place = rows.locate(step)
        first_key = rows.work.first_token
        first, end = rows.request.seeing_tokens(first_key - rows.tiling.shape.keys, first_key)
        is_later = (first < end) & (place.token < end) & (place.token + rows.tiling.tokens > first)
        pl.when(is_later & (step < rows.steps))(lambda: self._on_mark(_WAIT, place, first_key, _in_last_warp))
        intrinsics.join_warps()

    def _on_mark(self, ptx: str, place: Place, key: Array, threads: Callable[[], Any]) -> None:
        if jax_private.interpreting():  # it runs one block at a time
            return
        rows = self.rows
        tokens = rows.tiling.tokens
        tile = TileSchedule(rows.problem.queries, tokens).first_task(rows.request.index) + divide(place.token, tokens)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR_LAYOUT, SCALAR_LAYOUT))
        def run(_: Any, marks: ir.Value, *scalars: Any) -> None:
            number, key = (x.registers.item() for x in scalars)
            mark = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(marks), [number], key.type)
            with threads():
                mgpu.utils.inline_ptx(ptx, mark, key, has_side_effects=True)

        run(sized.memory_of(self.marks), tile * rows.problem.heads + place.head, key)


def _in_last_warp() -> Any:
    thread = intrinsics.fresh_thread_in_warpgroup()
    return mgpu.when(arith.cmpi(arith.CmpIPredicate.uge, thread, mgpu.c((WARPS - 1) * LANES, thread.type)))
