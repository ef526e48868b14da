"""Cuts a call into tiles of queries, for the kernels that take each of those past the keys that it sees."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import divide, split
from pallas_kernels.core.sizes import if_less, least, most
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.device.online_softmax import QueryRows
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.schedule import TileSchedule, Work
from pallas_kernels.problems.tile_kinds import TileShape
from pallas_kernels.problems.tile_lists import ListedTiles, TileLists

_L2_BYTES = 32 << 20
_FEWEST_KEYS = 1024  # in a part, which pays for float32 results and their merge


class Inputs(NamedTuple):
    """What either machine's `sweep` reads."""

    problem: Attention
    d_out: Ref | None = None  # is fetched like q
    extra: Any = None
    lists: TileLists | None = None  # `sweep` makes them

    @property
    def is_forward(self) -> bool:
        return self.d_out is None

    @property
    def sources(self) -> list[Ref]:
        """The arrays that are fetched by tiles of queries."""
        return [source for source in (self.problem.q, self.d_out) if source is not None]


def section_size(problem: Attention, heads: int, head_bytes: int, sharers: int = 1) -> int:
    """The most heads whose data fits in the L2 cache together, if `sharers` of them have the same.

    Mixing heads only serves to put long tasks first. Where all are equal, one at a time reads least from memory.
    """
    is_uneven = problem.uses_positions or problem.visibility.masks
    cached = (most(1, _L2_BYTES // most(head_bytes, 1)) if is_uneven else 1) * sharers
    section = 1
    for divisor in (n for n in range(2, heads + 1) if heads % n == 0):
        section = if_less(cached, divisor, section, divisor)
    return section


def pack_of(problem: Attention) -> int:
    """Returns how many query heads share the rows of a band."""
    return 1 if problem.visibility.differs_by_head else math.gcd(problem.group, 8)


@dataclass(frozen=True, kw_only=True)
class QueryTiling:
    """A *job* is one tile of queries, which has some bands of 64 rows."""

    bands: int
    keys: int  # in a tile
    pack: int
    parts: int = 1  # jobs that share the keys of one tile of queries

    @property
    def tokens(self) -> int:
        """The number of tokens in one band."""
        return ROWS // self.pack

    @property
    def shape(self) -> TileShape:
        return TileShape(self.bands * self.tokens, self.keys)

    def schedule(self, problem: Attention, skip: int) -> TileSchedule:
        """Returns the schedule. Its heads count packs and, within each pack, parts."""
        head_bytes = problem.keys.capacity * (problem.q.shape[-1] + problem.value_dim) * 2
        if problem.visibility.masks:  # tiles of queries then pass the keys out of step, which takes more of the cache
            head_bytes *= 2
        packs = pl.cdiv(problem.heads, self.pack)
        section = section_size(problem, packs, head_bytes, problem.group // self.pack)
        return TileSchedule(problem.queries, self.shape.queries, packs * self.parts, section * self.parts, skip)

    def spread(self, target: Target, problem: Attention, at_once: int = 1) -> Self:
        """Returns the tiling with enough parts to fill the chip, if there are few queries on many keys.

        A multiprocessor runs `at_once` jobs. In a packed batch on pages, all requests but one may be decodes, which
        have no jobs. Their rows are in every part all the same, which bounds the parts.
        """
        queries = problem.queries
        height = self.shape.queries
        slots = at_once * target.multiprocessors
        rows = queries.rows - (queries.count - 1) * isinstance(problem.keys, PagedKeys)
        if problem.split_size or problem.return_remainder or problem.return_max_logit:
            return self
        tiles = (
            pl.cdiv(most(rows, 1), height) if queries.is_packed else queries.count * pl.cdiv(queries.longest, height)
        )
        wanted = slots // (tiles * problem.heads // self.pack)
        allowed = 2 * slots * self.bands * ROWS // (queries.rows * problem.heads)
        parts = most(1, least(wanted, allowed, problem.keys.capacity // _FEWEST_KEYS))
        parts = if_less(1, rows, parts, 1)
        return self if parts == 1 else replace(self, parts=parts)

    def resolve(
        self, problem: Attention, lists: TileLists | None, work: Work, skip: int, has_bad_rows: Flag
    ) -> tuple[Request, Any]:
        """Returns a job's request, and its `KeyTiles` or `ListedTiles`.

        A request of up to `skip` queries counts as empty. With bad rows all of its span counts as live, and gets NaN.
        """
        request = problem.request(work.request)
        if skip:
            request = replace(request, length=jnp.where(request.length > skip, request.length, 0))
        if has_bad_rows is not False:
            request = replace(request, length=jnp.where(has_bad_rows, request.span, request.length))
        tiles: Any = KeyTiles.visible(request, work.first_token, self.shape.queries, self.keys)
        if lists is not None:
            listed = lists.of(problem, work.request, self.first_head(work), work.first_token)
            tiles = ListedTiles.of(listed, work.first_token < request.length, self.keys)
        if self.parts == 1:
            return request, tiles
        part = split(work.head, self.parts)[1]
        own = tiles.part(part, self.parts)
        start = request.start + part * problem.queries.rows
        request = replace(request, start=start, length=jnp.where(own.total > 0, request.length, 0))
        return request, tiles.within(own)

    def first_head(self, work: Work) -> Array:
        return divide(work.head, self.parts) * self.pack

    def is_first_part(self, work: Work) -> Array | bool:
        return self.parts == 1 or split(work.head, self.parts)[1] == 0

    def rows(self, problem: Attention, work: Work, request: Request, band: Int) -> QueryRows:
        first_token = work.first_token + band * self.tokens
        return QueryRows(problem.scores, request, first_token, self.first_head(work), self.tokens)


def result_index(rows: QueryRows, numbers: Array | None = None) -> tuple[Array, Array]:
    """Returns the place of a band's rows in the results, which is -1 past the request's span."""
    token, head = rows.token_and_head(numbers)
    return jnp.where(token < rows.request.span, rows.request.start + token, -1), head
