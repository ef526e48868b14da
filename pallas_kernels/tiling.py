"""The block sizes of the prefill kernel, by rules over shapes."""

import math
from dataclasses import dataclass

from pallas_kernels.problem import Attention
from pallas_kernels.schedule import TileSchedule
from pallas_kernels.tiles import ROWS, SHARED_BYTES, tile_bytes

_L2_BYTES_FOR_KEYS = 32 << 20


@dataclass(frozen=True)
class Tiling:
    keys: int  # in a tile
    query_stages: int
    pack: int  # query heads that share a warpgroup's rows
    section: int

    readers = 2  # warpgroups that compute
    key_stages = 2
    registers = 40, 232  # per thread of the warpgroup that fetches, and of a reader

    @classmethod
    def choose(cls, problem: Attention) -> "Tiling":
        dims, pack = (problem.q.shape[-1], problem.value_dim), math.gcd(problem.group, 8)

        def fits(keys: int, query_stages: int) -> bool:
            queries = query_stages * tile_bytes(cls.readers * ROWS, max(dims))
            return queries + cls.key_stages * sum(tile_bytes(keys, dim) for dim in dims) <= SHARED_BYTES

        keys = 128 if problem.value_dim <= 128 and fits(128, 1) else 64  # a wider output leaves too few registers
        heads, head_bytes = problem.heads // pack, max(problem.keys.capacity, 1) * sum(dims) * 2
        cached = max(1, _L2_BYTES_FOR_KEYS // head_bytes) * (problem.group // pack)
        section = max(n for n in range(1, min(heads, cached) + 1) if heads % n == 0)
        return cls(keys, 2 if fits(keys, 2) else 1, pack, section)

    @property
    def tokens(self) -> int:
        """Of one warpgroup."""
        return ROWS // self.pack

    def schedule(self, problem: Attention, skip: int) -> TileSchedule:
        return TileSchedule(problem.queries, self.readers * self.tokens, problem.heads // self.pack, self.section, skip)
