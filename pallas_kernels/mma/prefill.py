"""Flash attention for many queries: out = softmax(logits(q @ k.T)) @ v, with the LSE of each row's logits.

A warpgroup holds one or two bands of 64 query rows, and takes the keys in tiles of 16 to 64. For each tile and band:

    products [64, keys] = q [64, dim] @ k [keys, dim].T
    weights  [64, keys] = exp(logits(products) - row_max)
    out [64, value dim] = out * exp(old row_max - row_max) + weights @ v [keys, value dim]

V arrives during the first product and the softmax, and the next K during the second product. That is the schedule of
FlashAttention-2 (Dao, 2023).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.target import Target
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import ROWS, Fragment
from pallas_kernels.device.online_softmax import ROW_LAYOUT, Running
from pallas_kernels.mma.products import add_products, products
from pallas_kernels.mma.sweep import Job, choose_tiling, sweep
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.tiled.memory.tiles import padded_width
from pallas_kernels.tiled.prefill import finish_band, in_parts, with_descale, with_exact_keys
from pallas_kernels.tiled.query_tiles import Inputs


class _Progress(NamedTuple):
    """Both lists have an entry for each band."""

    softmaxes: list[Running]
    sums: list[Array]


def prefill(target: Target, problem: Attention, *, skip: int = 0) -> Results:
    def run(problem: Attention, results: Results) -> Results:
        return sweep("prefill_mma", tiling, _serve, Inputs(problem), results, skip)

    problem = with_exact_keys(problem)
    tiling = choose_tiling(target, problem, forward=True)
    return in_parts(target, problem, tiling.parts, run)


def _serve(job: Job, inputs: Inputs, refs: Results) -> None:
    problem = inputs.problem
    job = job._replace(bands=[with_descale(problem, rows) for rows in job.bands])
    progress = _attend(job, Fragment(ROWS, padded_width(problem.value_dim, problem.q.dtype.itemsize)))
    job = job.ended()
    for band, (rows, running, sums) in enumerate(zip(job.bands, *progress, strict=True)):
        max_logit = rows.max_logit(running) if problem.return_max_logit else None
        results = Results(*rows.finish(running, sums, takes_sinks=job.is_first), max_logit)
        job.write_tile(refs.out, band, finish_band(problem, rows, results, refs))


def _attend(job: Job, output: Fragment) -> _Progress:
    feed = job.feed
    tiles = feed.tiles
    slopes = [rows.slopes() for rows in job.bands]

    def rescaled(sums: Array, factor: Array) -> Array:
        """Most tiles raise no row maximum."""
        raised = intrinsics.any_in_warp(factor != 1, ROW_LAYOUT)
        return lax.cond(raised, lambda: sums * output.per_row(factor), lambda: sums)

    def step(i: Array, progress: _Progress) -> _Progress:
        by_band = products(job.queries(), feed.keys(i).T)
        after = _Progress([], [])
        weights = []
        for rows, own, slope, running, sums in zip(job.bands, by_band, slopes, *progress, strict=True):
            running, own_weights, factor = rows.absorb(running, own, tiles.first_key(i), slope, tiles.doubts(i))
            weights.append(own_weights.astype(job.tiles.dtype))
            after.softmaxes.append(running)
            after.sums.append(rescaled(sums, factor))
        return after._replace(sums=add_products(after.sums, weights, feed.values(i)))

    count = len(job.bands)
    start = _Progress([Running.empty(job.is_bad)] * count, [output.full(0.0)] * count)
    return lax.fori_loop(0, jnp.maximum(tiles.total, 1), step, start)  # so that there is no path around the loop
