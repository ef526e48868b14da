"""The backward pass of softmax attention: each pair of tiles adds its shares to float32 gradients."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import add, dense_but_pages, put
from jattn._backends.xla.blocks import careful_product, product
from jattn._backends.xla.chosen import with_listed_keys
from jattn._backends.xla.query_tile import Blocking, KeyTile, QueryTile, with_heads
from pallas_kernels.core.target import Target
from pallas_kernels.problems.backward import OF_TERMS, PAIR_SUMS, Backward, Gradients, RowTerms, Softmax
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.survey import surveyed

type Shares = dict[str, tuple[Any, Array]]
"""For each gradient, an index into it and what to add there."""


def latent_attention_gradients(target: Target, backward: Backward) -> Gradients:
    problem = with_listed_keys(surveyed(dense_but_pages(backward.problem.joined())))
    gradients = attention_gradients(target, replace(backward, problem=problem, wanted=backward.wanted - {"q_rope"}))
    if "q_rope" in backward.wanted:
        gradients["q"], gradients["q_rope"] = jnp.split(gradients["q"], [problem.value_dim], axis=-1)
    return gradients


def attention_gradients(target: Target, backward: Backward) -> Gradients:
    backward = surveyed(dense_but_pages(backward))
    problem = backward.problem
    types = backward.gradient_types(backward.wanted)
    blocking = Blocking.choose(target, problem)
    if backward.deterministic:  # a GPU adds colliding shares in any order
        blocking = blocking._replace(width=1)

    def advance(round_: Array, gradients: Gradients) -> Gradients:
        blocks = blocking.blocks(round_)
        lists = jax.vmap(lambda block: QueryTile.of(problem, blocking, block).listed)(blocks)

        def for_tiles(function: Any) -> Any:
            return jax.vmap(lambda *own: function(QueryTile.of(problem, blocking, *own)))(blocks, lists)

        def absorb(step: Array, gradients: Gradients) -> Gradients:
            shares = for_tiles(lambda tile: _shares(backward, tile, step))
            return gradients | {name: add(gradients[name], *share) for name, share in shares.items()}

        def of_terms(tile: QueryTile) -> Shares:
            terms = _terms(backward, tile)
            names = backward.gradient_types(OF_TERMS)
            return {x: (tile.rows, tile.flatten(terms.share(x, problem.scores.sinks, tile.head))) for x in names}

        gradients = gradients | {name: put(gradients[name], *share) for name, share in for_tiles(of_terms).items()}
        return lax.fori_loop(0, for_tiles(lambda tile: tile.steps).max(), absorb, gradients)

    gradients = lax.fori_loop(0, blocking.rounds, advance, {name: jnp.zeros(x.shape) for name, x in types.items()})
    return {name: gradient.astype(types[name].dtype) for name, gradient in gradients.items()}


def _terms(backward: Backward, tile: QueryTile) -> RowTerms:
    (out, lse, remainder, _), d_out, d_lse = jax.tree.map(tile.take, (backward.results, backward.d_out, backward.d_lse))
    dot = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1)
    return RowTerms.of(tile.live[:, None, None], dot, lse, remainder, d_lse)


def _shares(backward: Backward, tile: QueryTile, step: Array) -> Shares:
    problem = backward.problem
    scores = backward.problem.scores
    dtype = backward.d_out.dtype
    first, end = tile.request.seeing_tokens(0, tile.request.key_end)
    rows = jnp.where((tile.token >= first) & (tile.token < end), tile.rows, -1)  # the others may hold anything
    q = tile.take(problem.q, rows)
    d_out = tile.take(backward.d_out, rows)
    keys = tile.keys(step, q)
    terms = jax.tree.map(lambda x: x[..., None], _terms(backward, tile))
    softmax = Softmax.recompute(scores, keys.pairs, keys.products, terms)
    visible = keys.visible & (rows >= 0)[:, None, None, None]
    softmax = softmax._replace(weights=jnp.where(visible, softmax.weights, 0.0))
    k, v = (tile.read(name, keys.index) for name in "kv")
    d_weights = careful_product("thgd,khd->thgk", d_out, v, right_axis=-1)
    d_logits = softmax.d_logits(d_weights, terms.delta)
    d_products = softmax.d_products(d_weights, terms.delta)
    d_products = d_products.astype(dtype)
    by_key = with_heads(keys.index, k.shape[1])

    def share(name: str) -> tuple[Any, Array]:
        if name in PAIR_SUMS:
            return rows, tile.flatten(softmax.share(name, d_logits).sum(axis=-1))
        if name == "q":
            return rows, tile.flatten(careful_product("thgk,khd->thgd", d_products, k, right_axis=0)) * scores.scale[0]
        if name == "k":
            d_k = product("thgk,thgd->khd", d_products, q) * scores.scale[0]
            if isinstance(problem.keys, LatentKeys):  # its first columns are the values too
                _, d_v = share("v")
                d_k = d_k.at[..., : v.shape[-1]].add(d_v)
            return by_key, d_k
        if name == "v":
            return by_key, scores.restore(product("thgk,thgd->khd", softmax.dropped().astype(dtype), d_out))
        return _bias_share(scores.bias, keys, jnp.where(softmax.weights == 0, 0.0, d_logits))

    return {name: share(name) for name in backward.gradient_types(backward.wanted - OF_TERMS)}


def _bias_share(bias: Any, keys: KeyTile, d_logits: Array) -> tuple[Any, Array]:
    summed = (1, 2) * (bias.shape[1] == 1) + (0,) * (bias.shape[2] == 1)
    share = d_logits.sum(axis=summed, keepdims=True)
    return tuple(jnp.broadcast_to(i, share.shape) for i in keys.pairs.place(bias.shape)), share
