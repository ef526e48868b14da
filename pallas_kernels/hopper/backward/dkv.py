"""The gradients of k and v, and in the fast backward pass that of q too.

Each warpgroup keeps 64 keys and their gradients, while the queries of all heads of the group stream past.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide, divide_up, split
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.device.launch import block_index, launch, warpgroup_index
from pallas_kernels.hopper.backward import dkv_producer
from pallas_kernels.hopper.backward.dkv_steps import KeyWalk, Shared
from pallas_kernels.hopper.backward.dkv_tiling import KeyTiling
from pallas_kernels.hopper.backward.dq_sums import QuerySums
from pallas_kernels.hopper.backward.row_terms import TermTable
from pallas_kernels.hopper.memory.kv_stream import allocate_rings
from pallas_kernels.hopper.memory.pipeline import Ring, take_roles
from pallas_kernels.hopper.memory.tiles import Tiles
from pallas_kernels.problems.backward import Backward, Gradients
from pallas_kernels.problems.schedule import Work


def key_gradients(
    backward: Backward,
    table: TermTable,
    tiling: KeyTiling,
    gradients: Any,
    sums: QuerySums | None,
    only: Array | None = None,
) -> tuple[Gradients, QuerySums | None]:
    """Writes `gradients`, or with pages adds to them, for all requests or `only` one. Adds to `sums` if given.

    If the tiling has several parts, gradients that are not pages have a leading axis for them.
    """
    problem = backward.problem
    warpgroups = tiling.warpgroups
    tokens = tiling.tokens
    stages = tiling.stages
    dtype = problem.q.dtype
    blocks = tiling.parts * tiling.schedule(problem).tasks // (1 if only is None else problem.queries.count)

    def body(inputs: tuple[Backward, TermTable, Ref | None], outputs: Any, shared: Shared) -> None:
        backward, table, only = inputs
        task, part = split(block_index() + (0 if only is None else only[0] * blocks), tiling.parts)
        work = tiling.schedule(backward.problem).locate(task)

        def act(role: Callable[[KeyWalk], None]) -> None:
            pl.when(work.exists)(lambda: role(_walk(backward, table, tiling, work, part, shared, outputs[1])))

        def move() -> None:
            act(lambda walk: pl.when(walk.steps > 0)(lambda: dkv_producer.move(walk)))

        def compute() -> None:
            act(lambda walk: _serve(walk, outputs[0]))

        if tiling.has_mover:
            take_roles(warpgroup_index(), warpgroups, dkv_producer.REGISTERS, move, compute)
        else:
            compute()

    queries, d_out = (Tiles.allocate(stages, tokens, x.shape[-1], dtype) for x in (problem.q, backward.d_out))
    readers = warpgroups if tiling.has_mover else None
    shared = Shared(
        *allocate_rings(problem.keys, ROWS, warpgroups),
        Ring.allocate(queries, stages, copies=queries.panels + d_out.panels + 1, readers=readers),
        d_out,
        plgpu.SMEM((stages, table.terms, tokens), F32),
        plgpu.Barrier(num_arrivals=warpgroups),
        None if sums is None else Tiles.allocate(2 * warpgroups, ROWS, tokens, dtype),
        None if sums is None else QuerySums.allocate_staging(warpgroups),
        plgpu.Barrier(num_arrivals=1, num_barriers=warpgroups) if tiling.has_mover else None,
        plgpu.Barrier(num_arrivals=1) if tiling.has_mover else None,
    )
    options: dict[str, Any] = {"scratch": shared, "warpgroups": warpgroups + tiling.has_mover, "manual_barriers": True}
    return launch("key_gradients", body, (backward, table, only), (gradients, sums), blocks=blocks, **options)


def _walk(
    backward: Backward, table: TermTable, tiling: KeyTiling, work: Work, part: Array, shared: Shared, sums: Any
) -> KeyWalk:
    problem = backward.problem
    me = warpgroup_index()
    request = problem.request(work.request)
    first, end = request.seeing_tokens(work.first_token, work.first_token + tiling.warpgroups * ROWS)
    end_tile = divide_up(end, tiling.tokens)
    count = jnp.where(first < end, end_tile - divide(first, tiling.tokens), 0)
    steps = divide_up(count * problem.group - part, tiling.parts)
    return KeyWalk(backward, table, tiling, shared, sums, request, work, part, end_tile - 1, count, steps, me)


def _serve(walk: KeyWalk, refs: dict[str, Ref]) -> None:
    problem = walk.backward.problem
    shared = walk.shared
    sums = walk.sums
    steps = walk.steps
    me = walk.me

    def run(gradients: dict[str, Ref]) -> Gradients:
        pl.when(steps > 0)(walk.start)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            replace(walk, me=intrinsics.uniform(me)).advance(intrinsics.uniform(step), gradients)

        if sums is not None:
            pl.when(steps > 0)(walk.finish)
        return {name: gradient[...] for name, gradient in gradients.items()}

    panels = {"k": shared.k.tiles.panels, "v": shared.v.tiles.panels}
    gradients = pl.run_scoped(run, {name: plgpu.ACC((ROWS, panels[name] * PANEL), F32) for name in refs})
    if sums is not None:  # the gradients leave through the tiles of K and V, which the other warpgroup may still read
        plgpu.barrier_arrive(shared.done)
        plgpu.barrier_wait(shared.done)
    for name, gradient in gradients.items():
        gradient = gradient * problem.scores.scale[0] if name == "k" else problem.scores.restore(gradient)
        walk.write(refs[name], gradient, getattr(shared, name).tiles)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
