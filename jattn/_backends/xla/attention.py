"""Softmax attention: tiles of queries, several at once, each in a loop over the key tiles that it sees."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import dense_but_pages, put
from jattn._backends.xla import faults
from jattn._backends.xla.blocks import careful_product
from jattn._backends.xla.chosen import with_listed_keys
from jattn._backends.xla.query_tile import Blocking, QueryTile
from jattn._backends.xla.rows import with_depths
from pallas_kernels.core.target import Target
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.quantised import FP8, finished
from pallas_kernels.problems.scores import finite, normalise
from pallas_kernels.problems.survey import surveyed


def attention(target: Target, problem: Attention) -> Results:
    problem = prepared(with_listed_keys(surveyed(dense_but_pages(problem.joined()))))
    dtype = problem.out_dtype
    types = replace(problem, out_dtype=dtype if problem.epilogue is None else jnp.float32).result_types()
    blocking = Blocking.choose(target, problem)

    def advance(round_: Array, results: Results) -> Results:
        rows, made = jax.vmap(lambda block: _attend(QueryTile.of(problem, blocking, block)))(blocking.blocks(round_))
        return Results(*(None if old is None else put(old, rows, new) for old, new in zip(results, made, strict=True)))

    fills = Results(0, -jnp.inf, 0, -jnp.inf)
    empty = (None if x is None else jnp.full_like(x, fill) for x, fill in zip(types, fills, strict=True))
    # XLA would inline a single round, and might then round it differently.
    rounds = blocking.rounds if problem.split_size is None else lax.optimization_barrier(jnp.int32(blocking.rounds))
    results = lax.fori_loop(0, rounds, advance, Results(*empty))
    is_bad = faults.of_attention(problem)
    out, lse, _, max_logit = jax.tree.map(lambda x: faults.spoiled(x, is_bad), results)
    return Results(finished(out, dtype, problem.epilogue), lse, results.remainder, max_logit)


def prepared(problem: Attention) -> Attention:
    if problem.q.dtype == FP8:
        q, k, v = (x.astype(jnp.bfloat16) for x in (problem.q, problem.keys.k, problem.keys.v))
        problem = replace(problem, q=q, keys=replace(problem.keys, k=k, v=v))
    if (tree := problem.visibility.tree) is not None:
        problem = replace(problem, visibility=replace(problem.visibility, tree=with_depths(tree, problem.queries)))
    return problem


def _attend(tile: QueryTile) -> tuple[Array, Results]:
    """Returns the rows that one tile fills, and their results."""
    problem = tile.problem
    scores = tile.problem.scores
    q = tile.q

    def absorb(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, old_row_max, total = carry
        keys = tile.keys(step, q)
        logits = jnp.where(keys.visible, scores.logits(keys.products, keys.pairs), -jnp.inf)
        row_max = jnp.maximum(old_row_max, logits.max(axis=-1))
        weights = jnp.exp(logits - finite(row_max)[..., None])
        rescale = jnp.exp(old_row_max - finite(row_max))
        kept = scores.drop(weights, keys.pairs).astype(q.dtype)
        weighted = careful_product("thgk,khd->thgd", kept, tile.read("v", keys.index), right_axis=0)
        return out * rescale[..., None] + weighted, row_max, total * rescale + weights.sum(axis=-1)

    shape = q.shape[:-1]
    nothing = jnp.zeros((*shape, problem.value_dim)), jnp.full(shape, -jnp.inf), jnp.zeros(shape)
    out, row_max, total = lax.fori_loop(0, tile.steps, absorb, nothing)
    factor, lse, remainder = normalise(row_max, total, None if scores.sinks is None else scores.sinks[tile.head])
    if problem.descales is not None:
        factor *= problem.descales.of_output(tile.request.index, tile.head)
    out = jnp.where(factor[..., None] == 0, 0.0, out * scores.restore(factor)[..., None])
    return tile.rows, Results(*map(tile.flatten, (out, lse, remainder, row_max)))
