"""How a block of `chunk_gradients` divides its work and its shared memory."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device.fragments import PANEL, WARPS
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import Delta
from pallas_kernels.tiled.linear.chunks import CHUNK
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for, room_for_tiles, tile_bytes

CONSUMERS = 2
"""Each has 64 key columns, and half of the columns of each square."""

_MORE_VECTORS = 4096  # bytes, beyond those of other kernels


class Part(IntEnum):
    """The panels of a stage, which holds 64 value columns of one head. A state has one for each consumer."""

    STATE = 0
    D_STATE = CONSUMERS
    WRITTEN = 2 * CONSUMERS
    D_OUT = 2 * CONSUMERS + 1
    D_V = 2 * CONSUMERS + 2  # for the delta rule alone


class Gate(IntEnum):
    """The vectors that the producer prepares for each head, with an entry for each token."""

    SPENT = 0  # the running sums of the decays, in base 2
    SLOPE = 1  # -1, or 0 for a decay that leaves nothing
    STRENGTH = 2


class Partial(IntEnum):
    """The vectors in which each consumer leaves its share of a sum, with an entry for each token."""

    READ = 0  # of the paths that end at the token
    WRITTEN = 1  # of those that start there and leave the chunk, before the token's strength
    OWN = 2  # of the path from its key to its own query
    CROSSING = 3  # of the paths through the whole chunk. It has an entry for each of the consumer's key columns
    KEY_NORM = 4  # no sum: the factors that normalise the keys, which outlast the task here
    LARGEST = 5  # no sum: the largest of its weights, if they are float16
    ALONG_Q = 6  # of q * d_q, at the end of a task
    ALONG_K = 7


@dataclass(frozen=True)
class ChunkLayout:
    """A task is one chunk of one key head. Keys of over 128 columns are cut into `halves`, with a task for each."""

    recalls: bool
    by_channel: bool
    halves: int
    strips: int  # of 64 value columns
    heads: int  # of v, that share the task's keys
    path_parts: int  # in bfloat16, of which two match the precision of float16. Wide keys leave room for one

    @classmethod
    def of(cls, problem: Recurrence) -> "ChunkLayout":
        halves = pl.cdiv(panels_for(problem.k.shape[-1]), CONSUMERS)
        return cls(
            recalls=isinstance(problem.rule, Delta),
            by_channel=problem.rule.form == "channel",
            halves=halves,
            strips=panels_for(problem.v.shape[-1]),
            heads=problem.states_per_key,
            path_parts=2 if problem.k.dtype == jnp.float16 and halves == 1 else 1,
        )

    @property
    def readers(self) -> int:
        """Queries read the state and the earlier tokens, and so do the delta rule's keys."""
        return 1 + self.recalls

    @property
    def registers(self) -> tuple[int, int]:
        """Those of the producer's threads, and of the consumers'."""
        return (24, 240) if self.by_channel else (40, 232)

    @property
    def parts(self) -> int:
        return Part.D_OUT + self.readers

    @property
    def key_panels(self) -> int:
        """The panels of q, and as many of k. A task has them whole, for their norms."""
        return self.halves * CONSUMERS

    @property
    def key_stages(self) -> int:
        """A task with a decay for each channel is long enough to wait for its keys."""
        return 2 if self.halves == 1 and not self.by_channel else 1

    @property
    def stages(self) -> int:
        scratch = CONSUMERS * (3 + 2 * self.path_parts) * self.by_channel
        others = 2 * self.key_panels * self.key_stages + self.readers + scratch
        return ((room_for_tiles() - _MORE_VECTORS) // tile_bytes(CHUNK, PANEL) - others) // self.parts

    @property
    def holds_strips(self) -> bool:
        """Whether all strips of a head stay in their stages, so that the pairs can be taken after the states."""
        return not self.by_channel and self.strips <= self.stages

    @property
    def parks_totals(self) -> bool:
        """Whether a head needs so many registers that the gradients of q and k from earlier heads find none."""
        return self.heads > 1 and (self.by_channel or (self.recalls and not self.holds_strips))

    @property
    def gate_stages(self) -> int:
        """The producer is at most so many heads ahead, so no consumer has to release a head's gates."""
        return self.stages + 1


class Barriers(NamedTuple):
    gates_ready: Ref
    met: Ref  # both consumers have written their shares
    summed: Ref  # the same, for the producer
    parted: Ref  # all have read them


class ChannelScratch(NamedTuple):
    """Each consumer's tiles for a decay by channel."""

    decays: Tiles  # in float16
    queries: Tiles  # faded to an anchor
    keys: Tiles
    paths: Tiles  # two for each consumer


class Shared(NamedTuple):
    keys: Pipeline  # the panels of q, and then those of k
    values: Pipeline
    weights: Tiles  # a transposed square for each reader
    channels: ChannelScratch | None
    gates: Ref
    norms: Ref  # each consumer's copy of the factors that normalise q and k
    partials: Ref
    columns: Ref  # each warp's sums along the columns of the paths within the chunk
    barriers: Barriers

    @classmethod
    def allocate(cls, layout: ChunkLayout, dtype: Any) -> "Shared":
        def pipeline(stages: int, panels: int) -> Pipeline:
            tiles = Tiles.allocate(stages, CHUNK, panels * PANEL, dtype)
            return Pipeline.allocate(tiles, stages, copies=panels, consumers=CONSUMERS)

        def own_squares(dtype: Any) -> Tiles:
            return Tiles.allocate(CONSUMERS, CHUNK, PANEL, dtype)

        paths = Tiles.allocate(2 * CONSUMERS, CHUNK, layout.path_parts * PANEL, jnp.bfloat16)
        channels = ChannelScratch(own_squares(jnp.float16), own_squares(dtype), own_squares(dtype), paths)
        return cls(
            keys=pipeline(layout.key_stages, 2 * layout.key_panels),
            values=pipeline(layout.stages, layout.parts),
            weights=Tiles.allocate(layout.readers, CHUNK, CHUNK, dtype),
            channels=channels if layout.by_channel else None,
            gates=plgpu.SMEM((layout.gate_stages, len(Gate), CHUNK), F32),
            norms=plgpu.SMEM((CONSUMERS, 2, CHUNK), F32),
            partials=plgpu.SMEM((CONSUMERS, len(Partial), CHUNK), F32),
            columns=plgpu.SMEM((WARPS, CHUNK), F32),
            barriers=Barriers(
                gates_ready=plgpu.Barrier(num_arrivals=1, num_barriers=layout.gate_stages),
                met=plgpu.Barrier(num_arrivals=CONSUMERS),
                summed=plgpu.Barrier(num_arrivals=CONSUMERS),
                parted=plgpu.Barrier(num_arrivals=CONSUMERS + (not layout.by_channel)),
            ),
        )
