"""Traces a caller's function of scalars into a formula, and the arrays that it closes over."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jattn._masks.elements import add_on_scalars
from jattn._masks.steps import Steps, application
from jattn._transforms import sharding
from pallas_kernels.core.sizes import size_p
from pallas_kernels.problems.formulas import Formula, Step

type Rule = Callable[[Array, Array, Array, Array], Any]
"""From the int32 scalars b, h, i and j, to whether that query sees that key."""

type Score = Callable[[Array, Array, Array, Array, Array], Any]
"""From a float32 logit and the same four, to the new logit."""

INDICES = "request", "head", "query", "key"

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_IDENTITIES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
_ADVICE = {
    jax.errors.TracerBoolConversionError: "use &, |, ~ and jnp.where in place of and, or, not and if",
    jax.errors.TracerArrayConversionError: "index JAX arrays with them, so pass NumPy's through jnp.asarray",
    jax.errors.TracerIntegerConversionError: "index JAX arrays with them, so pass lists through jnp.asarray",
}


@dataclass(frozen=True)
class OnOneDevice:
    """Stands in for a function within the library, in a program that is never sharded or mapped.

    A kernel then computes what it needs for each token, so that the bridge can launch the whole program without XLA.
    """

    function: Callable[..., Any]

    def __call__(self, *arguments: Array) -> Any:
        return self.function(*arguments)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """The formula's inputs are `INDICES`, "logit", and the arrays by their numbers."""

    formula: Formula = field(metadata={"static": True})
    arrays: tuple[Array, ...]
    is_on_one_device: bool = field(default=False, metadata={"static": True})


def trace_rule(name: str, rule: Rule) -> Traced:
    """The arrays get no gradient, since a mask is constant almost everywhere."""

    def checked(*indices: Array) -> list[Array]:
        visible = _called(name, rule, "b, h, i, j", indices)
        if visible.shape or visible.dtype != bool:
            advice = ": pass a function that changes logits as score" * (name == "mask" and not visible.shape)
            raise TypeError(f"{name} must return one boolean, got {visible.dtype}{list(visible.shape)}{advice}")
        return [visible]

    traced = _trace(checked, dict.fromkeys(INDICES, jnp.int32))
    return Traced(traced.formula, lax.stop_gradient(traced.arrays), isinstance(rule, OnOneDevice))


def trace_score(score: Score) -> Traced:
    """Its results are the new logit, and that one's derivative by the old."""

    def checked(*arguments: Array) -> Array:
        logit = _called("score", score, "logit, b, h, i, j", arguments)
        if logit.shape or not jnp.issubdtype(logit.dtype, jnp.floating):
            advice = ": pass a function that hides keys as mask" * (logit.dtype == bool)
            raise TypeError(f"score must return one float, got {logit.dtype}{list(logit.shape)}{advice}")
        return logit.astype(jnp.float32)

    def with_derivative(logit: Array, *indices: Array) -> tuple[Array, Array]:
        for axis in jax.sharding.get_abstract_mesh().manual_axes:  # else JAX would sum the derivative over the devices
            logit = sharding.varying_along(logit, axis)
        return jax.value_and_grad(checked)(logit, *indices)

    traced = _trace(with_derivative, {"logit": jnp.float32} | dict.fromkeys(INDICES, jnp.int32))
    return Traced(traced.formula, traced.arrays, isinstance(score, OnOneDevice))


def compute(formula: Formula, inputs: Mapping[Hashable, Array]) -> Array:
    """Returns a formula's result as JAX would have, for any operations and types."""

    def of_step(step: Step, operands: list[Any]) -> Any:
        match step.name:
            case "input":
                return inputs[step.detail]
            case "constant":
                return jnp.asarray(step.constant, step.dtype)
            case "size":
                return jnp.asarray(step.detail, step.dtype)
            case "pick":
                return operands[0][step.detail]
            case "lookup":
                return operands[0][tuple(operands[1:])]
        return step.detail(*sharding.varying_like(operands, operands))

    return formula.run(of_step)[0]


def _called(name: str, function: Callable[..., Any], parameters: str, arguments: Sequence[Array]) -> Array:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise TypeError(f"{name} must be a function of ({parameters}): {error}") from None
    try:
        result = function(*arguments)
    except tuple(_ADVICE) as error:
        raise TypeError(f"the arguments of {name} are traced: {_ADVICE[type(error)]}") from error
    if not isinstance(result, Array | np.ndarray | np.generic | bool | int | float):
        raise TypeError(f"{name} must return one value, got {result!r:.80}")
    return jnp.asarray(result)


def _trace(function: Callable[..., Any], types: dict[str, Any]) -> Traced:
    program = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in types.values()))
    reader = _Reader()
    results = reader.read(program, [reader.steps.input(name, np.dtype(dtype)) for name, dtype in types.items()])
    return Traced(reader.steps.formula(*results), tuple(reader.arrays))


class _Reader:
    """Flattens a program into steps, going into its calls and branches."""

    def __init__(self) -> None:
        self.steps = Steps()
        self.arrays: list[Array] = []

    def read(self, program: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = getattr(program, "jaxpr", program)
        constants = zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True)
        values = {variable: self._closed_over(x, variable.aval) for variable, x in constants}
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def value_of(atom: Any) -> int:
            return self._closed_over(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(value_of, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _closed_over(self, value: Any, type_: Any) -> int:
        """A number on the host is compiled in. All else stays data, and is replicated so that it can be indexed."""
        if not type_.shape and not isinstance(value, Array):
            return self.steps.constant(value, type_.dtype)
        self.arrays.append(sharding.replicated(jnp.asarray(value, type_.dtype)))
        return self.steps.input(len(self.arrays) - 1, type_.dtype, type_.shape)

    def _results(self, equation: core.JaxprEqn, operands: list[int]) -> list[int]:
        steps = self.steps
        name = equation.primitive.name
        types: list[Any] = [variable.aval for variable in equation.outvars]
        if name in _IDENTITIES:
            return operands
        if equation.primitive is size_p:
            return [steps.constant(equation.params["size"].size)]
        if name in _CALLS:
            return self.read(equation.params[_CALLS[name]], operands)
        if name == "cond" and not any(type_.shape for type_ in types):
            branches = [self.read(branch, operands[1:]) for branch in equation.params["branches"]]
            return [steps.apply(lax.select_n_p, operands[0], *cases) for cases in zip(*branches, strict=True)]
        step = Step(name, tuple(operands), None, (), application(equation.primitive, equation.params))
        if not equation.primitive.multiple_results:
            return [add_on_scalars(steps, step._replace(dtype=types[0].dtype, shape=types[0].shape))]
        whole = steps.add(step)
        return [steps.add(Step("pick", (whole,), x.dtype, x.shape, i)) for i, x in enumerate(types)]
