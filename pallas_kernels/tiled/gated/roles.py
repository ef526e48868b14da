"""Launches a kernel whose blocks have scanners and solvers."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.tiled.gated.correction import Correction
from pallas_kernels.tiled.gated.layout import Layout, Shared
from pallas_kernels.tiled.memory.pipeline import set_registers

type Role = Callable[[Any, Any, Shared, Array], None]
"""Takes the kernel's inputs, results and shared memory, and the warpgroup's number among those with its role."""


def launch_roles(
    name: str,
    layout: Layout,
    correction: Correction | None,
    roles: tuple[Role, Role],
    inputs: Any,
    results: Any,
    *,
    blocks: int,
) -> Any:
    """`roles` has the scanners' and then the solvers'. The first of the `inputs` is the call."""
    scan, solve = roles

    def body(inputs: Any, results: Any, shared: Shared) -> None:
        me = warpgroup_index()
        if layout.scanners_solve:
            scan(inputs, results, shared, me)
            return

        @pl.when(me >= layout.scanners)
        def _() -> None:
            if layout.registers is not None:
                set_registers(layout.registers[1], "decrease")
            solve(inputs, results, shared, me - layout.scanners if layout.solvers > 1 else me * 0)

        @pl.when(me < layout.scanners)
        def _() -> None:
            if layout.registers is not None:
                set_registers(layout.registers[0], "increase")
            scan(inputs, results, shared, me)

    shared = Shared.allocate(
        layout, inputs[0].k.dtype, None if correction is None else correction.allocate(layout.stages.solved)
    )
    options = {"blocks": blocks, "warpgroups": layout.warpgroups}
    return launch(
        f"{'gated' if correction is None else correction.name}_{name}",
        body,
        inputs,
        results,
        scratch=shared,
        manual_barriers=True,
        **options,
    )
