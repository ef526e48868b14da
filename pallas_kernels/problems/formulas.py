"""A traced function of scalars, as a list of steps. It holds no array, and equal functions compare equal."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.problems import scalar_ops
from pallas_kernels.problems.trees import Take

_MOVES = "pick", "reshape", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "gather", "concatenate", "stack"


@dataclass(frozen=True)
class Application:
    """One of JAX's primitives with its parameters, which `text` identifies."""

    primitive: Any = field(compare=False, repr=False)
    parameters: Mapping[str, Any] = field(compare=False, repr=False)
    text: str = ""

    def __call__(self, *operands: Any) -> Any:
        return self.primitive.bind(*operands, **self.primitive.get_bind_params(self.parameters))


class Step(NamedTuple):
    """A step's value has its number in the list, and its operands are earlier ones.

    | name        | detail                                                | operands                          |
    |-------------|-------------------------------------------------------|-----------------------------------|
    | "input"     | the name of an argument, or the number of an array    |                                   |
    | "constant"  | its bytes                                             |                                   |
    | "size"      | a `Size`, which is constant within a launch           |                                   |
    | "lookup"    |                                                       | an array, and an index within it  |
    | "pick"      | which result                                          | a primitive that has several      |
    | a primitive | its `Application`                                     | its own                           |
    """

    name: str
    operands: tuple[int, ...]
    dtype: Any
    shape: tuple[int, ...] = ()
    detail: Any = None

    @property
    def constant(self) -> Any:
        return np.frombuffer(self.detail, self.dtype)[0]


@dataclass(frozen=True, repr=False)
class Formula:
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __repr__(self) -> str:
        """It is the same in every process, so that it can stand in the key of a cache of programs."""
        return f"Formula({hashlib.sha256(repr((self.steps, self.results)).encode()).hexdigest()})"

    @functools.cached_property
    def inputs(self) -> frozenset[Hashable]:
        return frozenset(step.detail for step in self.steps if step.name == "input")

    @property
    def has_64_bits(self) -> bool:
        return any(step.dtype in (np.int64, np.uint64, np.float64) for step in self.steps if step.dtype is not None)

    @functools.cached_property
    def obstacle(self) -> Step | None:
        """A step that no kernel can compute, if there is one. Those that only move elements come last."""
        lacking = [step for step in self.steps if not is_simple(self.steps, step)]
        causes = [x for x in lacking if x.name not in _MOVES and not (x.shape and x.name in scalar_ops.OPERATIONS)]
        return (causes or lacking)[-1] if lacking else None

    def only(self, *results: int) -> "Formula":
        """Returns the formula of those steps' values, without the steps that they do not need."""
        needed = set(results)
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed.update(self.steps[number].operands)
        places = {number: place for place, number in enumerate(sorted(needed))}
        kept = (self.steps[number] for number in places)
        steps = (step._replace(operands=tuple(places[x] for x in step.operands)) for step in kept)
        return Formula(tuple(steps), tuple(places[number] for number in results))

    def run(self, compute: Callable[[Step, list[Any]], Any]) -> list[Any]:
        """Returns the results, given a function from a step and its operands' values to its own."""
        values: list[Any] = []
        for step in self.steps:
            values.append(compute(step, [values[number] for number in step.operands]))
        return [values[number] for number in self.results]

    def evaluate(self, inputs: Mapping[Hashable, Any], take: Take, spread: Callable[[Any], Array]) -> list[Array]:
        """Computes with held values. With no `obstacle`, these may be tiles. Otherwise they must be scalars."""

        def compute(step: Step, operands: list[Any]) -> Any:
            if step.name == "input":
                return inputs[step.detail] if step.shape else _held(inputs[step.detail], step)
            if step.name == "constant":
                return scalar_ops.spread_constant(step.constant, spread)
            if step.name == "size":
                return spread(jnp.asarray(step.detail, step.dtype))
            if step.name == "lookup":
                return _held(take(operands[0], tuple(operands[1:])), step)
            if step.name == "pick":
                return _held(operands[0][step.detail], step)
            if is_simple(self.steps, step):
                return apply(step, operands)
            declared = (_as_declared(x, self.steps[number]) for x, number in zip(operands, step.operands, strict=True))
            return _held(step.detail(*declared), step)

        return self.run(compute)


def is_simple(steps: Sequence[Step], step: Step) -> bool:
    """Whether a kernel can compute the step."""
    if step.name in ("input", "constant", "size", "lookup"):
        return step.dtype.name in scalar_ops.TYPES
    if step.dtype is None or step.shape or scalar_ops.lacks(step.name, step.dtype):
        return False
    return all(not steps[number].shape and steps[number].dtype.name in scalar_ops.TYPES for number in step.operands)


def apply(step: Step, operands: Sequence[Array]) -> Array:
    """Computes a simple step that is a primitive, on held values."""
    name = scalar_ops.PARAMETERS.get(step.name)
    parameters = [] if name is None else [step.detail.parameters[name]]
    result = scalar_ops.OPERATIONS[step.name](*jnp.broadcast_arrays(*operands), *parameters)
    return scalar_ops.rounded(scalar_ops.converted(result, step.dtype), step.dtype)


def _held(value: Any, step: Step) -> Any:
    is_number = step.dtype is not None and step.dtype.name in scalar_ops.TYPES
    return scalar_ops.converted(value, step.dtype) if is_number else value


def _as_declared(value: Any, step: Step) -> Any:
    if step.dtype.name not in scalar_ops.TYPES:
        return value
    return jnp.asarray(value).astype(step.dtype)
