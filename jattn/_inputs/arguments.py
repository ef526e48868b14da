"""Turns what callers pass into what the backends take, or says what is wrong with it.

Host values stay on the host here, so that they cost no device work and can be checked.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.core.sizes import varies
from pallas_kernels.problems.quantised import FP8, INT8, Epilogue
from pallas_kernels.problems.scores import Constant, Dropout, Scalar

type Values = ArrayLike | Sequence[Any]
"""A JAX or NumPy array, a number, or nested lists of numbers."""

type Shape = tuple[int | str, ...]
"""A string names an axis of any size. In a shape of strings, "..." stands for any number of axes."""

FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)))
_MASKS = tuple(map(np.dtype, ("bool", "int8", "uint8", "int32")))
_INT32 = np.iinfo(np.int32)


def one_of(name: str, dtype: DTypeLike, types: Sequence[np.dtype[Any]]) -> np.dtype[Any]:
    try:
        known = dtype is not None and jax.dtypes.canonicalize_dtype(dtype) in types
    except TypeError:
        known = False
    if not known:
        raise TypeError(f"{name} must be {', '.join(map(str, types[:-1]))} or {types[-1]}, got {dtype}")
    return jnp.dtype(jax.dtypes.canonicalize_dtype(dtype))


def typed(name: str, value: Values, shape: Shape) -> Array:
    array = jnp.asarray(as_array(name, value))
    require_shape(name, array, shape)
    return array


def activations(
    name: str, value: Values, shape: Shape, like: tuple[str, Any] | None = None, types: Sequence[Any] = FLOATS
) -> Array:
    """A floating-point array, with the type of the named array `like` if there is one."""
    array = typed(name, value, shape)
    one_of(name, array.dtype, types)
    if like is not None and array.dtype != like[1].dtype:
        raise TypeError(f"{name} must have the dtype of {like[0]}, {like[1].dtype}, got {array.dtype}")
    return array


def size(name: str, value: Any, least: int = 1) -> int:
    if varies(value) and value >= least:
        return value
    known = hasattr(value, "__index__") and not isinstance(value, jax.core.Tracer | bool)
    if not known or operator.index(value) < least:
        raise ValueError(
            f"{name} must be an integer >= {least}{'' if known else ', and static under jit'}, got {value!r}"
        )
    return operator.index(value)


def integers(name: str, value: Values, *shapes: Shape) -> Any:
    """An int32 array with at least one axis. Wider values saturate: wrapped, a bad index could become a valid one."""
    array = as_array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    require_shape(name, array, *shapes)
    if array.size and not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(_INT32.min, jnp.iinfo(array.dtype).min), _INT32.max)
    return _at_least_1d(array.astype(np.int32))


def optional_integers(name: str, value: Values | None, *shapes: Shape) -> Any:
    return None if value is None else integers(name, value, *shapes)


def floats(name: str, value: Values, *shapes: Shape, keep_shape: bool = False) -> Any:
    """A float32 array, by default with at least one axis."""
    array = as_array(name, value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    require_shape(name, array, *shapes)
    return array.astype(np.float32) if keep_shape else _at_least_1d(array.astype(np.float32))


def floats_as_given(name: str, value: Values, *shapes: Shape) -> Any:
    """An array that keeps its type if kernels can read that, since a converted copy would take a launch."""
    array = as_array(name, value)
    require_shape(name, array, *shapes)
    return array if array.dtype in FLOATS else floats(name, array, *shapes, keep_shape=True)


def flags(name: str, value: Values, shape: Shape) -> Any:
    """Booleans or 0/1 values, as an int32 array."""
    array = as_array(name, value)
    require_shape(name, array, shape)
    return (array if array.dtype in (np.int32, np.bool_) else array != 0).astype(np.int32)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, and static under jit, got {value!r}")
    return bool(value)


def scalar(name: str, value: ArrayLike, *, positive: bool = False) -> Scalar:
    """A host number becomes a constant of the compiled program, and a JAX array stays data."""
    array = floats(name, value, ())
    if not isinstance(array, np.ndarray):
        return array
    if not math.isfinite(number := float(array[0])) or (positive and number <= 0):
        raise ValueError(f"{name} must be finite{' and positive' * positive}, got {value}")
    return Constant(number)


def scale_for(scale: ArrayLike | None, key_dim: int) -> Scalar:
    return scalar("scale", key_dim**-0.5 if scale is None else scale)


def bias(value: Values | None, shape: tuple[int, ...]) -> Any:
    if value is None:
        return None
    array = _broadcastable("bias", value, shape)
    if array.dtype == bool:
        raise TypeError("bias must hold real numbers, got bool: pass booleans as mask")
    return array if array.dtype in FLOATS else floats("bias", array, array.shape)


def mask(value: Values | None, shape: tuple[int, ...]) -> Any:
    if value is None:
        return None
    return zeros_and_ones("mask", _broadcastable("mask", value, shape))


def require_one_reading(name: str, value: Values | None, batch: int, heads: int) -> None:
    """NumPy's rule gives the first of three axes to the heads, but padding masks have it for the batch."""
    if value is not None and len(shape := as_array(name, value).shape) == 3 and shape[0] > 1 and batch == heads > 1:
        raise ValueError(
            f"{name} of shape {list(shape)} could be [batch, queries, keys] or [heads, queries, keys]: pass "
            f"{name}[:, None] for the first, or {name}[None] for the second"
        )


