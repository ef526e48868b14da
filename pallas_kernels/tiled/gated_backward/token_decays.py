"""One head's gradients from its `ValueSums`, when a token has one decay for all channels.

A *path* leads from a token that writes, or from the state before the chunk, to a token that reads, or to the state
after it. With fades[i, j] = exp(spent[j] - spent[i]), for each reader:

    weights [64, 64] = pairs * fades * strength[j]
    d_reader         = weights @ k + exp(-spent) * reads
    d_k             += weights.T @ reader + fades[-1] * strength * writes

The sums of the paths go to the producer, which makes the gates' gradients of them.
"""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.device import intrinsics, warp_sums
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.tiled.gated.run import products
from pallas_kernels.tiled.gated_backward.consumer import (
    HALF_SQUARE,
    Consumer,
    KeyGradients,
    Side,
    along_rows,
    from_units,
    in_units,
    row_sums,
)
from pallas_kernels.tiled.gated_backward.layout import Gate, Partial
from pallas_kernels.tiled.gated_backward.tasks import Head
from pallas_kernels.tiled.gated_backward.value_sums import ValueSums, held_pairs, release_strips, value_sums
from pallas_kernels.tiled.linear.chunks import CHUNK


def add_head(consumer: Consumer, head: Head, totals: KeyGradients | None) -> KeyGradients:
    shared = head.task.shared
    sums = value_sums(consumer, head)
    plgpu.barrier_wait(shared.barriers.gates_ready.at[head.gate_slot])
    like = totals or KeyGradients(sums.reads[0], sums.writes), sums.crossing, sums.crossing
    totals, read, written = intrinsics.right_now(lambda: _add_states(consumer.afresh(), head, sums, totals), like)
    unit = _share_pairs(consumer.afresh(), head, sums, read)
    consumer.share(Partial.WRITTEN, written)
    consumer.share(Partial.CROSSING, sums.crossing)
    consumer.share(Partial.KEY_NORM, SQUARE.row_vector(1.0) * consumer.key_norms())
    consumer.meet()
    plgpu.barrier_arrive(shared.barriers.summed)

    consumer = consumer.afresh()
    transposed = consumer.weights()
    of_keys = [(transposed[0], consumer.queries())]
    for own in transposed[1:]:
        of_keys += [(own, consumer.keys()), (own.T, consumer.keys())]
    starts = [in_units(total, unit) for total in totals]
    made = products([(transposed[0].T, consumer.keys())], of_keys, starts=starts)
    consumer.close_exchange()
    return KeyGradients(*(from_units(total, unit) for total in made))


def _add_states(
    consumer: Consumer, head: Head, sums: ValueSums, totals: KeyGradients | None
) -> tuple[KeyGradients, Array, Array]:
    """Adds the paths from and to the states. Returns their sums for each token that reads, and for each that writes."""
    sums_ref = head.gate(Gate.SPENT)
    spent = along_rows(sums_ref)
    since = jnp.exp2(-spent)
    until = jnp.exp2(spent - sums_ref[CHUNK - 1])
    answer = since * consumer.query_scales()
    d_q = sums.reads[0] * SQUARE.per_row(answer)
    read = row_sums(consumer.own_queries() * sums.reads[0]) * answer
    keys = consumer.own_keys()
    d_k = sums.writes * SQUARE.per_row(until * consumer.strengths(head))
    if totals is not None:
        d_q += totals.q
        d_k += totals.k
    written = row_sums(keys * sums.writes) * until
    for recalled in sums.reads[1:]:
        recall = -since * consumer.key_norms()
        d_k += recalled * SQUARE.per_row(recall)
        read += row_sums(keys * recalled) * recall
    return KeyGradients(d_q, d_k), read, written


class _Within(NamedTuple):
    """One side's paths within the chunk."""

    weights: list[Array]
    paths: Array  # before the strength
    read: Array  # their sums, for each token that reads
    own: Array  # the path from a token's key to its own query


def _share_pairs(consumer: Consumer, head: Head, sums: ValueSums, read: Array) -> Array | None:
    """Shares the weights and the sums of the paths within the chunk, and returns the weights' unit."""
    sides = consumer.sides
    found = [_within(consumer, head, side, sums.pairs[i] if sums.pairs else None) for i, side in enumerate(sides)]
    unit = consumer.publish_weights([own.weights for own in found])
    consumer.share(Partial.READ, sum((own.read for own in found), read))
    consumer.share(Partial.OWN, functools.reduce(operator.add, (own.own for own in found)))
    for side, own in zip(sides, found, strict=True):
        warp_sums.store_column_sums(head.task.shared.columns, jnp.asarray(side.first), own.paths)
    return unit


def _within(consumer: Consumer, head: Head, side: Side, pairs: list[Array] | None) -> _Within:
    """Without `pairs`, the strips are held, and the last side releases them."""
    task = head.task
    spent = head.gate(Gate.SPENT)
    panels = range(task.layout.consumers)
    readers = [consumer.queries, consumer.keys][: task.layout.readers]

    operands = [[(reader(i), consumer.keys(i).at[side.writers].T) for i in panels] for reader in readers]
    if pairs is None:
        pairs, overlaps = held_pairs(head, side, operands)
        if side.is_last:
            release_strips(head)
    else:
        overlaps = list(products(*operands))

    # A token's own key reaches its query, but not itself. The strengths come later.
    earlier = plgpu.load(spent.at[side.writers], layout=HALF_SQUARE.column_layout, optimized=False)
    fades = jnp.exp2(HALF_SQUARE.per_column(earlier) - HALF_SQUARE.per_row(along_rows(spent)))
    of_queries = side.where_ahead(operator.ge, fades) * HALF_SQUARE.per_row(consumer.query_scales())
    of_keys = side.where_ahead(operator.gt, fades) * HALF_SQUARE.per_row(-consumer.key_norms())
    weights = [own * factors for own, factors in zip(pairs, (of_queries, of_keys), strict=False)]
    to_queries = weights[0] * overlaps[0]
    paths = side.where_ahead(operator.gt, to_queries)
    own = row_sums(to_queries - paths)
    for weight, overlap in zip(weights[1:], overlaps[1:], strict=True):
        paths += weight * overlap

    strength = consumer.strengths(head, HALF_SQUARE.column_layout, side.writers)
    strength = HALF_SQUARE.per_column(strength) if jnp.ndim(strength) else strength
    return _Within([weight * strength for weight in weights], paths, row_sums(paths * strength), own)
