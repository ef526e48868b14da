"""Reads a traced program as a list of kernel launches and small steps between them, if it is no more than that."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jattn._transforms import rewrite
from pallas_kernels.core import primitive
from pallas_kernels.core.target import Target

_SAME_BYTES = {"copy", "stop_gradient", "squeeze", "bitcast_convert_type", "reshard", "pvary"}
_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max"}
_IN_TORCH = {"bfloat16", "float16", "float32", "float64", "bool", "float8_e4m3fn", "float8_e5m2"}
_IN_TORCH |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class NeedsXla(Exception):
    """The program has a step that only XLA can run."""


class Buffer(NamedTuple):
    """One of a call's blocks of memory, as an array. The operands are the first blocks."""

    block: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


class Step(NamedTuple):
    """A launch has the traced call of its kernel as its `setting`, and a sum or a max its axes."""

    kind: str  # launch, zero, convert, broadcast, sum, max, or resize, which cuts axes or extends them with zeros
    buffers: tuple[Buffer, ...]  # the operands, then the results
    setting: Any = None


class LaunchList(NamedTuple):
    operands: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[Buffer, ...]


class _Value(NamedTuple):
    """The contents of a block after `updates` kernels have changed it, or zeros if there is no block."""

    block: int | None
    updates: int = 0


_ZEROS = _Value(None)


def read_launches(
    function: Callable[..., Any], types: Sequence[Any], updates: Mapping[int, int], target: Target
) -> LaunchList:
    """Result i must end up in the place of operand `updates[i]`. No other operand changes. Shapes may hold a `Size`."""
    with primitive.own_settings():
        program = jax.make_jaxpr(functools.partial(_down_to_kernels, target, function))(*types)
    jaxpr = program.jaxpr
    count = len(types)
    reader = _Reader(set(range(count)) - set(updates.values()), [0] * count)
    reader.values |= zip(jaxpr.invars, map(_Value, range(count)), strict=True)
    for step in rewrite.needed_steps(jaxpr):
        reader.values |= zip(step.outvars, reader.read(step), strict=True)
    results: list[Buffer] = []
    for i, variable in enumerate(jaxpr.outvars):
        result = reader.buffer(variable)
        if i in updates and result.block != updates[i]:
            raise NeedsXla("an update that is not in place")
        if i not in updates and (result.block < count or any(result.block == other.block for other in results)):
            result = reader.apply("convert", result, variable)
        results.append(result)
    if not any(step.kind == "launch" for step in reader.steps):
        raise NeedsXla("no kernel")
    operands = tuple(Buffer(i, *_describe(variable)) for i, variable in enumerate(jaxpr.invars))
    return LaunchList(operands, tuple(reader.steps), tuple(results))


