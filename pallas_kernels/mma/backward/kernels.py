"""The kernels on `mma.sync` for the backward pass of softmax attention, and their block sizes."""

from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.mma.backward.dkv import key_gradients
from pallas_kernels.mma.backward.dq import query_gradient
from pallas_kernels.mma.backward.dq_sums import AtomicSums
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import Backward, Gradients
from pallas_kernels.tiled.backward import dispatch
from pallas_kernels.tiled.backward.key_tiling import KeyTiling, fits_one_warpgroup, panels_of
from pallas_kernels.tiled.memory.tiles import room_for_tiles, tile_bytes


def attention_gradients(target: Target, backward: Backward) -> Gradients:
    kernels = dispatch.Kernels(_key_tiling, _query_sums, key_gradients, query_gradient)
    return dispatch.attention_gradients(target, backward, kernels)


def _key_tiling(problem: Attention, with_sums: bool) -> KeyTiling:
    """Two warpgroups halve the additions to q's gradient. Without those, two blocks keep the tensor cores busier."""

    def size(tiling: KeyTiling) -> int:
        rows = tiling.warpgroups * ROWS + tiling.stages * tiling.tokens
        tiles = sum(tile_bytes(rows, dim, problem.q.dtype.itemsize) for dim in problem.keys.dims)
        return tiles + with_sums * tiling.warpgroups * tile_bytes(ROWS, tiling.tokens)

    pairs = [KeyTiling(2, ROWS, stages) for stages in (2, 1)] if with_sums and panels_of(problem)[0] == 2 else []
    alone = [KeyTiling(1, ROWS, stages) for stages in (2, 1)]
    beside_another = [tiling for tiling in alone if 2 * size(tiling) <= room_for_tiles()]
    fitting = (tiling for tiling in (*pairs, *beside_another, *alone) if size(tiling) <= room_for_tiles())
    return next(fitting, KeyTiling(1, ROWS // 2, 1))


def _query_sums(backward: Backward) -> AtomicSums | None:
    """A step's share of q's gradient must be squares of 64, from a 16-bit operand, in a single launch."""
    problem = backward.problem
    if backward.deterministic:
        return None
    return AtomicSums.of(problem) if fits_one_warpgroup(problem) and problem.q.dtype.itemsize == 2 else None
