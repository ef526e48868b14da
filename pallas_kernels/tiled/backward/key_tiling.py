"""The blocks of the kernel for the gradients of k and v. Each machine has its own rule for their sizes."""

from dataclasses import dataclass, replace

from pallas_kernels.core.sizes import least
from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.tile_kinds import TileShape
from pallas_kernels.tiled.memory.tiles import panels_for
from pallas_kernels.tiled.query_tiles import section_size

_MOST_PANELS = 4  # of gradients that a warpgroup has registers for
_BLOCKS_PER_MULTIPROCESSOR = 4
_MOST_PARTS = 32  # over all requests and KV heads: a batch of short sequences has too little work to share


def panels_of(problem: Attention) -> tuple[int, int]:
    """Returns the runs of 64 columns in K and in V."""
    return panels_for(problem.q.shape[-1]), panels_for(problem.value_dim)


def passes(problem: Attention, names: frozenset[str]) -> list[frozenset[str]]:
    """Groups the wanted among k and v into launches."""
    together = [names] if names else []
    return together if sum(panels_of(problem)) <= _MOST_PANELS else [frozenset({name}) for name in sorted(names)]


@dataclass(frozen=True)
class KeyTiling:
    warpgroups: int  # with 64 keys each
    tokens: int  # in a step
    stages: int  # steps whose queries are in shared memory at once
    parts: int = 1  # blocks that hold the same keys, and take the steps over their queries in turn
    has_producer: bool = False  # whether one more warpgroup moves the queries and their gradient

    @property
    def shape(self) -> TileShape:
        return TileShape(self.tokens, self.warpgroups * ROWS)

    def spread(self, target: Target, problem: Attention) -> "KeyTiling":
        """Returns the tiling with enough parts to fill the chip, if there are few keys or few KV heads.

        Parts take memory. No limit here rises when all lengths grow alike, so that memory stays linear in them.
        """
        schedule = self.schedule(problem)
        wanted = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // schedule.tasks
        queries_per_key = problem.queries.rows * problem.group // schedule.segments.rows
        allowed = _MOST_PARTS // (problem.queries.count * problem.keys.heads)
        parts = least(wanted, queries_per_key, allowed)
        return replace(self, parts=parts) if parts > 1 else self

    def blocks(self, problem: Attention, of_one_request: bool) -> int:
        return self.parts * self.schedule(problem).tasks // (problem.queries.count if of_one_request else 1)

    def schedule(self, problem: Attention) -> TileSchedule:
        keys = problem.keys
        # Blocks of one head walk its queries in step, so the cache need not hold them all. With lists they do not,
        # and it holds one head's queries, cotangents and float32 sums.
        elements = problem.queries.longest * (problem.q.shape[-1] + problem.value_dim)
        section = section_size(problem, keys.heads, 4 * elements if problem.visibility.masks else elements)
        return TileSchedule(problem.key_segments, self.warpgroups * ROWS, keys.heads, section, ascending=True)
