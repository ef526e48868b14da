"""Records a function by calling it on symbols in place of tensors.

That takes a fraction of a millisecond, so it is done at every call, and a closure that has changed is never stale.
Python integers become tensors, so that a new window or length compiles nothing. torch.compile traces all of this.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_bridge._masks.operations import NEED_A_CONSTANT, ON_FLOATS, OPERATIONS, OTHER_NAMES
from torch_bridge._masks.recorded import Recorded, replay

_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}
_CASTS |= {"double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_FILLS = {"new_zeros": 0, "new_ones": 1, "zeros_like": 0, "ones_like": 1}
_REFLECTED = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_UNCHANGING = "clone", "contiguous", "squeeze", "cpu", "cuda"
_TO_BOOL = "eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite"


def record(name: str, function: Callable[..., Any], device: torch.device) -> Recorded:
    """`name` is "mask" for a function of (b, h, i, j), and "score" for one that takes a logit first."""
    tape = _Tape(name, device)
    logit = [Symbol(tape, "%0", torch.float32)] if name == "score" else []
    indices = [Symbol(tape, f"%{len(logit) + i}", torch.int32, is_index=True) for i in range(4)]
    tape.values = len(logit) + len(indices)
    with _Recording():
        value = function(*logit, *indices)
    result = tape.word(value)
    return Recorded("\n".join([*tape.lines, result]), tuple(tape.tensors))


def call(recorded: Recorded, *arguments: "Symbol") -> Any:
    """Records a function again, within another."""
    tape = arguments[0].tape

    def apply(name: str, operands: list[Any], keywords: dict[str, Any]) -> Any:
        if name == "index":
            return tape.step(name, [tape.tensor(operands[0]), *map(tape.word, operands[1:])], operands[0].dtype)
        return tape.apply(name, tuple(operands), keywords)

    return replay(recorded.text, recorded.tensors, arguments, apply, lambda name: getattr(torch, name))


class _Tape:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.values = 0
        self.lines: list[str] = []
        self.tensors: list[Tensor] = []

    def step(self, name: str, words: list[str], dtype: torch.dtype) -> "Symbol":
        self.lines.append(" ".join([name, *words]))
        self.values += 1
        return Symbol(self, f"%{self.values - 1}", dtype)

    def word(self, value: Any, *, is_constant: bool = False) -> str:
        if isinstance(value, Symbol):
            return value.word
        if isinstance(value, Tensor) and value.numel() == 1:
            return self.tensor(value if value.ndim == 0 else value.reshape(()))
        if isinstance(value, (Tensor, _Row)):
            self.refuse("an operation on a whole row or table, where it takes only single entries")
        if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            return self._integer(value, is_constant=is_constant)
        if isinstance(value, str):
            return f"'{value}'"
        if value is None or isinstance(value, (bool, float, torch.dtype)):
            return f"{value}"
        if not hasattr(value, "item"):
            self.refuse(f"{type(value)}")
        return self.word(value.item(), is_constant=is_constant)

    def _integer(self, value: Any, *, is_constant: bool) -> str:
        if not -(2**31) <= value < 2**31:
            if not -(2**63) <= value < 2**63:
                self.refuse("an integer of over 64 bits")
            return self.tensor(torch.full((), value, dtype=torch.int64, device=self.device))
        if is_constant or -1 <= value <= 1:
            return f"{int(value)}"
        return self.tensor(torch.full((), value, dtype=torch.int32, device=self.device))

    def tensor(self, tensor: Tensor) -> str:
        if self.name == "score" and tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                "a tensor that a score function closes over has no gradient: pass what is learned as the bias of "
                "torch_bridge.attention, or else detach it"
            )
        for number, known in enumerate(self.tensors):
            if known is tensor:
                return f"@{number}"
        self.tensors.append(tensor)
        return f"@{len(self.tensors) - 1}"

    def refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(f"jattn cannot record {what} in a {self.name} function")

    def apply(self, name: str, operands: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Records a function or a method of torch, whose first operand is `self` for a method."""
        first = operands[0]
        name = OTHER_NAMES.get(name, name)
        if name in _UNCHANGING:
            return first
        if name in _CASTS or name in ("to", "type", "type_as"):
            return self._converted(first, _CASTS.get(name), [*operands[1:], *keywords.values()])
        if name in _FILLS or name in ("new_full", "full_like"):
            value = _FILLS[name] if name in _FILLS else keywords.get("fill_value", operands[-1])
            return self._converted(value, keywords.get("dtype") or first.dtype, [])
        if name not in OPERATIONS or name in ("to", "index") or (name in ("maximum", "minimum") and len(operands) != 2):
            self.refuse(f"the operation {name!r}")
        words = [self.word(x, is_constant=i == 1 and name in NEED_A_CONSTANT) for i, x in enumerate(operands)]
        words += [f"{keyword}={self.word(x)}" for keyword, x in keywords.items()]
        return self.step(name, words, _result_type(name, operands, keywords))

    def _converted(self, value: Any, dtype: torch.dtype | None, given: list[Any]) -> Any:
        for target in given:
            dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
        return value if dtype is None else self.step("to", [self.word(value), f"{dtype}"], dtype)


