"""Commits a draft's path in a cache whose pages lie along a mesh axis, where a key may move to another device."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import put, take
from jattn._backends.xla.append import moves
from jattn._transforms import sharding
from pallas_kernels.problems.appends import Paths
from pallas_kernels.problems.keys import Contents, PagedKeys


def axes_of_pages(keys: PagedKeys, paths: Paths) -> tuple[Hashable, ...]:
    """A `local_page_table` shows by its type: it differs between devices whose lengths and paths are the same."""
    return tuple(sorted(sharding.varying_axes(keys.table) - sharding.varying_axes((keys.lengths, paths)), key=str))


def with_moves_between_devices(
    move: Callable[[tuple[PagedKeys, Paths]], Contents], axes: tuple[Hashable, ...], operands: tuple[PagedKeys, Paths]
) -> Contents:
    """`move` serves the keys that stay on their device."""
    if not axes:
        return move(operands)
    keys, paths = operands
    source, destination = moves(keys, paths)
    pages = keys.k.shape[0]
    holders = [lax.psum((index[0] < pages).astype(jnp.int32), axes) for index in (source, destination)]
    arrives = (source[0] == pages) & (holders[0] == 1) & (holders[1] == 1)
    destination = jnp.where(arrives, destination[0], pages), *destination[1:]

    def from_holder(array: Array) -> Array:
        """The other devices read zeros, so a sum of the bits is a copy."""
        bits = take(array, source).view(f"uint{8 * array.dtype.itemsize}")
        return lax.psum(bits.astype(jnp.uint32), axes).astype(bits.dtype).view(array.dtype)

    rows = jax.tree.map(from_holder, keys.contents)
    return jax.tree.map(lambda array, new: put(array, destination, new), move(operands), rows)
