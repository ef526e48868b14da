"""The backward pass with queries on the rows of a tile, as in the forward pass."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment, add_strips
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows
from pallas_kernels.problems.backward import Gradients, RowTerms, Softmax
from pallas_kernels.problems.tile_lists import Doubts
from pallas_kernels.tiled.query_tiles import result_index


def recompute(
    rows: QueryRows,
    products: Array,
    first_key: Array,
    slopes: Array | None,
    terms: RowTerms,
    doubts: Doubts | None = None,
) -> Softmax:
    softmax = Softmax.recompute(rows.scores, rows.pairs(Fragment(*products.shape), first_key, slopes), products, terms)
    return softmax._replace(weights=rows.hide(softmax.weights, first_key, 0.0, doubts))


def add_shares(sums: Gradients, softmax: Softmax, d_weights: Array, delta: Array) -> Gradients:
    """Adds a tile to the sums over all pairs, each of which is one strip wide."""
    d_logits = softmax.d_logits(d_weights, delta)
    return {name: add_strips(total, softmax.share(name, d_logits)) for name, total in sums.items()}


def finish_rows(rows: QueryRows, sums: Gradients, d_q: Array | None, refs: dict[str, Ref]) -> Array | None:
    """Stores each row's share of the `sums`, and returns the gradient of q as it is to be stored.

    A row that sees no key may hold anything, and so may what was computed from it.
    """
    token = rows.token_and_head()[0]
    first, end = rows.request.seeing_tokens(0, rows.request.key_end)
    kept = choose((token >= first) & (token < end), 1, 0)
    for name, total in sums.items():
        indexed.scatter(refs[name], result_index(rows), jnp.where(kept == 1, total.sum(axis=1), 0.0), ROW_LAYOUT)
    if d_q is None:
        return None
    return jnp.where(Fragment(*d_q.shape).per_row(kept) == 1, d_q * rows.scores.scale[0], 0.0)
