"""The operations that a kernel can apply to a pair of a query and a key, by the names of JAX's primitives.

Each gives what XLA gives. Mosaic lacks some, and leaves others undefined at their edges, so those are spelled out here.
A number whose declared type has under 32 bits is *held* as an int32 or a float32. Other values are held as declared.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import F32

_INTEGERS = "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"
_FLOATS = "bfloat16", "float16", "float32", "float64"
TYPES = frozenset({"bool", *_INTEGERS, *_FLOATS})

_TURN = 6.28125, 1.9350051879882812e-3, 3.0199159819567e-7  # 2π, in parts whose whole multiples are exact

_APPROXIMATE = "exp", "exp2", "log", "log2", "tanh", "logistic", "erf", "sqrt", "rsqrt", "sin", "cos"
"""A kernel has these in float32 only."""


def held_type(dtype: Any) -> np.dtype[Any]:
    if dtype.kind == "b" or dtype.itemsize >= 4:
        return dtype
    return np.dtype(F32 if dtype.name in _FLOATS else np.int32)


def spread_constant(number: Any, spread: Callable[[Any], Array]) -> Array:
    """Returns a NumPy number as it is held, all over a tile.

    JAX cuts 64 bits short unless their type is named, and Mosaic has no constant from 2**63 on.
    """
    number = number.astype(held_type(number.dtype))
    if number.dtype.itemsize < 8:
        return spread(number)
    signed = number.astype(np.int64) if number.dtype.kind == "u" else number
    return spread(jnp.asarray(signed, signed.dtype)).astype(number.dtype)


def converted(x: Array, dtype: Any) -> Array:
    """Returns a value of any type as one of that declared type is held."""
    held = held_type(dtype)
    if x.dtype == held:
        return x
    if x.dtype == bool:
        return choose(x, 1, 0).astype(held)
    return x.astype(held_type(x.dtype)) != 0 if held.kind == "b" else x.astype(held)


def rounded(x: Array, dtype: Any) -> Array:
    """Rounds or wraps a result as a declared type of under 32 bits would."""
    spare = 32 - 8 * dtype.itemsize
    if dtype.kind == "b" or spare <= 0:
        return x
    if dtype.name in _FLOATS:
        return x.astype(dtype).astype(F32)
    return x & (2 ** (32 - spare) - 1) if dtype.kind == "u" else (x << spare) >> spare


def select(condition: Array, if_true: Array, if_false: Array) -> Array:
    if if_true.dtype == bool:
        return (condition & if_true) | (~condition & if_false)
    if if_true.dtype.kind == "f":
        return jnp.where(condition, if_true, if_false)
    signed = np.dtype(f"i{if_true.dtype.itemsize}")
    return choose(condition, if_true.astype(signed), if_false.astype(signed)).astype(if_true.dtype)


def _select_n(which: Array, first: Array, *others: Array) -> Array:
    if which.dtype == bool:
        return select(which, others[0], first)
    for number, case in enumerate(others, 1):
        first = select(which >= number, case, first)
    return first


def _on_numbers(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets booleans count as 0 and 1."""

    def apply(*operands: Array) -> Array:
        return function(*(choose(x, 1, 0) if x.dtype == bool else x for x in operands))

    return apply


def _divide(a: Array, b: Array) -> Array:
    """An integer over 0 has all its bits set."""
    if a.dtype.kind == "f":
        return a / b
    return select(b == 0, ~b, lax.div(a, select(b == 0, b + 1, b)))


def _remainder(a: Array, b: Array) -> Array:
    return select(b == 0, a, lax.rem(a, select(b == 0, b + 1, b)))


def _shifting(shift: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """A shift by the type's width or more moves every bit out."""

    def apply(x: Array, bits: Array) -> Array:
        most = 8 * x.dtype.itemsize - 1
        emptied = shift(shift(x, bits * 0 + most), bits * 0 + 1)
        return select((bits & most) == bits, shift(x, bits & most), emptied)

    return apply


def _floor(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _within_one_turn(angle: Array) -> Array:
    """The error of a GPU's fast sine grows with the angle."""
    turns = lax.round(angle * (1 / math.tau), lax.RoundingMethod.TO_NEAREST_EVEN)
    return functools.reduce(lambda rest, part: rest - turns * part, _TURN, angle)


def _power(x: Array, y: int) -> Array:
    product = functools.reduce(operator.mul, [x] * abs(y)) if y else x * 0 + 1
    return 1 / product if y < 0 else product


def _unchanged(x: Array) -> Array:
    return x


OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: _on_numbers(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "neg", "abs", "sign")},
    **{name: getattr(lax, name) for name in ("exp", "exp2", "log", "tanh", "logistic", "erf", "sqrt", "rsqrt")},
    "add_any": lax.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "min": _on_numbers(lax.min),
    "max": _on_numbers(lax.max),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "div": _divide,
    "rem": _remainder,
    "square": lambda x: x * x,
    "log2": jnp.log2,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "integer_pow": _power,
    "shift_left": _shifting(lax.shift_left),
    "shift_right_logical": _shifting(lax.shift_right_logical),
    "shift_right_arithmetic": _shifting(lax.shift_right_arithmetic),
    "round": lax.round,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "sin": lambda x: lax.sin(_within_one_turn(x)),
    "cos": lambda x: lax.cos(_within_one_turn(x)),
    "select_n": _select_n,
    "convert_element_type": _unchanged,
    "stop_gradient": _unchanged,
}
"""On held values. The caller makes each result `converted` and `rounded`."""

PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}
"""The parameter of its primitive that an operation takes after its operands."""


def lacks(name: str, dtype: Any) -> bool:
    """Whether there is no such operation with results of that type."""
    if name not in OPERATIONS or dtype.name not in TYPES:
        return True
    if name in _APPROXIMATE:
        return dtype.name == "float64"
    if name == "shift_right_logical":
        return dtype.kind == "i" and dtype.itemsize < 4
    if name == "shift_right_arithmetic":
        return dtype.kind == "u"
    return name == "rem" and dtype.name in _FLOATS
