"""Reads a lowered program as a list of kernel launches and small steps between them, if it is no more than that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64", "i1": "bool"}
_DTYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {"f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_SAME_BYTES = {"stablehlo.reshape", "stablehlo.broadcast_in_dim", "stablehlo.bitcast_convert"}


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
    """A launch has a Mosaic module as its `setting`, and a sum or a max its axes."""

    kind: str  # launch, zero, convert, sum, max, or resize, which cuts axes or extends them with zeros
    buffers: tuple[Buffer, ...]  # the operands, then the results
    setting: Any = None


class LaunchList(NamedTuple):
    operands: int
    steps: tuple[Step, ...]
    results: tuple[Buffer, ...]


class _Value(NamedTuple):
    """The contents of a block after `updates` kernels have changed it, or zeros if there is no block."""

    block: int | None
    updates: int = 0


_MINUS_INFINITY = _Value(None, -1)  # which only a max may start from


def read_launches(module: Any, operands: int, updates: Mapping[int, int]) -> LaunchList:
    """Result i must end up in the place of operand `updates[i]`. No other operand changes."""
    functions = {op.name.value: op for op in module.body.operations if op.operation.name == "func.func"}
    count = len(functions["main"].arguments)
    types = functions["main"].type.results
    if count != operands:  # JAX puts large constants, and the tokens of effects, before the operands
        raise NeedsXla("an operand that the caller does not have")
    reader = _Reader(functions, set(range(count)) - set(updates.values()), [0] * count)
    results: list[Buffer] = []
    for i, (value, type_) in enumerate(zip(reader.call("main", list(map(_Value, range(count)))), types, strict=True)):
        result = reader.buffer(value, type_)
        if i in updates and result.block != updates[i]:
            raise NeedsXla("an update that is not in place")
        if i not in updates and (result.block < count or any(result.block == other.block for other in results)):
            result = reader.apply("convert", result, type_)
        results.append(result)
    if not any(step.kind == "launch" for step in reader.steps):
        raise NeedsXla("no kernel")
    return LaunchList(count, tuple(reader.steps), tuple(results))


@dataclass
class _Reader:
    functions: dict[str, Any]
    read_only: set[int]
    updates: list[int]  # of each block so far
    steps: list[Step] = field(default_factory=list)

    def call(self, name: str, arguments: Sequence[_Value]) -> list[_Value]:
        function = self.functions[name]
        values = dict(zip(function.arguments, arguments, strict=True))
        *body, end = function.entry_block.operations
        for op in body:
            values.update(zip(op.results, self._read(op, [values[x] for x in op.operands]), strict=True))
        return [values[x] for x in end.operands]

    def buffer(self, value: _Value, type_: Any) -> Buffer:
        if value == _MINUS_INFINITY:
            raise NeedsXla("a constant")
        if value.block is None:
            filled = self._allocate(type_)
            self.steps.append(Step("zero", (filled,)))
            return filled
        if value.updates != self.updates[value.block]:
            raise NeedsXla("a value that is read after it was updated in place")
        return Buffer(value.block, *_describe(type_))

    def apply(self, kind: str, operand: Buffer, type_: Any, setting: Any = None) -> Buffer:
        result = self._allocate(type_)
        self.steps.append(Step(kind, (operand, result), setting))
        return result

    def _allocate(self, type_: Any) -> Buffer:
        self.updates.append(0)
        return Buffer(len(self.updates) - 1, *_describe(type_))

    def _read(self, op: Any, operands: list[_Value]) -> Sequence[_Value]:
        name = op.operation.name
        zero = _Value(None)
        if name == "func.call":
            return self.call(op.callee.value, operands)
        if name == "stablehlo.optimization_barrier":
            return operands
        if name == "stablehlo.custom_call" and op.call_target_name.value == "mosaic_gpu_v2":
            return self._launch(op, operands)
        if name == "stablehlo.constant" and (fill := _fill_of(op)) is not None:
            return [fill]
        if len(op.results) != 1 or not operands:
            raise NeedsXla(name)
        source, result = (Buffer(0, *_describe(x.type)) for x in (op.operands[0], op.result))
        if operands[0] == zero and name in (*_SAME_BYTES, "stablehlo.convert"):
            return [zero]
        if name in _SAME_BYTES and source.nbytes == result.nbytes and _keeps_order(op):
            return operands
        if name == "stablehlo.convert" and (result.dtype == "float32" or _converts_alike(source.dtype, result.dtype)):
            kind = "convert"
            setting = None
        elif (
            name == "stablehlo.reduce" and operands[1] == zero and source.dtype == "float32" and _reduces_by(op, "add")
        ):
            kind = "sum"
            setting = tuple(op.dimensions)
        elif name == "stablehlo.reduce" and operands[1] == _MINUS_INFINITY and _reduces_by(op, "maximum"):
            kind = "max"
            setting = tuple(op.dimensions)
        elif _only_resizes(op) and all(x == zero for x in operands[1:]):
            kind = "resize"
            setting = None
        else:
            raise NeedsXla(name)
        return [_Value(self.apply(kind, self.buffer(operands[0], op.operands[0].type), op.result.type, setting).block)]

    def _launch(self, op: Any, operands: list[_Value]) -> list[_Value]:
        config = op.attributes["mhlo.backend_config"]
        if any(
            name in config and config[name].value for name in ("use_custom_barrier", "uses_xla_collective_metadata")
        ):
            raise NeedsXla("a kernel that spans devices")
        inputs = [self.buffer(value, x.type) for value, x in zip(operands, op.operands, strict=True)]
        aliases = map(stablehlo.OutputOperandAlias, op.output_operand_aliases or ())
        updated = {(alias.output_tuple_indices or [0])[0]: alias.operand_index for alias in aliases}
        for i in updated.values():
            if inputs[i].block in self.read_only or sum(x.block == inputs[i].block for x in inputs) > 1:
                inputs[i] = self.apply("convert", inputs[i], op.operands[i].type)
            self.updates[inputs[i].block] += 1
        outputs = [inputs[updated[i]] if i in updated else self._allocate(x.type) for i, x in enumerate(op.results)]
        self.steps.append(Step("launch", (*inputs, *outputs), config["module"].value_bytes))
        return [_Value(x.block, self.updates[x.block]) for x in outputs]


def _describe(type_: Any) -> tuple[tuple[int, ...], str]:
    if not isinstance(type_, ir.RankedTensorType) or str(type_.element_type) not in _DTYPES:
        raise NeedsXla(f"a value of type {type_}")
    return tuple(type_.shape), _DTYPES[str(type_.element_type)]


def _fill_of(constant: Any) -> _Value | None:
    _describe(constant.result.type)  # the bindings cannot read constants of every type
    if not isinstance(constant.value, ir.DenseElementsAttr) or not constant.value.is_splat:
        return None
    value = constant.value.get_splat_value().value
    if value == -math.inf:
        return _MINUS_INFINITY
    return _Value(None) if value == 0 and not np.signbit(value) else None


def _keeps_order(op: Any) -> bool:
    axes = list(getattr(op, "broadcast_dimensions", ()))
    return axes == sorted(axes)


def _converts_alike(source: str, result: str) -> bool:
    """Returns whether XLA and torch agree. They differ on values that the new type cannot hold."""
    if result == "int32":
        return source in ("bool", "int8", "int16", "int32", "uint8", "uint16")
    return result in ("bfloat16", "float16") and source != "float64"


def _reduces_by(op: Any, name: str) -> bool:
    return [one.operation.name for one in op.body.blocks[0].operations] == [f"stablehlo.{name}", "stablehlo.return"]


def _only_resizes(op: Any) -> bool:
    if op.operation.name == "stablehlo.pad":
        return not any(op.edge_padding_low) and not any(op.interior_padding)
    return op.operation.name == "stablehlo.slice" and not any(op.start_indices) and set(op.strides) <= {1}
