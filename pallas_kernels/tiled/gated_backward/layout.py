"""How a block of `chunk_gradients` divides its work and its shared memory."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import jax_private
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device.fragments import PANEL, WARPS
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import Delta
from pallas_kernels.tiled.linear.chunks import CHUNK
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Overlay, Tiles, panels_for, room_for_tiles, tile_bytes

_MORE_VECTORS = 4096  # bytes, beyond those of other kernels


class Part(IntEnum):
    """What a stage holds of 64 value columns of one head. A state has a panel for each consumer, and the rest one."""

    STATE = 0
    D_STATE = 1
    WRITTEN = 2
    D_OUT = 3
    D_V = 4  # for the delta rule alone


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
    """A task is one chunk of one key head. Each consumer has 64 key columns, and its share of each square's columns.

    Keys that are wider than all of those together are cut into `slices`, with a task for each.
    """

    consumers: int  # two need registers from their producer
    recalls: bool
    by_channel: bool
    slices: int
    strips: int  # of 64 value columns
    heads: int  # of v, that share the task's keys
    path_parts: int  # in bfloat16, of which two match the precision of float16
    lends_stage: bool = False  # whether the `ChannelScratch` takes the place of the only stage, for lack of room

    @classmethod
    def of(cls, problem: Recurrence) -> "ChunkLayout":
        consumers = 2 if machine().moves_registers else 1
        layout = cls(
            consumers=consumers,
            recalls=isinstance(problem.rule, Delta),
            by_channel=problem.rule.form == "channel",
            slices=pl.cdiv(panels_for(problem.k.shape[-1]), consumers),
            strips=panels_for(problem.v.shape[-1]),
            heads=problem.states_per_key,
            path_parts=2 if problem.k.dtype == jnp.float16 else 1,
        )
        return layout if layout.stages > 0 else replace(layout, lends_stage=True)

    def panel_of(self, part: int) -> int:
        """Returns the first panel of a `Part` in a stage."""
        states = min(part, Part.WRITTEN)
        return states * self.consumers + part - states

    @property
    def cotangents(self) -> range:
        """The panels of a stage that hold each reader's cotangent."""
        return range(self.panel_of(Part.D_OUT), self.parts)

    @property
    def readers(self) -> int:
        """Queries read the state and the earlier tokens, and so do the delta rule's keys."""
        return 1 + self.recalls

    @property
    def registers(self) -> tuple[int, int]:
        """The registers of each thread of the producer, and of a consumer."""
        return (24, 240) if self.by_channel else (40, 232)

    @property
    def parts(self) -> int:
        return self.panel_of(Part.D_OUT) + self.readers

    @property
    def key_stages(self) -> int:
        """A task with a decay for each channel is long enough to wait for its keys."""
        has_room = self._squares - 4 * self.consumers - self.readers >= 2 * self.parts
        return 2 if has_room and not self.by_channel else 1

    @property
    def stages(self) -> int:
        if self.lends_stage:
            return 1
        scratch = self.consumers * (3 + 2 * self.path_parts) * self.by_channel
        others = 2 * self.consumers * self.key_stages + self.readers + scratch
        return (self._squares - others) // self.parts

    @property
    def _squares(self) -> int:
        """The panels for which there is room."""
        return (room_for_tiles() - _MORE_VECTORS) // tile_bytes(CHUNK, PANEL)

    @property
    def holds_strips(self) -> bool:
        """Whether all strips of a head stay in their stages, so that the pairs can be taken after the states."""
        return not self.by_channel and self.strips <= self.stages

    @property
    def parks_totals(self) -> bool:
        """Whether a head needs so many registers that the gradients of q and k from earlier heads find none."""
        return self.heads > 1 and (self.by_channel or (self.recalls and (self.consumers == 1 or not self.holds_strips)))

    @property
    def gate_stages(self) -> int:
        """The producer is at most so many heads ahead, so no consumer has to release a head's gates."""
        return self.stages + 1


class Barriers(NamedTuple):
    gates_ready: Ref
    met: Ref  # all consumers have written their shares
    summed: Ref  # the same, for the producer
    parted: Ref  # all have read them


class ChannelScratch(NamedTuple):
    """Each consumer's tiles for a decay by channel."""

    decays: Tiles  # in float16
    queries: Tiles  # faded to an anchor
    keys: Tiles
    paths: Tiles  # two for each consumer


class Shared(NamedTuple):
    keys: Pipeline  # each consumer's panel of q, and then those of k
    values: Pipeline
    weights: Tiles  # a transposed square for each reader
    channels: ChannelScratch | None
    gates: Ref
    norms: Ref  # each consumer's copy of the factors that normalise q and k
    partials: Ref
    columns: Ref  # each warp's sums along the columns of the paths within the chunk
    barriers: Barriers
    overlay: Overlay | None = None  # holds the tiles of `values` and of `channels`, if those share their bytes

    @classmethod
    def allocate(cls, layout: ChunkLayout, dtype: Any) -> "Shared":
        def pipeline(stages: int, panels: int) -> Pipeline:
            tiles = Tiles.allocate(stages, CHUNK, panels * PANEL, dtype)
            return Pipeline.allocate(tiles, stages, copies=panels, consumers=layout.consumers)

        def own_squares(dtype: Any) -> Tiles:
            return Tiles.allocate(layout.consumers, CHUNK, PANEL, dtype)

        paths = Tiles.allocate(2 * layout.consumers, CHUNK, layout.path_parts * PANEL, jnp.bfloat16)
        channels = ChannelScratch(own_squares(jnp.float16), own_squares(dtype), own_squares(dtype), paths)
        shared = cls(
            keys=pipeline(layout.key_stages, 2 * layout.consumers),
            values=pipeline(layout.stages, layout.parts),
            weights=Tiles.allocate(layout.readers, CHUNK, CHUNK, dtype),
            channels=channels if layout.by_channel else None,
            gates=plgpu.SMEM((layout.gate_stages, len(Gate), CHUNK), F32),
            norms=plgpu.SMEM((layout.consumers, 2, CHUNK), F32),
            partials=plgpu.SMEM((layout.consumers, len(Partial), CHUNK), F32),
            columns=plgpu.SMEM((WARPS, CHUNK), F32),
            barriers=Barriers(
                gates_ready=plgpu.Barrier(num_arrivals=1, num_barriers=layout.gate_stages),
                met=plgpu.Barrier(num_arrivals=layout.consumers),
                summed=plgpu.Barrier(num_arrivals=layout.consumers),
                parted=plgpu.Barrier(num_arrivals=layout.consumers + (not layout.by_channel)),
            ),
        )
        if not layout.lends_stage or jax_private.interpreting():  # it aliases nothing
            return shared
        overlay = Overlay.allocate([shared.values.tiles], list(channels))
        return shared._replace(values=replace(shared.values, tiles=overlay.sets[0][0]), channels=None, overlay=overlay)

    def unpacked(self) -> "Shared":
        """Takes the tiles out of the overlay, inside the kernel."""
        if self.overlay is None:
            return self
        (stage,) = self.overlay.tiles(0)
        return self._replace(values=replace(self.values, tiles=stage), channels=ChannelScratch(*self.overlay.tiles(1)))
