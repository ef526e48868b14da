"""For each tile of queries, a list of the tiles of keys that its masks leave to visit, or the other way round."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose, clamp, divide, divide_up
from pallas_kernels.core.sizes import most
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.tile_kinds import TileShape

_LEAST_BUDGET = 16 << 20  # bytes, and more only in proportion to q
_SHARE_OF_Q = 64
_FEWEST_TILES = 3  # in a list. With fewer, the launches that make it would take longer than it could save


class Doubts(NamedTuple):
    """What may hide some pairs of a listed tile."""

    is_partial: Array  # the masks
    is_on_edge: Array  # the queries' ranges of keys


class Entry(NamedTuple):
    """An entry of a list, which is stored as one int32."""

    number: Array  # tile * members + member
    doubts: Doubts

    @classmethod
    def unpack(cls, word: Array) -> "Entry":
        return cls(word >> 2, Doubts((word & 1) != 0, (word & 2) != 0))

    def pack(self) -> Array:
        return 4 * self.number + choose(self.doubts.is_partial, 1, 0) + choose(self.doubts.is_on_edge, 2, 0)


@dataclass(frozen=True)
class Listing:
    """The shapes of a call's lists. An *owner* is a tile that has a list: of queries, or if `by_key` of keys.

    Lists grow with the square of the length. So in a long call, `sharers` neighbouring owners have one between them.
    """

    shape: TileShape
    by_key: bool
    heads: int  # that have lists of their own: 1, or those of q, or by key those of k
    members: int  # heads of q that one list has entries for: by key, a whole group
    sharers: int = 1

    @classmethod
    def choose(cls, problem: Attention, shape: TileShape, *, by_key: bool) -> "Listing | None":
        """Returns None for a call that is better off asking its masks about every tile, or that has none."""
        masks = problem.visibility.masks
        if not masks or problem.visibility.tree is not None:
            return None
        heads = 1
        members = problem.group if by_key else 1
        if problem.visibility.differs_by_head:
            heads = problem.keys.heads if by_key else problem.heads
        budget = most(_LEAST_BUDGET, math.prod(problem.q.shape) * problem.q.dtype.itemsize // _SHARE_OF_Q)
        listing = cls(shape, by_key, heads, members)
        if listing.most_entries(problem) < _FEWEST_TILES * members:
            return None
        while 4 * listing.type(problem).size > budget:
            if listing.tokens >= listing.owners(problem).longest:
                return None
            listing = cls(shape, by_key, heads, members, 2 * listing.sharers)
        return listing

    @property
    def tokens(self) -> int:
        """The queries or keys that one list serves."""
        return self.sharers * (self.shape.keys if self.by_key else self.shape.queries)

    def owners(self, problem: Attention) -> Segments:
        return problem.key_segments if self.by_key else problem.queries

    def schedule(self, problem: Attention) -> TileSchedule:
        """Its tasks are the numbers of one head's lists."""
        return TileSchedule(self.owners(problem), self.tokens, ascending=True)

    def most_entries(self, problem: Attention) -> int:
        if self.by_key:
            return -(-problem.queries.longest // self.shape.queries) * self.members
        return -(-problem.keys.capacity // self.shape.keys)

    def type(self, problem: Attention) -> jax.ShapeDtypeStruct:
        shape = self.heads, self.schedule(problem).tasks, 1 + self.most_entries(problem)
        return jax.ShapeDtypeStruct(shape, jnp.int32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TileLists:
    """A list is its count, and then for one member after another its entries, from the last tile to the first.

    An empty list has one entry all the same, for a kernel that must take a step: tile 0, with both doubts.
    """

    values: Ref  # [heads, lists, 1 + entries]
    listing: Listing = field(metadata={"static": True})
    order: Ref | None = None  # of the owners, from `order_tiles`

    def of(self, problem: Attention, request: Array, head: Int, first_token: Array) -> "TileList":
        """Returns the list of the owner that starts there. A gap gets any, since it has no pairs."""
        listing = self.listing
        first = listing.schedule(problem).first_task(problem.queries.nearest(request))
        number = clamp(first + divide(first_token, listing.tokens), 0, self.values.shape[1] - 1)
        return TileList(self.values, head if listing.heads > 1 else 0, number)


class TileList(NamedTuple):
    values: Ref
    head: Int
    number: Array

    @property
    def total(self) -> Array:
        return self.values[self.head, self.number, 0]

    def entry(self, index: Int) -> Entry:
        return Entry.unpack(self.values[self.head, self.number, 1 + index])


class ListedTiles(NamedTuple):
    """Like `KeyTiles`, for `total` entries of a list from its entry `first` on. There is always one."""

    listed: TileList
    first: Int
    total: Array
    size: int

    @classmethod
    def of(cls, listed: TileList, has_queries: Array, size: int) -> "ListedTiles":
        return cls(listed, 0, jnp.where(has_queries, jnp.maximum(listed.total, 1), 1), size)

    def first_key(self, index: Int) -> Array:
        return self.listed.entry(self.first + index).number * self.size

    def doubts(self, index: Int) -> Doubts:
        return self.listed.entry(self.first + index).doubts

    def may_overhang(self, index: Int) -> Array:
        """Whether a tile may reach past the request's live keys. Loading each entry to see would slow the loop."""
        return jnp.logical_or(index == 0, index == self.total - 1)

    def part(self, index: Array, parts: Int) -> "ListedTiles":
        share = divide_up(self.total, parts)
        return self._replace(first=index * share, total=jnp.minimum(share, self.total - index * share))

    def within(self, part: "ListedTiles") -> "ListedTiles":
        """Returns one of its parts, or the first tile in place of one that has none."""
        return part._replace(first=jnp.where(part.total > 0, part.first, 0), total=jnp.maximum(part.total, 1))
