"""A conversion of rows to or from fp8, as a value."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import Along
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.problems.quantised import FP8, RANGES, descale_of, saturate
from pallas_kernels.problems.segments import Segments


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conversion:
    """x [rows, heads, dim] times its descale, or over it."""

    x: Annotated[Ref, Along("t...h-", "x")]
    dtype: Any = field(metadata={"static": True})
    descale: Annotated[Ref | None, Along("bk", repeats=True)] = None
    tokens: Segments | None = None
    divides: bool = field(default=False, metadata={"static": True})

    def result_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.x.shape, self.dtype)

    def factor(self, row: Array, head: Array) -> Any:
        if self.tokens is None:
            return 1.0
        descale = descale_of(self.descale, self.tokens.owner(row), head, self.x.shape[1])
        return jnp.where(descale == 0, 0.0, 1 / descale) if self.divides else descale

    def apply(self, values: Array, factor: Any) -> Array:
        """Returns float32, for the caller to round."""
        values = values.astype(F32) * factor
        return saturate(values, FP8) if self.dtype == FP8 else values


def descale_for(largest: Array) -> Array:
    """Returns the finest descale for values up to that size."""
    return jnp.where(largest == 0, 1.0, largest / RANGES[FP8][1])
