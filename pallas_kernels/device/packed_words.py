"""One thread's 32-bit words of quantised values: dequantising them, and multiplying them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.device import parameters
from pallas_kernels.problems.quantised import FP8, INT4_PAIRS, INT8

_FLIP = "(0xf0 & 0xcc) ^ 0xaa"  # for lop3: (a & b) ^ c
_MMA_FORMS = {
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "float16": "m16n8k16.row.col.f32.f16.f16.f32",
    "float32": "m16n8k8.row.col.f32.tf32.tf32.f32",
}

# For each value in 16 bits of a word: a shift, its mask, and the float16 that stands for a value of 0.
_FIELDS = {
    INT8: [(0, 0x00FF, 0x6480), (8, 0x00FF, 0x6480)],
    INT4_PAIRS: [(0, 0x000F, 0x6408), (0, 0x00F0, 0x5480), (8, 0x000F, 0x6408), (8, 0x00F0, 0x5480)],
}


def pairs_of(word: ir.Value, dtype: Any, *, crossed: bool) -> tuple[list[tuple[int, int]], list[Any]]:
    """Returns a word's values as pairs of float16, after their positions. A `crossed` pair has one from each half."""
    if dtype == FP8 and (mgpu.utils.get_arch().major, mgpu.utils.get_arch().minor) < (8, 9):
        positions = [(0, 2), (1, 3)] if crossed else [(0, 1), (2, 3)]
        return positions, [_fp8_pair(word, *pair) for pair in positions]
    if dtype == FP8:
        order = "prmt.b32 word, $2, 0, 0x3120;" if crossed else "mov.b32 word, $2;"
        convert = "mov.b32 {low, high}, word; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;"
        ptx = f"{{ .reg .b32 word; .reg .b16 low, high; {order} {convert} }}"
        return [(0, 2), (1, 3)] if crossed else [(0, 1), (2, 3)], run_ptx(ptx, [word.type] * 2, [word], "=r,=r,r")
    fields = _FIELDS[dtype]
    pairs = []
    for shift, mask, base in fields:
        embed = f"mov.b32 base, {base * 0x10001}; lop3.b32 sum, $1, {mask * 0x10001}, base, {_FLIP};"
        ptx = f"{{ .reg .b32 base, sum; {embed} sub.f16x2 $0, sum, base; }}"
        shifted = split_by(word, 1 << shift)[0]
        pairs += run_ptx(ptx, [word.type], [shifted], "=r,r")
    return [(i, i + len(fields)) for i in range(len(fields))], pairs


def neighbours_of(word: ir.Value, stored: Any, dtype: Any) -> list[Any]:
    """Returns a word's values as pairs of either 16-bit float, in their order."""
    if stored == FP8:
        pairs = pairs_of(word, stored, crossed=False)[1]
        return pairs if dtype == jnp.float16 else [_in_bfloat16(pair) for pair in pairs]
    if stored == INT8 and dtype == jnp.float16:
        word = arith.xori(word, mgpu.c(0x80808080 - 2**32, word.type))
        ways = [f"prmt.b32 sum, $1, 0x64, {order}; mov.b32 base, 0xE480E480;" for order in (0x4140, 0x4342)]
    elif stored == INT8:  # bfloat16 has room for seven bits above 128, and the sign chooses between -128 and -256
        apart = f"lop3.b32 sum, both, 0x007F007F, 0x43004300, {_FLIP};"
        apart += f"lop3.b32 base, both, 0x00800080, 0xC300C300, {_FLIP};"
        ways = [f"prmt.b32 both, $1, 0, {order}; {apart}" for order in (0x4140, 0x4342)]
    else:
        zero = 0x64086408 if dtype == jnp.float16 else 0x43084308
        embed = f"lop3.b32 sum, both, 0x000F000F, {zero}, {_FLIP}; mov.b32 base, {zero | 0x80008000};"
        ways = [f"prmt.b32 both, $1, $2, {0x4400 + byte * 0x1111}; {embed}" for byte in range(4)]
    add = "add.f16x2 $0, sum, base;"
    if dtype != jnp.float16:  # before Hopper it has no plain sum
        add = "mov.b32 both, 0x3F803F80; fma.rn.bf16x2 $0, sum, both, base;"
    operands = [word, split_by(word, 16)[0] if stored == INT4_PAIRS else word]
    return [
        run_ptx(f"{{ .reg .b32 both, base, sum; {way} {add} }}", [word.type], operands, "=r,r,r")[0] for way in ways
    ]


