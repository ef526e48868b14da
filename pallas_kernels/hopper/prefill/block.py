"""What the warpgroups of a sweep share, and how a job passes from the producer to the others.

A job is one tile of queries, and a step one tile of keys. Both are counted over the block's life.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.hopper.key_copies import arrivals, share_out
from pallas_kernels.hopper.prefill.columns import Exchange
from pallas_kernels.hopper.prefill.dequantise import allocate_dequantised_pipelines, allocate_stored_pipelines
from pallas_kernels.hopper.prefill.job import rows_of_head
from pallas_kernels.hopper.prefill.tiling import PrefillTiling
from pallas_kernels.hopper.prefill.transposed_values import TransposedKeys
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.schedule import Work
from pallas_kernels.tiled.memory.kv_stream import KeyStream, allocate_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline
from pallas_kernels.tiled.memory.tiles import Tiles, panels_for
from pallas_kernels.tiled.query_tiles import Inputs


class Verdict(NamedTuple):
    """The producer finds this out. In a consumer it would take registers from the loop over the keys."""

    is_bad: Flag = False
    has_bad_rows: Flag = False  # then all of its span counts as live, and gets NaN


class Shared(NamedTuple):
    queries: Pipeline  # a slot has a tile per consumer and source
    work: Ref  # what each slot of queries is for, and the verdict on its request
    claimed: Ref  # passes a claimed task from one thread to its warpgroup
    k: Pipeline
    v: Pipeline
    quantised: tuple[Pipeline, ...] | None  # a quantised cache's tiles, on their way to `k` and `v`
    outputs: Tiles | None  # a tile for each consumer, if the queries' are too narrow to hold them
    exchange: Exchange | None


def allocate(inputs: Inputs, tiling: PrefillTiling) -> Shared:
    problem = inputs.problem
    dtype = problem.q.dtype
    stages = tiling.query_stages
    widths = [source.shape[-1] for source in inputs.sources]
    widest = max(*widths, 0 if dtype == FP8 else problem.value_dim)
    queries = Tiles.allocate(stages * tiling.bands * len(widths), ROWS, widest, dtype)
    copies = sum(arrivals(tiling.bands * tiling.pack * panels_for(width, dtype.itemsize)) for width in widths)
    k, v = _allocate_keys(inputs, tiling)
    return Shared(
        queries=Pipeline.allocate(queries, stages, copies=copies, consumers=tiling.consumers + tiling.producers - 1),
        work=plgpu.SMEM((stages, len(Work._fields) + len(Verdict._fields)), jnp.int32),
        claimed=plgpu.SMEM((1,), jnp.int32),
        k=k,
        v=v,
        quantised=allocate_stored_pipelines(problem, tiling.keys) if problem.keys.is_quantised else None,
        outputs=Tiles.allocate(tiling.consumers, ROWS, problem.value_dim, jnp.bfloat16) if dtype == FP8 else None,
        exchange=Exchange.allocate(problem) if tiling.sharers > 1 else None,
    )


def _allocate_keys(inputs: Inputs, tiling: PrefillTiling) -> tuple[Pipeline, Pipeline]:
    keys = inputs.problem.keys
    stages = tiling.key_stages
    if keys.is_quantised:
        return allocate_dequantised_pipelines(keys, inputs.problem.q.dtype, tiling.keys, stages, tiling.consumers)
    if isinstance(keys, TransposedKeys):
        k, _ = allocate_pipelines(keys, tiling.keys, stages, tiling.consumers)
        return k, keys.allocate_values(stages, tiling.consumers)
    return allocate_pipelines(keys, tiling.keys, stages, tiling.consumers, banded_values=inputs.is_forward)


@dataclass(frozen=True)
class Block:
    inputs: Inputs
    tiling: PrefillTiling
    skip: int
    shared: Shared
    me: Array  # this warpgroup

    @property
    def problem(self) -> Attention:
        return self.inputs.problem

    def post(self, job: Array, work: Work, request: Request, verdict: Verdict) -> None:
        """Hands the consumers a job. The copies' arrivals publish its description too."""
        tiling = self.tiling
        sources = self.inputs.sources

        def load(queries: Tiles, slot: Array, barrier: Ref) -> None:
            for i, value in enumerate((*work, *verdict) if self.inputs.is_forward else work):
                self.shared.work[slot, i] = jnp.asarray(value, jnp.int32)

            def copy(i: int, panels: int, piece: Array) -> None:
                band, member, panel = unravel(piece, (tiling.bands, tiling.pack, panels))
                rows = tiling.rows(self.problem, work, request, band)
                source = rows_of_head(sources[i], request.source, rows, member)
                queries.load_panel(self.first_tile(slot, band) + i, member * rows.tokens, panel, source, barrier)

            for i, source in enumerate(sources):
                panels = panels_for(source.shape[-1], source.dtype.itemsize)
                share_out(tiling.bands * tiling.pack * panels, functools.partial(copy, i, panels), barrier)

        self.shared.queries.fill(job, load)

    def each_posted(self, serve: Callable[[Array, Work, Verdict, KeyStream], None]) -> None:
        """Runs `serve(job, work, verdict, stream)` for each job as it is posted, until one does not exist."""

        def advance(carry: tuple[Work, Array, Array]) -> tuple[Work, Array, Array]:
            work, job, step = carry
            verdict = self._verdict(job)
            stream = self.stream(work, verdict.has_bad_rows, step)
            serve(job, work, verdict, stream)
            return self._receive(job + 1), job + 1, step + stream.tiles.total

        zero = self.me * 0
        lax.while_loop(lambda carry: carry[0].exists != 0, advance, (self._receive(0), zero, zero))

    def stream(self, work: Work, has_bad_rows: Flag, first_step: Array) -> KeyStream:
        request, key_tiles = self.tiling.resolve(self.problem, self.inputs.lists, work, self.skip, has_bad_rows)
        return KeyStream(self.shared.k, self.shared.v, request, key_tiles, first_step)

    def first_tile(self, slot: Array, band: Array) -> Array:
        """Returns the tile with a band's queries. Those of its other sources follow."""
        return (slot * self.tiling.bands + band) * len(self.inputs.sources)

    def _receive(self, job: Int) -> Work:
        slot = self.shared.queries.wait(job)
        return Work(*(self.shared.work[slot, i] for i in range(len(Work._fields))))

    def _verdict(self, job: Array) -> Verdict:
        if not self.inputs.is_forward:
            return Verdict()
        slot = self.shared.queries.slot(job)
        is_bad, has_bad_rows = (self.shared.work[slot, len(Work._fields) + i] != 0 for i in range(2))
        return Verdict(is_bad, self.problem.queries.may_be_bad and has_bad_rows)
