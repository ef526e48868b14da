"""Evaluates a traced program again with some of its steps changed: to work on views, or to reuse saved values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from jattn._transforms import autodiff
from pallas_kernels.core import primitive
from pallas_kernels.core.views import Strided, View, dense

type Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any] | None]
"""Returns a step's results from its operands, or None to leave it as it is."""

_CALLS = {core.primitives.jit_p: "jaxpr", core.primitives.custom_vjp_call_p: "call_jaxpr"}


def rewrite(program: Any, arguments: Sequence[Any], rule: Rule = lambda *_: None) -> list[Any]:
    """Goes into jitted functions, but not into loops. It leaves no `custom_vjp`, and drops steps that were unused."""
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for step in needed_steps(jaxpr):
        operands = list(map(read, step.invars))
        if step.primitive in _CALLS:
            results: Any = rewrite(step.params[_CALLS[step.primitive]], operands, rule)
        elif (results := rule(step, operands)) is None:
            with step.ctx.manager:
                results = step.primitive.bind(*dense(operands), **step.primitive.get_bind_params(step.params))
            results = results if step.primitive.multiple_results else [results]
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def needed_steps(jaxpr: Any) -> list[core.JaxprEqn]:
    used = set(map(id, jaxpr.outvars))
    steps = []
    for step in reversed(jaxpr.eqns):
        if step.effects or used.intersection(map(id, step.outvars)):
            used.update(map(id, step.invars))
            steps.append(step)
    return steps[::-1]


def keeps_elements(step: core.JaxprEqn) -> bool:
    """Whether a step at most reshapes its operand."""
    if step.primitive is lax.broadcast_in_dim_p:
        return step.invars[0].aval.size == step.outvars[0].aval.size  # type: ignore[attr-defined]
    return step.primitive in autodiff.IDENTITIES or (step.primitive is lax.reshape_p and not step.params["dimensions"])


def with_names(function: Callable[..., Any], change: Callable[[str, Array], Array]) -> Callable[..., Any]:
    """`function`, where each value that has a checkpoint name goes through `change`."""

    def rule(step: core.JaxprEqn, operands: list[Any]) -> list[Array] | None:
        return [change(step.params["name"], operands[0])] if step.primitive is core.primitives.name_p else None

    def changed(*arguments: Any) -> Any:
        program, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return jax.tree.unflatten(jax.tree.structure(types), rewrite(program, jax.tree.leaves(arguments), rule))

    return changed


def on_views(
    program: Any, views: Sequence[View | None], updates: Mapping[int, int], *, single_op: bool
) -> Callable[..., list[Array]]:
    """Turns a program on arrays into a function of their bases, whose ops address the views where they lie.

    Result i is the new value of argument `updates[i]`, and is returned as its base. In a program that is a
    `single_op`, tokens are flattened only request by request, so no run of rows crosses from one into the next.
    """

    def addressable(x: Any) -> bool:
        if single_op or not isinstance(x, Strided):
            return True
        return x.view.has_whole_rows and all(_is_one_run(x.view, group) for group in x.groups)

    def rule(step: core.JaxprEqn, operands: list[Any]) -> Sequence[Any] | None:
        if not any(isinstance(x, Strided) for x in operands):
            return None
        if keeps_elements(step):
            shape = step.outvars[0].aval.shape  # type: ignore[attr-defined]
            is_unchanged = len(shape) == len(operands[0].shape) and shape == operands[0].shape
            reshaped = operands[0] if is_unchanged else operands[0].reshaped(shape)
            return None if reshaped is None else [reshaped]
        if step.primitive is primitive.call_p:
            return primitive.call_again([x if addressable(x) else dense(x) for x in operands], **step.params)
        return None

    def run(*bases: Array) -> list[Array]:
        arguments = [x if view is None else Strided.whole(x, view) for x, view in zip(bases, views, strict=True)]
        results = rewrite(program, arguments, rule)
        for i, result in enumerate(results):
            if i not in updates or (view := views[updates[i]]) is None:
                results[i] = dense(result)
            elif isinstance(result, Strided) and result.view is view:
                results[i] = result.base
            else:
                results[i] = view.write(bases[updates[i]], dense(result))
        return results

    return run


def _is_one_run(view: View, group: tuple[int, ...]) -> bool:
    """Whether flattening these axes leaves only the last of them with more than one entry."""
    return all(view.shape[i] == 1 for i in group[:-1])