def _in_bfloat16(pair: ir.Value) -> ir.Value:
    widen = "mov.b32 {low, high}, $1; cvt.f32.f16 first, low; cvt.f32.f16 second, high;"
    ptx = f"{{ .reg .b16 low, high; .reg .f32 first, second; {widen} cvt.rn.bf16x2.f32 $0, second, first; }}"
    return run_ptx(ptx, [pair.type], [pair], "=r,r")[0]


def _fp8_pair(word: ir.Value, first: int, second: int) -> ir.Value:
    """Converts two of a word's bytes without the instruction for it.

    Seven bits under a float16's sign and the top of its exponent stand for the value over 256, subnormal or not. If all
    are set, the carry from adding one fills the exponent, which makes NaN.
    """
    lines = [
        f"prmt.b32 both, $1, 0, {second << 12 | 0x400 | first << 4 | 0x4};",
        "shr.u32 size, both, 1; and.b32 size, size, 0x3F803F80;",
        "add.u32 carry, size, 0x00800080;",
        "lop3.b32 size, carry, 0x40004000, size, (0xf0 & 0xcc) | 0xaa;",
        "lop3.b32 both, both, 0x80008000, size, (0xf0 & 0xcc) | 0xaa;",
        "mov.b32 factor, 0x5C005C00; mul.f16x2 $0, both, factor;",
    ]
    return run_ptx(f"{{ .reg .b32 both, size, carry, factor; {' '.join(lines)} }}", [word.type], [word], "=r,r")[0]


def floats_of(word: ir.Value, dtype: Any) -> list[Any]:
    values: dict[int, Any] = {}
    for positions, pair in zip(*pairs_of(word, dtype, crossed=False), strict=True):
        halves = llvm.bitcast(ir.VectorType.get((2,), ir.F16Type.get()), pair)
        values |= {at: arith.extf(ir.F32Type.get(), vector.extract(halves, [], [i])) for i, at in enumerate(positions)}
    return [values[position] for position in sorted(values)]


def word_of(run: ir.Value, positions: Sequence[int]) -> ir.Value:
    return llvm.bitcast(ir.IntegerType.get_signless(32), vector.shuffle(run, run, list(positions)))


def mma(sums: list[Any], left: list[Any], right: Sequence[Any], dtype: Any = jnp.float16) -> list[Any]:
    """Returns a thread's four sums after one `mma.sync` on its words of both operands."""
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    ptx = f"mma.sync.aligned.{_MMA_FORMS[jnp.dtype(dtype).name]} {operands};"
    return run_ptx(ptx, [sums[0].type] * 4, [*left, *right, *sums], "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", ordered=True)


def run_ptx(ptx: str, types: list[Any], operands: list[Any], constraints: str, ordered: bool = False) -> list[Any]:
    result = llvm.StructType.get_literal(types) if len(types) > 1 else types[0]
    made: Any = llvm.inline_asm(result, operands, ptx, constraints, has_side_effects=ordered or "memory" in constraints)
    return [llvm.extractvalue(kind, made, [i]) for i, kind in enumerate(types)] if len(types) > 1 else [made]


def times(x: ir.Value, factor: int) -> ir.Value:
    return arith.muli(x, parameters.scalar(factor, ir.IntegerType(x.type).width))


def bit_field(x: ir.Value, first: int, count: int) -> ir.Value:
    return arith.andi(arith.shrui(x, mgpu.c(first, x.type)), mgpu.c(2**count - 1, x.type))


def split_by(x: ir.Value, divisor: int) -> tuple[ir.Value, ir.Value]:
    return arith.divui(x, mgpu.c(divisor, x.type)), arith.remui(x, mgpu.c(divisor, x.type))
