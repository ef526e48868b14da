"""The gradients of q, k and the gates, for all chunks at once, from what the two scans have recorded.

A block stays on its multiprocessor, and takes one chunk of one key head after another. Its producer streams the heads
of v that share those keys, 64 value columns at a time. Each of its two consumers sums 64 columns of the gradients of q
and k over them, in float32 registers, so nothing is added in memory and every run gives the same bits.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.core.views import dense
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.hopper.gated.gates import TOKEN_LANES, inverse_norms
from pallas_kernels.hopper.gated_backward import channel_decays, token_decays
from pallas_kernels.hopper.gated_backward.consumer import Consumer, KeyGradients, Scales, row_sums
from pallas_kernels.hopper.gated_backward.layout import CONSUMERS, REGISTERS, ChunkLayout, Partial, Shared
from pallas_kernels.hopper.gated_backward.producer import produce
from pallas_kernels.hopper.gated_backward.tasks import Gradients, Head, Inputs, Task, for_each_task, task_grid
from pallas_kernels.hopper.linear.chunks import CHUNK, SQUARE
from pallas_kernels.hopper.memory.pipeline import take_roles
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import NORM_EPSILON


def chunk_gradients(target: Target, inputs: Inputs) -> Gradients:
    """The gradient of a decay for each head comes as one for each token."""
    problem = inputs.problem
    layout = ChunkLayout.of(problem)
    blocks = min(target.multiprocessors, math.prod(task_grid(problem, layout)))

    def body(inputs: Inputs, gradients: Gradients, shared: Shared) -> None:
        me = warpgroup_index()

        def consume() -> None:
            plgpu.barrier_arrive(shared.barriers.parted)
            for_each_task(inputs, layout, shared, blocks, functools.partial(_consume, me, gradients))
            plgpu.barrier_wait(shared.barriers.parted)

        take_roles(me, CONSUMERS, REGISTERS, lambda: for_each_task(inputs, layout, shared, blocks, produce), consume)

    shared = Shared.allocate(layout, problem.k.dtype)
    options = {"blocks": blocks, "scratch": shared, "warpgroups": CONSUMERS + 1, "manual_barriers": True}
    gradients = launch("chunk_gradients", body, inputs, _gradient_types(problem, layout), **options)
    return gradients if layout.halves == 1 else _joined(problem, layout, gradients)


def _gradient_types(problem: Recurrence, layout: ChunkLayout) -> Gradients:
    rule = problem.rule
    by_token = problem.tokens.rows, problem.heads * layout.halves

    def typed(array: Ref, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, array.dtype if layout.halves == 1 else F32)

    return Gradients(
        q=typed(problem.q, problem.q.shape),
        k=typed(problem.k, problem.k.shape),
        decay=typed(rule.decay, rule.decay.shape if layout.by_channel else by_token),
        strength=None if rule.strength is None else typed(rule.strength, by_token),
    )


def _consume(number: Array, gradients: Gradients, task: Task) -> None:
    keys = task.shared.keys
    consumer = Consumer(task, number, gradients, keys.slot(task.turn))
    add_head = channel_decays.add_head if task.layout.by_channel else token_decays.add_head

    @pl.when(task.tokens > 0)
    def _() -> None:
        keys.tiles.keep_first_rows(keys.wait(task.turn), task.tokens)
        scales = _scales(consumer.afresh())
        totals = KeyGradients(SQUARE.full(0.0), SQUARE.full(0.0))
        totals = lax.fori_loop(
            0, task.layout.heads, lambda place, totals: add_head(consumer, scales, Head(task, place), totals), totals
        )
        if task.inputs.problem.normalize and task.layout.halves == 1:
            totals = _through_norms(consumer.afresh(), scales, totals)
        keys.release(task.turn)
        _store_keys(consumer.afresh(), task.rows(SQUARE.row_numbers()), totals)

    pl.when(task.owned > task.tokens)(lambda: _fill_rows(consumer))


def _scales(consumer: Consumer) -> Scales:
    task = consumer.task
    problem = task.inputs.problem
    if not problem.normalize:
        return Scales(problem.scale[0], 1.0, 1.0)
    tiles = task.shared.keys.tiles
    panels = task.layout.key_panels
    of_keys = inverse_norms(tiles.read_square(consumer.key_slot, panels + i) for i in range(panels))
    intrinsics.join_warps()  # every warp has read those of the task before
    task.shared.norms[consumer.number] = of_keys
    of_queries = inverse_norms(tiles.read_square(consumer.key_slot, i) for i in range(panels))
    intrinsics.join_warps()
    return Scales(of_queries * problem.scale[0], of_keys, of_queries)


def _through_norms(consumer: Consumer, scales: Scales, totals: KeyGradients) -> KeyGradients:
    """A normalised vector does not change along itself, so its gradient loses that part."""
    queries = consumer.own_queries()
    keys = consumer.own_keys()
    consumer.open_exchange()
    consumer.share(Partial.READ, row_sums(queries * totals.q))
    consumer.share(Partial.WRITTEN, row_sums(keys * totals.k))
    consumer.meet()
    of_queries = consumer.total(Partial.READ, SQUARE.row_layout) * scales.q_norm * scales.q_norm
    of_keys = consumer.total(Partial.WRITTEN, SQUARE.row_layout) * scales.k * scales.k
    consumer.close_exchange()
    return KeyGradients(totals.q - queries * SQUARE.per_row(of_queries), totals.k - keys * SQUARE.per_row(of_keys))


def _store_keys(consumer: Consumer, rows: Array, totals: KeyGradients) -> None:
    gradients = consumer.gradients
    for destination, total in zip((gradients.q, gradients.k), totals, strict=True):
        consumer.store_panel(destination, rows, consumer.task.key_head, total)


def _fill_rows(consumer: Consumer) -> None:
    """Writes the task's rows that come after its last token."""
    task = consumer.task
    gradients = consumer.gradients
    filler = SQUARE.full(task.filler)

    def rows(numbers: Array) -> Array:
        return jnp.where((numbers >= task.tokens) & (numbers < task.owned), numbers + task.start, -1)

    _store_keys(consumer, rows(SQUARE.row_numbers()), KeyGradients(filler, filler))

    @pl.loop(0, task.layout.heads)
    def _(place: Array) -> None:
        head = Head(task, place)
        by_token = [gradients.strength] if task.layout.by_channel else [gradients.strength, gradients.decay]
        if task.layout.by_channel:
            consumer.store_panel(gradients.decay, rows(SQUARE.row_numbers()), head.number, filler)

        @pl.when(consumer.number == 0)
        def _() -> None:
            for destination in jax.tree.leaves(by_token):
                index = rows(TOKEN_LANES.column_vector_numbers()), head.number * task.layout.halves + task.half
                values = jnp.broadcast_to(task.filler, CHUNK)
                indexed.scatter(destination, index, values, TOKEN_LANES.column_layout, apart=1)


def _joined(problem: Recurrence, layout: ChunkLayout, gradients: Gradients) -> Gradients:
    """Takes the sums over all key columns, which no task of wide keys has."""

    def summed(shares: Array) -> Array:
        return shares.reshape(len(shares), problem.heads, layout.halves).sum(axis=-1)

    def through_norm(vector: Ref, total: Array) -> Array:
        if not problem.normalize:
            return total
        vector = jnp.where(total.any(axis=-1, keepdims=True), dense(vector).astype(F32), 0.0)  # padding may hold NaN
        squares = jnp.square(vector).sum(axis=-1, keepdims=True) + NORM_EPSILON
        return total - vector * (vector * total).sum(axis=-1, keepdims=True) / squares

    return Gradients(
        q=through_norm(problem.q, gradients.q),
        k=through_norm(problem.k, gradients.k),
        decay=gradients.decay if layout.by_channel else summed(gradients.decay),
        strength=jax.tree.map(summed, gradients.strength),
    )
