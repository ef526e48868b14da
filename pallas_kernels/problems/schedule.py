"""Numbers the tiles of rows, with no planning pass."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose, divide, divide_up, search, search_from, split
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.summary import Shortcut, Summary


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
            request = self._owner(task)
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

    def shortcut(self) -> Shortcut | None:
        """Returns a numbering that leaves out most of the tasks that `skip` makes empty, if the batch has a summary."""
        segments = self.segments
        if segments.summary is None or not self.skip:
            return None
        long = Summary.read(segments.summary).longer_than(self.skip, segments.count)
        return Shortcut.of(long, segments.count, self.first_task)

    def _owner(self, task: Array) -> Array:
        """Returns the packed request or the gap that has a task. For a spare number it may return any."""
        count = self.segments.count
        if self.segments.summary is None:
            return search(lambda i: self.first_task(i - 1), count + 2, task) - 1
        first, end = self._candidates(Summary.read(self.segments.summary), task)
        found = search_from(self.first_task, first, end - 1 - first, count - 1, task)
        zero = task * 0
        return choose(task < self.first_task(zero), -1, choose(task >= self.first_task(zero + count), count, found))

    def _candidates(self, summary: Summary, task: Array) -> tuple[Array, Array]:
        """Returns a range of requests that holds a task's.

        Without drift, request i would have the tile 1 + i + i // tokens. Drift moves that by a known amount at most.
        """
        if self.skip:
            return summary.longer_than(self.skip, self.segments.count)

        def without_drift(tile: Array) -> Array:
            tile = jnp.maximum(tile, 1)
            return tile - 1 - divide(tile, self.tokens + 1)

        least, most = summary.drifts()
        tile = divide(task, self.heads)
        first = without_drift(tile - 1 - divide(jnp.maximum(most, 0), self.tokens))
        return first, without_drift(tile) + jnp.maximum(-least, 0) + 1
