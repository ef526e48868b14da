"""The warpgroup that fetches the tiles of `chunk_gradients`, and takes care of each head's gates."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, SQUARE
from pallas_kernels.tiled.gated.channel_decays import prefetch_decays
from pallas_kernels.tiled.gated.gates import STEEPEST, TOKEN_LANES, gate_vector, read_decays, spent_in
from pallas_kernels.tiled.gated_backward.gate_gradients import Pending
from pallas_kernels.tiled.gated_backward.layout import Gate, Part
from pallas_kernels.tiled.gated_backward.tasks import Gradients, Head, Task
from pallas_kernels.tiled.memory.tiles import Tiles


def produce(gradients: Gradients, task: Task, pending: Pending | None) -> Pending | None:
    """A head's gates get their gradients once the next head's tiles are on their way, unless there is no `pending`."""

    def serve(place: Array, pending: Pending | None) -> Pending | None:
        head = Head(task, place)
        _serve_head(head)
        if pending is None:
            return None
        pending.finish(task.shared, gradients)
        return Pending.of(head)

    pl.when(task.tokens > 0)(lambda: _fetch_keys(task))
    return lax.fori_loop(0, choose(task.tokens > 0, task.layout.heads, 0), serve, pending)


def _fetch_keys(task: Task) -> None:
    problem = task.inputs.problem
    panels = task.layout.consumers

    def load(tiles: Tiles, slot: Array, barrier: Ref) -> None:
        for first, source in ((0, problem.q), (panels, problem.k)):
            for panel in range(panels):
                tiles.load_square(
                    slot, first + panel, task.window(source, task.key_head), barrier, task.key_column(panel)
                )

    task.shared.keys.fill(task.turn, load)


def _serve_head(head: Head) -> None:
    """The gates go out only once the first strip has a stage, since the consumers have then left their slot."""
    task = head.task
    rule = task.inputs.problem.rule
    rows = task.rows(TOKEN_LANES.column_vector_numbers())
    decay = None if task.layout.by_channel else read_decays(rule, rows, head.number)
    strength = None if rule.strength is None else gate_vector(rule.strength, (rows, head.number))
    if task.layout.by_channel:
        prefetch_decays(rule.decay, task.rows(SQUARE.row_numbers()), head.number)

    @pl.loop(0, task.layout.strips)
    def _(strip: Array) -> None:
        _fetch_strip(head, strip)

        @pl.when(strip == 0)
        def _() -> None:
            vectors = {} if strength is None else {Gate.STRENGTH: rule.safe_strength(strength)}
            if decay is not None:
                vectors[Gate.SPENT] = spent_in(decay, task.tokens)
                vectors[Gate.SLOPE] = jnp.where(decay.astype(F32) >= STEEPEST, 0.0, -1.0)
            for which, vector in vectors.items():
                intrinsics.store_runs(head.gate(which), vector, TOKEN_LANES.column_layout)
            intrinsics.join_warps()
            plgpu.barrier_arrive(task.shared.barriers.gates_ready.at[head.gate_slot])


def _fetch_strip(head: Head, strip: Array) -> None:
    task = head.task
    inputs = task.inputs
    layout = task.layout
    column = strip * PANEL
    writes = inputs.history.writes

    def load(tiles: Tiles, slot: Array, barrier: Ref) -> None:
        for part, record in ((Part.STATE, inputs.history.states), (Part.D_STATE, inputs.d_states)):
            source = record.window(task.entry, head.number, column)
            for consumer in range(layout.consumers):
                key_column = task.key_column(consumer)
                tiles.load_square(slot, layout.panel_of(part) + consumer, source, barrier, key_column)
        written = (
            task.window(inputs.problem.v, head.number) if writes is None else writes.window(task.entry, head.number)
        )
        tiles.load_square(slot, layout.panel_of(Part.WRITTEN), written, barrier, column)
        tiles.load_square(slot, layout.panel_of(Part.D_OUT), task.window(inputs.d_out, head.number), barrier, column)
        if inputs.d_v is not None:
            tiles.load_square(slot, layout.panel_of(Part.D_V), task.window(inputs.d_v, head.number), barrier, column)

    task.shared.values.fill(head.step(strip), load)
