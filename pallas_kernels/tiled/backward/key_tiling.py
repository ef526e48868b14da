"""The blocks of the kernel for the gradients of k and v. Each machine has its own rule for their sizes."""

from dataclasses import dataclass, replace

from pallas_kernels.core.sizes import least, most
from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.tile_kinds import TileShape
from pallas_kernels.tiled.memory.tiles import panels_for
from pallas_kernels.tiled.query_tiles import section_size

_MOST_PANELS = 4  # of gradients that a warpgroup has registers for
_BLOCKS_PER_MULTIPROCESSOR = 4
_HEADS_IN_STEP = 4
_MOST_PARTS = 32  # over all requests and KV heads: a batch of short sequences has too little work to share


def panels_of(problem: Attention) -> tuple[int, int]:
    """Returns the runs of 64 columns in K and in V."""
    return panels_for(problem.q.shape[-1]), panels_for(problem.value_dim)


def fits_one_warpgroup(problem: Attention) -> bool:
    """Returns whether one warpgroup has the registers for the gradients of both k and v."""
    return sum(panels_of(problem)) <= _MOST_PANELS


@dataclass(frozen=True)
class KeyTiling:
    warpgroups: int  # with 64 keys each
    tokens: int  # in a step
    stages: int  # steps whose queries are in shared memory at once
    parts: int = 1  # blocks that hold the same keys, and take the steps over their queries in turn
    has_producer: bool = False  # whether one more warpgroup moves the queries and their gradient
    takes_turns: bool = False  # whether blocks add to q's gradient in the order of their keys

    @property
    def shape(self) -> TileShape:
        return TileShape(self.tokens, self.warpgroups * ROWS)

    def spread(self, target: Target, problem: Attention) -> "KeyTiling":
        """Returns the tiling with enough parts to fill the chip, if there are few keys or few KV heads.

        Parts take memory. No limit here rises when all lengths grow alike, so that memory stays linear in them.
        """
        schedule = self.schedule(problem)
        filling = _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors
        # Blocks that walk many heads each drift apart, and no longer find each other's queries in the L2 cache.
        wanted = most(filling // schedule.tasks, least(2 * filling // schedule.tasks, problem.group // _HEADS_IN_STEP))
        queries_per_key = problem.queries.rows * problem.group // schedule.segments.rows
        allowed = _MOST_PARTS // (problem.queries.count * problem.keys.heads)
        parts = least(wanted, queries_per_key, allowed)
        return replace(self, parts=parts) if parts > 1 else self

    def schedule(self, problem: Attention) -> TileSchedule:
        keys = problem.keys
        # Blocks of one head walk its queries in step, so the cache need not hold them all. With lists they do not,
        # and it holds one head's queries, cotangents and float32 sums.
        elements = problem.queries.longest * (problem.q.shape[-1] + problem.value_dim)
        elements *= 1 if self.parts == 1 else problem.group
        section = section_size(problem, keys.heads, 4 * elements if problem.visibility.masks else elements)
        if self.takes_turns and keys.heads % 2 == 0:  # neighbours then start far enough apart not to wait
            section = most(section, 2)
        return TileSchedule(problem.key_segments, self.warpgroups * ROWS, keys.heads, section, ascending=True)
