"""The block sizes of a sweep, by rules over shapes."""

import math
from dataclasses import dataclass, replace

from jax.experimental import pallas as pl

from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.hopper.memory.kv_stream import quantised_stage_bytes
from pallas_kernels.hopper.memory.tiles import MOST_BYTES, SHARED_BYTES, tile_bytes
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.schedule import TileSchedule

_L2_BYTES = 32 << 20
_FEWEST_KEYS = 1024  # in a part, which pays for float32 results and their merge


def section_size(problem: Attention, heads: int, head_bytes: int, sharers: int = 1) -> int:
    """The most heads whose data fits in the L2 cache together, if `sharers` of them have the same.

    Mixing heads only serves to put long tasks first. Where all are equal, one at a time reads least from memory.
    """
    is_uneven = problem.uses_positions or problem.visibility.masks
    cached = (max(1, _L2_BYTES // max(head_bytes, 1)) if is_uneven else 1) * sharers
    return max(n for n in range(1, min(heads, cached) + 1) if heads % n == 0)


@dataclass(frozen=True)
class PrefillTiling:
    consumers: int  # warpgroups that compute
    registers: tuple[int, int]  # per thread of the warpgroup that fetches, and of a consumer
    keys: int  # in a tile
    key_stages: int
    query_stages: int
    pack: int  # query heads that share a warpgroup's rows
    section: int
    parts: int = 1  # jobs that share the keys of one tile of queries
    keys_first: bool = False  # whether K is fetched a tile ahead of V, which leaves it time to look up its pages

    @classmethod
    def choose(cls, target: Target, problem: Attention, *, forward: bool) -> "PrefillTiling":
        dims = (problem.q.shape[-1], problem.value_dim)
        pack = 1 if problem.visibility.differs_by_head else math.gcd(problem.group, 8)
        scores = problem.scores
        head_bytes = problem.keys.capacity * sum(dims) * 2
        if problem.visibility.masks:  # tiles of queries then pass the keys out of step, which takes more of the cache
            head_bytes *= 2
        section = section_size(problem, problem.heads // pack, head_bytes, problem.group // pack)
        if forward and _suits_four_consumers(target, problem, pack):
            return cls(4, (32, 112), ROWS, 4, 2, pack, section)

        # A wide result, or more work for each pair, leaves too few registers for 128 keys.
        light = scores.bias is None if forward else scores.plain_factor and scores.dropout is None
        sizes = [2 * ROWS, ROWS] if light and dims[forward] <= 128 else [ROWS]
        # Short jobs are bound by memory, and need the queries of several in flight.
        stages = [(4, 4), (2, 3), (2, 2), (2, 1)] if forward else [(2, 2), (2, 1)]
        choices = [(keys, *counts) for keys in sizes for counts in stages]
        keys, key_stages, query_stages = next((x for x in choices if _fits(problem, forward, *x)), (ROWS, 1, 1))
        tiling = cls(2, _registers(problem), keys, key_stages, query_stages, pack, section)
        if not forward:
            return tiling
        return replace(tiling, keys_first=isinstance(problem.keys, PagedKeys))._spread(target, problem)

    @property
    def tokens(self) -> int:
        """The number of tokens in one warpgroup's rows."""
        return ROWS // self.pack

    @property
    def consumers_differ(self) -> bool:
        """Whether a consumer often sees none of a tile of keys. Finding that out takes time."""
        return self.consumers > 2 or self.parts > 1

    def schedule(self, problem: Attention, skip: int) -> TileSchedule:
        """Returns the schedule. Its heads count packs and, within each pack, parts."""
        heads = problem.heads // self.pack * self.parts
        section = self.section * self.parts
        return TileSchedule(problem.queries, self.consumers * self.tokens, heads, section, skip)

    def _spread(self, target: Target, problem: Attention) -> "PrefillTiling":
        """Returns the tiling with enough parts to fill the chip, if there are few queries on many keys.

        In a packed batch on pages, all requests but one may be decodes, which are not the sweep's. Their rows are in
        every part all the same, which bounds the parts.
        """
        queries = problem.queries
        height = self.consumers * self.tokens
        rows = queries.rows - (queries.count - 1) * isinstance(problem.keys, PagedKeys)
        if problem.split_size or problem.return_remainder or problem.return_max_logit or rows <= 1:
            return self
        tiles = pl.cdiv(rows, height) if queries.is_packed else queries.count * pl.cdiv(queries.longest, height)
        wanted = target.multiprocessors // (tiles * problem.heads // self.pack)
        allowed = 2 * target.multiprocessors * self.consumers * ROWS // (queries.rows * problem.heads)
        return replace(self, parts=max(1, min(wanted, allowed, problem.keys.capacity // _FEWEST_KEYS)))


def _suits_four_consumers(target: Target, problem: Attention, pack: int) -> bool:
    """At head dim 64 the softmax is the limit, and more warps hide its waits. They have no registers for options."""
    queries = problem.queries
    scores = problem.scores
    small_heads = max(problem.keys.dims) <= PANEL and problem.q.dtype.itemsize == 2 and not problem.keys.is_quantised
    plain = bool(scores.plain_factor) and scores.dropout is None and problem.visibility.tree is None
    plain &= not problem.visibility.masks
    tall = queries.rows // queries.count * pack >= 8 * ROWS
    many = queries.rows * problem.heads >= 8 * ROWS * target.multiprocessors
    return small_heads and plain and tall and many and problem.split_size is None


def _registers(problem: Attention) -> tuple[int, int]:
    """Returns the registers per thread of the producer and of two consumers, which have 504 between them."""
    if problem.keys.is_quantised:  # the one that fetches also dequantises
        return 72, 216
    return (40, 232) if problem.keys.k_rope is None else (24, 240)


def _fits(problem: Attention, forward: bool, keys: int, key_stages: int, query_stages: int) -> bool:
    """Returns whether the tiles for two consumers fit in shared memory."""
    dims = (problem.q.shape[-1], problem.value_dim)
    itemsize = problem.q.dtype.itemsize
    total = key_stages * (tile_bytes(keys, dims[0], itemsize) + tile_bytes(keys, dims[1]))
    if itemsize == 1:  # the output has tiles of its own
        total += query_stages * tile_bytes(2 * ROWS, dims[0], 1) + tile_bytes(2 * ROWS, dims[1])
    else:
        total += query_stages * tile_bytes(2 * ROWS, max(dims)) * (1 if forward else 2)
    if problem.keys.is_quantised:
        return total + quantised_stage_bytes(problem.keys, keys) <= SHARED_BYTES
    return total <= MOST_BYTES