def softcap(value: ArrayLike | None) -> Scalar | None:
    """A cap of 0 is none."""
    cap = None if value is None else scalar("softcap", value)
    if not isinstance(cap, Constant):
        return cap
    if cap.value < 0:
        raise ValueError(f"softcap must be finite and positive, or 0 or None for no cap, got {value}")
    return cap if cap.value else None


def window_side(name: str, value: Values | None) -> Any:
    """A side of -1 is open."""
    side = optional_integers(name, value, ())
    if not isinstance(side, np.ndarray) or side[0] >= 0:
        return side
    if side[0] < -1:
        raise ValueError(f"{name} must be >= 0, or -1 or None for no bound, got {value}")
    return None


def output(
    dtype: DTypeLike, scale: ArrayLike | None, shift: Values | None, smooth: Values | None, shape: tuple[int, ...]
) -> tuple[np.dtype[Any], Epilogue | None]:
    """The type of an output of that shape, and how it is quantised."""
    dtype = one_of("out_dtype", dtype, (*FLOATS, INT8, FP8))
    given = {"out_scale": scale, "out_shift": shift, "out_smooth": smooth}
    if dtype in FLOATS:
        if names := [name for name, value in given.items() if value is not None]:
            raise ValueError(f"{names[0]} needs an out_dtype of int8 or float8_e4m3fn, got {dtype}")
        return dtype, None
    by_head = [None if x is None else floats(name, x, (1, *shape)[-2:]) for name, x in list(given.items())[1:]]
    if dtype == INT8 and scale is None:
        raise ValueError("an out_dtype of int8 needs out_scale, such as the largest output that you expect over 127")
    return dtype, Epilogue(scalar("out_scale", 1.0 if scale is None else scale, positive=True), *by_head)


def descale(name: str, value: Values | None, count: int, *heads: int, positive: bool = False) -> Any:
    if value is None:
        return None
    sizes = dict.fromkeys(heads)
    array = floats(name, value, (), *((n,) for n in sizes), *((count, n) for n in sizes))
    require_not_negative(name, array, "")
    if positive and (known := _known(array)) is not None:
        require_finite(name, known, positive=True)
    return array if array.ndim == 2 else array[None]


