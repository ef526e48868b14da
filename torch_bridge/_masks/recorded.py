"""A function of a pair, as text and the tensors that it reads. The text can be a static argument of an op.

Each line is one step: an operation's name, and then its operands. `%3` is the value with that number, where the
function's arguments come first and then the steps. `@0` is a tensor. Others are Python's literals or torch's types.
The last line names the result.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from torch_bridge._masks.operations import OPERATIONS


class Recorded(NamedTuple):
    text: str
    tensors: tuple[Tensor, ...]

    def on_tensors(self, *arguments: Tensor) -> Tensor:
        """Runs the function in torch. The arguments broadcast against each other."""
        device = arguments[0].device

        def apply(name: str, operands: list[Any], keywords: dict[str, Any]) -> Any:
            first, *rest = operands
            if not isinstance(first, Tensor):
                dtype = rest[0] if name == "to" else torch.result_type(first, rest[0])
                first = torch.full((), first, dtype=dtype, device=device)
            if name == "index":
                return first[tuple(rest)]
            return first.to(*rest) if name == "to" else getattr(torch, name)(first, *rest, **keywords)

        tensors = [tensor.to(device) for tensor in self.tensors]
        return replay(self.text, tensors, arguments, apply, lambda name: getattr(torch, name))


def on_arrays(text: str, arrays: Sequence[Any]) -> Callable[..., Any]:
    """Returns the function for JAX, which must be `keeping_64_bits` when it calls that."""

    def apply(name: str, operands: list[Any], keywords: dict[str, Any]) -> Any:
        is_wide = any(isinstance(x, Array) and x.dtype == jnp.float64 for x in (*operands, *keywords.values()))

        def exact(x: Any) -> Any:
            """JAX would round a Python float to 32 bits on its way to a float64."""
            return jnp.asarray(x, jnp.float64) if is_wide and isinstance(x, float) else x

        return OPERATIONS[name](*map(exact, operands), **{keyword: exact(x) for keyword, x in keywords.items()})

    return lambda *arguments: replay(text, arrays, arguments, apply, jnp.dtype)


def shifted(text: str, arguments: int, argument: int, by: int) -> str:
    """Returns the text of a function of that many arguments, which first adds a number to one of them."""
    if not by or f"%{argument}" not in text.replace("=", " ").split():
        return text

    def renumbered(word: str) -> str:
        keyword, mark, number = word.partition("%")
        if not mark:
            return word
        value = int(number)
        return f"{keyword}%{arguments if value == argument else value + (value >= arguments)}"

    lines = [" ".join([renumbered(word) for word in line.split()]) for line in text.split("\n")]
    return "\n".join([f"add %{argument} {by}", *lines])


def replay(
    text: str, tensors: Sequence[Any], arguments: Sequence[Any], apply: Callable[..., Any], dtype: Callable[[str], Any]
) -> Any:
    values = list(arguments)

    def read(word: str) -> Any:
        if word[0] in "%@":
            return (values if word[0] == "%" else tensors)[int(word[1:])]
        if word.startswith("torch."):
            return dtype(word.removeprefix("torch."))
        return float(word) if word in ("inf", "-inf", "nan") else ast.literal_eval(word)

    *steps, result = text.split("\n")
    for name, *words in map(str.split, steps):
        keywords = {word.split("=")[0]: read(word.split("=")[1]) for word in words if "=" in word}
        values.append(apply(name, [read(word) for word in words if "=" not in word], keywords))
    return read(result)
