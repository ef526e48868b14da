"""The block sizes of a sweep, by rules over shapes."""

import math
from dataclasses import dataclass

from pallas_kernels.key_stream import narrow_stage_bytes
from pallas_kernels.problem import Attention
from pallas_kernels.schedule import TileSchedule
from pallas_kernels.tiles import ROWS, SHARED_BYTES, tile_bytes

_L2_BYTES = 32 << 20


def section_size(heads: int, head_bytes: int, sharers: int = 1) -> int:
    """The most heads whose data fits in the L2 cache together, if `sharers` of them have the same."""
    cached = max(1, _L2_BYTES // max(head_bytes, 1)) * sharers
    return max(n for n in range(1, min(heads, cached) + 1) if heads % n == 0)


@dataclass(frozen=True)
class Tiling:
    keys: int  # in a tile
    key_stages: int
    query_stages: int
    pack: int  # query heads that share a warpgroup's rows
    section: int
    registers: tuple[int, int]  # per thread of the warpgroup that fetches, and of a reader

    readers = 2  # warpgroups that compute

    @classmethod
    def choose(cls, problem: Attention, *, forward: bool) -> "Tiling":
        dims, pack, scores = (problem.q.shape[-1], problem.value_dim), math.gcd(problem.group, 8), problem.scores
        itemsize, widens = problem.q.dtype.itemsize, problem.keys.is_quantised

        def fits(keys: int, query_stages: int) -> bool:
            queries = query_stages * tile_bytes(cls.readers * ROWS, max(dims)) * (1 if forward else 2)
            if itemsize == 1:  # the output has tiles of its own
                queries = query_stages * tile_bytes(cls.readers * ROWS, dims[0], 1) + tile_bytes(
                    cls.readers * ROWS, dims[1]
                )
            narrow = narrow_stage_bytes(problem.keys, keys) if widens else 0
            return (
                queries + narrow + 2 * (tile_bytes(keys, dims[0], itemsize) + tile_bytes(keys, dims[1])) <= SHARED_BYTES
            )

        # A wide result, or more work for each pair, leaves too few registers for 128 keys.
        light = not scores.reads_pairs if forward else scores.plain_factor and scores.dropout is None
        keys = 128 if light and dims[forward] <= 128 and fits(128, 1) else 64
        section = section_size(problem.heads // pack, problem.keys.capacity * sum(dims) * 2, problem.group // pack)
        registers = (88, 208) if widens else (40, 232)
        return cls(keys, 2 if fits(keys, 1) else 1, 2 if fits(keys, 2) else 1, pack, section, registers)

    @property
    def tokens(self) -> int:
        """Of one warpgroup."""
        return ROWS // self.pack

    def schedule(self, problem: Attention, skip: int) -> TileSchedule:
        return TileSchedule(problem.queries, self.readers * self.tokens, problem.heads // self.pack, self.section, skip)
