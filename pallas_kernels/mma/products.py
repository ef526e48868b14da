"""Products on the tensor cores with `mma.sync`, whose operands `ldmatrix` brings from shared memory.

Each warp takes 16 of the 64 rows, and reads all of the right operand. So shared memory is the limit, and left operands
that are multiplied together share each of those loads. A result has the layout that `wgmma` gives it. float32 operands
are rounded to TF32.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.fragments import LANES, ROWS, STRIP, WARP_ROWS, Fragment
from pallas_kernels.device.intrinsics import as_fragment, fresh_thread_in_warpgroup, runs_of
from pallas_kernels.device.mosaic_private import without_transpose
from pallas_kernels.device.packed_words import mma, run_ptx, split_by, times
from pallas_kernels.tiled.memory.tiles import Tiles

_CHUNK = 16  # bytes in a row of what `ldmatrix` loads
_DEPTH = 32  # bytes of the terms that one `mma.sync` sums
_LINE = 128  # bytes in a row of a panel
_NARROW_LINE = 32  # the same for a square that is cut into blocks of 16 columns
_PRODUCT = plgpu.Layout.WGMMA

type Words = list[ir.Value]


class Matrix(NamedTuple):
    """An operand in shared memory: panels side by side, each `pitch` bytes after the one before."""

    panels: Sequence[Ref]
    pitch: int = 0
    is_transposed: bool = False

    @classmethod
    def of(cls, panel: Ref) -> "Matrix":
        """Takes a panel, some of its rows, or the transpose of either."""
        stored, is_transposed = without_transpose(panel)
        return cls([stored], 0, is_transposed)

    @classmethod
    def tile(cls, tiles: Tiles, slot: Int, first_panel: Int = 0, panels: int | None = None) -> "Matrix":
        own = [tiles.panel(slot, first_panel + i) for i in range(panels or tiles.panels)]
        return cls(own, tiles.rows * _LINE)

    @property
    def T(self) -> "Matrix":
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def dtype(self) -> Any:
        return self.panels[0].dtype

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.panels[0].shape
        columns *= len(self.panels)
        return (columns, rows) if self.is_transposed else (rows, columns)

    @property
    def line(self) -> int:
        """The bytes over which a row is swizzled."""
        return _NARROW_LINE if self.panels[0].shape[1] * self.dtype.itemsize % _LINE else _LINE


type Left = Array | Matrix


def products(lefts: Sequence[Left], right: Matrix) -> list[Array]:
    """Returns left @ right for each left operand. Its columns past the rows of `right` are left out."""
    return add_products([None] * len(lefts), lefts, right)


def add_products(totals: Sequence[Array | None], lefts: Sequence[Left], right: Matrix) -> list[Array]:
    """Adds each of those products to its own total, or all of them to a single one. None stands for zeros."""
    depth, columns = right.shape
    tile = Fragment(ROWS, columns)
    owners = [0] * len(lefts) if len(totals) == 1 else range(len(lefts))
    if jax_private.interpreting():
        sums = [jnp.zeros(tile.shape, F32) if total is None else total for total in totals]
        for owner, left in zip(owners, lefts, strict=True):
            sums[owner] += _values(left)[:, :depth] @ _values(right)
        return sums

    operands = [right, *lefts, *(total for total in totals if total is not None)]
    result = plgpu.ShapeDtypeStruct(tile.shape, jnp.dtype(F32), _PRODUCT)

    @plgpu.inline_mgpu(arg_types=tuple(map(_type_of, operands)), return_type=[result] * len(totals))
    def multiply(_: Any, memory: ir.Value, *given: Any) -> list[Any]:
        starts = iter(given[len(lefts) :])
        sums = [_by_strip(None if total is None else next(starts), columns) for total in totals]
        loaders = list(map(_left_loader, lefts, given))
        stored = _Stored(right, memory)
        for first in range(0, depth, _DEPTH // right.dtype.itemsize):
            left_words = [load(first) for load in loaders]
            for column in range(0, columns, 2 * STRIP):
                for strip, words in enumerate(itertools.batched(stored.right(first, column), 2), column // STRIP):
                    for owner, own in zip(owners, left_words, strict=True):
                        sums[owner][strip] = mma(sums[owner][strip], own, words, right.dtype)
        return [as_fragment([half for four in own for half in (four[:2], four[2:])], tile) for own in sums]

    return multiply(*(x.panels[0] if isinstance(x, Matrix) else plgpu.layout_cast(x, _PRODUCT) for x in operands))


def _values(operand: Left) -> Array:
    if not isinstance(operand, Matrix):
        return operand.astype(F32)
    stored = jnp.concatenate([panel[...] for panel in operand.panels], axis=1).astype(F32)
    return stored.T if operand.is_transposed else stored


def _type_of(operand: Left) -> Any:
    if not isinstance(operand, Matrix):
        return _PRODUCT
    tiling = plgpu.TilingTransform((8, operand.line // operand.dtype.itemsize))  # type: ignore[abstract]
    return plgpu.RefType((tiling, plgpu.SwizzleTransform(operand.line)))  # type: ignore[abstract]


def _by_strip(total: Any, columns: int) -> list[Words]:
    """Returns a thread's four sums in each strip: two of its upper row, and two of its lower."""
    if total is None:
        return [[mgpu.c(0.0, ir.F32Type.get())] * 4 for _ in range(0, columns, STRIP)]
    return [upper + lower for upper, lower in itertools.batched(runs_of(total), 2)]


