"""The primitive that every op and kernel runs behind.

Its function is traced only when the program is lowered. So it can depend on the device, and JAX's
transformations see plain arrays going in and out, never a kernel or a ref.
"""

import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.core import jax_private, partitioner, views
from pallas_kernels.core.partition import Axes, DeviceShare, Layout
from pallas_kernels.core.target import INTERPRETER, Target
from pallas_kernels.core.types import like

type Fold = Callable[[Any, Sequence[bool], Any, Callable[[Any, Any], Any]], list[Array] | None]
"""Makes one call of many, for `vmap`, or returns None if it cannot.

It takes the operands, which of their leaves have a leading mapped axis, one call's result types, and a function that
makes a call from its operands and result types. It returns the leaves of the results, each with that leading axis.
"""


@dataclass(frozen=True, eq=False)
class Kernel:
    """The function of a call that is one launch of so many blocks, and nothing else."""

    run: Callable[[Target, Any], Any]
    blocks: int

    def __call__(self, target: Target, operands: Any) -> Any:
        return self.run(target, operands)


def call[In, Out](
    name: str,
    function: Callable[[Target, In], Out],
    operands: In,
    result_types: Any,
    layout: Layout | None = None,
    fold: Fold | None = None,
) -> Out:
    """Returns `function(target, operands)`, a pytree with the shapes and types of `result_types`.

    An operand that stands among `result_types` is one that the function updates. Operands may be `Strided`.
    With a `layout`, the compiler may run the function on each device's share of the operands. Without a `fold`,
    `vmap` makes a loop of calls.
    """
    if jax_private.interpreting():  # its callbacks are ordered effects, which cannot hide behind a primitive
        return function(INTERPRETER, operands)
    leaves, operand_tree = jax.tree.flatten(operands)
    results, result_tree = jax.tree.flatten(result_types)
    empty_views = views.rebased(leaves, [0] * len(leaves))  # without the arrays, which the program would keep alive
    made = call_p.bind(
        *views.bases(leaves),
        name=name,
        function=_Single(name, function, operand_tree, empty_views, jax.tree.map(like, result_types), layout, fold),
        types=tuple((result.shape, result.dtype) for result in views.bases(results)),
        updates=tuple(next((i for i, x in enumerate(leaves) if x is result), None) for result in results),
        layout=layout and replace(layout, operands=tuple(map(_as_passed, leaves, layout.operands))),
    )
    return jax.tree.unflatten(result_tree, views.rebased(results, list(made)))


@dataclass(frozen=True, eq=False, repr=False)
class _Single:
    """A call's function, as the primitive holds it: on flat arrays, which may be one device's share."""

    name: str
    function: Callable[[Target, Any], Any]
    operand_tree: Any
    views: list[Any]
    result_types: Any
    layout: Layout | None
    fold: Fold | None

    def __call__(self, target: Target, share: DeviceShare | None, *bases: Array) -> list[Array]:
        return jax.tree.leaves(views.bases(self.function(target, self._operands(share, bases))))

    def mapped(self, is_mapped: Sequence[bool]) -> "_Mapped":
        """Only a device's own share can be folded, since folding hides the axes along which the call is sharded."""
        if self.layout is not None:
            return _Mapped(self._call_on_share).mapped(is_mapped)
        return _Mapped(functools.partial(self._fold_or_loop, is_mapped))

    def _operands(self, share: DeviceShare | None, bases: Sequence[Array]) -> Any:
        leaves = views.rebased(self.views, list(bases))
        if share is None or self.layout is None:
            return jax.tree.unflatten(self.operand_tree, leaves)
        own = map(share.slice, views.dense(leaves), self.layout.operands)
        return self.layout.localise(jax.tree.unflatten(self.operand_tree, own), share)

    def _call_on_share(self, _: Target, share: DeviceShare | None, *bases: Array) -> list[Array]:
        types, tree = jax.tree.flatten(self.result_types)
        if share is not None and self.layout is not None:
            types = [x.update(shape=share.shape(axes)) for x, axes in zip(types, self.layout.results, strict=True)]
        return jax.tree.leaves(self._call(views.dense(self._operands(share, bases)), jax.tree.unflatten(tree, types)))

    def _call(self, operands: Any, result_types: Any) -> Any:
        return call(self.name, self.function, operands, result_types, fold=self.fold)

    def _fold_or_loop(self, is_mapped: Sequence[bool], target: Target, _: None, *arrays: Array) -> list[Array]:
        """The loop shares an operand that is not mapped, such as a cache, and does not repeat it."""
        if self.fold is not None:
            operands = jax.tree.unflatten(self.operand_tree, arrays)
            if (results := self.fold(operands, is_mapped, self.result_types, self._call)) is not None:
                return results

        def one_call(own: dict[int, Array]) -> list[Array]:
            return self._call_on_share(target, None, *(own.get(i, x) for i, x in enumerate(arrays)))

        return lax.map(one_call, {i: x for i, x in enumerate(arrays) if is_mapped[i]})


@dataclass(frozen=True, eq=False, repr=False)
class _Mapped:
    """The function of a call under `vmap`. It makes further calls, so a further `vmap` can go through it."""

    function: Callable[..., list[Array]]

    def __call__(self, target: Target, share: DeviceShare | None, *arrays: Any) -> list[Array]:
        return self.function(target, share, *views.dense(arrays))

    def mapped(self, is_mapped: Sequence[bool]) -> "_Mapped":
        def for_all(target: Target, share: DeviceShare | None, *arrays: Array) -> list[Array]:
            in_axes = tuple(0 if flag else None for flag in is_mapped)
            return jax.vmap(functools.partial(self.function, target, share), in_axes)(*arrays)

        return _Mapped(for_all)


