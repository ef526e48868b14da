"""Takes tiles of queries past the keys that they see: dense, packed or paged.

A block stays on its multiprocessor and works through tiles of queries. The `producer` warpgroup claims them and
fetches their keys, running ahead into the next tile. Each `consumer` holds 64 query rows, and while one of them is in
its softmax, another has the tensor cores. On a quantised cache, V may have a second producer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.sizes import are_same, if_less, least
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device.launch import launch, warpgroup_index
from pallas_kernels.hopper.prefill.block import Block, Shared, allocate
from pallas_kernels.hopper.prefill.consumer import consume
from pallas_kernels.hopper.prefill.job import Job
from pallas_kernels.hopper.prefill.producer import produce, produce_values
from pallas_kernels.hopper.prefill.tiling import PrefillTiling
from pallas_kernels.portable.list_tiles import list_tiles
from pallas_kernels.tiled.memory.pipeline import take_roles
from pallas_kernels.tiled.query_tiles import Inputs


class _Outputs(NamedTuple):
    results: Any
    counter: Ref | None  # of the tasks that blocks have claimed beyond their first


def sweep(
    name: str,
    target: Target,
    tiling: PrefillTiling,
    serve: Callable[[Job, Inputs, Any], None],
    inputs: Inputs,
    outputs: Any,
    *,
    skip: int = 0,
) -> Any:
    """Runs `serve(job, inputs, outputs)` for every job. Requests of up to `skip` queries count as empty.

    With several parts, the outputs have the rows of each in turn.
    """
    tasks = tiling.schedule(inputs.problem, skip).tasks
    blocks = least(tasks, target.multiprocessors)

    def body(inputs: Inputs, outputs: _Outputs, shared: Shared) -> None:
        block = Block(inputs, tiling, skip, shared, warpgroup_index())

        def fetch() -> None:
            produce(block, outputs.counter, blocks)

        def as_producer() -> None:
            if tiling.producers == 1:
                fetch()
            else:
                lax.cond(block.me == tiling.consumers, fetch, lambda: produce_values(block))

        def as_consumer() -> None:
            consume(block, lambda job: serve(job, inputs, outputs.results))

        take_roles(block.me, tiling.consumers, tiling.registers, as_producer, as_consumer)

    shared = allocate(inputs, tiling)
    inputs = inputs._replace(lists=list_tiles(inputs.problem, tiling.shape))
    counters = if_less(blocks, tasks, 1, 0)  # zeroing one takes as long as a launch
    counter = None if are_same(counters, 0) else jnp.zeros(counters, jnp.int32)
    warpgroups = tiling.consumers + tiling.producers
    options: dict[str, Any] = {"scratch": shared, "warpgroups": warpgroups, "manual_barriers": True}
    return launch(name, body, inputs, _Outputs(outputs, counter), blocks=blocks, **options).results
