"""How a block of the gated scan divides its warpgroups, registers and shared memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device.fragments import PANEL
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.tiled.linear.chunks import CHUNK
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for, room_for_tiles, tile_bytes


class Stages(NamedTuple):
    """The chunks for which there is room."""

    keys: int  # and queries
    solved: int
    values: int  # of each scanner


_DEEPEST_FIRST = [
    Stages(*x)
    for x in (
        (4, 3, 4),
        (4, 2, 3),
        (3, 2, 3),
        (3, 2, 2),
        (2, 2, 3),
        (2, 2, 2),
        (2, 1, 2),
        (2, 1, 1),
        (1, 1, 2),
        (1, 1, 1),
    )
]


_ALIGNMENT = 1024  # bytes, to which Mosaic rounds up each buffer in shared memory


class Factor(IntEnum):
    """The vectors that a solver leaves for the scanners, with an entry for each token."""

    RECALL = 0  # on what its key reads from the state
    ANSWER = 1  # on what its query reads from the state
    JOIN = 2  # on what it adds to the state
    SCORE_UNIT = 3  # of its row of scores, in float16


@dataclass(frozen=True)
class Layout:
    """Each scanner holds 64 value columns of a state. The solvers take the chunks in turn."""

    scanners: int
    solvers: int
    scanners_solve: bool  # two warpgroups each do both. With a decay for each channel, solving is most of the work
    heads: int  # of v, which share the block's q and k. With two, each has a scanner
    stages: Stages
    answers: bool  # whether there are queries
    recalls: bool  # whether keys read the state, as in the delta rule
    by_channel: bool
    key_dim: int
    reverse: bool  # whether the chunks are taken from the last to the first
    has_outbox: bool  # whether recorded states leave by a copy. Scanners that solve have no room, and time enough
    has_maxima: bool  # whether the scanners find the units of float16 records

    @classmethod
    def of(
        cls,
        problem: Recurrence,
        *,
        recalls: bool,
        scanners: int,
        heads: int = 1,
        reverse: bool = False,
        records: bool = False,
    ) -> "Layout":
        """Two scanners share a solver's work, and one finishes a sequence sooner. Wide keys leave room for one only."""
        answers = problem.q is not None
        by_channel = problem.rule.form == "channel"
        scanners = scanners if _has_narrow_keys(problem) else 1
        second_fits = _has_narrow_keys(problem) and (scanners == 1 or by_channel or not answers)
        solvers = 2 if second_fits and (recalls or by_channel) else 1
        scanners_solve = by_channel and scanners == solvers == 2
        if not machine().moves_registers:  # then there are enough for two warpgroups only
            solvers = scanners
            scanners_solve = scanners == 2
        largest = cls(
            scanners=scanners,
            solvers=solvers,
            scanners_solve=scanners_solve,
            heads=heads,
            stages=_DEEPEST_FIRST[0],
            answers=answers,
            recalls=recalls,
            by_channel=by_channel,
            key_dim=problem.k.shape[-1],
            reverse=reverse,
            has_outbox=records and not scanners_solve,
            has_maxima=records and problem.k.dtype == "float16",
        )
        return next(layout for layout in largest._and_smaller() if layout._fits())

    def _and_smaller(self) -> Iterator["Layout"]:
        """Where shared memory is short, the stages go first, and then the second scanner and the outbox."""
        single = replace(self, scanners=1, solvers=1, scanners_solve=False, heads=1, has_outbox=False)
        for layout in (self, single):
            # A waiter must see every phase of a barrier, so each stage of keys belongs to one solver.
            usable = (x for x in _DEEPEST_FIRST if x.keys % layout.solvers == 0 and x.solved >= layout.solvers)
            yield from (replace(layout, stages=stages) for stages in usable)

    def _fits(self) -> bool:
        """One more buffer's worth is left for the barriers."""
        floats = map(math.prod, self.vector_shapes.values())
        vector_bytes = sum(pl.cdiv(4 * count, _ALIGNMENT) * _ALIGNMENT for count in floats) + _ALIGNMENT
        return self.tile_bytes <= min(room_for_tiles(), machine().shared_bytes - vector_bytes)

    @property
    def vector_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the float32 buffers in `Shared`."""
        solved = self.stages.solved * self.heads
        fades = (solved, panels_for(self.key_dim) * PANEL) if self.by_channel else (solved,)
        shapes: dict[str, tuple[int, ...]] = {
            "factors": (solved, len(Factor), CHUNK),
            "fades": fades,
            "exchange": (solved, 2, CHUNK),
        }
        return shapes | {"maxima": (self.scanners, 2, CHUNK)} if self.has_maxima else shapes

    @property
    def scanners_fetch(self) -> bool:
        """With plain writes a scanner has the time to refill the keys, if they then still arrive a chunk ahead."""
        return not self.recalls and self.stages.keys > self.stages.solved + self.solvers

    @property
    def strips(self) -> int:
        """The runs of 64 value columns that a block has of each head."""
        return self.scanners // self.heads

    @property
    def warpgroups(self) -> int:
        return self.scanners if self.scanners_solve else self.scanners + self.solvers

    @property
    def registers(self) -> tuple[int, int] | None:
        """The registers of a scanner's thread and of a solver's. Two warpgroups have all that a thread can have."""
        if self.warpgroups == 2:
            return None
        if self.scanners == 1:
            return 184, 160
        if self.solvers == 2:
            return 160, 96
        return (176, 152) if self.recalls else (200, 104)

    @property
    def tile_bytes(self) -> int:
        stages = self.stages
        wide = stages.keys * (1 + self.answers) + (stages.solved + self.solvers) * self.by_channel
        wide += self.scanners * self.has_outbox
        squares = stages.solved * self.heads * (self.answers + self.recalls) + self.scanners * stages.values
        return wide * tile_bytes(CHUNK, self.key_dim) + squares * tile_bytes(CHUNK, PANEL)


def heads_per_block(problem: Recurrence, *, recalls: bool) -> int:
    """Heads as narrow as Mamba-2's fill a single scanner, so two that share their keys go together."""
    shares_products = not recalls and problem.rule.form != "channel" and problem.states_per_key % 2 == 0
    return 2 if shares_products and problem.v.shape[-1] <= PANEL and _has_narrow_keys(problem) else 1


