"""Gives an op its reverse-mode derivative. The backward pass learns which gradients are wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir

from jattn._transforms.sharding import sharding_p, varying_like


def name_output(out: Array) -> Array:
    return checkpoint_name(out, "jattn_out")


def name_lse(lse: Any) -> Any:
    return checkpoint_name(lse, "jattn_lse")


def name_states(states: Array) -> Array:
    return checkpoint_name(states, "jattn_states")


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    leaves: tuple[bool, ...]
    tree: Any


def differentiable[Operands, Out](
    operands: Operands,
    run: Callable[[Operands], Out],
    pull_back: Callable[[Any, Any, Any], Any],
    save: Callable[[Operands], tuple[Out, Any]] | None = None,
) -> Out:
    """Returns `run(operands)`.

    When that is differentiated, `save(operands)` runs instead, and also returns what the backward pass keeps:
    by default the operands. Then `pull_back(kept, cotangents, wanted)` returns the operands' gradients. `wanted`
    is the operands' pytree with booleans for leaves. Among cotangents and gradients, None stands for zero.
    """

    def forward(primals: Any) -> tuple[Out, Any]:
        leaves, tree = jax.tree.flatten(primals)
        values = jax.tree.unflatten(tree, [leaf.value for leaf in leaves])
        out, kept = (run(values), values) if save is None else save(values)
        return out, (kept, _Wanted(tuple(leaf.perturbed for leaf in leaves), tree))

    def backward(residuals: tuple[Any, _Wanted], cotangents: Any) -> tuple[Any]:
        kept, wanted = residuals
        cotangents = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, cotangents)
        return (pull_back(kept, cotangents, jax.tree.unflatten(wanted.tree, wanted.leaves)),)

    op = jax.custom_vjp(run)
    op.defvjp(forward, backward, symbolic_zeros=True)
    return op(jax.tree.map(_guard_p.bind, varying_like(operands, operands)))


def without_gradient[Operands, Out](what: str, operands: Operands, run: Callable[[Operands], Out]) -> Out:
    """`differentiable` for an op that serves inference alone. It raises when a gradient is pulled through it."""
    return differentiable(operands, run, lambda *_: refuse(what), lambda operands: (run(operands), None))


def with_derivative_of[Out](plain: Callable[..., Out], fast: Callable[..., Out], operands: tuple[Any, ...]) -> Out:
    """Returns `fast(*operands)`. When that is differentiated, `plain` runs instead, which must give the same."""
    leaves, tree = jax.tree.flatten(operands)

    def forward(primals: list[Any]) -> tuple[Out, Any]:
        def of_wanted(wanted: list[Array | None]) -> Out:
            values = [primal.value if x is None else x for primal, x in zip(primals, wanted, strict=True)]
            return plain(*jax.tree.unflatten(tree, values))

        return jax.vjp(of_wanted, [primal.value if primal.perturbed else None for primal in primals])

    def backward(pull_back: Any, cotangents: Any) -> tuple[Any]:
        def filled(x: Any) -> Any:
            return ad.instantiate_zeros(ad.Zero(x.aval)) if isinstance(x, SymbolicZero) else x

        return pull_back(jax.tree.map(filled, cotangents))

    op = jax.custom_vjp(lambda leaves: fast(*jax.tree.unflatten(tree, leaves)))
    op.defvjp(forward, backward, symbolic_zeros=True)
    return op(list(map(_guard_p.bind, varying_like(leaves, leaves))))


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"jattn has no gradient through {what}: stop the gradient of the call's inputs")


def no_gradients[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda _: None, tree)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "jattn's ops have no forward-mode derivative (jax.jvp, jacfwd, linearize): use jax.grad, vjp or jacrev"
    )


# Both primitives are the identity. The guard marks an operand's tangent, and a marked tangent can be transposed
# but not computed. So forward mode meets the error above, before JAX's own, which does not say what works.
_guard_p = Primitive("jattn_operand")
_tangent_p = Primitive("jattn_tangent")
_guard_p.def_impl(lambda x: x)
_guard_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_guard_p, lambda _, x: [x])
batching.defvectorized(_guard_p)
ad.defjvp(_guard_p, lambda tangent, _: _tangent_p.bind(tangent))
_tangent_p.def_impl(_refuse_forward_mode)
_tangent_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
batching.primitive_batchers[_tangent_p] = _refuse_forward_mode
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])

IDENTITIES = frozenset({_guard_p, sharding_p, primitives.name_p})
