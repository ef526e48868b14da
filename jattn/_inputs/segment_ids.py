"""Reads `segment_ids`, which only matter by which of them are equal."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from pallas_kernels.problems.segments import Segments

type SegmentIds = Values | tuple[Values, Values]
"""[batch, length], or a pair of those for the queries and the keys."""


def of_tokens(ids: Values, shape: tuple[int, ...]) -> Any:
    """Returns int32 ids of that shape, [batch, length]."""
    return _as_int32([_integers("segment_ids", ids, shape)])[0]


def ids_of_rows(ids: Values | None, tokens: Segments) -> Any:
    """Returns int32 ids for the tokens of a batch that is not packed, or None if there are none."""
    if ids is None:
        return None
    if tokens.is_packed:
        raise ValueError(
            "pass segment_ids for documents in the rows of a batch, or cu_seqlens for packed input, got both"
        )
    return of_tokens(ids, (tokens.count, tokens.longest))


def of_queries_and_keys(ids: Any, queries: tuple[int, int], keys: tuple[int, int]) -> list[Any]:
    """Returns int32 ids of those two shapes."""
    if isinstance(ids, tuple | list) and len(ids) == 2 and arguments.as_array("segment_ids", ids[0]).ndim == 2:
        return _as_int32([_integers(f"segment_ids[{i}]", ids[i], shape) for i, shape in enumerate((queries, keys))])
    if queries != keys:
        raise ValueError(
            f"with {queries[1]} queries and {keys[1]} keys, segment_ids must be a pair of arrays, of shapes "
            f"{list(queries)} and {list(keys)}"
        )
    return [of_tokens(ids, queries)] * 2


def starts(ids: Array) -> Array:
    """Marks the tokens whose id differs from that of the token before."""
    return ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)


def _integers(name: str, ids: Values, shape: tuple[int, ...]) -> Any:
    array = arguments.as_array(name, ids)
    if array.size and array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    arguments.require_shape(name, array, shape)
    return array


def _as_int32(arrays: Sequence[Any]) -> list[Any]:
    """Ids of 64 bits, such as hashes, are numbered anew, since cutting them short could make two of them equal."""
    if all(array.dtype.itemsize <= 4 for array in arrays):
        return [array.astype(np.int32) for array in arrays]
    xp: Any = np if all(isinstance(array, np.ndarray) for array in arrays) else jnp
    known = xp.sort(xp.concatenate([array.reshape(-1) for array in arrays]))
    return [xp.searchsorted(known, array).astype(np.int32) for array in arrays]
