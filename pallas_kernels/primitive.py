"""The primitive that every op and kernel runs behind.

Its function is traced only when the program is lowered. So it can depend on the device, and JAX's
transformations see plain arrays going in and out, never a kernel or a ref.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels import jax_private, strided


@dataclass(frozen=True)
class Target:
    """The device that a program is compiled for."""

    platform: str
    kind: str | None = None  # None when exporting for a platform that is not attached
    capability: str | None = None
    multiprocessors: int = 132  # an H100's; a wrong number costs only speed

    @classmethod
    def of(cls, platform: str, devices: Sequence[Any]) -> "Target":
        """One program may run on any of the devices, so one that is not a Hopper speaks for all."""
        if not devices:
            return cls(platform)
        if platform != "cuda":
            return cls(platform, devices[0].device_kind)
        device = min(devices, key=lambda device: device.compute_capability == "9.0")
        return cls(platform, device.device_kind, device.compute_capability, device.core_count)

    @property
    def is_hopper(self) -> bool:
        return self.capability == "9.0"


INTERPRETER = Target("cuda", "the interpreter", "9.0", multiprocessors=4)


def call[In, Out](name: str, function: Callable[[Target, In], Out], operands: In, result_types: Any) -> Out:
    """Returns `function(target, operands)`, a pytree with the shapes and types of `result_types`.

    An operand that stands among `result_types` is one that the function updates. Operands may be `Strided`.
    """
    if jax_private.interpreting():  # its callbacks are ordered effects, which cannot hide behind a primitive
        return function(INTERPRETER, operands)
    leaves, operand_tree = jax.tree.flatten(operands)
    results, result_tree = jax.tree.flatten(result_types)
    views = strided.rebased(leaves, [0] * len(leaves))  # without the arrays, which `flat` would keep alive

    def flat(target: Target, *leaves: Array) -> list[Array]:
        operands = jax.tree.unflatten(operand_tree, strided.rebased(views, list(leaves)))
        return jax.tree.leaves(strided.bases(function(target, operands)))

    types = tuple((result.shape, result.dtype) for result in strided.bases(results))
    updates = tuple(next((i for i, x in enumerate(leaves) if x is result), None) for result in results)
    made = call_p.bind(*strided.bases(leaves), name=name, function=flat, types=types, updates=updates)
    return jax.tree.unflatten(result_tree, strided.rebased(results, list(made)))


def call_again(operands: list[Any], *, name: str, function: Any, types: Any, updates: Any) -> list[Any]:
    """Repeats a traced `call` on operands of the same shapes, of which some are now `Strided`."""
    results = [jax.ShapeDtypeStruct(*new) if i is None else operands[i] for new, i in zip(types, updates, strict=True)]
    return call(name, lambda target, operands: strided.rebased(results, function(target, *operands)), operands, results)


def _run_eagerly(*operands: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(call_p.bind, **params))(*operands)


def _result_types(*operands: Any, types: Any, **_: Any) -> list[Any]:
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    mesh = operands[0].sharding.mesh if operands else jax.sharding.get_abstract_mesh()
    return [
        jax.core.ShapedArray(
            shape,
            dtype,
            sharding=jax.NamedSharding(mesh, jax.P()),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for shape, dtype in types
    ]


def _lower(context: Any, *operands: Any, function: Callable[..., Any], **_: Any) -> Any:
    def plain(types: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(type_.shape, type_.dtype) for type_ in types]

    platforms, client = context.platforms or context.module_context.platforms, context.module_context.backend
    attached = client is not None and len(platforms) == 1 and (client.platform == "cpu") == (platforms[0] == "cpu")
    target = Target.of(" and ".join(platforms), client.devices() if attached else ())
    with (
        jax_private.unchecked_varying_axes(),
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        local = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
        return mlir.lower_fun(functools.partial(function, target))(local, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    """Runs one call per index, so an unbatched cache is shared rather than repeated."""
    mapped = {i: jax.numpy.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    results = lax.map(lambda one: call_p.bind(*(one.get(i, x) for i, x in enumerate(operands)), **params), mapped)
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, name: str, **__: Any) -> Any:
    """An op's first derivative is its `custom_vjp`, so only a second one gets here."""
    raise NotImplementedError(
        f"jattn's {name} has no second derivative: take finite differences of jax.grad, stop the inner gradient with "
        "jax.lax.stop_gradient, or use plain JAX there, such as jax.nn.dot_product_attention"
    )


call_p = Primitive("jattn_call")
call_p.multiple_results = True
call_p.def_impl(_run_eagerly)
call_p.def_abstract_eval(_result_types)
mlir.register_lowering(call_p, _lower)
batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _refuse_derivative
