"""Bounds a formula's value over a whole tile of pairs, from the bounds of its inputs.

For a mask, that tells the tiles to skip and those to take whole. An operation with no rule here may give any value, and
so may one that could overflow. That is always safe, since the mask is then asked about each pair.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.core.types import F32
from pallas_kernels.problems import formulas, scalar_ops
from pallas_kernels.problems.formulas import Formula, Step
from pallas_kernels.problems.scalar_ops import select
from pallas_kernels.problems.trees import Take

_MONOTONIC = frozenset({"add", "sub", "mul", "div", "min", "max", "clamp", "neg", "sign", "floor", "ceil", "round"})
"""They have their extremes where each operand has one of its own, as long as no divisor can be 0."""


class Bounds(NamedTuple):
    """For booleans, `low` says that all are true and `high` that some may be.

    Floats whose bounds are not both finite may be NaN too.
    """

    low: Array
    high: Array


def bound(formula: Formula, inputs: Mapping[Hashable, Any], take: Take, spread: Callable[[Any], Array]) -> Bounds:
    """`inputs` has the bounds of each scalar, held and spread, and each array itself."""

    def compute(step: Step, operands: list[Any]) -> Any:
        if step.name == "input":
            return inputs[step.detail]
        if step.shape or step.dtype is None or step.dtype.name not in scalar_ops.TYPES:
            return None
        if step.name == "constant":
            return Bounds(*[scalar_ops.spread_constant(step.constant, spread)] * 2)
        if step.name == "size":
            return Bounds(*[spread(jnp.asarray(step.detail, step.dtype))] * 2)
        anything = _widest(step.dtype, spread)
        if not formulas.is_simple(formula.steps, step) or any(x is None for x in operands):
            return anything
        if step.name == "lookup":
            table, *index = operands
            value = scalar_ops.converted(take(table, tuple(x.low for x in index)), step.dtype)
            return _either(_all_single(index), Bounds(value, value), anything)
        return _of_primitive(step, operands, anything)

    return formula.run(compute)[0]


def _of_primitive(step: Step, operands: list[Bounds], anything: Bounds) -> Bounds:
    name = step.name
    first = operands[0]
    if name == "select_n" and first.low.dtype == bool:
        condition, if_false, if_true = operands
        return _selected(condition, if_false, if_true, anything)
    if name in ("eq", "ne", "lt", "le", "gt", "ge") and first.low.dtype != bool:
        return _compared(name, *operands)
    if step.dtype == bool and name in ("and", "or"):
        return Bounds(*(formulas.apply(step, ends) for ends in zip(*operands, strict=True)))
    if step.dtype == bool and name == "not":
        return _negated(first)
    if name == "convert_element_type" and step.dtype == bool and first.low.dtype != bool:
        return _compared("ne", first, Bounds(first.low * 0, first.low * 0))
    is_full_width = step.dtype.itemsize >= 4 and step.dtype.kind != "u"
    if is_full_width and name == "convert_element_type" and _keeps_order(first.low.dtype, step.dtype):
        return Bounds(*(formulas.apply(step, [end]) for end in first))
    if step.dtype == jnp.int32 and name == "convert_element_type" and first.low.dtype == jnp.int64:
        return _from_corners(step, operands, anything)
    if is_full_width and name in _MONOTONIC:
        return _from_corners(step, operands, anything)
    if is_full_width and name in ("abs", "square"):
        return _from_corners(step, [_magnitudes(first, anything)], anything)
    if is_full_width and name == "integer_pow" and step.detail.parameters["y"] == 2:
        return _from_corners(step, [_magnitudes(first, anything)], anything)
    value = formulas.apply(step, [x.low for x in operands])
    return _either(_all_single(operands), Bounds(value, value), anything)


def _keeps_order(source: Any, target: Any) -> bool:
    """Whether a conversion to a float or a signed integer does, for all values."""
    return target.kind == "f" or np.can_cast(source, target)


def _is_safe(estimate: Array, dtype: Any) -> Array:
    """Whether a value of that type has not overflowed, by its estimate in float32."""
    return jnp.abs(estimate) < (jnp.inf if dtype.kind == "f" else 2.0 ** (8 * dtype.itemsize - 2))


def _from_corners(step: Step, operands: list[Bounds], anything: Bounds) -> Bounds:
    corners = list(itertools.product(*operands))
    values = [formulas.apply(step, corner) for corner in corners]
    as_float = step._replace(dtype=np.dtype(F32))
    estimates = [formulas.apply(as_float, [x.astype(F32) for x in corner]) for corner in corners]
    is_known = _every([_is_safe(x, step.dtype) for x in estimates] + _finite(operands))
    if step.name == "div":
        is_known &= (operands[1].low > 0) | (operands[1].high < 0)
    extremes = Bounds(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))
    return _either(is_known, extremes, anything)


def _magnitudes(x: Bounds, anything: Bounds) -> Bounds:
    is_known = _is_safe(x.low.astype(F32), x.low.dtype)
    magnitudes = Bounds(jnp.maximum(jnp.maximum(x.low, -x.high), 0), jnp.maximum(-x.low, x.high))
    return _either(_every([is_known, *_finite([x])]), magnitudes, anything)


def _compared(name: str, a: Bounds, b: Bounds) -> Bounds:
    if name == "ne":
        return _negated(_compared("eq", a, b))
    if name in ("gt", "ge"):
        return _compared("lt" if name == "gt" else "le", b, a)
    if name == "eq":
        always = (a.low == b.high) & (a.high == b.low)
        never = (a.low > b.high) | (b.low > a.high)
    else:
        holds = getattr(operator, name)
        always = holds(a.high, b.low)
        never = ~holds(a.low, b.high)
    finite = _finite([a, b])
    return Bounds(_every([always, *finite]), ~_every([never, *finite]))


def _selected(condition: Bounds, if_false: Bounds, if_true: Bounds, anything: Bounds) -> Bounds:
    if if_true.low.dtype == bool:
        both = Bounds(if_false.low & if_true.low, if_false.high | if_true.high)
    else:
        both = Bounds(jnp.minimum(if_false.low, if_true.low), jnp.maximum(if_false.high, if_true.high))
    if finite := _finite([if_false, if_true]):
        both = _either(_every(finite), both, anything)
    return _either(condition.low, if_true, _either(condition.high, both, if_false))


def _negated(x: Bounds) -> Bounds:
    return Bounds(~x.high, ~x.low)


def _either(condition: Array, if_true: Bounds, if_false: Bounds) -> Bounds:
    return Bounds(select(condition, if_true.low, if_false.low), select(condition, if_true.high, if_false.high))


def _all_single(operands: list[Bounds]) -> Array:
    """Whether each operand has one value all over the tile."""
    flags = [x.low | ~x.high if x.low.dtype == bool else x.low == x.high for x in operands]
    return _every(flags + _finite(operands))


def _finite(operands: list[Bounds]) -> list[Array]:
    return [jnp.abs(end) < jnp.inf for x in operands for end in x if end.dtype.kind == "f"]


def _every(flags: list[Array]) -> Array:
    return functools.reduce(operator.and_, flags)


def _widest(dtype: Any, spread: Callable[[Any], Array]) -> Bounds:
    held = scalar_ops.held_type(dtype)
    if held.kind == "b":
        return Bounds(spread(np.False_), spread(np.True_))
    ends = (-np.inf, np.inf) if held.kind == "f" else (np.iinfo(held).min, np.iinfo(held).max)
    return Bounds(*(scalar_ops.spread_constant(held.type(end), spread) for end in ends))
