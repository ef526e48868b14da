"""An identity that refuses a sharding on Auto axes. Without it, flattening the tokens would quietly gather them."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.core import partitioner
from pallas_kernels.core.partition import Axes, Layout


def guarded(array: Array, axes: Axes, layout: Layout) -> Array:
    if axes.name is None or axes.held or not array.size:
        return array
    return sharding_p.bind(array, layout=replace(layout, operands=(axes,), results=(axes,)))


def _lower(context: Any, array: Any, *, layout: Layout) -> Any:
    if partitioner.automatic_devices(context) == 1:
        return [array]
    return partitioner.lower(partitioner.with_plain_types(context), [array], layout, lambda _, arrays: arrays)


def _batch(arrays: Any, axes: Any, *, layout: Layout) -> tuple[Array, int]:
    array = jnp.moveaxis(arrays[0], axes[0], 0)
    return sharding_p.bind(array, layout=layout.mapped(len(array), [True])) if array.size else array, 0


sharding_p = Primitive("jattn_sharding")
sharding_p.def_impl(lambda array, **_: array)
sharding_p.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(sharding_p, _lower)
batching.primitive_batchers[sharding_p] = _batch
ad.defjvp(sharding_p, lambda tangent, _, **__: tangent)
