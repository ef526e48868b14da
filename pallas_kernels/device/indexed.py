"""Loads and stores at computed indices, between registers and global memory. Pallas has neither.

An index outside its axis, negative ones too, loads zero and stores nothing: that is how callers mask.
Offsets are 64 bits wide.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.core import jax_private, sized, sizes
from pallas_kernels.core.integers import clamp
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.core.views import Strided
from pallas_kernels.device import float8, parameters
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.machine import converts_fp8
from pallas_kernels.device.mosaic_private import from_registers

# JAX 0.11 takes every ref as written, and allows that. Later releases refuse it for an input.
READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def gather(ref: Ref, index: Sequence[Int], layout: Any, *, runs: bool = False) -> Array:
    """Returns ref[index], for one scalar or array of indices per axis.

    `runs` promises that the neighbours which a thread holds are aligned neighbours in memory, so one access moves all.
    Booleans come as bytes, and fp8 as float32.
    """
    shape, indices = _broadcast(index, layout)
    if isinstance(ref, Strided):
        return gather(ref.base, _in_base(ref, index, shape), layout, runs=runs and _has_runs(ref, layout))
    if jax_private.interpreting():
        values = ref[...].at[tuple(indices)].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return _from_fp8(lax.bitcast_convert_type(values, jnp.int8)) if _is_fp8(ref) else values

    dtype = jnp.dtype(jnp.int8 if ref.dtype == bool or _is_fp8(ref) else ref.dtype)
    result_type = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, *[layout] * len(indices)), return_type=result_type)
    def load(_: Any, memory: ir.Value, *indices: Any) -> Any:
        kind = mgpu.utils.dtype_to_ir_type(dtype)
        signed = mgpu.utils.is_signed(dtype)
        result = mgpu.FragmentedArray.splat(mgpu.c(0, kind), shape, indices[0].layout, is_signed=signed)
        registers = result.registers.copy()
        for register, position, inside, pointer in _accesses(memory, ref.shape, indices, runs):
            value = _load_if(inside, pointer, result.registers[register].type if position is None else kind)
            registers[register] = (
                value if position is None else vector.insert(value, registers[register], [], [position])
            )
        return from_registers(registers, result.layout, is_signed=signed)

    values = load(sized.memory_of(ref), *indices)
    return _from_fp8(values) if _is_fp8(ref) else values


def gather_tile(ref: Ref, index: Sequence[Int], tile: Fragment, *, runs: bool = False) -> Array:
    """`gather` of a whole tile, even if all indices are scalars."""
    return gather(ref, [jnp.broadcast_to(i, tile.shape) for i in index], tile.layout, runs=runs)


def prefetch(ref: Ref, index: Sequence[Int], layout: Any) -> None:
    """Asks the L2 cache for the lines that hold the first of each thread's neighbours in ref[index]."""
    shape, indices = _broadcast(index, layout)
    if isinstance(ref, Strided):
        return prefetch(ref.base, _in_base(ref, index, shape), layout)
    if jax_private.interpreting():
        return None

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, *[layout] * len(indices)))
    def ask(_: Any, memory: ir.Value, *indices: Any) -> None:
        for *_place, inside, pointer in _accesses(memory, ref.shape, indices, runs=True):
            ptx = "@$0 prefetch.global.L2 [$1];"
            llvm.inline_asm(ir.Type.parse("!llvm.void"), [inside, pointer], ptx, "b,l", has_side_effects=True)

    return ask(sized.memory_of(ref), *indices)


def element(ref: Ref, index: Sequence[Int]) -> Array:
    """`gather` of one element, for scalar indices."""
    places = [jnp.asarray(i, jnp.int32) for i in index]
    nearest = tuple(clamp(i, 0, size - 1) for i, size in zip(places, ref.shape, strict=True))
    inside = functools.reduce(operator.and_, map(operator.eq, places, nearest))
    return jnp.where(inside, ref[nearest], 0)


