"""Flash attention for many queries."""

from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.primitive import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.online_softmax import ROW_LAYOUT, Running
from pallas_kernels.hopper.memory import tiles
from pallas_kernels.hopper.prefill.sweep import Inputs, Job, sweep
from pallas_kernels.hopper.prefill.tiling import Tiling
from pallas_kernels.portable.merge import merge
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.merge import Part, Parts
from pallas_kernels.problems.quantised import FP8, Coding, Descales, Epilogue

_FP8_SLACK = 8.0


def prefill(target: Target, problem: Attention, *, skip: int = 0) -> Results:
    """Attends. Requests of up to `skip` queries are left to another kernel, with their live rows."""

    def serve(job: Job, inputs: Inputs, refs: Results) -> None:
        descales = inputs.problem.descales
        epilogue = inputs.problem.epilogue
        request = job.rows.request.index
        _, head = job.rows.token_and_head()
        if descales is not None:
            descales = indexed.with_vector_indexing(descales, ROW_LAYOUT)
            descale = descales.of_products(request, head)
            job = job._replace(rows=replace(job.rows, descale=None if isinstance(descale, float) else descale))
        out, *vectors = _attend(job._replace(rows=replace(job.rows, slack=slack)))
        tile = Fragment(*out.shape)
        if descales is not None:
            out *= tile.per_row(descales.of_output(request, head))
        if epilogue is not None:
            out = epilogue.apply(out, refs.out.dtype, lambda ref: indexed.load_rows(ref, (head,), tile))
        for ref, values in zip(refs[1:], vectors, strict=True):
            if ref is not None:
                job.write_vector(ref, values)
        job.write_tile(refs.out, out)

    problem = _with_exact_keys(problem)
    slack = _FP8_SLACK if problem.q.dtype == FP8 else 0.0
    tiling = Tiling.choose(target, problem, forward=True)
    types = problem.result_types()

    def run(results: Results, epilogue: Epilogue | None) -> Results:
        return sweep("prefill", target, tiling, serve, Inputs(replace(problem, epilogue=epilogue)), results, skip=skip)

    if tiling.parts == 1:
        return run(types, problem.epilogue)
    rows, heads, dim = types.out.shape
    partials = run(Results(*Part.types(tiling.parts * rows, heads, dim)), None)
    outs, lses, remainders = (x.reshape(tiling.parts, rows, *x.shape[1:]) for x in partials)
    out, lse = merge(Parts(outs, lses, problem.out_dtype, problem.epilogue, remainders))
    return Results(out, lse if problem.return_lse else None, None)


def _with_exact_keys(problem: Attention) -> Attention:
    """A cache's scale that is one number for a head becomes a descale, so its values widen with no rounding."""
    keys = problem.keys
    if not isinstance(keys, PagedKeys):
        return problem
    k, v = (
        x.scale.reshape(1, -1) if x.zero is None and x.scale is not None and len(x.scale.shape) == 1 else None
        for x in (keys.k_coding, keys.v_coding)
    )
    keys = replace(
        keys, k_coding=keys.k_coding if k is None else Coding(), v_coding=keys.v_coding if v is None else Coding()
    )
    return (
        problem
        if k is None and v is None
        else replace(problem, keys=keys, descales=Descales(None, k, v, problem.heads))
    )


def _attend(job: Job) -> Results:
    """Issues each key tile's QK together with the PV of the tile before."""
    rows, stream, queries, tile, started, _, is_first, is_bad = job
    logits = Fragment(ROWS, stream.tiles.size)
    output = Fragment(ROWS, stream.v.tiles.panels * PANEL)
    slopes = rows.slopes()
    dtype = stream.v.tiles.dtype
    last = stream.tiles.total - 1

    def absorb(i: Int, running: Running, products: Array) -> tuple[Running, Array, Array]:
        stream.k.release(stream.first_step + i)
        return rows.absorb(running, products, stream.tiles.first_key(i), slopes)

    def advance(i: Array, carry: Any) -> Any:
        out, running, weights, rescale = carry
        keys = stream.keys(i)

        def multiply(products: Ref) -> Any:
            tiles.issue_row_products(products, queries, tile, stream.k.tiles, keys)
            values = stream.values(i - 1)

            def meanwhile(refs: tuple[Ref, Any]) -> None:
                tiles.issue_weighted_rows(refs[0], weights, stream.v.tiles, values)
                ready = plgpu.wgmma_accumulator_load(products, wait_n=stream.v.tiles.bands)
                jax.tree.map(lambda ref, value: ref.set(value), refs[1], absorb(i, running, ready))

            # Most tiles raise no peak. The branch also keeps ptxas from moving this ahead of QK, which hides it.
            raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
            rescaled = lax.cond(raised, lambda: out * output.per_row(rescale), lambda: out)
            return pl.run_state(meanwhile)((plgpu.ACC.init(rescaled), (running, logits.full(0.0), rescale)))

        new_out, (new_running, new_weights, new_rescale) = pl.run_scoped(multiply, plgpu.ACC(logits.shape, F32))
        stream.v.release(stream.first_step + i - 1)
        return new_out, new_running, new_weights.astype(dtype), new_rescale

    running, weights, rescale = absorb(
        0, Running.empty(is_bad), tiles.row_products(queries, tile, stream.k.tiles, stream.keys(0))
    )
    carry = output.full(0.0), running, weights.astype(dtype), rescale
    started()
    out, running, weights, rescale = lax.fori_loop(1, last + 1, advance, carry)
    out = tiles.add_weighted_rows(out * output.per_row(rescale), weights, stream.v.tiles, stream.values(last))
    stream.v.release(stream.first_step + last)
    return rows.finish(running, out, takes_sinks=is_first)
