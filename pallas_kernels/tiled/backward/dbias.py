"""The gradient of a bias, in the bias's own shape.

    d_bias [64 tokens, 64 keys] = exp(logits(q @ k.T) - lse) * (d_out @ v.T - delta)

A block owns one such square, and sums it over all the requests, heads and tokens that the bias is broadcast to.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide, unravel
from pallas_kernels.core.types import Ref, like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import ROWS, SQUARE
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import Window, machine
from pallas_kernels.device.online_softmax import QueryRows
from pallas_kernels.problems.backward import Backward
from pallas_kernels.tiled.backward.query_rows import recompute
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.tiles import Tiles


class Shared(NamedTuple):
    """There is one stage, since several blocks fit on a multiprocessor and hide each other's loads."""

    tiles: Tiles  # of q and k, and then of the output's cotangent and v
    full: Ref  # keeps the products from them until their copies have landed


def bias_gradient(backward: Backward, table: TermTable) -> Array:
    problem = backward.problem
    bias = like(backward.problem.scores.bias)
    squares = problem.queries.count, problem.heads, pl.cdiv(problem.queries.longest, ROWS)
    owned = *bias.shape[:2], *(pl.cdiv(size, ROWS) for size in bias.shape[2:])
    summed = tuple(total // own for total, own in zip(squares, owned, strict=False))

    def body(inputs: tuple[Backward, TermTable], gradient: Ref, shared: Shared) -> None:
        backward, table = inputs
        *place, key_tile = unravel(block_index(), owned)
        first_key = key_tile * ROWS

        def add(step: Array, total: Array) -> Array:
            number, head, token_tile = (own + i for own, i in zip(place, unravel(step, summed), strict=True))
            request = backward.problem.request(number)
            rows = QueryRows(backward.problem.scores, request, token_tile * ROWS, head, ROWS)
            first, end = request.seeing_tokens(first_key, first_key + ROWS)
            visible = jnp.maximum(first, rows.first_token) < jnp.minimum(end, rows.first_token + ROWS)
            return lax.cond(visible, lambda: total + _d_logits(backward, table, rows, first_key, shared), lambda: total)

        total = lax.fori_loop(0, math.prod(summed), add, SQUARE.full(0.0))
        if bias.shape[2] == 1:
            index = *place, SQUARE.column_vector_numbers() + first_key
            indexed.scatter(gradient, index, total.sum(axis=0), SQUARE.column_layout)
        else:
            index = (
                *place[:2],
                SQUARE.per_row(SQUARE.row_numbers() + place[2] * ROWS),
                SQUARE.plus_columns(first_key),
            )
            indexed.scatter(gradient, index, total, SQUARE.layout, runs=bias.shape[3] % 2 == 0)

    buffers = Tiles.allocate(2, ROWS, max(problem.q.shape[-1], problem.value_dim), problem.q.dtype)
    shared = Shared(buffers, plgpu.Barrier(num_arrivals=2 * buffers.panels))
    return launch("bias_gradient", body, (backward, table), bias, blocks=math.prod(owned), scratch=shared)


def _d_logits(backward: Backward, table: TermTable, rows: QueryRows, first_key: Array, shared: Shared) -> Array:
    problem = backward.problem
    request = rows.request
    queries = pl.ds(request.start + rows.first_token, ROWS), rows.first_head
    keys = pl.ds(problem.keys.find(request.index, first_key)[1], ROWS), divide(rows.first_head, problem.group)

    def products(of_queries: Ref, of_keys: Ref) -> Array:
        machine().publish()  # every warp has finished with the tiles before they are refilled
        for slot, source in enumerate((Window(of_queries, queries), Window(of_keys, keys))):
            for panel in range(shared.tiles.panels):
                shared.tiles.load_panel(slot, 0, panel, source, shared.full)
        plgpu.barrier_wait(shared.full)
        return tiles.row_products(shared.tiles, 0, shared.tiles, 1)

    terms = table.of_rows(problem.queries, rows, SQUARE)
    softmax = recompute(rows, products(problem.q, problem.keys.k), first_key, rows.slopes(), terms)
    d_logits = softmax.d_logits(products(backward.d_out, problem.keys.v), terms.delta)
    # Pairs do not mix here, so those that were computed from padding can be dropped afterwards.
    live = SQUARE.per_row(rows.token_and_head()[0]) < request.length
    return jnp.where(live & (softmax.weights != 0), d_logits, 0.0)