def scatter(
    ref: Ref,
    index: Sequence[Int],
    value: Array,
    layout: Any,
    *,
    runs: bool = False,
    add: bool = False,
    in_range: bool = False,
    apart: int | None = 0,
) -> None:
    """Does ref[index] = value, rounded to the ref's type, or an atomic float32 `add`. The rest is as in `gather`.

    `in_range` promises that no index is outside its axis, which spares a branch around each addition.
    The interpreter needs to know an axis along which the warpgroups that store at once are `apart`, or None if only
    one does.
    """
    shape, indices = _broadcast(index, layout)
    if isinstance(ref, Strided):
        runs = runs and _has_runs(ref, layout)
        apart = (ref.view.axes[ref.groups[apart][-1]] or 0) if apart else apart
        return scatter(ref.base, _in_base(ref, index, shape), value, layout, runs=runs, add=add, apart=apart)
    value = _to_fp8(plgpu.layout_cast(value, layout)) if _is_fp8(ref) else value.astype(ref.dtype)
    value = plgpu.layout_cast(value, layout)
    if jax_private.interpreting():
        value = lax.bitcast_convert_type(value, ref.dtype) if _is_fp8(ref) else value
        fixed = [axis for axis, i in enumerate(index) if jnp.ndim(i) == 0 and axis != apart]
        return _interpret_scatter(ref, indices, value, add, runs, () if apart is None else (apart, *fixed))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[layout] * (1 + len(indices))))
    def store(_: Any, memory: ir.Value, value: Any, *indices: Any) -> None:
        for register, position, inside, pointer in _accesses(memory, ref.shape, indices, runs):
            part = value.registers[register] if position is None else _element(value.registers[register], position)
            if add:
                _add_if(mgpu.c(1, inside.type) if in_range else inside, pointer, part)
                continue
            with mgpu.when(inside):
                llvm.store(part, pointer, alignment=min(mgpu.bytewidth(part.type), 16))

    store(sized.memory_of(ref), value, *indices)


def load_rows(source: Ref, index: tuple[Any, ...], tile: Fragment, first_column: Int = 0) -> Array:
    """Returns source[*index, first_column:], for scalars or row vectors in `index`. Out of range is zero."""
    return gather(source, _elements(index, tile, first_column), tile.layout, runs=True)


def store_rows(
    destination: Ref, index: tuple[Any, ...], value: Array, tile: Fragment, first_column: Int = 0, **options: Any
) -> None:
    """The opposite of `load_rows`, with the options of `scatter`. Rows and columns out of range are dropped."""
    scatter(destination, _elements(index, tile, first_column), value, tile.layout, runs=True, **options)


def with_vector_indexing[Tree](refs: Tree, layout: Any) -> Tree:
    """Lets code that was written for one request look up a vector of requests."""
    return jax.tree.map(lambda ref: _VectorIndexed(ref, layout) if ref.shape else ref, refs)


@dataclass(frozen=True)
class _VectorIndexed:
    ref: Ref
    layout: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.shape

    def __getitem__(self, index: Any) -> Array:
        index = index if isinstance(index, tuple) else (index,)
        return gather(self.ref, index, self.layout) if any(map(jnp.ndim, index)) else self.ref[index]


def _is_fp8(ref: Ref) -> bool:
    """LLVM has no such type, so it moves as bytes."""
    return ref.dtype == jnp.float8_e4m3fn


def _from_fp8(stored: Array) -> Array:
    if not converts_fp8():
        return float8.decoded(stored)
    return lax.bitcast_convert_type(stored, jnp.float8_e4m3fn).astype(jnp.float32)


def _to_fp8(values: Array) -> Array:
    if not converts_fp8():
        return float8.encoded(values.astype(jnp.float32))
    return lax.bitcast_convert_type(values.astype(jnp.float8_e4m3fn), jnp.int8)


def _has_runs(ref: Strided, layout: Any) -> bool:
    return ref.view.has_runs(layout.to_mgpu().vector_length)


def _in_base(ref: Strided, index: Sequence[Int], shape: tuple[int, ...]) -> list[Array]:
    return [jnp.broadcast_to(i, shape) for i in ref.locate(index)]


def _elements(index: tuple[Any, ...], tile: Fragment, first_column: Int) -> list[Any]:
    return [*map(tile.per_row, index), tile.column_numbers() + first_column]


def _broadcast(index: Sequence[Int], layout: Any) -> tuple[tuple[int, ...], list[Array]]:
    shape = jnp.broadcast_shapes(*map(jnp.shape, index))
    return shape, [plgpu.layout_cast(jnp.broadcast_to(jnp.asarray(i, jnp.int32), shape), layout) for i in index]


def _element(register: ir.Value, position: int) -> ir.Value:
    return vector.extract(register, [], [position])


def _accesses(
    memory: ir.Value, shape: Sequence[int], indices: Sequence[Any], runs: bool
) -> Iterator[tuple[Any, int | None, Any, Any]]:
    """Yields (register, position in it or None for all, whether that is in bounds, pointer).

    Offsets are taken from a thread's first element, so that the compiler sees constant distances and keeps one address.
    """
    memory_type = ir.MemRefType(memory.type)
    i64 = ir.IntegerType.get_signless(64)
    strides = sized.strides(shape) if sizes.varies(*shape) else memory_type.get_strides_and_offset()[0]
    unit = ir.IntegerType.get_signless(max(8, mgpu.bitwidth(memory_type.element_type)))

    # Most accesses share most of their indices, and each instruction that is emitted takes time to compile.
    element = functools.cache(_element)
    difference = functools.cache(arith.subi)
    scalar = functools.cache(parameters.scalar)

    @functools.cache
    def is_below(index: ir.Value, size: int) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.ult, index, scalar(size, 32))

    @functools.cache
    def distance(steps: ir.Value, stride: int) -> ir.Value:
        return arith.muli(arith.extsi(i64, steps), scalar(stride, 64))

    def advanced(pointer: ir.Value, steps: Sequence[ir.Value]) -> ir.Value:
        terms = [distance(step, stride) for step, stride in zip(steps, strides, strict=True)]
        return mgpu.utils.getelementptr(pointer, [functools.reduce(arith.addi, terms)], unit)

    first = [element(array.registers.flat[0], 0) for array in indices]
    base = advanced(llvm.addrspacecast(llvm.PointerType.get(address_space=1), mgpu.utils.memref_ptr(memory)), first)
    for register in np.ndindex(indices[0].registers.shape):
        for position in [None] if runs else range(indices[0].layout.vector_length):
            index = [element(array.registers[register], position or 0) for array in indices]
            inside = functools.reduce(arith.andi, map(is_below, index, shape))
            yield register, position, inside, advanced(base, list(map(difference, index, first)))


