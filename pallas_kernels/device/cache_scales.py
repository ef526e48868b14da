"""Reads a quantised cache's scales and zero points in a kernel."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.problems.attention import Request
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.quantised import Coding


def of_heads(coding: Coding, head: Array, tile: Fragment, first_column: Int = 0) -> Coding:
    """Loads a coding that is not per token, for a tile of one head or of a head to each row. Scalars stay scalars."""

    def read(ref: Ref) -> Array:
        if len(ref.shape) == 2 and jnp.ndim(head):
            return indexed.load_rows(ref, (head,), tile, first_column)
        if len(ref.shape) == 2:
            channel = tile.column_vector_numbers() + first_column
            return tile.per_column(indexed.gather(ref, (head, channel), tile.column_layout, runs=True))
        return tile.per_row(indexed.with_vector_indexing(ref, tile.row_layout)[head if ref.shape[0] > 1 else 0])

    return coding.map(read)


def of_keys(coding: Coding, keys: PagedKeys, request: Request, head: Array, key: Array, layout: Any) -> Coding:
    """Loads a coding that is per token, for a vector of keys. Keys that no query sees get zeros."""
    first, end = request.live_keys()
    place = indexed.with_vector_indexing(keys, layout).find(
        request.index, jnp.where((key >= first) & (key < end), key, -1)
    )
    return coding.map(lambda ref: indexed.gather(ref, keys.index(*place, head), layout))