def zeros_and_ones(name: str, array: Any) -> Any:
    """Floats are refused: on the device, nothing would tell an additive mask, which means the opposite, from 0 and 1.

    The array keeps its type if kernels can read that, since a converted copy could be large.
    """
    if_additive = f"pass an additive mask as {'bias' if name == 'mask' else f'`{name} == 0`'}"
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{name} must hold booleans or the integers 0 and 1, got {array.dtype}: {if_additive}, and one of zeros "
            f"and ones as `{name} != 0`"
        )
    known = None if array.dtype == bool else _known(array)
    if known is not None and (bad := known[(known != 0) & (known != 1)]).size:
        raise ValueError(f"{name} must hold booleans or 0 and 1, got {bad[0]}: {if_additive}")
    return array if array.dtype in _MASKS else array != 0


def dropout(rate: ArrayLike, key: Any, broadcast: bool) -> Dropout | None:
    checked = scalar("dropout_rate", rate)
    if isinstance(checked, Constant) and not 0 <= checked.value < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    if key is not None:
        typed = isinstance(key, Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        words = jax.random.key_data(key) if typed else as_array("dropout_key", key)
        if words.dtype != np.uint32 or words.ndim != 1 or not words.size:
            given = key if typed else words
            raise TypeError(f"dropout_key must be one key from jax.random, got {given.dtype}{list(given.shape)}")
    if isinstance(checked, Constant) and checked.value == 0:
        return None
    if key is None:
        raise ValueError("dropout_key must be given, unless dropout_rate is the Python number 0")
    return Dropout(checked, words, broadcast=broadcast)


def require_not_negative(name: str, value: Values, advice: str) -> None:
    values = _known(as_array(name, value))
    if values is not None and not (values >= 0).all():
        raise ValueError(f"{name} must be >= 0{advice}, got {values[~(values >= 0)][0]}")


def require_finite(name: str, values: np.ndarray[Any, Any], *, positive: bool = False) -> None:
    if (bad := values[~np.isfinite(values) | (positive & (values <= 0))]).size:
        raise ValueError(f"{name} must be finite{' and positive' * positive}, got {bad[0]}")


def require_shape(name: str, array: Any, *shapes: Shape) -> None:
    def fits(shape: Shape) -> bool:
        if "..." in shape:
            return len(array.shape) >= len(shape) - 1
        sizes = zip(shape, array.shape, strict=False)
        return len(shape) == len(array.shape) and all(isinstance(want, str) or want == got for want, got in sizes)

    if not any(map(fits, shapes)):
        wanted = " or ".join(f"[{', '.join(map(str, shape))}]" if shape else "[] (a number)" for shape in shapes)
        raise ValueError(f"{name} must have shape {wanted}, got {list(array.shape)}")


def require_heads(q: Array, name: str, heads: int, dims: Sequence[int], own: str = "q") -> None:
    """Checks q against the heads and head dims of the keys and values that `name` holds."""
    if heads == 0 or q.shape[-2] == 0 or q.shape[-2] % heads:
        raise ValueError(f"{own} must have a positive multiple of the {heads} heads of {name}, got {q.shape[-2]}")
    if 0 in dims:
        raise ValueError(f"the head dims of q, k and v must be positive, got {list(dims)}")


def as_array(name: str, value: Any) -> Any:
    if isinstance(value, Array):
        return value
    try:
        on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if on_device else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array or a list of equally long lists: {error}") from error
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.80}")
    return array


def _known(array: Any) -> Any:
    """Returns the values, unless they are traced or on a GPU."""
    if isinstance(array, jax.core.Tracer):  # under jax.grad without jit, it still has its value
        array = array.to_concrete_value()
        return None if array is None else _known(array)
    if isinstance(array, Array):
        if not array.is_fully_addressable:
            return None
        if any(device.platform != "cpu" for device in array.devices()):
            return None
    return np.asarray(array)


def _broadcastable(name: str, value: Values, shape: tuple[int, ...]) -> Any:
    """Gives an array as many axes as `shape`, without expanding it."""
    array = as_array(name, value)
    sizes = (1,) * (len(shape) - array.ndim) + array.shape
    if len(sizes) > len(shape) or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, queries, keys], which is {list(shape)}, got {list(array.shape)}"
        )
    return array.reshape(sizes)


def _at_least_1d(array: Any) -> Any:
    return array if array.ndim else array.reshape(1)
