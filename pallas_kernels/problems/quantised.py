"""What quantised numbers mean in a cache, an input or an output. Both backends run this code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.core.axes import WHOLE, Along
from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.scores import Constant, Scalar

FP8 = jnp.dtype(jnp.float8_e4m3fn)
INT8 = jnp.dtype(jnp.int8)
INT4_PAIRS = jnp.dtype(jnp.uint8)
"""A byte holds two int4 in two's complement: the even channel in its low half."""

RANGES = {FP8: (-448.0, 448.0), INT8: (-128.0, 127.0), INT4_PAIRS: (-8.0, 7.0)}

_LEAST_SCALE = 2.0**-120  # of zeros. A larger one could drown the other tokens' weights in a decode


def per_element(dtype: DTypeLike) -> int:
    """The values in one element of an array."""
    return 2 if dtype == INT4_PAIRS else 1


def saturate(x: Array, dtype: DTypeLike, *, symmetric: bool = False) -> Array:
    """Returns float32 that converts to the quantised type without overflow.

    An integer type takes NaN as 0, or if it is `symmetric` as its least value, which nothing else becomes.
    """
    low, high = RANGES[jnp.dtype(dtype)]
    for_nan = low if symmetric else 0.0
    low = -high if symmetric else low
    x = jnp.where(x < low, low, jnp.where(x > high, high, x))
    return x if dtype == FP8 else jnp.where(x == x, lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN), for_nan)


def positive(scale: Array) -> Array:
    """Returns NaN for a scale that is not. Dividing by 0 would saturate, and look like a result."""
    return jnp.where(scale > 0, scale, jnp.nan)


def pack_int4(even: Array, odd: Array) -> Array:
    return ((even.astype(jnp.int32) & 15) | ((odd.astype(jnp.int32) & 15) << 4)).astype(INT4_PAIRS)


def stored_values(pages: Array) -> Array:
    """Returns the stored numbers in float32, outside a kernel."""
    if pages.dtype == INT4_PAIRS:
        pages = jnp.stack([pages << 4, pages], axis=-1).astype(jnp.int8).reshape(*pages.shape[:-1], -1) >> 4
    return pages.astype(jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Coding:
    """x = (stored - zero) * scale.

    Each is [1], [heads], [heads, dim], or per token like the pages without their last axis. `map` turns those
    into values that broadcast against a block of rows.
    """

    scale: Ref = None  # either may be None
    zero: Ref = None

    @property
    def per_token(self) -> bool:
        return self.scale is not None and len(self.scale.shape) == 3

    @property
    def is_plain(self) -> bool:
        return self.scale is None and self.zero is None

    @classmethod
    def covering(cls, least: Array, most: Array, dtype: DTypeLike, *, with_zero: bool) -> "Coding":
        """Returns the finest coding that holds a range of values, and 0."""
        low, high = RANGES[jnp.dtype(dtype)]
        least = jnp.minimum(least, 0.0)
        most = jnp.maximum(most, 0.0)
        scale = most / (high - low) - least / (high - low) if with_zero else jnp.maximum(most, -least) / high
        scale = jnp.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
        return cls(scale, low - least / scale if with_zero else None)

    def map(self, function: Callable[[Ref], Array]) -> "Coding":
        return Coding(*(None if x is None else function(x) for x in (self.scale, self.zero)))

    def encode(self, x: Array, dtype: DTypeLike) -> Array:
        x = x if self.scale is None else x / self.scale
        return saturate(x if self.zero is None else x + self.zero, dtype)

    def decode(self, stored: Array) -> Array:
        stored = stored if self.zero is None else stored - self.zero
        return stored if self.scale is None else stored * self.scale


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """Quantises an output. `shift` and `smooth` are [heads, dim]."""

    scale: Annotated[Scalar, WHOLE]
    shift: Annotated[Ref | None, Along("h-")] = None
    smooth: Annotated[Ref | None, Along("h-")] = None

    def apply(self, out: Array, dtype: DTypeLike, read: Callable[[Ref], Array]) -> Array:
        """`read` gives each element of the output its entry."""
        out = out if self.shift is None else out + read(self.shift)
        out = out if self.smooth is None else out * read(self.smooth)
        scale = self.scale[0] if isinstance(self.scale, Constant) else positive(self.scale[0])
        return saturate(out / scale, dtype, symmetric=True)


def finished(out: Array, dtype: DTypeLike, epilogue: Epilogue | None) -> Array:
    """Quantises and rounds an output outside a kernel. Its last axes are those of the epilogue's arrays."""
    return rounded(out if epilogue is None else epilogue.apply(out, dtype, lambda x: x).reshape(out.shape), dtype)


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """Rounds outside a kernel. On a GPU, XLA would drop a rounding to fp8 whose result is converted back."""
    return lax.optimization_barrier(x.astype(dtype)) if dtype == FP8 else x.astype(dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Descales:
    """x = stored * descale, for fp8 inputs. Each is [1 or requests, a divisor of the heads]."""

    q: Annotated[Ref | None, Along("bh", repeats=True)]
    k: Annotated[Ref | None, Along("bh", repeats=True)]
    v: Annotated[Ref | None, Along("bh", repeats=True)]
    heads: int = field(metadata={"static": True})

    def of_products(self, request: Int, head: Array) -> Any:
        return descale_of(self.q, request, head, self.heads) * descale_of(self.k, request, head, self.heads)

    def of_output(self, request: Int, head: Array) -> Any:
        return descale_of(self.v, request, head, self.heads)


def descale_of(descales: Ref | None, request: Int, head: Array, heads: int) -> Any:
    if descales is None:
        return 1.0
    return descales[request if descales.shape[0] > 1 else 0, divide(head, heads // descales.shape[1])]