def _left_loader(left: Left, given: Any) -> Callable[[int], Words]:
    """Returns a function from a first column to the operand of one instruction."""
    if isinstance(left, Matrix):
        return _Stored(left, given).left
    word = ir.IntegerType.get_signless(32)
    if left.dtype == F32:  # a strip's even columns count as its first four, here and in `_Stored._floats`
        strips = _by_strip(given, left.shape[1])
        return lambda column: [_to_tf32(arith.bitcast(word, strips[column // STRIP][i])) for i in (0, 2, 1, 3)]
    words = [llvm.bitcast(word, pair) for pair in given.registers.flat]
    return lambda column: words[column // 4 : column // 4 + 4]


def _to_tf32(word: ir.Value) -> ir.Value:
    """The tensor cores would cut the last bits off, which shrinks every product."""
    return run_ptx("{ .reg .f32 x; mov.b32 x, $1; cvt.rna.tf32.f32 $0, x; }", [word.type], [word], "=r,r")[0]


class _Stored:
    """One thread's loads from a matrix. All that is known at compile time goes into an instruction's offset."""

    def __init__(self, matrix: Matrix, memory: ir.Value) -> None:
        self.matrix = matrix
        self.itemsize = matrix.dtype.itemsize
        self.warp, self.lane = split_by(fresh_thread_in_warpgroup(), LANES)
        self.start = llvm.ptrtoint(self.lane.type, mgpu.utils.memref_ptr(memory))
        down, across, *_ = ir.MemRefType(memory.type).get_strides_and_offset()[0]
        self.down = down * self.itemsize  # from 8 rows to the next
        self.across = matrix.pitch or across * self.itemsize  # from one line of a row to the next

    def left(self, first: int) -> Words:
        """Loads the warp's 16 rows, from that column on."""
        late, own = split_by(self.lane, 16)
        if not self.matrix.is_transposed:
            return self._squares(arith.addi(times(self.warp, WARP_ROWS), own), late, 0, first)
        assert self.itemsize == 2 and self.matrix.line == _LINE
        lower, row = split_by(own, 8)
        return self._squares(
            arith.addi(row, times(late, 8)), arith.addi(times(self.warp, 2), lower), first, 0, ".trans"
        )

    def right(self, first: int, column: int) -> Words:
        """Loads the operands of two instructions: two strips from that column on, and from row `first` on."""
        second, own = split_by(self.lane, 16)
        if self.matrix.is_transposed:
            late, row = split_by(own, 8)
            return self._squares(arith.addi(row, times(second, 8)), late, column, first)
        if self.itemsize == 4:
            return self._floats(first, column) + self._floats(first, column + STRIP)
        return self._squares(own, second, first, column, ".trans")

    def _squares(self, own_row: ir.Value, own_chunk: ir.Value, row: int, column: int, form: str = "") -> Words:
        """Each lane names one row of the four squares, as it is stored."""
        address, offset = self._find(own_row, times(own_chunk, _CHUNK), row, column)
        ptx = f"ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {{$0, $1, $2, $3}}, [$4 + {offset}];"
        words = run_ptx(ptx, [address.type] * 4, [address], "=r,=r,=r,=r,r,~{memory}")
        return list(map(_to_tf32, words)) if self.itemsize == 4 else words

    def _floats(self, row: int, column: int) -> Words:
        """`ldmatrix` cannot transpose 32-bit values. The swizzle puts these loads into different banks."""
        own_column, pair = split_by(self.lane, 4)
        words = []
        for parity in range(2):
            own_row = arith.addi(times(pair, 2), mgpu.c(parity, pair.type))
            address, offset = self._find(own_row, times(own_column, 4), row, column)
            words += run_ptx(f"ld.shared.b32 $0, [$1 + {offset}];", [address.type], [address], "=r,r,~{memory}")
        return list(map(_to_tf32, words))

    def _find(self, own_row: ir.Value, own_bytes: ir.Value, row: int, column: int) -> tuple[ir.Value, int]:
        """Returns an address and its offset. `row` is a multiple of 8, and `column` shares no bit with `own_bytes`."""
        line = self.matrix.line
        lines, within = divmod(column * self.itemsize, line)
        eights, own_row = split_by(own_row, 8)
        turn = times(split_by(own_row, _LINE // line)[0], _CHUNK)
        own = arith.addi(arith.addi(times(eights, self.down), times(own_row, line)), arith.xori(own_bytes, turn))
        return arith.addi(
            self.start, arith.xori(own, mgpu.c(within, own.type))
        ), row // 8 * self.down + lines * self.across