def _as_passed(operand: Any, axes: Axes) -> Axes:
    """Every device gets the whole base of a view, and cuts its share out of that."""
    return Axes(operand.base.shape, ((),) * operand.base.ndim) if isinstance(operand, views.Strided) else axes


def call_again(operands: list[Any], *, name: str, function: Any, types: Any, updates: Any, **_: Any) -> list[Any]:
    """Repeats a traced `call` on operands of the same shapes, of which some are now `Strided`."""
    results = [jax.ShapeDtypeStruct(*new) if i is None else operands[i] for new, i in zip(types, updates, strict=True)]
    return call(name, lambda target, given: views.rebased(results, function(target, None, *given)), operands, results)


def kernel_of(params: dict[str, Any]) -> Kernel | None:
    """Takes the parameters of a traced `call`, and returns None for an op, whose function makes further calls."""
    function = getattr(params["function"], "function", None)
    return function if isinstance(function, Kernel) else None


def updated_by(params: dict[str, Any]) -> dict[int, int]:
    """Returns the operand that each result of a traced `call` is written over, if any."""
    return {result: operand for result, operand in enumerate(params["updates"]) if operand is not None}


@contextmanager
def tracing_quickly() -> Iterator[None]:
    """Tracing a kernel makes so many objects, and drops so few, that collecting garbage would only take time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def own_settings() -> Iterator[None]:
    """A call's function is traced under these, whatever the caller has set."""
    with (
        jax_private.unchecked_varying_axes(),
        jax.enable_x64(False),
        jax_private.keeping_64_bits(),  # which mask and score functions may use
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _run_eagerly(*operands: Array, **params: Any) -> Any:
    """JAX looks for the source of a NaN by running a jitted function again without jit, which would lead back here."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jax.jit(functools.partial(call_p.bind, **params))(*operands)
    for flag, kind, is_invalid in ((jax.debug_nans, "nan", np.isnan), (jax.debug_infs, "inf", np.isinf)):
        shards = (shard for result in results for shard in result.addressable_shards)
        if flag.value and any(is_invalid(np.asarray(shard.data)).any() for shard in shards):
            raise FloatingPointError(f"invalid value ({kind}) encountered in jattn's {params['name']}")
    return results


def _result_types(*operands: Any, types: Any, layout: Layout | None, **_: Any) -> list[Any]:
    """Only what `vmap` adds can have an Explicit sharding here: an op maps itself over the other such axes."""
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    mesh = operands[0].sharding.mesh if operands else jax.sharding.get_abstract_mesh()
    specs = [jax.P()] * len(types)
    if layout is not None and mesh.explicit_axes:
        pairs = (
            zip(axes.dims, x.sharding.spec, strict=False) for axes, x in zip(layout.operands, operands, strict=True)
        )
        known = {dim: names for dim, names in itertools.chain(*pairs) if names}
        specs = [jax.P(*map(known.get, axes.dims)) for axes in layout.results]
    return [
        jax.core.ShapedArray(
            shape,
            dtype,
            sharding=jax.NamedSharding(mesh, spec),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
        for (shape, dtype), spec in zip(types, specs, strict=True)
    ]


def _lower(context: Any, *operands: Any, function: Callable[..., Any], layout: Layout | None, **params: Any) -> Any:
    platforms = context.platforms or context.module_context.platforms
    client = context.module_context.backend
    attached = client is not None and len(platforms) == 1 and (client.platform == "cpu") == (platforms[0] == "cpu")
    devices = client.devices() if attached else []
    target = Target.of(" and ".join(platforms), devices)
    # Mosaic chooses instructions for the default device, and for a Hopper if that is no GPU.
    on_device = nullcontext() if target.capability in (None, "9.0") else jax.default_device(devices[0])
    with on_device, own_settings(), tracing_quickly():
        context = partitioner.with_plain_types(context)
        if layout is not None and partitioner.automatic_devices(context) > 1:
            return partitioner.lower(context, operands, layout, functools.partial(_on_share, function, layout, params))
        return mlir.lower_fun(functools.partial(function, target, None))(context, *operands)


def _on_share(
    function: Callable[..., Any], layout: Layout, params: Any, share: DeviceShare, operands: Sequence[Array]
) -> list[Array]:
    def on_share(target: Target, given: tuple[Any, Any]) -> list[Array]:
        return function(target, share.at(given[0]), *given[1])

    shapes = map(share.shape, layout.results)
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, (_, dtype) in zip(shapes, params["types"], strict=True)]
    indices = share.indices
    share = share.at(dict.fromkeys(share.indices, 0))  # a primitive's function holds no tracer
    return call(params["name"], on_share, (indices, list(operands)), types)


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    name: str,
    function: _Single | _Mapped,
    types: Any,
    layout: Any,
    **_: Any,
) -> tuple[Any, list[int]]:
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    is_mapped = [axis is not None for axis in axes]
    size = len(operands[is_mapped.index(True)])
    results = call_p.bind(
        *operands,
        name=name,
        function=function.mapped(is_mapped),
        types=tuple(((size, *shape), dtype) for shape, dtype in types),
        updates=(None,) * len(types),
        layout=layout.mapped(size, is_mapped) if layout and size else None,
    )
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
