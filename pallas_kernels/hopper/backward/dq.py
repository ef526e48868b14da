"""The gradient of q, and of what sums over a row's pairs. Each row has one owner, so the bits repeat.

It is the sweep of the forward pass, with 64 query rows to a warpgroup and 64 or 128 keys to a tile:

    weights    [64, keys] = exp(logits(q @ k.T) - lse)
    d_products [64, keys] = weights * (d_out @ v.T - delta)
    d_q [64, dim]        += scale * d_products @ k

The formulas are those of FlashAttention-2 (Dao, 2023).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, STRIP_TILE, Fragment
from pallas_kernels.hopper.prefill.job import Job
from pallas_kernels.hopper.prefill.sweep import sweep
from pallas_kernels.hopper.prefill.tiling import PrefillTiling
from pallas_kernels.problems.backward import PAIR_SUMS, Backward, Gradients
from pallas_kernels.tiled.backward.query_rows import add_shares, finish_rows, recompute
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.query_tiles import Inputs


def query_gradient(target: Target, backward: Backward, table: TermTable) -> Gradients:
    inputs = Inputs(backward.problem, backward.d_out, (table, backward.problem.queries))
    tiling = PrefillTiling.choose(target, backward.problem, forward=False)
    return sweep("query_gradient", target, tiling, _serve, inputs, backward.gradient_types(PAIR_SUMS | {"q"}))


def _serve(job: Job, inputs: Inputs, refs: dict[str, Ref]) -> None:
    table, segments = inputs.extra
    rows = job.rows
    stream = job.stream
    queries = job.tiles
    tile = Fragment(ROWS, stream.tiles.size)
    keys = stream.k.tiles
    terms = table.of_rows(segments, rows, tile)
    slopes = rows.slopes()

    def step(i: Array, sums: Gradients, panels: tuple[Ref, ...]) -> Gradients:
        slot = intrinsics.uniform(job.slot)
        key_slot = stream.cleaned(stream.k, i)

        def differentiate(products: Ref, d_weights: Ref) -> tuple[Gradients, Array]:
            tiles.issue_row_products(products, queries, slot, keys, key_slot)
            tiles.issue_row_products(d_weights, queries, slot + 1, stream.v.tiles, stream.values(i))
            ready = plgpu.wgmma_accumulator_load(products, wait_n=stream.v.tiles.panels)
            softmax = recompute(rows, ready, stream.tiles.first_key(i), slopes, terms, stream.tiles.doubts(i))
            ready = d_weights[...]
            stream.v.release(stream.first_step + i)
            shares = add_shares(sums, softmax, ready, terms.delta)
            return shares, softmax.d_products(ready, terms.delta).astype(queries.dtype)

        sums, d_products = pl.run_scoped(differentiate, *[plgpu.ACC(tile.shape, F32)] * 2)
        for panel, accumulator in enumerate(panels):
            plgpu.wgmma(accumulator, d_products, keys.panel(key_slot, panel))
        plgpu.wgmma_wait(0)
        stream.k.release(stream.first_step + i)
        return sums

    def run(*panels: Ref) -> Any:
        sums = {name: STRIP_TILE.full(0.0) for name in refs if name != "q"}
        sums = lax.fori_loop(0, stream.tiles.total, lambda i, sums: step(i, sums, panels), sums)
        return sums, [panel[...] for panel in panels]

    job.started()
    sums, panels = pl.run_scoped(run, *[plgpu.ACC((ROWS, PANEL), F32)] * (keys.panels if "q" in refs else 0))
    job.multiplied()
    gradient = finish_rows(rows, sums, jnp.concatenate(panels, axis=1) if panels else None, refs)
    if gradient is not None:
        job.write_tile(refs["q"], gradient)
