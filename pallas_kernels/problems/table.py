"""A small array that is a function of its index, as a value."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from pallas_kernels.core.axes import WHOLE


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """Its entry at an index is `entry(*operands, *index)`.

    `entry` gets many indices at once, and may only index its operands. Out of range they read as zero.
    """

    shape: tuple[int, ...] = field(metadata={"static": True})
    entry: Callable[..., Any] = field(metadata={"static": True})
    operands: Annotated[tuple[Any, ...], WHOLE] = ()
    dtype: Any = field(default=jnp.int32, metadata={"static": True})

    def result_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)
