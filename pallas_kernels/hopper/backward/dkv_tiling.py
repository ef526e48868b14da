"""The block sizes of the kernel for the gradients of k and v, by rules over shapes."""

from dataclasses import dataclass, replace

from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.hopper.memory.tiles import SHARED_BYTES, panels_for, tile_bytes
from pallas_kernels.hopper.prefill.tiling import section_size
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.tile_kinds import TileShape

_MOST_PANELS = 4  # of gradients that a warpgroup has registers for
_BLOCKS_PER_MULTIPROCESSOR = 4
_MOST_PARTS = 32  # over all requests and KV heads: a batch of short sequences has too little work to share


def _panels(problem: Attention) -> tuple[int, int]:
    return panels_for(problem.q.shape[-1]), panels_for(problem.value_dim)


def tokens_per_step(problem: Attention) -> int:
    return 2 * ROWS if _panels(problem) == (1, 1) else ROWS


def can_add_query_gradient(problem: Attention) -> bool:
    """Whether a step's share of q's gradient is two squares of 64, one for each warpgroup."""
    key_panels, value_panels = _panels(problem)
    return value_panels <= key_panels <= 2 and not isinstance(problem.keys, PagedKeys)


def passes(problem: Attention, names: frozenset[str]) -> list[frozenset[str]]:
    """Groups the wanted among k and v into launches."""
    together = [names] if names else []
    return together if sum(_panels(problem)) <= _MOST_PANELS else [frozenset({name}) for name in sorted(names)]


@dataclass(frozen=True)
class KeyTiling:
    warpgroups: int  # with 64 keys each
    tokens: int
    parts: int = 1  # blocks that hold the same keys, and take the steps over their queries in turn
    has_producer: bool = False  # whether one more warpgroup moves the queries and their gradient

    stages = 2

    @classmethod
    def choose(cls, problem: Attention, *, with_sums: bool = False) -> "KeyTiling":
        dims = (problem.q.shape[-1], problem.value_dim)
        tokens = tokens_per_step(problem)
        keys, stage = (sum(tile_bytes(rows, dim) for dim in dims) for rows in (ROWS, tokens))
        # The interpreter cannot let two warpgroups add to one page, and pages need no exchange between them.
        alone = isinstance(problem.keys, PagedKeys) or 2 * keys + cls.stages * stage > SHARED_BYTES
        # A producer takes registers that options, or longer steps, would need.
        plain = bool(problem.scores.plain_factor) and problem.scores.dropout is None
        return cls(1 if alone else 2, tokens, has_producer=with_sums and plain and tokens == ROWS)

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
        return replace(self, parts=max(1, min(wanted, queries_per_key, allowed)))

    def schedule(self, problem: Attention) -> TileSchedule:
        keys = problem.keys
        # Blocks of one head walk its queries in step, so the cache need not hold them all. With lists they do not,
        # and it holds one head's queries, cotangents and float32 sums.
        elements = problem.queries.longest * (problem.q.shape[-1] + problem.value_dim)
        section = section_size(problem, keys.heads, 4 * elements if problem.visibility.masks else elements)
        return TileSchedule(problem.key_segments, self.warpgroups * ROWS, keys.heads, section, ascending=True)
