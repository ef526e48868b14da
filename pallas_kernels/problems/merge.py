"""A merge of partial attention results as a value, and its arithmetic in both passes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.core import views
from pallas_kernels.core.axes import Along
from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.problems.quantised import Epilogue
from pallas_kernels.problems.scores import finite, reciprocal

MAX_MERGED_ROWS = 2**31 - 2**10


class Part(NamedTuple):
    """Partial results, as values or as the arrays that hold them.

    The `remainder` is what rounding took from the LSE. Near -1e9 that is all of log(keys), and without it parts of any
    size would weigh the same.
    """

    out: Any
    lse: Any
    remainder: Any = None

    @classmethod
    def types(cls, rows: int, heads: int, dim: int) -> "Part":
        by_row = jax.ShapeDtypeStruct((rows, heads), F32)
        return cls(jax.ShapeDtypeStruct((rows, heads, dim), F32), by_row, by_row)


class Merged(NamedTuple):
    """A running merge. Both backends run this code, each with its own way to repeat a vector along rows."""

    out: Array
    row_max: Array
    total: Array

    def absorb(self, parts: Sequence[Part], per_row: Callable[[Array], Array]) -> "Merged":
        row_max = functools.reduce(jnp.maximum, (part.lse for part in parts), self.row_max)
        rescale = jnp.exp(self.row_max - finite(row_max))
        out = self.out * per_row(rescale)
        total = self.total * rescale
        for part in parts:
            exponent = part.lse - finite(row_max)
            weight = jnp.exp(exponent if part.remainder is None else exponent + part.remainder)
            out += jnp.where(per_row(part.lse) == -jnp.inf, 0.0, part.out.astype(F32)) * per_row(weight)
            total += weight
        return Merged(out, row_max, total)

    def spoiled(self, is_bad: Array | bool) -> "Merged":
        """Makes the results NaN if the flag is set."""
        return self if is_bad is False else self._replace(total=self.total + jnp.where(is_bad, jnp.nan, 0.0))

    def finish(self, per_row: Callable[[Array], Array]) -> Part:
        lse = finite(self.row_max) + jnp.log(self.total)
        remainder = finite(jnp.log(self.total) - (finite(lse) - finite(self.row_max)))
        return Part(self.out * per_row(reciprocal(self.total)), lse, remainder)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parts:
    """Arrays [parts, ..., dim] and [parts, ...], or two tuples of arrays without the first axis.

    Under `vmap`, the mapped axes come before that of the parts, which is then `stack_axis`.
    """

    outs: Annotated[Any, lambda parts, _: Along("-*-" if parts.is_stacked else "*-", "outs")]
    lses: Annotated[Any, lambda parts, _: Along("-*" if parts.is_stacked else "*", "lses")]
    out_dtype: DTypeLike = field(metadata={"static": True})
    epilogue: Epilogue | None = None  # its heads repeat along the rows
    remainders: Annotated[Ref | None, Along("-*")] = None  # of stacked LSEs
    stack_axis: int = field(default=0, metadata={"static": True})

    @property
    def is_stacked(self) -> bool:
        return not isinstance(self.outs, tuple)

    @property
    def count(self) -> int:
        return self.outs.shape[self.stack_axis] if self.is_stacked else len(self.outs)

    def result_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        if self.is_stacked:
            shape = self.outs.shape[: self.stack_axis] + self.outs.shape[self.stack_axis + 1 :]
        else:
            shape = self.outs[0].shape
        return jax.ShapeDtypeStruct(shape, self.out_dtype), jax.ShapeDtypeStruct(shape[:-1], F32)

    def flat_result_types(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        out, lse = self.result_types()
        return out.update(shape=(lse.size, out.shape[-1])), lse.update(shape=(lse.size,))

    def flattened(self) -> "Parts":
        """Returns the parts with one axis of rows, and one for the mapped axes before the parts if there are any.

        Only a backend may take this step, since not every sharding could follow it.
        """
        out, lse = self.result_types()
        mapped = [math.prod(lse.shape[: self.stack_axis])] if self.stack_axis else []
        shape = *mapped, *([self.count] if self.is_stacked else []), math.prod(lse.shape[self.stack_axis :])
        outs = jax.tree.map(lambda x: views.reshape(x, (*shape, out.shape[-1])), self.outs)
        lses, remainders = jax.tree.map(lambda x: views.reshape(x, shape), (self.lses, self.remainders))
        return replace(self, outs=outs, lses=lses, remainders=remainders, stack_axis=len(mapped))

    def index(self, part: Int, row: Array) -> tuple[Any, ...]:
        """Returns the index of a part's row in the stacked and flattened arrays."""
        if self.stack_axis == 0:
            return part, row
        call, own_row = split(row, self.lses.shape[-1])
        return call, part, own_row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MergeBackward:
    parts: Parts
    d_out: Annotated[Ref, Along("*-")]
    d_lse: Annotated[Ref | None, Along("*")]
    wanted: tuple[tuple[bool, ...], tuple[bool, ...]] = field(metadata={"static": True})  # of outs, and of lses

    def gradient_types(self) -> Parts:
        def types(arrays: Any, wanted: tuple[bool, ...]) -> Any:
            leaves, tree = jax.tree.flatten(arrays)
            return jax.tree.unflatten(tree, [like(x) if flag else None for x, flag in zip(leaves, wanted, strict=True)])

        parts = self.parts
        return replace(parts, outs=types(parts.outs, self.wanted[0]), lses=types(parts.lses, self.wanted[1]))

    def flattened(self) -> "MergeBackward":
        parts = self.parts.flattened()
        out, lse = parts.flat_result_types()
        d_lse = None if self.d_lse is None else views.reshape(self.d_lse, lse.shape)
        return replace(self, parts=parts, d_out=views.reshape(self.d_out, out.shape), d_lse=d_lse)


class Totals(NamedTuple):
    """Both backends run this code. A part's `dot` is that of its output and the merged output's cotangent."""

    dots: Merged  # merged like outputs of one column
    d_lse: Array | float

    def weight(self, lse: Array) -> Array:
        return jnp.exp(lse - finite(self.dots.row_max)) * reciprocal(self.dots.total)

    def d_part(self, lse: Array, d_out: Array, per_row: Callable[[Array], Array]) -> Array:
        return jnp.where(per_row(lse) == -jnp.inf, 0.0, d_out.astype(F32) * per_row(self.weight(lse)))

    def d_part_lse(self, lse: Array, dot: Array) -> Array:
        mean = self.dots.out * reciprocal(self.dots.total)
        return jnp.where(lse == -jnp.inf, 0.0, self.weight(lse) * (dot - mean + self.d_lse))