def _load_if(condition: ir.Value, pointer: ir.Value, result_type: ir.Type) -> ir.Value:
    """A predicated load, else zero. Behind a branch, each load would be waited for before the next is issued."""
    size = mgpu.bytewidth(result_type)
    word = ir.IntegerType.get_signless(32 if size >= 4 else 16)  # no register is narrower
    count = max(1, size // 4)
    lines = [f"mov.b{word.width} ${i}, 0;" for i in range(count)]
    for first in range(0, count, 4):
        targets = ", ".join(f"${i}" for i in range(first, min(first + 4, count)))
        form = f".v{min(count, 4)}" if count > 1 else ""
        lines.append(f"@${count} ld.global{form}.b{min(32, 8 * size)} {{{targets}}}, [${count + 1} + {4 * first}];")
    constraints = ("=&r," if word.width == 32 else "=&h,") * count + "b,l"
    outputs = llvm.StructType.get_literal([word] * count) if count > 1 else word
    loaded: Any = llvm.inline_asm(outputs, [condition, pointer], "\n".join(lines), constraints, has_side_effects=True)
    words = [llvm.extractvalue(word, loaded, [i]) for i in range(count)] if count > 1 else [loaded]
    if size == 1:
        return mgpu.utils.bitcast(arith.trunci(ir.IntegerType.get_signless(8), loaded), result_type)
    return llvm.bitcast(result_type, vector.from_elements(ir.VectorType.get((count,), word), words))


def _add_if(condition: ir.Value, pointer: ir.Value, run: ir.Value) -> None:
    values = [_element(run, position) for position in range(ir.VectorType(run.type).shape[0])]
    names = [f"${i + 2}" for i in range(len(values))]
    ptx = f"@$0 red.global.add.v{len(values)}.f32 [$1], {{{', '.join(names)}}};"
    if mgpu.utils.get_arch().major < 9:
        ptx = " ".join(f"@$0 red.global.add.f32 [$1 + {4 * i}], {name};" for i, name in enumerate(names))
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, [condition, pointer, *values], ptx, "b,l" + ",f" * len(values), has_side_effects=True)


def _interpret_scatter(
    ref: Ref, indices: Sequence[Array], value: Array, add: bool, runs: bool, axes: tuple[int, ...]
) -> None:
    """The interpreter stores only slices, so this rewrites them. `axes` are `apart`, and those with one index."""

    def updated(old: Array, indices: Sequence[Array]) -> Array:
        place = old.at[tuple(indices)]
        return (place.add if add else place.set)(value, mode="drop", wrap_negative_indices=False)

    if not axes or lax.axis_size("warpgroup") == 1:
        ref[...] = updated(ref[...], indices)
        return

    # Warpgroups run at once, each on indices of that axis or on columns of its own, and must not rewrite each other's.
    apart, *fixed = axes
    own = indices[apart]
    inside = functools.reduce(operator.and_, ((i >= 0) & (i < n) for i, n in zip(indices, ref.shape, strict=True)))
    window: list[Any] = [slice(None)] * len(indices)
    for axis in fixed:
        place = jnp.clip(indices[axis].max(), 0, ref.shape[axis] - 1)
        indices = [*indices[:axis], indices[axis] - place, *indices[axis + 1 :]]
        window[axis] = pl.ds(place, 1)
    if runs and not apart and value.shape[-1] < ref.shape[-1]:
        first = jnp.clip(indices[-1].min(), 0, ref.shape[-1] - value.shape[-1])
        indices = [*indices[:-1], indices[-1] - first]
        window[-1] = pl.ds(first, value.shape[-1])

    @pl.loop(jnp.where(inside, own, ref.shape[apart]).min(), jnp.where(inside, own, -1).max() + 1)
    def _(i: Array) -> None:
        part = (*window[:apart], pl.ds(i, 1), *window[apart + 1 :])
        ref[part] = updated(ref[part], [*indices[:apart], own - i, *indices[apart + 1 :]])
