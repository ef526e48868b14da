"""Instructions that Pallas does not offer, each with its meaning for the interpreter."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, memref, nvvm, vector

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import LANES, SCALAR_LAYOUT, STRIP, WARP_ROWS, WARPS, Fragment
from pallas_kernels.device.mosaic_private import from_registers


def each_warp(function: Callable[[Array], None]) -> None:
    """Runs scalar code once in each warp of a warpgroup, given the warp's number."""
    if jax_private.interpreting():  # its own warp_map starts four threads at every call
        pl.loop(0, WARPS)(function)
    else:
        plgpu.warp_map(function)


def join_warps() -> None:
    """A barrier among a warpgroup's warps, without the fence of `plgpu.commit_smem`."""
    if not jax_private.interpreting():
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def join_warpgroups(barrier: Ref) -> None:
    """A barrier among all threads of a block. Only the interpreter uses `barrier`, whose phase takes a register."""
    if jax_private.interpreting():
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
        return

    @plgpu.inline_mgpu()
    def join(_: Any) -> None:
        mgpu.utils.inline_ptx("barrier.sync 0;", has_side_effects=True, convergent=True)

    join()


def commit_own_rows() -> None:
    """Like `plgpu.commit_smem`, but each warp waits for its own threads alone."""
    if not jax_private.interpreting():

        @plgpu.inline_mgpu()
        def fence(_: Any) -> None:
            nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
            mgpu.utils.warp_barrier()

        fence()


def any_in_warp(flags: Array, layout: Any) -> Array:
    """Whether a flag is set among those that this warp holds. Warps may differ, so branch only to elementwise work."""
    if jax_private.interpreting():
        return flags.any()

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(bool), layout=SCALAR_LAYOUT)
    )
    def vote(_: Any, flags: Any) -> Any:
        mine = mgpu.c(0, flags.mlir_dtype)
        for register in flags.registers.flat:
            for position in range(flags.layout.vector_length):
                mine = arith.ori(mine, vector.extract(register, [], [position]))
        ptx = "vote.sync.any.pred $0, $1, 0xffffffff;"
        anyone = mgpu.utils.inline_ptx(ptx, mine, result_types=mine.type, has_side_effects=True)
        return mgpu.FragmentedArray.splat(anyone, (), is_signed=False)

    return vote(plgpu.layout_cast(flags, layout))


def count_in_warp(flags: Array, layout: Any) -> tuple[Array, Array]:
    """For a vector with one flag in each lane, returns how many are set before each, and how many in all."""
    if jax_private.interpreting():
        return jnp.cumsum(flags, dtype=jnp.int32) - flags, flags.sum(dtype=jnp.int32)

    int32 = jnp.dtype(jnp.int32)
    types = (
        plgpu.ShapeDtypeStruct(flags.shape, int32, layout=layout),
        plgpu.ShapeDtypeStruct((), int32, layout=SCALAR_LAYOUT),
    )

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=types)
    def vote(_: Any, flags: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        mine = vector.extract(flags.registers.item(), [], [0])
        ptx = "vote.sync.ballot.b32 $0, $1, 0xffffffff;"
        votes = mgpu.utils.inline_ptx(ptx, mine, result_types=word, has_side_effects=True)
        earlier_lanes = mgpu.utils.inline_ptx("mov.u32 $0, %lanemask_lt;", result_types=word)
        before = vector.broadcast(ir.VectorType.get((1,), word), math.ctpop(arith.andi(votes, earlier_lanes)))
        registers = np.full(flags.registers.shape, before, dtype=object)
        total = mgpu.FragmentedArray.splat(math.ctpop(votes), (), is_signed=True)
        return from_registers(registers, flags.layout, is_signed=True), total

    return vote(plgpu.layout_cast(flags, layout))


def uniform(value: Int) -> Array:
    """Tells ptxas that a warp's threads agree on an int32. What follows from it then stays in uniform registers.

    In a loop, it also keeps addresses that follow from the value from being hoisted, each into registers of its own.
    """
    value = jnp.asarray(value)
    if jax_private.interpreting():
        return value

    @plgpu.inline_mgpu(
        arg_types=(SCALAR_LAYOUT,), return_type=plgpu.ShapeDtypeStruct((), value.dtype, layout=SCALAR_LAYOUT)
    )
    def from_first_lane(_: Any, value: Any) -> Any:
        ptx = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
        mine = value.registers.item()
        shared = mgpu.utils.inline_ptx(ptx, mine, result_types=mine.type, has_side_effects=True)
        return mgpu.FragmentedArray.splat(shared, (), is_signed=True)

    return from_first_lane(value)


def right_now[Tree](compute: Callable[[], Tree], like: Tree) -> Tree:
    """Returns `compute()`, from a branch that is always taken. `like` has live values of the same types and layouts.

    ptxas puts arithmetic off until its result is used, even past a product that needs the operands' registers.
    """
    if jax_private.interpreting():
        return compute()
    return lax.cond(uniform(lax.axis_index("block")) >= 0, compute, lambda: like)


def fresh_thread_index() -> ir.Value:
    """For inline code: the thread's index in its block, from which nothing is hoisted out of a loop."""
    i32 = ir.IntegerType.get_signless(32)
    return mgpu.utils.inline_ptx("mov.u32 $0, %tid.x;", result_types=i32, has_side_effects=True)


def fresh_thread_in_warpgroup() -> ir.Value:
    thread = fresh_thread_index()
    return arith.andi(thread, mgpu.c(WARPS * LANES - 1, thread.type))


def keep_zero() -> None:
    """Reads the constant 0 at no cost, so that no accumulator before this point takes over its register.

    If one does, ptxas no longer knows that the others start from zero, and spends an instruction on each element.
    """
    if not jax_private.interpreting():

        @plgpu.inline_mgpu()
        def read(_: Any) -> None:
            mgpu.utils.inline_ptx("/* $0 */", mgpu.c(0.0, ir.F32Type.get()), has_side_effects=True)

        read()


def awaited(issued: Array) -> Array:
    """Returns the result of a `wgmma` that inline code has started, and that was the last."""
    if jax_private.interpreting():
        return issued
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(issued.shape, issued.dtype, layout))
    def wait(_: Any, issued: Any) -> Any:
        nvvm.wgmma_wait_group_sync_aligned(0)
        return mgpu.optimization_barrier(issued)

    return wait(issued)


