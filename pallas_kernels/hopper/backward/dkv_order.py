"""Which tiles of queries a block of `key_gradients` visits, and in which order."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import divide, divide_up, split
from pallas_kernels.core.types import Int
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.schedule import Work
from pallas_kernels.problems.tile_kinds import TileShape
from pallas_kernels.problems.tile_lists import TileList, TileLists


class Visit(NamedTuple):
    tile: Array
    member: Array  # of the group of heads
    is_partial: Array | None  # whether the masks may hide any of its pairs, if a list says


class QueryOrder(NamedTuple):
    """A range or a list of tiles, from the last to the first, each for all heads of the group.

    Blocks that start from the same tile share it in the L2 cache. Under a window each starts from another, so they go
    `head_by_head`, and reach a neighbour's tiles while those are still there.
    """

    entries: Array
    repeats: int  # the heads that each entry stands for. It is 1 if the list names the head too
    group: int
    head_by_head: bool
    last_tile: Int = 0
    listed: TileList | None = None

    @classmethod
    def of(
        cls, problem: Attention, request: Request, work: Work, shape: TileShape, lists: TileLists | None
    ) -> "QueryOrder":
        group = problem.group
        has_window = request.left is not None
        first, end = request.seeing_tokens(work.first_token, work.first_token + shape.keys)
        if lists is None:
            end_tile = divide_up(end, shape.queries)
            entries = jnp.where(first < end, end_tile - divide(first, shape.queries), 0)
            return cls(entries, group, group, has_window, last_tile=end_tile - 1)
        listed = lists.of(problem, work.request, work.head, work.first_token)
        entries = jnp.where(first < end, listed.total, 0)
        return cls(entries, group // lists.listing.members, group, has_window, listed=listed)

    @property
    def total(self) -> Array:
        return self.entries * self.repeats

    def visit(self, number: Array) -> Visit:
        """A number past the end gives a visit that means nothing."""
        index, member = split(number, self.entries)[::-1] if self.head_by_head else split(number, self.repeats)
        if self.listed is None:
            return Visit(self.last_tile - index, member, None)
        entry = self.listed.entry(jnp.minimum(index, self.entries - 1))
        tile, named = split(entry >> 1, self.group // self.repeats)
        return Visit(tile, member + named, (entry & 1) != 0)
