"""Flash attention for many queries: out = softmax(logits(q @ k.T)) @ v, with the LSE of each row's logits.

A consumer warpgroup holds 64 query rows, and takes the keys in tiles of 64 or 128 (see `tiling`). For each tile:

    products [64, keys] = q [64, dim] @ k [keys, dim].T
    weights  [64, keys] = exp(logits(products) - row_max)
    out [64, value dim] = out * exp(old row_max - row_max) + weights @ v [keys, value dim]

The roles of the warpgroups, and one tile's softmax beside the last tile's product with v, follow FlashAttention-3
(Shah et al., 2024). `sweep` has the loop over tiles of queries, `columns` what differs above head dim 256,
and `fp8_weights` the loop with both products in fp8.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.online_softmax import ROW_LAYOUT, Running
from pallas_kernels.hopper.prefill.fp8_weights import attend_in_fp8
from pallas_kernels.hopper.prefill.job import Job
from pallas_kernels.hopper.prefill.sweep import sweep
from pallas_kernels.hopper.prefill.tiling import PrefillTiling
from pallas_kernels.hopper.prefill.transposed_values import TransposedKeys
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.tiled.memory.quantised_tiles import SLACK, TOP
from pallas_kernels.tiled.prefill import finish_band, in_parts, with_descale, with_exact_keys
from pallas_kernels.tiled.query_tiles import Inputs

_FP8_SLACK = 8.0


def prefill(target: Target, problem: Attention, *, skip: int = 0) -> Results:
    """Attends. Requests of up to `skip` queries are left to another kernel, with their live rows."""

    def serve(job: Job, inputs: Inputs, refs: Results) -> None:
        has_half_weights = problem.keys.is_quantised and job.stream.v.tiles.dtype == jnp.float16
        rows = replace(with_descale(inputs.problem, job.rows), slack=_slack(problem), top=TOP * has_half_weights)
        if isinstance(problem.keys, TransposedKeys):
            results = attend_in_fp8(job._replace(rows=rows), problem.q.shape[-1])
        else:
            results = _attend(job._replace(rows=rows), problem.return_max_logit)
        job.write_tile(refs.out, finish_band(inputs.problem, rows, results, refs, job.columns.first))

    def run(problem: Attention, results: Results) -> Results:
        return sweep("prefill", target, tiling, serve, Inputs(problem), results, skip=skip)

    problem = with_exact_keys(problem)
    tiling = PrefillTiling.choose(target, problem, forward=True)
    return in_parts(target, problem, tiling.parts, run)


def _slack(problem: Attention) -> float:
    """It rounds each row's largest weight, so only calls that spend much of their time on rescaling get any."""
    if problem.return_max_logit:
        return 0.0
    if problem.q.dtype == FP8:
        return _FP8_SLACK
    return SLACK if problem.value_dim > 2 * PANEL else 0.0


def _attend(job: Job, with_max_logit: bool) -> Results:
    """Issues each key tile's QK together with the PV of the tile before."""
    rows = job.rows
    stream = job.stream
    logits = Fragment(ROWS, stream.tiles.size)
    columns = job.columns
    output = Fragment(ROWS, columns.width)
    slopes = rows.slopes()
    dtype = stream.v.tiles.dtype
    last = stream.tiles.total - 1

    def absorb(i: Int, running: Running, products: Array) -> tuple[Running, Array, Array]:
        stream.k.release(stream.first_step + i)
        products = columns.whole_products(products, is_first=isinstance(i, int))
        return rows.absorb(running, products, stream.tiles.first_key(i), slopes, stream.tiles.doubts(i))

    def advance(i: Array, carry: Any) -> Any:
        out, running, weights, rescale = carry
        keys = stream.keys(i)

        def multiply(products: Ref) -> Any:
            columns.issue_products(products, job.tiles, job.slot, stream.k.tiles, keys)
            values = stream.values(i - 1)

            def meanwhile(refs: tuple[Ref, Any]) -> None:
                sums, absorbed = refs
                columns.issue_weighted(sums, weights, values)
                ready = plgpu.wgmma_accumulator_load(products, wait_n=stream.v.tiles.bands)
                jax.tree.map(lambda ref, value: ref.set(value), absorbed, absorb(i, running, ready))

            # Most tiles raise no row maximum. The branch also keeps ptxas from moving this ahead of QK, which hides it.
            raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
            rescaled = lax.cond(raised, lambda: out * output.per_row(rescale), lambda: out)
            return pl.run_state(meanwhile)((plgpu.ACC.init(rescaled), (running, logits.full(0.0), rescale)))

        new_out, (new_running, new_weights, new_rescale) = pl.run_scoped(multiply, plgpu.ACC(logits.shape, F32))
        stream.v.release(stream.first_step + i - 1)
        return new_out, new_running, new_weights.astype(dtype), new_rescale

    def first_products(sums: Ref) -> Array:
        columns.issue_products(sums, job.tiles, job.slot, stream.k.tiles, first_keys)
        return sums[...]

    running = Running.empty(job.is_bad)
    first_keys = stream.keys(0)
    running, weights, rescale = absorb(0, running, pl.run_scoped(first_products, plgpu.ACC(logits.shape, F32)))
    carry = output.full(0.0), running, weights.astype(dtype), rescale
    job.started()
    out, running, weights, rescale = lax.fori_loop(1, last + 1, advance, carry)
    job.multiplied()
    out *= output.per_row(rescale)
    values = stream.values(last)
    out = pl.run_state(lambda sums: columns.issue_weighted(sums, weights, values))(plgpu.ACC.init(out))
    stream.v.release(stream.first_step + last)
    columns.finish()
    max_logit = rows.max_logit(running) if with_max_logit else None
    return Results(*rows.finish(running, out, takes_sinks=job.is_first), max_logit)