def _down_to_kernels(target: Target, function: Callable[..., Any], *operands: Any) -> list[Any]:
    """Calls the function with each op replaced by what it runs on the target. No kernel's body is traced."""

    def rule(step: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
        if step.primitive is not primitive.call_p or primitive.kernel_of(step.params) is not None:
            return None
        return _down_to_kernels(target, functools.partial(step.params["function"], target, None), *operands)

    return rewrite.rewrite(jax.make_jaxpr(function)(*operands), operands, rule)


@dataclass
class _Reader:
    read_only: set[int]
    updates: list[int]  # of each block so far
    values: dict[Any, _Value] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)

    def read(self, step: core.JaxprEqn) -> Sequence[_Value]:
        name = step.primitive.name
        if step.primitive is primitive.call_p:
            return self._launch(step)
        operands = list(map(self._value, step.invars))
        if step.primitive is lax.optimization_barrier_p:
            return operands
        if len(step.outvars) != 1 or not operands:
            raise NeedsXla(name)
        source, result = (Buffer(0, *_describe(x)) for x in (step.invars[0], step.outvars[0]))
        if operands[0] == _ZEROS and name in ("broadcast_in_dim", "reshape", "convert_element_type", *_SAME_BYTES):
            return [_ZEROS]
        is_unconverted = name == "convert_element_type" and source.dtype == result.dtype
        if name in _SAME_BYTES or is_unconverted or rewrite.keeps_elements(step):
            return operands
        if name == "convert_element_type" and _converts_alike(source.dtype, result.dtype):
            kind = "convert"
            setting = None
        elif name == "reduce_max" or (name == "reduce_sum" and source.dtype == "float32"):
            kind = _REDUCTIONS[name]
            setting = tuple(step.params["axes"])
        elif _broadcasts_indices(step):
            kind = "broadcast"
            setting = None
        elif _only_resizes(step) and all(x == _ZEROS for x in operands[1:]):
            kind = "resize"
            setting = None
        else:
            raise NeedsXla(name)
        return [_Value(self.apply(kind, self.buffer(step.invars[0]), step.outvars[0], setting).block)]

    def buffer(self, variable: Any) -> Buffer:
        value = self._value(variable)
        if value.block is None:
            filled = self._allocate(variable)
            self.steps.append(Step("zero", (filled,)))
            return filled
        if value.updates != self.updates[value.block]:
            raise NeedsXla("a value that is read after it was updated in place")
        return Buffer(value.block, *_describe(variable))

    def apply(self, kind: str, operand: Buffer, variable: Any, setting: Any = None) -> Buffer:
        result = self._allocate(variable)
        self.steps.append(Step(kind, (operand, result), setting))
        return result

    def _value(self, variable: Any) -> _Value:
        if not isinstance(variable, core.Literal) and variable in self.values:
            return self.values[variable]
        if not isinstance(variable, core.Literal) or any(np.asarray(variable.val).tobytes()):
            raise NeedsXla("a constant")
        return _ZEROS

    def _allocate(self, variable: Any) -> Buffer:
        self.updates.append(0)
        return Buffer(len(self.updates) - 1, *_describe(variable))

    def _launch(self, step: core.JaxprEqn) -> list[_Value]:
        inputs = list(map(self.buffer, step.invars))
        updated = primitive.updated_by(step.params)
        for i in updated.values():
            if inputs[i].block in self.read_only or sum(x.block == inputs[i].block for x in inputs) > 1:
                inputs[i] = self.apply("convert", inputs[i], step.invars[i])
            self.updates[inputs[i].block] += 1
        outputs = [inputs[updated[i]] if i in updated else self._allocate(x) for i, x in enumerate(step.outvars)]
        self.steps.append(Step("launch", (*inputs, *outputs), step))
        return [_Value(x.block, self.updates[x.block]) for x in outputs]


def _describe(variable: Any) -> tuple[tuple[int, ...], str]:
    aval = variable.aval
    if str(getattr(aval, "dtype", None)) not in _IN_TORCH:
        raise NeedsXla(f"a value of type {aval}")
    return aval.shape, str(aval.dtype)


def _converts_alike(source: str, result: str) -> bool:
    """Returns whether XLA and torch agree. They differ on values that the new type cannot hold."""
    if result == "int32":
        return source in ("bool", "int8", "int16", "int32", "uint8", "uint16")
    return result == "float32" or (result in ("bfloat16", "float16") and source != "float64")


def _broadcasts_indices(step: core.JaxprEqn) -> bool:
    """Only in NumPy's way, which lines up the last axes."""
    if step.primitive is not lax.broadcast_in_dim_p or _describe(step.invars[0])[1] != "int32":
        return False
    axes = step.params["broadcast_dimensions"]
    rank = len(step.params["shape"])
    return tuple(axes) == tuple(range(rank - len(axes), rank))


def _only_resizes(step: core.JaxprEqn) -> bool:
    params = step.params
    if step.primitive is lax.pad_p:
        return not any(low or interior for low, _high, interior in params["padding_config"])
    return step.primitive is lax.slice_p and not any(params["start_indices"]) and set(params["strides"] or ()) <= {1}
