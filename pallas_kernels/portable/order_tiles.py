"""Finds the requests whose tiles of keys see scattered tiles of queries, and ranks those by the length of their lists.

Neighbours then share no queries, so the L2 cache serves a block only from others of its head that are at the same
point of their lists. Blocks of equal length that start together stay together. A block here ranks one list.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, split
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.tile_lists import Entry, TileLists

_LANES = Fragment.streaming(LANES, run=1)
_FEWEST_TILES = 16  # of keys. The queries of a shorter call stay in the cache in any order
_SPARSE = 2  # lists are scattered if they span this many times the tiles that they hold
_UNEVEN = 3  # a list so many times as long as the mean must start early, so that heads cannot go one by one


def order_tiles(problem: Attention, lists: TileLists) -> Array | None:
    """Returns [requests, tiles]: the tile of keys with each rank, or all -1 for a request that keeps its order.

    Returns None for a call whose lists are not one for each tile of a dense batch.
    """
    listing = lists.listing
    owners = listing.owners(problem)
    tiles = pl.cdiv(owners.longest, listing.tokens)
    is_plain = listing.heads == listing.sharers == 1 and not owners.is_packed
    if not is_plain or isinstance(problem.keys, PagedKeys) or tiles < _FEWEST_TILES:
        return None

    def body(values: Ref, order: Ref, _scratch: None) -> None:
        request, tile = split(block_index(), tiles)
        lane = _LANES.column_vector_numbers()
        own = values[0, block_index(), 0]

        def take_in(chunk: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            ahead, held, spanned, longest = sums
            other = lane + chunk * LANES
            number = choose(other < tiles, request * tiles + other, -1)
            count = indexed.gather(values, (0, number, 0), _LANES.column_layout)
            words = (indexed.gather(values, (0, number, place), _LANES.column_layout) for place in (1, count))
            last, first = (divide(Entry.unpack(word).number, listing.members) for word in words)
            is_ahead = (count > own) | ((count == own) & (other < tile))
            span = choose(count > 0, (last - first + 1) * listing.members, 0)
            return ahead + choose(is_ahead, 1, 0), held + count, spanned + span, jnp.maximum(longest, count)

        ahead, held, spanned, longest = lax.fori_loop(0, pl.cdiv(tiles, LANES), take_in, (lane * 0,) * 4)
        is_scattered = (spanned.sum() > _SPARSE * held.sum()) & (longest.max() * tiles <= _UNEVEN * held.sum())
        place = request, choose(lane == 0, ahead.sum(), -1)
        indexed.scatter(order, place, lane * 0 + choose(is_scattered, tile, -1), _LANES.column_layout)

    type_ = jax.ShapeDtypeStruct((owners.count, tiles), jnp.int32)
    return launch("order_tiles", body, lists.values, type_, blocks=type_.size)
