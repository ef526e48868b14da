"""Gives an op its reverse-mode derivative. The backward pass learns which gradients are wanted."""

import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir

from jattn._transforms.sharding import sharding_p, varying_like

_FLAGS_PER_AXIS = 8


def name_output(out: Array) -> Array:
    return checkpoint_name(out, "jattn_out")


def name_lse(lse: Any) -> Any:
    return checkpoint_name(lse, "jattn_lse")


def name_states(states: Array) -> Array:
    return checkpoint_name(states, "jattn_states")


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
    tree: Any = jax.tree.structure(operands)

    def forward(primals: Any) -> tuple[Out, Any]:
        leaves = jax.tree.leaves(primals)
        values = jax.tree.unflatten(tree, [leaf.value for leaf in leaves])
        out, kept = (run(values), values) if save is None else save(values)
        return out, (kept, _as_shape([leaf.perturbed for leaf in leaves]))

    def backward(residuals: tuple[Any, Array], cotangents: Any) -> tuple[Any]:
        kept, flags = residuals
        cotangents = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, cotangents)
        return (pull_back(kept, cotangents, jax.tree.unflatten(tree, _from_shape(flags, tree.num_leaves))),)

    op = jax.custom_vjp(run)
    op.defvjp(forward, backward, symbolic_zeros=True)
    return op(jax.tree.map(_guard_p.bind, varying_like(operands, operands)))


def _as_shape(flags: list[bool]) -> Array:
    """Returns an empty array whose shape holds the flags, as the bits of its further axes' sizes.

    Calls that share a traced `custom_vjp` may want different gradients. JAX keeps the shapes of each call's residuals,
    but only the last call's pytree, so nothing that is static in the residuals may depend on what is wanted.
    """
    words = itertools.batched(flags, _FLAGS_PER_AXIS)
    return jnp.zeros((0, *(sum(flag << bit for bit, flag in enumerate(word)) for word in words)), bool)


def _from_shape(array: Array, count: int) -> list[bool]:
    return [bool(size >> bit & 1) for size in array.shape[1:] for bit in range(_FLAGS_PER_AXIS)][:count]


def without_gradient[Operands, Out](what: str, operands: Operands, run: Callable[[Operands], Out]) -> Out:
    """`differentiable` for an op that serves inference alone. It raises when a gradient is pulled through it."""
    return differentiable(operands, run, lambda *_: refuse(what), lambda operands: (run(operands), None))


def with_derivative_of[Out](plain: Callable[..., Out], fast: Callable[..., Out], operands: tuple[Any, ...]) -> Out:
    """Returns `fast(*operands)`. When that is differentiated, `plain` runs instead, which must give the same."""

    def save(operands: tuple[Any, ...]) -> tuple[Out, Any]:
        """What `plain` keeps depends on what is wanted, so the backward pass traces it again. XLA merges the two."""
        first, *others = operands
        return jax.vjp(lambda first: plain(first, *others), first)[0], operands

    def pull_back(operands: tuple[Any, ...], cotangents: Any, wanted: Any) -> Any:
        def of_chosen(chosen: Any) -> Out:
            return plain(*jax.tree.map(lambda x, own: x if own is None else own, operands, chosen))

        chosen = jax.tree.map(lambda x, is_wanted: x if is_wanted else None, operands, wanted)
        out, back = jax.vjp(of_chosen, chosen)
        return back(jax.tree.map(_or_zeros, out, cotangents))[0]

    return differentiable(operands, lambda operands: fast(*operands), pull_back, save)


def _or_zeros(result: Array, cotangent: Array | None) -> Any:
    return ad.zeros_like_aval(jax.typeof(result).to_ct_aval()) if cotangent is None else cotangent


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
