"""A third warpgroup for `key_gradients`, which fetches its queries and sends off its shares of their gradient."""

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import Ref
from pallas_kernels.hopper.backward.dkv_steps import KeyWalk
from pallas_kernels.hopper.backward.dq_turns import Turns

REGISTERS = 24, 240
"""Per thread of this warpgroup, and of the two that compute."""


def produce(walk: KeyWalk, marks: Ref | None) -> None:
    """A step's squares are staged during the next, just before that one's slot is free."""
    sums = walk.sums
    shared = walk.shared
    stages = walk.tiling.stages
    turns = None if marks is None else Turns(marks, walk)
    assert sums is not None

    def send(step: Array) -> None:
        for warpgroup in range(walk.tiling.warpgroups):
            plgpu.barrier_wait(shared.staged.at[warpgroup])
            sums.send(walk.square_place(step, warpgroup)[0], shared.staging, warpgroup)
        plgpu.commit_smem_to_gmem_group()

    def report(step: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.barrier_arrive(shared.sent)
        if turns is not None:
            turns.hand_on(step)

    pl.loop(0, stages)(walk.fetch)

    @pl.loop(0, walk.steps + 1)
    def _(step: Array) -> None:
        pl.when(step > 0)(lambda: send(step - 1))
        walk.fetch(step + stages)
        pl.when(step > 0)(lambda: report(step - 1))
        if turns is not None:
            turns.wait(step)
