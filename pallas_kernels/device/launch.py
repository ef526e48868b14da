"""The one way to launch a kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import primitive, sized, sizes, views
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import parameters as parameters  # it lowers the sizes in a body
from pallas_kernels.device.machine import Card, traced_card, tracing_for
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.problems.survey import surveyed

_MOST_BLOCKS = 2**31 - 1


def block_index() -> jax.Array:
    return lax.axis_index("block")


def warpgroup_index() -> jax.Array:
    return lax.axis_index("warpgroup")


def launch(
    name: str,
    body: Callable[[Any, Any, Any], None],
    inputs: Any,
    outputs: Any,
    *,
    blocks: int,
    scratch: Any = None,
    warpgroups: int = 1,
    manual_barriers: bool = False,
) -> Any:
    """Runs `body(inputs, outputs, scratch)` on pytrees of refs, and returns the outputs.

    An output given as a `ShapeDtypeStruct` starts uninitialised. One given as an array is updated in place.
    Those, and inputs, may be `Strided`, for a body that uses `indexed`, `Tiles` and single elements.
    With `manual_barriers`, the body orders its own warps' use of shared memory, by `Machine.publish`,
    and does not reduce across warps. The inputs arrive `surveyed`, and refs whose shapes hold a `Size` as `Sized`.
    """
    if blocks > _MOST_BLOCKS:
        raise ValueError(f"{name} would need {blocks} thread blocks, and the limit is 2**31 - 1: split the batch")
    machine = traced_card().machine  # the body is traced later
    results, tree = jax.tree.flatten(outputs)
    fresh = {i: x for i, x in enumerate(results) if isinstance(x, jax.ShapeDtypeStruct)}
    updated = {i: x for i, x in enumerate(results) if i not in fresh}
    shapes = [x.shape for x in jax.tree.leaves(views.bases((inputs, results)))]  # `run` gets placeholders
    params = plgpu.CompilerParams(
        approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=manual_barriers
    )
    if manual_barriers:
        params = params.replace(reduction_scratch_bytes=0)

    def run(target: Target, operands: Any) -> Any:
        read_only, written_in_place = operands
        leaves, input_tree = jax.tree.flatten(read_only)
        in_place = {i: jax.new_ref(x) for i, x in views.bases(written_in_place).items()}

        def kernel(*refs: Ref) -> None:
            written = in_place | dict(zip(fresh, refs[len(leaves) : -1], strict=True))
            own = list(map(sized.with_shape, [*refs[: len(leaves)], *map(written.get, range(len(results)))], shapes))
            read = jax.tree.unflatten(input_tree, views.rebased(leaves, own[: len(leaves)]))
            with tracing_for(Card(target, machine)):
                body(surveyed(read, IN_WARP), in_order(dict(enumerate(own[len(leaves) :]))), refs[-1])

        made = plgpu.kernel(
            kernel,
            out_type=tuple(map(sized.placeholder, fresh.values())),
            scratch_types=[scratch],
            grid=(_MOST_BLOCKS if sizes.varies(blocks) else blocks,),
            grid_names=("block",),
            num_threads=warpgroups,
            thread_name="warpgroup",
            kernel_name=name,
            compiler_params=params,
        )(*views.bases(leaves))
        return in_order({i: jax.freeze(ref) for i, ref in in_place.items()} | dict(zip(fresh, made, strict=True)))

    def in_order(by_index: dict[int, Any]) -> Any:
        return jax.tree.unflatten(tree, views.rebased(results, [by_index[i] for i in range(len(results))]))

    def types(in_place: dict[int, Any]) -> Any:
        return jax.tree.unflatten(tree, [in_place.get(i, x) for i, x in enumerate(results)])

    def isolate(tree: Any) -> Any:
        """In a loop, XLA fuses slices into a custom call, and then forgets that it works in place."""
        return views.rebased(tree, jax.tree.map(lax.optimization_barrier, views.bases(tree))) if updated else tree

    inputs, isolated = isolate((inputs, updated))
    return isolate(primitive.call(name, primitive.Kernel(run, blocks), (inputs, isolated), types(isolated)))
