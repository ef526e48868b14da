"""The torch operations that a mask or score function may apply to its arguments, each with its equal in JAX."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_SAME_NAME = (
    "abs sign square maximum minimum where remainder fmod floor_divide floor ceil round trunc isnan isinf isfinite "
    "logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not"
)
_SAME_NAME_ON_FLOATS = "exp exp2 expm1 log log2 log10 log1p sqrt tanh sinh cosh sin cos tan atan atan2 reciprocal"

ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME_ON_FLOATS.split()},
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "sigmoid": jax.nn.sigmoid,
}
"""The operations that give floats for integers too."""


def _common_type(*operands: Any) -> Any:
    """`jnp.result_type` would never give one of 64 bits."""
    return functools.reduce(jnp.add, operands).dtype


def _on_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch makes integers float32 there, where JAX would make an int64 a float64."""

    def apply(*operands: Any) -> Any:
        dtype = _common_type(*operands)
        dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.float32
        return function(*(jnp.asarray(x, dtype) for x in operands))

    return apply


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _on_floats(jnp.true_divide)(a, b)
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    dtype = _common_type(a, b)
    a, b = (jnp.asarray(x, dtype) for x in (a, b))
    return jnp.trunc(a / b) if jnp.issubdtype(dtype, jnp.floating) else lax.div(a, b)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: _on_floats(function) for name, function in ON_FLOATS.items()},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul", "neg", "pow")},
    "add": lambda a, b, alpha=None: a + (b if alpha is None else alpha * b),
    "sub": lambda a, b, alpha=None: a - (b if alpha is None else alpha * b),
    "div": _divide,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "clamp": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "clamp_min": lambda x, min: jnp.maximum(x, min),
    "clamp_max": lambda x, max: jnp.minimum(x, max),
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x).astype(x.dtype),
    "relu": jax.nn.relu,
    "to": lambda x, dtype: jnp.asarray(x, dtype),
    "index": lambda table, *index: table[index],
}
"""By the names of torch's functions. The last two are a conversion and indexing."""

OTHER_NAMES = {
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "max": "maximum",
    "min": "minimum",
    "clip": "clamp",
    "absolute": "abs",
    "negative": "neg",
    "subtract": "sub",
    "multiply": "mul",
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
}
"""Those of Python's operators, and torch's aliases."""

NEED_A_CONSTANT = frozenset(
    {"div", "floor_divide", "remainder", "fmod", "pow", "bitwise_left_shift", "bitwise_right_shift"}
)
"""Their second operand is compiled in if it is a Python integer, since a kernel is then many times faster."""
