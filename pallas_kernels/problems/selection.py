"""The choice of each token's best keys by an indexer, as in DeepSeek-V3.2 (2025). Both backends use it."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.axes import Along
from pallas_kernels.core.integers import choose, clamp
from pallas_kernels.core.types import Ref
from pallas_kernels.problems.keys import Keys, PagedKeys
from pallas_kernels.problems.segments import Segments

NO_RESULT = 2**31 - 1
"""Stands for NaN among indices. It is past every page table, so attention turns it into NaN."""


class KeyRange(NamedTuple):
    first: Array
    end: Array  # not below the first
    is_bad: Array | bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Selection:
    """The keys have one head and no values, and pages have no lengths."""

    q: Annotated[Ref, Along("t...", "q")]  # [rows, heads, dim]
    weights: Annotated[Ref, Along("t...", "weights")]  # [rows, heads]
    starts: Annotated[Ref | None, Along("t...")]  # [rows]
    ends: Annotated[Ref, Along("t...")]
    queries: Segments
    keys: Keys
    count: int = field(metadata={"static": True})

    def result_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.ends.shape, self.count), jnp.int32)

    def key_range(self, row: Array) -> KeyRange:
        """A row that belongs to no request has no keys."""
        queries = self.queries
        is_live = queries.token(row).is_live
        row = jnp.minimum(row, queries.rows - 1)
        end = choose(is_live, self.ends[row], 0)
        is_bad = (end > self.keys.capacity) | queries.is_bad(queries.holder(row))
        end = clamp(end, 0, self.keys.capacity)
        return KeyRange(end * 0 if self.starts is None else clamp(self.starts[row], 0, end), end, is_bad)

    def spoiled(self, scores: Array, request: Array, key: Array) -> Array:
        """Makes the scores of keys that have no page NaN."""
        if not isinstance(self.keys, PagedKeys):
            return scores
        page, _ = self.keys.find(request, key)
        assert page is not None
        return jnp.where(page < self.keys.k.shape[0], scores, jnp.nan)


def as_ordered_integers(scores: Array) -> Array:
    """Returns int32 that compare as the float32 scores do. Only NaN can become the least of all."""
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0.0, scores), jnp.int32)
    return bits ^ ((bits >> 31) & (2**31 - 1))
