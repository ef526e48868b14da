"""Numbers the tiles of rows, with no planning pass."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import divide, divide_up, search, split
from pallas_kernels.problems.segments import Segments


class Work(NamedTuple):
    request: Array
    head: Array
    first_token: Array
    exists: Array


@dataclass(frozen=True)
class TileSchedule:
    """One task for each tile of `tokens` rows of each span, and each head.

    A request's tasks go by sections of `section` heads, whose keys should fit in the L2 cache. Within a
    section the longest tasks under a causal mask come first: the last tiles of queries or, if `ascending`,
    the first tiles of keys. Packed requests with no more than `skip` rows get none. A few spare numbers
    stand for no task.
    """

    segments: Segments
    tokens: int
    heads: int = 1
    section: int = 1
    skip: int = 0
    ascending: bool = False

    @property
    def tasks(self) -> int:
        segments = self.segments
        if not segments.is_packed:
            return segments.count * -(-segments.longest // self.tokens) * self.heads
        partial_tiles = min(segments.count, segments.rows // (self.skip + 1)) + 2
        return (segments.rows // self.tokens + partial_tiles) * self.heads

    def locate(self, task: Array) -> Work:
        segments = self.segments
        if segments.is_packed:
            request = search(lambda i: self.first_task(i - 1), segments.count + 2, task) - 1
            span = segments.span(request)
            place = task - self.first_task(request)
            tiles = divide_up(span, self.tokens)
            exists = (place >= 0) & (place < tiles * self.heads) & ((span > self.skip) | segments.is_gap(request))
            tiles = jnp.maximum(tiles, 1)
        else:
            tiles = jnp.asarray(-(-segments.longest // self.tokens))
            request, place = split(task, tiles * self.heads)
            exists = request < segments.count
        place, member = split(place, self.section)
        section, tile = split(place, tiles)
        tile = tile if self.ascending else tiles - 1 - tile
        return Work(request, section * self.section + member, tile * self.tokens, exists)

    def first_task(self, request: Array) -> Array:
        """Leaves room for the whole tiles before a request, and a partial one per span that can be long enough."""
        if not self.segments.is_packed:
            return request * (-(-self.segments.longest // self.tokens) * self.heads)
        start = self.segments.start(request)
        partial_tiles = jnp.minimum(request, divide(start, self.skip + 1)) + 1
        return (divide(start, self.tokens) + partial_tiles) * self.heads
