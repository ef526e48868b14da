"""The gradients of q, k and the gates, for all chunks at once, from what the two scans have recorded.

A block stays on its multiprocessor, and takes one chunk of one key head after another. Its producer streams the heads
of v that share those keys, 64 value columns at a time. Each of its consumers sums 64 columns of the gradients of q
and k over them, in float32 registers, so nothing is added in memory and every run gives the same bits.
Keys that are wider than all consumers together are taken in slices, and `joins` then ends the pass.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.sizes import least
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import PANEL, SQUARE
from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.device.machine import machine
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import NORM_EPSILON
from pallas_kernels.tiled.gated.gates import TOKEN_LANES
from pallas_kernels.tiled.gated_backward import channel_decays, joins, token_decays
from pallas_kernels.tiled.gated_backward.consumer import Consumer, KeyGradients, row_sums
from pallas_kernels.tiled.gated_backward.gate_gradients import Pending
from pallas_kernels.tiled.gated_backward.layout import ChunkLayout, Partial, Shared
from pallas_kernels.tiled.gated_backward.producer import produce
from pallas_kernels.tiled.gated_backward.tasks import Gradients, Head, Inputs, Task, for_each_task, task_grid
from pallas_kernels.tiled.gated_backward.totals import parking_type, sum_heads
from pallas_kernels.tiled.linear.chunks import CHUNK
from pallas_kernels.tiled.memory.pipeline import take_roles


def chunk_gradients(target: Target, inputs: Inputs) -> Gradients:
    """The gradient of a decay for each head comes as one for each token."""
    problem = inputs.problem
    layout = ChunkLayout.of(problem)
    blocks = least(target.multiprocessors, math.prod(task_grid(problem, layout)))

    def body(inputs: Inputs, results: tuple[Gradients, Ref | None], shared: Shared) -> None:
        me = warpgroup_index()
        shared = shared.unpacked()

        def as_producer() -> None:
            gradients, _ = results
            serve: Any = functools.partial(produce, gradients)
            if layout.by_channel:
                for_each_task(inputs, layout, shared, blocks, serve, None)
            else:
                plgpu.barrier_arrive(shared.barriers.parted)
                for_each_task(inputs, layout, shared, blocks, serve, Pending.none()).finish(shared, gradients)

        def as_consumer() -> None:
            plgpu.barrier_arrive(shared.barriers.parted)
            for_each_task(inputs, layout, shared, blocks, lambda task, _: _consume(me, *results, task), None)
            plgpu.barrier_wait(shared.barriers.parted)

        take_roles(me, layout.consumers, layout.registers, as_producer, as_consumer)

    shared = Shared.allocate(layout, problem.k.dtype)
    results = _gradient_types(problem, layout), parking_type(layout, blocks)
    gradients, _ = launch(
        "chunk_gradients",
        body,
        inputs,
        results,
        blocks=blocks,
        scratch=shared,
        warpgroups=layout.consumers + 1,
        manual_barriers=True,
    )
    return gradients if layout.slices == 1 else _joined(problem, layout, gradients)


def _gradient_types(problem: Recurrence, layout: ChunkLayout) -> Gradients:
    rule = problem.rule
    by_token = problem.tokens.rows, problem.heads * layout.slices

    def typed(array: Ref, shape: tuple[int, ...], *, is_joined: bool) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, F32 if is_joined and layout.slices > 1 else array.dtype)

    return Gradients(
        q=typed(problem.q, problem.q.shape, is_joined=problem.normalize),
        k=typed(problem.k, problem.k.shape, is_joined=problem.normalize),
        decay=typed(rule.decay, rule.decay.shape if layout.by_channel else by_token, is_joined=not layout.by_channel),
        strength=None if rule.strength is None else typed(rule.strength, by_token, is_joined=True),
    )


def _consume(number: Array, gradients: Gradients, parking: Ref | None, task: Task) -> None:
    keys = task.shared.keys
    consumer = Consumer(task, number, gradients, keys.slot(task.turn))
    add_head = channel_decays.add_head if task.layout.by_channel else token_decays.add_head

    def finish(totals: KeyGradients) -> None:
        if task.inputs.problem.normalize and task.layout.slices == 1:
            totals = _through_norms(consumer.afresh(), totals)
        _send_keys(consumer.afresh(), totals)
        keys.release(task.turn)

    @pl.when(task.tokens > 0)
    def _() -> None:
        keys.tiles.keep_first_rows(keys.wait(task.turn), task.tokens)
        if task.inputs.problem.normalize:
            _publish_norms(consumer.afresh())
        sum_heads(consumer, add_head, parking, finish)

    pl.when(task.owned > task.tokens)(lambda: _fill_rows(consumer))


def _publish_norms(consumer: Consumer) -> None:
    task = consumer.task
    problem = task.inputs.problem
    panels = task.layout.consumers

    def whole_rows(which: int, source: Ref) -> list[Array]:
        """A task that has only a slice of the columns reads all of them from global memory."""
        if task.layout.slices == 1:
            return [task.shared.keys.tiles.read_square(consumer.key_slot, which * panels + i) for i in range(panels)]
        index = task.rows(warp_products.block_rows()), task.key_head
        return [indexed.load_rows(source, index, SQUARE, column) for column in range(0, source.shape[-1], PANEL)]

    intrinsics.join_warps()  # every warp has read those of the task before
    for which, source in enumerate((problem.q, problem.k)):
        tiles = whole_rows(which, source)
        squares = warp_products.row_dots(zip(tiles, tiles, strict=True))
        task.shared.norms[consumer.number, which] = lax.rsqrt(squares + NORM_EPSILON)
    intrinsics.join_warps()


def _through_norms(consumer: Consumer, totals: KeyGradients) -> KeyGradients:
    """A normalised vector does not change along itself, so its gradient loses that part."""
    queries = consumer.own_queries()
    keys = consumer.own_keys()
    consumer.share(Partial.ALONG_Q, row_sums(queries * totals.q))
    consumer.share(Partial.ALONG_K, row_sums(keys * totals.k))
    consumer.meet()
    of_queries = consumer.total(Partial.ALONG_Q, SQUARE.row_layout) * jnp.square(consumer.query_norms())
    of_keys = consumer.total(Partial.ALONG_K, SQUARE.row_layout) * jnp.square(consumer.key_norms())
    return KeyGradients(totals.q - queries * SQUARE.per_row(of_queries), totals.k - keys * SQUARE.per_row(of_keys))


def _send_keys(consumer: Consumer, totals: KeyGradients) -> None:
    """The gradients are copied from the consumer's own panels of q and k, unless they must stop at a last token."""
    task = consumer.task
    tiles = task.shared.keys.tiles

    def by_threads() -> None:
        _store_keys(consumer, task.rows(warp_products.block_rows()), totals)

    def by_copy() -> None:
        panels = [consumer.number, task.layout.consumers + consumer.number]
        intrinsics.join_warps()  # every warp has finished its products
        for panel, total in zip(panels, totals, strict=True):
            tiles.write_square(consumer.key_slot, panel, total)
        machine().publish()
        for panel, destination in zip(panels, (consumer.gradients.q, consumer.gradients.k), strict=True):
            tiles.store_square(consumer.key_slot, panel, task.window(destination, task.key_head), consumer.column)
        machine().send()
        machine().await_sent()

    if consumer.gradients.q.dtype != tiles.dtype:
        return by_threads()
    pl.when(task.tokens == CHUNK)(by_copy)
    return pl.when(task.tokens < CHUNK)(by_threads)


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
                index = rows(TOKEN_LANES.column_vector_numbers()), head.gate_column
                values = jnp.broadcast_to(task.filler, CHUNK)
                indexed.scatter(destination, index, values, TOKEN_LANES.column_layout)


def _joined(problem: Recurrence, layout: ChunkLayout, gradients: Gradients) -> Gradients:
    rule = problem.rule
    q, k, decay, strength = gradients
    if problem.normalize:
        q = joins.through_norm(problem.q, q)
        k = joins.through_norm(problem.k, k)
    if not layout.by_channel:
        decay = joins.sum_gate_shares(decay, problem.heads, rule.decay.dtype)
    if rule.strength is not None and strength is not None:
        strength = joins.sum_gate_shares(strength, problem.heads, rule.strength.dtype)
    return Gradients(q, k, decay, strength)
