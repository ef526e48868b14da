"""Numbers the tiles of rows, with no planning pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose, divide, divide_up, search, search_from, split
from pallas_kernels.core.sizes import least
from pallas_kernels.core.types import Int
from pallas_kernels.problems.segments import GAPS, Segments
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
        if segments.calls is not None:
            return segments.calls * self._tiles_per_call * self.heads
        partial_tiles = least(segments.count, segments.rows // (self.skip + 1)) + GAPS
        return (segments.rows // self.tokens + partial_tiles) * self.heads

    def locate(self, task: Array) -> Work:
        return self.locator()(task)

    def locator(self) -> Callable[[Array], Work]:
        """Returns `locate` for a loop, having read once what all tasks share."""
        return functools.partial(self._locate, self._owner_finder() if self.segments.is_packed else None)

    def _locate(self, owner_of: Callable[[Array], Array] | None, task: Array) -> Work:
        segments = self.segments
        tiles: Int
        if owner_of is not None:
            request = owner_of(task)
            span = segments.span(request)
            place = task - self.first_task(request)
            tiles = divide_up(span, self.tokens)
            exists = (place >= 0) & (place < tiles * self.heads) & ((span > self.skip) | segments.is_gap(request))
            tiles = jnp.maximum(tiles, 1)
        else:
            tiles = -(-segments.longest // self.tokens)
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
        if self.segments.calls is not None:
            call, own = split(request, self._requests_per_call)
            return (call * self._tiles_per_call + self._first_tile_in(call, own)) * self.heads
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

    def _owner_finder(self) -> Callable[[Array], Array]:
        """Returns a function from a task to its packed request or gap. For a spare number, that may give any."""
        segments = self.segments
        count = segments.count
        if segments.calls is not None:
            return self._owner_among_calls
        if segments.summary is None:
            return lambda task: search(lambda i: self.first_task(i - 1), count + 2, task) - 1
        summary = Summary.read(segments.summary)
        candidates = self._candidates(summary)
        zero = summary.first_fault * 0
        head_end = self.first_task(zero)
        tail_start = self.first_task(zero + count)

        def owner_of(task: Array) -> Array:
            first, end = candidates(task)
            found = search_from(self.first_task, first, end - 1 - first, count - 1, task)
            return choose(task < head_end, -1, choose(task >= tail_start, count, found))

        return owner_of

    def _candidates(self, summary: Summary) -> Callable[[Array], tuple[Array, Array]]:
        """Returns a function from a task to a range of requests that holds its own.

        Without drift, request i would have the tile 1 + i + i // tokens. Drift moves that by a known amount at most.
        """
        if self.skip:
            long = summary.longer_than(self.skip, self.segments.count)
            return lambda _: long
        lowest, highest = summary.drifts()
        tiles_behind = 1 + divide(jnp.maximum(highest, 0), self.tokens)
        requests_ahead = 1 + jnp.maximum(-lowest, 0)

        def without_drift(tile: Array) -> Array:
            tile = jnp.maximum(tile, 1)
            return tile - 1 - divide(tile, self.tokens + 1)

        def candidates(task: Array) -> tuple[Array, Array]:
            tile = divide(task, self.heads)
            return without_drift(tile - tiles_behind), without_drift(tile) + requests_ahead

        return candidates

    def _owner_among_calls(self, task: Array) -> Array:
        call, tile = split(divide(task, self.heads), self._tiles_per_call)
        own = search(lambda i: self._first_tile_in(call, i), self._requests_per_call, tile)
        return call * self._requests_per_call + own

    @property
    def _requests_per_call(self) -> int:
        return self.segments.count // (self.segments.calls or 1)

    @property
    def _tiles_per_call(self) -> int:
        """Each span that is long enough opens a tile with its first row. Any further tile takes `tokens` more rows."""
        rows = self.segments.longest
        spans = min(self._requests_per_call, rows // (self.skip + 1))
        return max(1, spans + (rows - spans) // self.tokens)

    def _first_tile_in(self, call: Array, request: Array) -> Array:
        """Numbers the tiles within one of the calls that `vmap` has folded.

        The bound is tighter than that of `first_task`, since a spare number would be spare in every call.
        """
        start = self.segments.start(call * self._requests_per_call + request) - call * self.segments.longest
        spans = jnp.minimum(request, divide(start, self.skip + 1))
        return spans + divide(start - spans, self.tokens)
