"""One trace of a wrapped function: its forward program, and with gradients its backward one."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from jattn._transforms import rewrite
from pallas_kernels.core.jax_private import keeping_64_bits
from torch_bridge._tensors import autograd, memory, operands
from torch_bridge._tensors.context import keeping_context
from torch_bridge._wrap.compiled import Compiled


class Traced:
    """The backward pass gets JAX's residuals. One that is empty, or an input or a result reshaped, is not stored."""

    _tree: Any  # of the results

    def __init__(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], wanted: Sequence[int], donated: Mapping[int, Any]
    ) -> None:
        """`donated` gives the name of the argument that each such tensor is in."""
        self.donated = frozenset(donated)
        self._function = function
        self._wanted = wanted
        self._mode = _precision(tensors)
        with self._mode():
            types = _types(tensors)
            program = jax.make_jaxpr(self._with_residuals)(*types)
            if wanted:  # inlined, so that `_sources` sees where each residual comes from
                program = jax.make_jaxpr(functools.partial(_evaluate, program))(*types)
            self._count = count = self._tree.num_leaves
            self._result_types = program.out_avals[:count]
            self._residual_types = program.out_avals[count:]
            self._updates = _match(types, jax.tree.unflatten(self._tree, self._result_types), donated)
            self._sources, stored = _sources(program.jaxpr, count, list(donated))

            def forward(*arrays: Any) -> list[Any]:
                made = _evaluate(program, *arrays)
                return [*made[:count], *(_as_data(made[i]) for i in stored)]

            self._forward = Compiled(jax.make_jaxpr(forward)(*types), self._updates, checks_strictly=True)
        self._has_effects = bool(program.effects)
        self._backward = dict[tuple[int, ...], Compiled]()

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if not self._wanted:
            return jax.tree.unflatten(self._tree, self._run(tensors))
        for i in self._updates.values():
            autograd.require_updatable("a donated tensor", tensors[i])
        *results, _ = _Function.apply(self, *tensors)
        for i, j in self._updates.items():
            results[i] = autograd.Updated.apply(tensors[j], results[i]) if results[i].requires_grad else tensors[j]
        return jax.tree.unflatten(self._tree, results)

    def run_and_remember(self, context: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Its last result is empty, and ties the gradients to the inputs, so that a second derivative is noticed."""
        stand_ins = {i: autograd.stand_in(tensors[j]) for i, j in self._updates.items()}  # nothing may fail afterwards
        made = self._run(tensors)
        everything = [*tensors, *made]
        anchor = torch.empty(0)
        context.save_for_backward(anchor, *(everything[i] for i in self._sources))
        context.set_materialize_grads(False)
        context.devices = [x.device for x in tensors]
        return *(stand_ins.get(i, x) for i, x in enumerate(made[: self._count])), anchor

    @keeping_context
    def pull_back(self, context: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        memory.require_not_traced("the gradient of a function from wrap")
        given = {i: x for i, x in enumerate(cotangents) if x is not None and i in self._differentiable}
        anchor, *residuals = context.saved_tensors
        if not given:
            return [None] * len(context.devices)
        tensors = [memory.real("a cotangent", x) for x in given.values()]
        tensors += [memory.real("a saved tensor", x) for x in residuals]
        with self._mode():
            if (key := tuple(given)) not in self._backward:
                program = jax.make_jaxpr(lambda *arrays: self._gradients(key, arrays))(*_types(tensors))
                self._backward[key] = Compiled(program, {}, checks_strictly=False)
            made = self._backward[key](tensors)
        if torch.is_grad_enabled():  # `once_differentiable` would let a second derivative be zero without a word
            made = [_Final.apply(x, anchor, *given.values()) for x in made]
        gradients = dict(zip(self._wanted, made, strict=True))
        return [gradients[i].to(device) if i in gradients else None for i, device in enumerate(context.devices)]

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._mode():
            made = self._forward(tensors)
        if self._has_effects and not any(x.numel() for x in made):  # no result says when the operands are free
            jax.effects_barrier()
        return made

    def _with_residuals(self, *arrays: Any) -> list[Any]:
        def run(*chosen: Any) -> tuple[dict[int, Any], list[Any]]:
            given = dict(enumerate(arrays)) | dict(zip(self._wanted, chosen, strict=True))
            results, self._tree = jax.tree.flatten(self._function(*given.values()))
            results = list(map(jnp.asarray, results))
            return {i: x for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)}, results

        if not self._wanted:
            return run()[1]
        floats, back, results = jax.vjp(run, *(arrays[i] for i in self._wanted), has_aux=True)
        residuals, self._back = jax.tree.flatten(back)
        self._empty_types = {i: jax.typeof(x) for i, x in enumerate(residuals) if not jnp.size(x)}
        self._differentiable = set(floats)
        return [*results, *filter(jnp.size, residuals)]

    def _gradients(self, given: tuple[int, ...], arrays: Sequence[Any]) -> list[Any]:
        """For complex numbers, torch's gradients are the conjugates of JAX's."""
        residuals = list(map(_from_data, arrays[len(given) :], self._residual_types))
        for i, empty in self._empty_types.items():
            residuals.insert(i, jnp.zeros(empty.shape, empty.dtype))
        cotangents = {
            i: jnp.zeros(self._result_types[i].shape, self._result_types[i].dtype) for i in self._differentiable
        }
        cotangents |= {i: jnp.conj(x) for i, x in zip(given, arrays, strict=False)}
        return [jnp.conj(x) for x in jax.tree.unflatten(self._back, residuals)(cotangents)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, traced: Traced, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.traced = traced
        return traced.run_and_remember(context, tensors)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *context.traced.pull_back(context, cotangents)


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, gradient: Tensor, *_sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(*_: Any) -> None:
        raise NotImplementedError("a wrapped function has no second derivative: take it in JAX, and wrap that")


def _precision(tensors: Sequence[Tensor]) -> Callable[[], Any]:
    """Without it, JAX would narrow 64-bit values silently."""
    if any(x.dtype in (torch.float64, torch.complex128) for x in tensors):
        return lambda: jax.enable_x64(True)
    wide = any(x.dtype in (torch.int64, torch.uint64) for x in tensors)
    return keeping_64_bits if wide else contextlib.nullcontext


def _types(tensors: Sequence[Tensor]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, operands.jax_dtype("a tensor", x.dtype)) for x in tensors]


def _evaluate(program: Any, *arrays: Any) -> list[Any]:
    return rewrite.rewrite(program, arrays)


def _match(operands: Sequence[Any], results: Any, donated: Mapping[int, Any]) -> dict[int, int]:
    """Pairs results with donated tensors of the same type, in order, after those that are named after an argument."""
    paths = jax.tree.leaves_with_path(results)
    keys = [getattr(path[0], "key", None) if path else None for path, _ in paths]
    named = set(keys) & set(donated.values())
    offered = defaultdict(list)
    needed = defaultdict(list)
    for i, (key, (_, x)) in enumerate(zip(keys, paths, strict=True)):
        offered[key if key in named else None, x.shape, x.dtype].append(i)
    for j, name in donated.items():
        needed[name if name in named else None, operands[j].shape, operands[j].dtype].append(j)
    for kind, tensors in needed.items():
        if len(offered[kind]) != len(tensors):
            raise ValueError(
                f"{len(tensors)} donated {kind[2]}{list(kind[1])} must meet as many such results, got "
                f"{len(offered[kind])}: to choose, return a dict with the new value under the argument's name"
            )
    return {i: j for kind, tensors in needed.items() for i, j in zip(offered[kind], tensors, strict=True)}


def _sources(jaxpr: Any, count: int, donated: Sequence[int]) -> tuple[list[int], list[int]]:
    """Each residual's place among the inputs, results and stored residuals, and which outputs must be stored."""
    origins: dict[int, int] = {}
    for step in filter(rewrite.keeps_elements, jaxpr.eqns):
        origins[id(step.outvars[0])] = origins.get(id(step.invars[0]), id(step.invars[0]))
    known = [origins.get(id(x), id(x)) for x in (*jaxpr.invars, *jaxpr.outvars[:count])]
    places = {
        origin: i for i, origin in enumerate(known) if not donated or (i < len(jaxpr.invars) and i not in donated)
    }
    sources = []
    stored = []
    fresh = itertools.count(len(known))
    for i, residual in enumerate(jaxpr.outvars[count:], start=count):
        if (origin := origins.get(id(residual), id(residual))) not in places:
            places[origin] = next(fresh)
            stored.append(i)
        sources.append(places[origin])
    return sources, stored


def _as_data(array: Any) -> Any:
    return jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array


def _from_data(array: Any, type_: Any) -> Any:
    if jax.dtypes.issubdtype(type_.dtype, jax.dtypes.prng_key):
        array = jax.random.wrap_key_data(array, dtype=type_.dtype)
    return array.reshape(type_.shape)
