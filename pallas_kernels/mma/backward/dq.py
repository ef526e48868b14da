"""The gradient of q, and of what sums over a row's pairs. Each row has one owner, so the bits repeat.

It is the sweep of the forward pass, with 64 query rows to a block and 16 to 64 keys to a tile:

    weights    [64, keys] = exp(logits(q @ k.T) - lse)
    d_products [64, keys] = weights * (d_out @ v.T - delta)
    d_q [64, dim]        += scale * d_products @ k

The formulas are those of FlashAttention-2 (Dao, 2023).
"""

from jax import Array, lax

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device.fragments import ROWS, STRIP_TILE, Fragment
from pallas_kernels.mma.products import add_products, products
from pallas_kernels.mma.sweep import Job, choose_tiling, sweep
from pallas_kernels.problems.backward import PAIR_SUMS, Backward, Gradients
from pallas_kernels.tiled.backward.query_rows import add_shares, finish_rows, recompute
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory.tiles import padded_width
from pallas_kernels.tiled.query_tiles import Inputs


def query_gradient(target: Target, backward: Backward, table: TermTable) -> Gradients:
    inputs = Inputs(backward.problem, backward.d_out, table)
    tiling = choose_tiling(target, backward.problem, forward=False)
    return sweep("query_gradient_mma", tiling, _serve, inputs, backward.gradient_types(PAIR_SUMS | {"q"}))


def _serve(job: Job, inputs: Inputs, refs: dict[str, Ref]) -> None:
    problem = inputs.problem
    table: TermTable = inputs.extra
    (rows,) = job.bands
    feed = job.feed
    terms = table.of_rows(problem.queries, rows, Fragment(ROWS, feed.tiles.size))
    slopes = rows.slopes()

    def step(i: Array, carry: tuple[Gradients, Array | None]) -> tuple[Gradients, Array | None]:
        sums, d_q = carry
        (d_weights,) = products(job.cotangents(), feed.values(i).T)
        keys = feed.keys(i)
        (own,) = products(job.queries(), keys.T)
        softmax = recompute(rows, own, feed.tiles.first_key(i), slopes, terms, feed.tiles.doubts(i))
        sums = add_shares(sums, softmax, d_weights, terms.delta)
        if d_q is not None:
            (d_q,) = add_products([d_q], [softmax.d_products(d_weights, terms.delta).astype(keys.dtype)], keys)
        return sums, d_q

    sums = {name: STRIP_TILE.full(0.0) for name in refs if name != "q"}
    gradient = Fragment(ROWS, padded_width(problem.q.shape[-1], problem.q.dtype.itemsize))
    sums, d_q = lax.fori_loop(0, feed.tiles.total, step, (sums, gradient.full(0.0) if "q" in refs else None))
    job = job.ended()
    d_q = finish_rows(job.bands[0], sums, d_q, refs)
    if d_q is not None:
        job.write_tile(refs["q"], 0, d_q)