def store_runs(ref: Ref, values: Array, layout: Any) -> None:
    """Does ref[...] = values in shared memory. Pallas would refuse runs of 32 bytes."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
    def store(_: Any, memory: ir.Value, values: Any) -> None:
        values.store_untiled(memory, optimized=False)

    ref.set(values) if jax_private.interpreting() else store(ref, values)


def widened(values: Array, tile: Fragment) -> Array:
    """Converts a tile to float32. For bfloat16, `astype` spends three instructions on a pair."""
    if jax_private.interpreting() or values.dtype != jnp.bfloat16 or tile.run % 2:
        return values.astype(jnp.float32)

    def halves(values: Any) -> list[list[Any]]:
        i32 = ir.IntegerType.get_signless(32)

        def of_run(run: ir.Value) -> Iterator[ir.Value]:
            words = vector.bitcast(ir.VectorType.get((tile.run // 2,), i32), run)
            for word in (vector.extract(words, [], [i]) for i in range(tile.run // 2)):
                yield arith.shli(word, mgpu.c(16, i32))
                yield arith.andi(word, mgpu.c(-(2**16), i32))

        return [[arith.bitcast(ir.F32Type.get(), half) for half in of_run(run)] for run in values.registers.flat]

    return _rearranged(halves, tile, (values, tile.layout))


def fetch_and_increment(counter: Ref, scratch: Ref) -> Array:
    """Atomically adds 1 to counter[0], once for the warpgroup, and returns the old value through shared scratch[0]."""
    if jax_private.interpreting():  # it runs one block at a time
        old = counter[0]
        counter[0] = old + 1
        return old

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def add(_: Any, counter: ir.Value, scratch: ir.Value) -> None:
        mgpu.warpgroup_barrier()  # every warp has read the value before
        with mgpu.single_thread(scope=mgpu.ThreadSubset.WARPGROUP):
            ptx = "atom.relaxed.gpu.add.s32 $0, [$1], 1;"
            i32 = ir.IntegerType.get_signless(32)
            old = mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(counter), result_types=i32, has_side_effects=True)
            memref.store(old, scratch, [mgpu.c(0, ir.IndexType.get())])
        mgpu.warpgroup_barrier()  # every warp sees this one

    add(counter, scratch)
    return scratch[0]


def along_own_rows(values: Array, layout: Any) -> Array:
    """Turns one float32 in each thread into a tensor-core tile whose rows hold the 32 values of their own warp."""
    tile = Fragment(WARPS * WARP_ROWS, LANES)
    if jax_private.interpreting():
        return jnp.repeat(values.reshape(WARPS, LANES), WARP_ROWS, axis=0)

    def spread(values: Any, columns: Any) -> list[list[Any]]:
        ptx = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;"
        mine = runs_of(values)[0][0]
        upper = [
            [mgpu.utils.inline_ptx(ptx, mine, lane, result_types=mine.type, has_side_effects=True) for lane in run]
            for run in runs_of(columns)[::2]
        ]
        return [run for run in upper for _ in range(2)]

    return _rearranged(spread, tile, (values, layout), (tile.column_numbers(), tile.layout))


def by_diagonal(function: Callable[[Array], Array], tile: Fragment) -> Array:
    """A tensor-core tile of function(row - column). A thread's rows are one strip apart, so they share registers."""
    if jax_private.interpreting():
        return function(tile.minus_columns(tile.row_numbers()))

    def shared(values: Any) -> list[list[Any]]:
        return [run for earlier, own in itertools.pairwise(runs_of(values)[::2]) for run in (own, earlier)]

    wider = Fragment(tile.rows, tile.columns + STRIP)
    return _rearranged(shared, tile, (function(wider.minus_columns(wider.row_numbers() + STRIP)), tile.layout))


