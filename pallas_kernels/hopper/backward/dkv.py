"""The gradients of k and v, and in the fast backward pass that of q too.

Each consumer warpgroup keeps 64 keys and their gradients, while the queries of all heads of the group stream past in
steps of 64 or 128 tokens. With keys on the rows, a step computes:

    weights    [64, tokens] = exp(logits(k @ q.T) - lse)
    d_products [64, tokens] = weights * (v @ d_out.T - delta)
    d_v [64, value dim] += weights @ d_out
    d_k [64, dim]       += d_products @ q
    d_q [tokens, dim]   += d_products.T @ k, which is added to float32 sums in global memory

This is the backward pass of FlashAttention-3 (Shah et al., 2024). `dkv_steps` has the body of a step.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS
from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.hopper.backward import dkv_producer
from pallas_kernels.hopper.backward.dkv_pair import paired_key_gradients
from pallas_kernels.hopper.backward.dkv_steps import KeyWalk, Shared
from pallas_kernels.hopper.backward.dkv_tiles import write_gradient
from pallas_kernels.hopper.backward.dq_sums import TmaSums
from pallas_kernels.hopper.backward.dq_turns import empty_marks
from pallas_kernels.problems.backward import Backward, Gradients
from pallas_kernels.problems.schedule import Work
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.backward.key_rows import KeyInputs, KeyRows
from pallas_kernels.tiled.backward.key_tiling import KeyTiling, fits_one_warpgroup
from pallas_kernels.tiled.backward.row_terms import TermTable
from pallas_kernels.tiled.memory.kv_stream import allocate_pipelines
from pallas_kernels.tiled.memory.pipeline import Pipeline, take_roles
from pallas_kernels.tiled.memory.tiles import Tiles


class _Outputs(NamedTuple):
    gradients: dict[str, Ref]
    sums: TmaSums | None
    marks: Ref | None  # of the `Turns`, if the sums' bits must repeat


def key_gradients(
    backward: Backward,
    table: TermTable,
    tiling: KeyTiling,
    lists: TileLists | None,
    gradients: Any,
    sums: TmaSums | None,
    only: Array | None = None,
) -> tuple[Gradients, TmaSums | None]:
    """This is a `KeyGradients`."""
    problem = backward.problem
    warpgroups = tiling.warpgroups
    tokens = tiling.tokens
    stages = tiling.stages
    dtype = problem.q.dtype
    if len(gradients) > 1 and not fits_one_warpgroup(problem):
        return paired_key_gradients(backward, table, tiling, lists, gradients, only), None

    def body(inputs: KeyInputs, outputs: _Outputs, shared: Shared) -> None:
        work, part = inputs.work(tiling)

        def act(role: Callable[[KeyWalk], None]) -> None:
            pl.when(work.exists)(lambda: role(_walk(inputs, tiling, work, part, shared, outputs.sums)))

        def produce() -> None:
            act(lambda walk: pl.when(walk.steps > 0)(lambda: dkv_producer.produce(walk, outputs.marks)))

        def consume() -> None:
            act(lambda walk: _serve(walk, outputs.gradients))

        if tiling.has_producer:
            take_roles(warpgroup_index(), warpgroups, dkv_producer.REGISTERS, produce, consume)
        else:
            consume()

    queries, d_out = (Tiles.allocate(stages, tokens, x.shape[-1], dtype) for x in (problem.q, backward.d_out))
    consumers = warpgroups if tiling.has_producer else None
    shared = Shared(
        *allocate_pipelines(problem.keys, ROWS, warpgroups),
        Pipeline.allocate(queries, stages, copies=queries.panels + d_out.panels + 1, consumers=consumers),
        d_out,
        plgpu.SMEM((stages, table.terms, tokens), F32),
        plgpu.Barrier(num_arrivals=warpgroups),
        None if sums is None else Tiles.allocate(2 * warpgroups, ROWS, tokens, dtype),
        None if sums is None else TmaSums.allocate_staging(warpgroups),
        plgpu.Barrier(num_arrivals=1, num_barriers=warpgroups) if tiling.has_producer else None,
        plgpu.Barrier(num_arrivals=1) if tiling.has_producer else None,
    )
    options: dict[str, Any] = {
        "scratch": shared,
        "warpgroups": warpgroups + tiling.has_producer,
        "manual_barriers": True,
    }
    inputs = KeyInputs(backward, table, lists, only)
    marks = empty_marks(problem, tokens) if tiling.takes_turns else None
    outputs = _Outputs(gradients, sums, marks)
    made = launch("key_gradients", body, inputs, outputs, blocks=inputs.blocks(tiling), **options)
    return made.gradients, made.sums


def _walk(inputs: KeyInputs, tiling: KeyTiling, work: Work, part: Array, shared: Shared, sums: Any) -> KeyWalk:
    rows = KeyRows.of(inputs.backward.problem, inputs.lists, tiling, work, part, warpgroup_index())
    return KeyWalk(**vars(rows), d_out=inputs.backward.d_out, table=inputs.table, shared=shared, sums=sums)


def _serve(walk: KeyWalk, refs: dict[str, Ref]) -> None:
    shared = walk.shared
    sums = walk.sums
    steps = walk.steps
    me = warpgroup_index()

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
        write_gradient(walk, refs[name], walk.finished(name, gradient), getattr(shared, name).tiles)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
