"""Which keys a block of `key_gradients` takes, which tiles of queries it visits, and in which order."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import divide, divide_up, split
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.schedule import TileSchedule, Work
from pallas_kernels.problems.tile_kinds import TileShape
from pallas_kernels.problems.tile_lists import Doubts, TileList, TileLists


class Visit(NamedTuple):
    tile: Array
    member: Array  # of the group of heads
    doubts: Doubts | None  # if a list says them


class TileRange(NamedTuple):
    """Tiles from the last to the first, each for all heads of the group.

    Blocks that start from the same tile share it in the L2 cache. Under a window each starts from another, so they go
    `head_by_head`, and reach a neighbour's tiles while those are still there.
    """

    last: Array
    tiles: Array
    group: int
    head_by_head: bool

    @property
    def total(self) -> Array:
        return self.tiles * self.group

    def visit(self, number: Array) -> Visit:
        index, member = split(number, self.tiles)[::-1] if self.head_by_head else split(number, self.group)
        return Visit(self.last - index, member, None)


class ListedVisits(NamedTuple):
    listed: TileList
    total: Array
    group: int

    def visit(self, number: Array) -> Visit:
        """A number past the end gives the last visit."""
        entry = self.listed.entry(jnp.minimum(number, self.total - 1))
        tile, member = split(entry.number, self.group)
        return Visit(tile, member, entry.doubts)


type QueryOrder = TileRange | ListedVisits


def query_order(
    problem: Attention, request: Request, work: Work, shape: TileShape, lists: TileLists | None
) -> QueryOrder:
    first, end = request.seeing_tokens(work.first_token, work.first_token + shape.keys)
    if lists is not None:
        listed = lists.of(problem, work.request, work.head, work.first_token)
        return ListedVisits(listed, jnp.where(first < end, listed.total, 0), problem.group)
    end_tile = divide_up(end, shape.queries)
    tiles = jnp.where(first < end, end_tile - divide(first, shape.queries), 0)
    return TileRange(end_tile - 1, tiles, problem.group, request.left is not None)


def locate(schedule: TileSchedule, lists: TileLists | None, task: Array) -> Work:
    """Returns a block's keys. A request whose tiles are ranked takes one head at a time, and its tiles by rank."""
    work = schedule.locate(task)
    if lists is None or lists.order is None:
        return work
    tiles = lists.order.shape[1]
    head, rank = split(task - work.request * (schedule.heads * tiles), tiles)
    tile = lists.order[work.request, rank]
    first_token = jnp.where(tile < 0, work.first_token, tile * schedule.tokens)
    return work._replace(head=jnp.where(tile < 0, work.head, head), first_token=first_token)
