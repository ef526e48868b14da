"""Copies rows between global and shared memory, 16 bytes to a thread. `cp.async` brings them in, past the registers.

Eight threads take one row of a panel, so a warpgroup's instruction takes 16 rows. Each row has an index of its own.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.core import jax_private, sized
from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.core.views import Strided
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, PANEL, SCALAR_LAYOUT, WARPS, Fragment
from pallas_kernels.device.mosaic_private import barrier_address
from pallas_kernels.device.packed_words import run_ptx, split_by, times
from pallas_kernels.tiled.memory.tiles import Tiles

_CHUNK = 16  # bytes
_PER_ROW = 8  # threads
_AT_ONCE = WARPS * LANES // _PER_ROW  # rows


def copy_layout(rows: int) -> Any:
    """Returns the layout of a vector with an entry for each row of a copy."""
    return Fragment.streaming(PANEL, rows=rows).row_layout


def row_numbers(rows: int, first: Int = 0) -> Array:
    """Counts the rows of a copy from `first`. LLVM sees constant distances here, and so keeps one address for all."""
    if jax_private.interpreting():
        return first + jnp.arange(rows)
    layout = copy_layout(rows)

    @plgpu.inline_mgpu(
        arg_types=(SCALAR_LAYOUT,), return_type=plgpu.ShapeDtypeStruct((rows,), jnp.dtype(jnp.int32), layout)
    )
    def count(_: Any, first: Any) -> Any:
        own = _opaque(arith.addi(first.registers.item(), split_by(intrinsics.fresh_thread_in_warpgroup(), _PER_ROW)[0]))
        numbers = mgpu.FragmentedArray.splat(own, (rows,), layout.to_mgpu(), is_signed=True)
        for i, register in enumerate(list(numbers.registers.flat)):
            numbers.registers.flat[i] = vector.broadcast(register.type, arith.addi(own, _int(i * _AT_ONCE)))
        return numbers

    return count(jnp.asarray(first, jnp.int32))


class Rows(NamedTuple):
    """array[*place] for each row that is `live`. Those are in range. The others read as zeros, and are not written."""

    array: Ref
    place: Sequence[Int]
    live: Array

    @classmethod
    def at(cls, array: Ref, place: Sequence[Int], live: Array) -> "Rows":
        """Takes any rows. One out of range is not live."""
        if isinstance(array, Strided):
            return cls.at(array.base, array.locate([*place, 0])[:-1], live)
        return cls(array, place, live & _are_inside(place, array.shape))

    @classmethod
    def numbered(cls, pages: Ref, number: Int, live: Array) -> "Rows":
        """Takes rows by their number through all pages, which spares most of the arithmetic. Live ones must exist."""
        if isinstance(pages, Strided) or jax_private.interpreting():
            return cls.at(pages, split(jnp.maximum(number, 0), pages.shape[1]), live)
        return cls(pages, (0, number), live)

    @classmethod
    def run(cls, array: Ref, origin: Sequence[Int], axis: int, steps: Array, bounds: tuple[Int, Int]) -> "Rows":
        """Takes the rows that are `steps` along an axis from the origin. Those within the bounds are live."""
        if isinstance(array, Strided):
            return cls.run(array.base, *array.run_from(origin, axis), steps, bounds)
        first, end = bounds
        start = origin[axis]
        first = jnp.maximum(first, -start)
        end = jnp.minimum(end, array.shape[axis] - start)
        end = jnp.where(_are_inside([*origin[:axis], 0, *origin[axis + 1 :]], array.shape), end, first)
        return cls(array, [*origin[:axis], start + steps, *origin[axis + 1 :]], (steps >= first) & (steps < end))


def _are_inside(place: Sequence[Int], shape: Sequence[int]) -> Any:
    return functools.reduce(operator.and_, ((i >= 0) & (i < size) for i, size in zip(place, shape, strict=False)))


class Panels(NamedTuple):
    """Some rows of panels that lie side by side, each `pitch` bytes after the one before."""

    refs: Sequence[Ref]
    pitch: int = 0

    @classmethod
    def of(cls, tiles: Tiles, slot: Int, rows: int, first_row: Int = 0, panels: range | None = None) -> "Panels":
        """`first_row` is a multiple of 16."""
        refs = [tiles.untiled(slot, first_row, rows, panel) for panel in panels or range(tiles.panels)]
        return cls(refs, tiles.rows * tiles.columns * refs[0].dtype.itemsize)


def fetch(panels: Panels, source: Rows, column: Int = 0) -> None:
    """Starts to copy the rows, from that column on. Columns past the last become zeros."""
    if jax_private.interpreting():
        for i, panel in enumerate(panels.refs):
            panel[...] = indexed.gather(source.array, _elements(source, panel, column, i), None).astype(panel.dtype)
        return

    def copy(shared: str, far: str, operands: list[ir.Value]) -> None:
        instruction = f"cp.async.cg.shared.global.L2::128B {shared}, {far}, {_CHUNK}, skip;"
        run_for_effect(f"{{ .reg .pred skip; not.pred skip, $2; {instruction} }}", operands, "r,l,b")

    _for_each_chunk(panels, source, column, indexed.READ_ONLY, copy)


def store(panels: Panels, destination: Rows, column: Int = 0) -> None:
    """Does the opposite copy, through registers. A barrier comes between it and the writes to the panels."""
    if jax_private.interpreting():
        for i, panel in enumerate(panels.refs):
            indexed.scatter(destination.array, _elements(destination, panel, column, i), panel[...], None)
        return

    def copy(shared: str, far: str, operands: list[ir.Value]) -> None:
        load = f"ld.shared.v4.b32 {{a, b, c, d}}, {shared};"
        run_for_effect(
            f"{{ .reg .b32 a, b, c, d; {load} @$2 st.global.v4.b32 {far}, {{a, b, c, d}}; }}", operands, "r,l,b"
        )

    _for_each_chunk(panels, destination, column, plgpu.RefType(), copy)


def fetch_vectors(destination: Ref, source: Ref, plane: Array, column: Array) -> None:
    """Starts to copy a few float32 rows of source[plane], from a column at a multiple of 16 bytes. All are in range."""
    rows, columns = destination.shape
    if jax_private.interpreting():
        destination[...] = source[plane, :, pl.ds(column, columns)]
        return
    per_row = columns * 4 // _CHUNK
    assert rows * per_row <= WARPS * LANES

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), indexed.READ_ONLY, SCALAR_LAYOUT, SCALAR_LAYOUT))
    def copy(_: Any, destination: ir.Value, memory: ir.Value, plane: Any, column: Any) -> None:
        thread = intrinsics.fresh_thread_in_warpgroup()
        row, chunk = split_by(thread, per_row)
        index = plane.registers.item(), row, arith.addi(column.registers.item(), times(chunk, _CHUNK // 4))
        far = global_address(memory, source, index)
        shared = arith.addi(shared_address(destination), times(thread, _CHUNK))
        has_chunk = arith.cmpi(arith.CmpIPredicate.ult, thread, _int(rows * per_row))
        run_for_effect(f"@$2 cp.async.cg.shared.global [$0], [$1], {_CHUNK};", [shared, far, has_chunk], "r,l,b")

    copy(destination, sized.memory_of(source), plane, column)


def await_copies(barrier: Ref | None = None) -> None:
    """Waits for all of a block's copies. It also tells each warp that the others have done their earlier reads.

    A block of several warpgroups passes the barrier for `intrinsics.join_warpgroups`.
    """
    if not jax_private.interpreting():
        plgpu.inline_mgpu()(lambda _: run_for_effect("cp.async.wait_all;"))()
    join_block(barrier)


def join_block(barrier: Ref | None = None) -> None:
    if barrier is not None or not jax_private.interpreting():
        intrinsics.join_warpgroups(barrier)


def arrive_when_copied(barrier: Ref) -> None:
    """Makes the warpgroup arrive once, as soon as the copies that it has started have landed."""
    if jax_private.interpreting():
        plgpu.barrier_arrive(barrier)
        return

    @plgpu.inline_mgpu(arg_types=(SCALAR_LAYOUT,))
    def arrive(_: Any, address: Any) -> None:
        run_for_effect("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [address.registers.item()], "r")

    arrive(barrier_address(barrier))


def _elements(rows: Rows, panel: Ref, column: Int, number: int) -> list[Array]:
    first, *others = (jnp.broadcast_to(i, rows.live.shape)[:, None] for i in rows.place)
    columns = jnp.arange(panel.shape[1]) + column + number * panel.shape[1]
    return [jnp.where(rows.live[:, None], first, -1), *others, columns]


def _for_each_chunk(
    panels: Panels, rows: Rows, column: Int, access: Any, copy: Callable[[str, str, list[ir.Value]], None]
) -> None:
    """Calls `copy` with the text of both addresses, and their operands: the two bases, and whether the chunk exists.

    Rows are found from a thread's first, so that evenly spaced ones share one 64-bit address.
    """
    count, width = panels.refs[0].shape
    itemsize = rows.array.dtype.itemsize
    line = width * itemsize
    layout = copy_layout(count)
    swizzle = plgpu.SwizzleTransform(line)  # type: ignore[abstract]
    vectors = rows.live, *(jnp.broadcast_to(jnp.asarray(i, jnp.int32), (count,)) for i in rows.place)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((swizzle,)), access, SCALAR_LAYOUT, *[layout] * len(vectors)))
    def run(_: Any, panel: ir.Value, array: ir.Value, column: Any, *vectors: Any) -> None:
        i64 = ir.IntegerType.get_signless(64)
        *strides, _one = sized.strides(rows.array.shape)
        own_row, chunk = split_by(intrinsics.fresh_thread_in_warpgroup(), _PER_ROW)
        own_column = arith.addi(column.registers.item(), times(chunk, _CHUNK // itemsize))
        turn = split_by(split_by(own_row, 8)[1], _PER_ROW * _CHUNK // line)[0]
        near = arith.addi(times(own_row, line), times(arith.xori(chunk, turn), _CHUNK))
        near = arith.addi(shared_address(panel), near)
        by_row = list(zip(*([run[0] for run in intrinsics.runs_of(x)] for x in vectors), strict=True))
        _live, *first = by_row[0]

        def advanced(address: ir.Value, steps: Sequence[ir.Value]) -> ir.Value:
            terms = (times(arith.extsi(i64, step), itemsize * n) for step, n in zip(steps, strides, strict=True))
            return functools.reduce(arith.addi, terms, address)

        def copy_all() -> None:
            offset = advanced(times(arith.extui(i64, own_column), itemsize), first)
            base = arith.addi(global_address(array, rows.array), _opaque(offset))
            for i, (live, *place) in enumerate(by_row):
                far = advanced(base, list(map(arith.subi, place, first)))
                for number in range(len(panels.refs)):
                    left = _int(rows.array.shape[-1] - number * width)
                    exists = arith.andi(live, arith.cmpi(arith.CmpIPredicate.slt, own_column, left))
                    shared = f"[$0 + {number * panels.pitch + i * _AT_ONCE * line}]"
                    copy(shared, f"[$1 + {number * line}]", [near, far, exists])

        if line == _PER_ROW * _CHUNK:
            copy_all()
            return
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, chunk, _int(line // _CHUNK))):
            copy_all()

    array = sized.memory_of(rows.array)
    run(panels.refs[0], array, jnp.asarray(column, jnp.int32), *(plgpu.layout_cast(x, layout) for x in vectors))


def shared_address(memory: ir.Value) -> ir.Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memory))


def global_address(memory: ir.Value, ref: Ref, index: Sequence[ir.Value] = ()) -> ir.Value:
    """Returns the address of ref[*index], given the ref's memory. Axes past the index are at 0."""
    i64 = ir.IntegerType.get_signless(64)
    pointer = llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(memory))
    steps = zip(index, sized.strides(ref.shape), strict=False)
    offsets = (times(arith.extsi(i64, i), ref.dtype.itemsize * stride) for i, stride in steps)
    return functools.reduce(arith.addi, offsets, llvm.ptrtoint(i64, pointer))


def run_for_effect(ptx: str, operands: Sequence[ir.Value] = (), constraints: str = "") -> None:
    constraints = ",".join(filter(None, [constraints, "~{memory}"]))
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, constraints, has_side_effects=True)


def _opaque(value: ir.Value) -> ir.Value:
    """Keeps LLVM from regrouping a sum across this value."""
    bits = ir.IntegerType(value.type).width
    register = "r" if bits == 32 else "l"
    return run_ptx(f"mov.b{bits} $0, $1;", [value.type], [value], f"={register},{register}", ordered=True)[0]


def _int(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))