def store_last_row(ref: Ref, values: Array, tile: Fragment) -> None:
    """Does ref[...] = values[-1] in shared memory, for a float32 tensor-core tile. Four threads hold that row."""
    if jax_private.interpreting():
        return ref.set(values[-1])

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), tile.layout))
    def store(_: Any, memory: ir.Value, values: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        threads = WARPS * LANES
        place = arith.subi(arith.andi(mgpu.utils.thread_idx(), mgpu.c(threads - 1, i32)), mgpu.c(threads - 4, i32))
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, place, mgpu.c(0, i32))):
            for strip, pair in enumerate(values.registers.ravel()[1::2]):
                column = arith.addi(arith.muli(place, mgpu.c(2, i32)), mgpu.c(strip * STRIP, i32))
                vector.store(pair, memory, [arith.index_cast(ir.IndexType.get(), column)], alignment=8)

    store(ref, values)


def deinterleave(values: Array, tile: Fragment) -> tuple[Array, Array]:
    """The even and the odd columns of a streaming tile, in its `halved` layout."""

    def every_other(start: int) -> Array:
        if jax_private.interpreting():
            return values[:, start::2]
        return _rearranged(lambda x: [run[start::2] for run in runs_of(x)], tile.halved(), (values, tile.layout))

    return every_other(0), every_other(1)


def interleave(even: Array, odd: Array, tile: Fragment) -> Array:
    """The opposite of `deinterleave`."""
    if jax_private.interpreting():
        return jnp.stack([even, odd], axis=-1).reshape(tile.shape)

    def join(*halves: Any) -> list[list[Any]]:
        return [
            [x for pair in zip(*runs, strict=True) for x in pair] for runs in zip(*map(runs_of, halves), strict=True)
        ]

    return _rearranged(join, tile, *((x, tile.halved().layout) for x in (even, odd)))


def permute_runs(values: Array, tile: Fragment, order: list[int]) -> Array:
    """Rearranges the float32 neighbours that each thread holds. Not for the interpreter."""
    return _rearranged(lambda x: [[run[i] for i in order] for run in runs_of(x)], tile, (values, tile.layout))


def runs_of(array: Any) -> list[list[Any]]:
    """Returns a thread's elements of one of Mosaic's arrays, register by register."""
    return [[vector.extract(x, [], [i]) for i in range(array.layout.vector_length)] for x in array.registers.flat]


def _rearranged(make: Callable[..., list[list[Any]]], tile: Fragment, *operands: tuple[Array, Any]) -> Array:
    result = plgpu.ShapeDtypeStruct(tile.shape, jnp.dtype(jnp.float32), tile.layout)

    @plgpu.inline_mgpu(arg_types=[layout for _, layout in operands], return_type=result)
    def run(_: Any, *arrays: Any) -> Any:
        return as_fragment(make(*arrays), tile)

    return run(*(plgpu.layout_cast(*operand) for operand in operands))


def as_fragment(runs: list[list[Any]], tile: Fragment) -> Any:
    """Makes a float32 tile of a thread's runs, in the order of its registers."""
    layout = tile.layout.to_mgpu()
    kind = ir.VectorType.get((tile.run,), ir.F32Type.get())
    registers = np.empty(layout.registers_shape(tile.shape), object)
    for index, run in zip(np.ndindex(registers.shape), runs, strict=True):
        registers[index] = vector.from_elements(kind, run)
    return from_registers(registers, layout, is_signed=None)