def _has_narrow_keys(problem: Recurrence) -> bool:
    """Whether a state leaves registers for a third warpgroup."""
    return panels_for(problem.k.shape[-1]) <= 2


class Barriers(NamedTuple):
    keys_loaded: Ref
    values_loaded: Ref
    solved: Ref
    scanned: Ref  # the solved stage and the keys' are free again
    finished: Ref  # every warpgroup has left a run of chunks


class Shared(NamedTuple):
    q: Tiles | None
    k: Tiles
    v: Tiles  # which the output overwrites on its way out
    scores: Tiles | None
    joining_keys: Tiles | None  # with a decay for each channel: the keys, faded to the chunk's end
    decays: Tiles | None  # and each solver's decays, in float16
    outbox: Tiles | None  # each scanner's state, on its way to a record
    correction: Any
    factors: Ref
    fades: Ref  # what a chunk leaves of the state
    exchange: Ref  # two vectors for each stage, which a solver's warps pass to each other
    barriers: Barriers
    maxima: Ref | None = None  # each scanner's scratch, for the units of float16 records

    @classmethod
    def allocate(cls, layout: Layout, dtype: Any, of_correction: Any) -> "Shared":
        stages = layout.stages
        panels = panels_for(layout.key_dim)
        solved = stages.solved * layout.heads

        def tiles(count: int, width: int, dtype: Any = dtype) -> Tiles:
            return Tiles.allocate(count, CHUNK, width, dtype)

        barriers = Barriers(
            keys_loaded=plgpu.Barrier(num_arrivals=panels * (1 + layout.answers), num_barriers=stages.keys),
            values_loaded=plgpu.Barrier(num_arrivals=1, num_barriers=layout.scanners * stages.values),
            solved=plgpu.Barrier(num_arrivals=1, num_barriers=stages.keys),
            scanned=plgpu.Barrier(num_arrivals=layout.scanners, num_barriers=stages.keys),
            finished=plgpu.Barrier(num_arrivals=layout.warpgroups),
        )
        return cls(
            q=tiles(stages.keys, layout.key_dim) if layout.answers else None,
            k=tiles(stages.keys, layout.key_dim),
            v=tiles(layout.scanners * stages.values, PANEL),
            scores=tiles(solved, CHUNK) if layout.answers else None,
            joining_keys=tiles(stages.solved, layout.key_dim) if layout.by_channel else None,
            decays=tiles(layout.solvers, layout.key_dim, "float16") if layout.by_channel else None,
            outbox=tiles(layout.scanners, layout.key_dim) if layout.has_outbox else None,
            correction=of_correction,
            barriers=barriers,
            **{name: plgpu.SMEM(shape, F32) for name, shape in layout.vector_shapes.items()},
        )
