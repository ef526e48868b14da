"""One trace of a wrapped function: its forward program, and with gradients its backward one."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from jattn import _rewrite
from torch_bridge import _autograd, _operands, _private, _program, _settings
from torch_bridge._operands import signature

_MOST_SIGNATURES = 2**10


class Traced:
    """The backward pass gets JAX's residuals. One that is an input or a result, reshaped, is not stored twice."""

    _tree: Any  # of the results

    def __init__(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], wanted: Sequence[int], donated: Sequence[int]
    ) -> None:
        self._function, self._wanted, self._mode = function, wanted, _precision(tensors)
        with self._mode():
            types = [jax.ShapeDtypeStruct(x.shape, _operands.jax_dtype("an argument", x.dtype)) for x in tensors]
            program = jax.make_jaxpr(self._with_residuals)(*types)
            if wanted:
                program = jax.make_jaxpr(lambda *arrays: _rewrite.rewrite(program, arrays))(*types)
            self._count, self._has_effects = self._tree.num_leaves, bool(program.effects)
            self._residual_types, self._result_types = (
                program.out_avals[self._count :],
                program.out_avals[: self._count],
            )
            self._updates = _match(types, self._result_types, donated)
            self._sources, stored = _sources(program.jaxpr, self._count, donated)

            def forward(*arrays: Any) -> list[Any]:
                made = (
                    _rewrite.rewrite(program, arrays)
                    if wanted
                    else jax.core.eval_jaxpr(program.jaxpr, program.consts, *arrays)
                )
                return [*made[: self._count], *(_as_data(made[i]) for i in stored)]

            self._forward = _Compiled(jax.make_jaxpr(forward)(*types), self._updates, checks_strictly=True)
        self._backward: dict[tuple[int, ...], _Compiled] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if not self._wanted:
            return jax.tree.unflatten(self._tree, self._run(tensors))
        for i in self._updates.values():
            _autograd.require_updatable("a donated tensor", tensors[i])
        results = list(_Function.apply(self, *tensors))
        for i, j in self._updates.items():
            results[i] = _autograd.Updated.apply(tensors[j], results[i]) if results[i].requires_grad else tensors[j]
        return jax.tree.unflatten(self._tree, results)

    def run_and_remember(self, context: Any, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        made = self._run(tensors)
        everything = [*tensors, *made]
        context.save_for_backward(*(everything[i] for i in self._sources))
        context.set_materialize_grads(False)
        context.devices = [x.device for x in tensors]
        return tuple(_autograd.stand_in(x) if i in self._updates else x for i, x in enumerate(made[: self._count]))

    def pull_back(self, context: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {i: x for i, x in enumerate(cotangents) if x is not None and i in self._differentiable}
        tensors, gradients = [*given.values(), *context.saved_tensors], {}
        if given:
            with self._mode():
                if (key := tuple(given)) not in self._backward:
                    types = [jax.ShapeDtypeStruct(x.shape, _operands.jax_dtype("a gradient", x.dtype)) for x in tensors]
                    program = jax.make_jaxpr(lambda *arrays: self._gradients(key, arrays))(*types)
                    self._backward[key] = _Compiled(program, {}, checks_strictly=False)
                gradients = dict(zip(self._wanted, self._backward[key](tensors), strict=True))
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
        self._differentiable = set(floats)
        return [*results, *residuals]

    def _gradients(self, given: tuple[int, ...], arrays: Sequence[Any]) -> list[Any]:
        """For complex numbers, torch's gradients are the conjugates of JAX's."""
        residuals = map(_from_data, arrays[len(given) :], self._residual_types)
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
        gradients = context.traced.pull_back(context, cotangents)
        if torch.is_grad_enabled():  # `once_differentiable` would let a second derivative be zero without a word
            gradients = [None if x is None else _Final.apply(x.requires_grad_()) for x in gradients]
        return None, *gradients


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, gradient: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(*_: Any) -> None:
        raise NotImplementedError("a wrapped function has no second derivative: take it in JAX, and wrap that")


class _Compiled:
    """A program, compiled for each way in which its operands lie. It runs on a GPU if any of them is on one."""

    def __init__(self, program: Any, updates: Mapping[int, int], *, checks_strictly: bool) -> None:
        self._program, self._updates, self._checks_strictly = program, updates, checks_strictly
        self._calls: dict[Any, _program.Route] = {}
        self._routes: dict[Any, _program.Route] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self._updates and _interleave(tensors, set(self._updates.values())):
            raise ValueError("a donated tensor must not interleave with another argument: pass their base instead")
        if (key := (_settings.current, *map(signature, tensors), *map(Tensor.is_conj, tensors))) not in self._calls:
            if len(self._calls) >= _MOST_SIGNATURES:
                self._calls.clear()
            self._calls[key] = self._prepare(tensors)
        return self._calls[key](tensors)

    def _prepare(self, tensors: Sequence[Tensor]) -> _program.Route:
        devices = {x.device for x in tensors if not x.is_cpu} or {
            torch.device("cpu") if tensors else torch.empty(0).device
        }
        if len(devices) > 1:
            raise ValueError(f"the tensors must be on one GPU, got {sorted(map(str, devices))}")
        (device,), settings, entries = devices, _settings.current, []
        for i, tensor in enumerate(tensors):
            entries.append(_operands.enter(name := f"tensor {i} of the arguments", tensor, device))
            if i in self._updates.values():
                _operands.require_distinct_elements(name, tensor)
                if tensor.is_cuda:
                    _operands.require_no_copy(name, entries[-1], "which a donated tensor on a GPU never is")
            if settings.strict and self._checks_strictly:
                _operands.require_no_copy(name, entries[-1], "which strict mode refuses")
        operands, direct = [entry.operand for entry in entries], settings.direct_launch
        if (key := (device, direct, *operands)) not in self._routes:
            _program.require_not_capturing(device)
            route = _program.compile_route(self._program, operands, self._updates, device, direct=direct)
            self._routes[key] = route
        return _program.entering(self._routes[key], entries, self._updates)


def _precision(tensors: Sequence[Tensor]) -> Callable[[], Any]:
    """Without it, JAX would narrow 64-bit values silently."""
    if any(x.dtype in (torch.float64, torch.complex128) for x in tensors):
        return lambda: jax.enable_x64(True)
    wide = any(x.dtype in (torch.int64, torch.uint64) for x in tensors)
    return _private.keeping_64_bits if wide else contextlib.nullcontext


def _match(operands: Sequence[Any], results: Sequence[Any], donated: Sequence[int]) -> dict[int, int]:
    updates: dict[int, int] = {}
    for j in donated:
        shape, dtype = operands[j].shape, operands[j].dtype
        free = [i for i, x in enumerate(results) if i not in updates and (x.shape, x.dtype) == (shape, dtype)]
        if not free:
            raise ValueError(
                f"a donated {dtype}{list(shape)} cannot be updated: no result of that shape and type is left"
            )
        updates[free[0]] = j
    return updates


def _sources(jaxpr: Any, count: int, donated: Sequence[int]) -> tuple[list[int], list[int]]:
    """Each residual's place among the inputs, results and stored residuals, and which outputs must be stored."""
    origins: dict[int, int] = {}
    for step in filter(_rewrite.keeps_elements, jaxpr.eqns):
        origins[id(step.outvars[0])] = origins.get(id(step.invars[0]), id(step.invars[0]))
    known = [origins.get(id(x), id(x)) for x in (*jaxpr.invars, *jaxpr.outvars[:count])]
    places = {
        origin: i for i, origin in enumerate(known) if not donated or (i < len(jaxpr.invars) and i not in donated)
    }
    sources, stored, fresh = [], [], itertools.count(len(known))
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


def _interleave(tensors: Sequence[Tensor], donated: set[int]) -> bool:
    """Whether a donated tensor's stretch of memory, from its first element to its last, meets another tensor's."""
    reach = donated_reach = 0
    for start, i in sorted((x.data_ptr(), i) for i, x in enumerate(tensors) if x.numel()):
        if start < (reach if i in donated else donated_reach):
            return True
        x = tensors[i]
        end = start + (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize
        reach, donated_reach = max(reach, end), max(donated_reach, end * (i in donated))
    return False