def _result_type(name: str, operands: tuple[Any, ...], keywords: dict[str, Any]) -> torch.dtype:
    """It serves only a function that asks for a value's `dtype`."""
    if name in _TO_BOOL or name.startswith("logical"):
        return torch.bool
    numbers = operands[1:] if name == "where" else operands
    dtype = torch.bool
    for x in numbers:
        dtype = torch.promote_types(dtype, x.dtype) if isinstance(x, (Symbol, Tensor)) else dtype
    is_float = name in ON_FLOATS or (name == "div" and keywords.get("rounding_mode") is None)
    if not dtype.is_floating_point and (is_float or any([isinstance(x, float) for x in numbers])):  # noqa: C419
        return torch.float32
    return torch.int32 if dtype == torch.bool and any([type(x) is int for x in numbers]) else dtype  # noqa: C419


class _Row:
    """A table, of which only the first axes have an index so far."""

    def __init__(self, tape: _Tape, table: Tensor, index: tuple[Any, ...]) -> None:
        self.tape = tape
        self.table = table
        self.index = index

    def __getattr__(self, name: str) -> NoReturn:
        self.tape.refuse(f"{name!r} of a whole row")

    def __getitem__(self, more: Any) -> Any:
        tape = self.tape
        index = self.index + (tuple(more) if isinstance(more, (tuple, list)) else (more,))
        if len(index) < self.table.ndim:
            return _Row(tape, self.table, index)
        if len(index) > self.table.ndim:
            raise IndexError(
                f"too many indices for a tensor of shape {list(self.table.shape)} in a {tape.name} function"
            )
        words = [tape.word(_from_the_start(i, size)) for i, size in zip(index, self.table.shape, strict=True)]
        return tape.step("index", [tape.tensor(self.table), *words], self.table.dtype)


def _from_the_start(index: Any, size: int) -> Any:
    """A table may be padded to a bucket, so an index from its end is counted from its start here."""
    if isinstance(index, Symbol) and index.is_index:
        return index
    if isinstance(index, (Symbol, Tensor)):
        is_negative: Any = operator.lt(index, 0)
        return is_negative * size + index
    return index + size if isinstance(index, (int, torch.SymInt)) and index < 0 else index


@torch.compiler.assume_constant_result
def _read_name(function: Any) -> tuple[str, bool]:
    """Returns the name of a function's operation, and whether it takes its operands the other way round."""
    name = function.__name__
    if name.startswith("__") or name in ("and_", "or_"):
        name = name.strip("_")
    return (name[1:], True) if name.startswith("r") and name[1:] in _REFLECTED else (name, False)


def _operator(name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Symbol", *other: Any) -> Any:
        return self.tape.apply(name, (*other, self) if is_reflected else (self, *other), {})

    return apply


class _Recording(TorchFunctionMode):
    """Takes the calls of torch that have a symbol among their operands. torch.compile shows indexing only to a mode."""

    def __torch_function__(self, function: Any, _types: Any, operands: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        index = operands[1] if len(operands) > 1 and isinstance(operands[1], (tuple, list)) else ()
        symbols = [x for x in (*operands, *index, *keywords.values()) if isinstance(x, Symbol)]
        if not symbols:
            return function(*operands, **keywords)
        tape = symbols[0].tape
        name, is_reflected = _read_name(function)
        if name == "getitem":
            return _Row(tape, operands[0], ())[operands[1]]
        keywords = {keyword: x for keyword, x in keywords.items() if keyword not in ("device", "inplace")}
        return tape.apply(name, (operands[1], operands[0]) if is_reflected else tuple(operands), keywords)


class Symbol:
    """Stands for a tensor with no axes."""

    shape = ()
    ndim = 0

    def __init__(self, tape: _Tape, word: str, dtype: torch.dtype, *, is_index: bool = False) -> None:
        self.tape = tape
        self.word = word
        self.dtype = dtype
        self.device = tape.device
        self.is_index = is_index  # then it is never negative

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Makes torch's functions accept a symbol. `_Recording` takes the call."""
        return NotImplemented

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)

        def method(*operands: Any, **keywords: Any) -> Any:
            ordered = (operands[0], self, *operands[1:]) if name == "where" else (self, *operands)
            return self.tape.apply(
                name, ordered, {keyword: x for keyword, x in keywords.items() if keyword != "device"}
            )

        return method

    def __bool__(self) -> bool:
        raise TypeError(
            f"the arguments of a {self.tape.name} function have no values yet: use &, |, ~ and torch.where in place of "
            "and, or, not and if"
        )


for _name in (*_REFLECTED, "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in _REFLECTED:
    setattr(Symbol, f"__r{_name}__", _operator(_name, is_reflected=True))
