"""A consumer of a sweep takes its 64 rows of each job, and gives their slot back once its result has left."""

from collections.abc import Callable
from contextlib import nullcontext

from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.prefill.block import Block, Verdict
from pallas_kernels.hopper.prefill.columns import Columns
from pallas_kernels.hopper.prefill.job import Job
from pallas_kernels.problems.schedule import Work
from pallas_kernels.tiled.memory.kv_stream import KeyStream


def consume(block: Block, serve: Callable[[Job], None]) -> None:
    tiling = block.tiling
    shared = block.shared
    queries = shared.queries
    band = block.me if tiling.sharers == 1 else block.me * 0
    columns = Columns(shared.v.tiles, shared.exchange, block.me)
    # Results then leave from registers, so that the only slot for queries can be refilled meanwhile.
    releases_early = queries.stages == 1 and tiling.sharers == 1

    def release(job: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the job's output has left its tile
        queries.release(job)

    def take(job: Array, work: Work, verdict: Verdict, stream: KeyStream) -> None:
        rows = tiling.rows(block.problem, work, stream.request, band)
        tile = block.first_tile(queries.slot(job), band)
        in_tiles = (queries.tiles, tile) if shared.outputs is None else (shared.outputs, block.me)
        staging = None if releases_early else in_tiles
        is_first = tiling.is_first_part(work)

        def started() -> None:
            """By now the last job's output has left its tile, so this does not stall."""
            if queries.stages > 1:
                pl.when(job > 0)(lambda: release(job - 1))

        def multiplied() -> None:
            if releases_early:
                queries.release(job)

        def take_part() -> None:
            differs = tiling.consumers_differ and block.inputs.lists is None
            with stream.seen_by(rows.first_token, rows.tokens) if differs else nullcontext(stream) as own:
                serve(
                    Job(rows, own, queries.tiles, tile, started, multiplied, staging, is_first, verdict.is_bad, columns)
                )

        def sit_out() -> None:
            started()
            multiplied()
            stream.pass_over(0, stream.tiles.total)

        if _has_short_spans(block):
            lax.cond(rows.first_token < stream.request.span, take_part, sit_out)
        else:
            take_part()
        if queries.stages == 1 and not releases_early:
            release(job)

    block.each_posted(take)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _has_short_spans(block: Block) -> bool:
    """Returns whether this is a large packed batch whose mean span ends within the first consumer's rows."""
    queries = block.problem.queries
    is_large = queries.summary is not None
    return is_large and not block.skip and queries.rows <= queries.count * block.tiling.tokens
