"""Speculative decoding with linear attention: verifying draft tokens, and committing those that are accepted."""

import functools
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import jax
from jax import Array
from jax.typing import ArrayLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._linear import api as linear_api
from jattn._linear import calls
from jattn._linear.calls import Gates
from jattn._transforms import autodiff, sharding
from pallas_kernels.problems import states
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import StatePool
from pallas_kernels.problems.trees import Tree


class _Keywords(TypedDict, total=False):
    beta: Values | None
    weight: Values | None
    normalize: bool
    transposed: bool
    round_states: bool
    q_lens: Values | None
    cu_seqlens: Values | None
    has_state: Values | None
    tree_mask: Values | None
    snapshot_rows: Values | None
    scale: ArrayLike | None
    backend: BackendName | None


@overload
def verify_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    *,
    snapshots: None = ...,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def verify_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    *,
    snapshots: Values,
    **options: Unpack[_Keywords],
) -> tuple[Array, Array]: ...
def verify_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    *,
    beta: Values | None = None,
    weight: Values | None = None,
    normalize: bool = False,
    transposed: bool = False,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    has_state: Values | None = None,
    round_states: bool = False,
    tree_mask: Values | None = None,
    snapshots: Values | None = None,
    snapshot_rows: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> Array | tuple[Array, Array]:
    """Computes `segmented_linear_attention` on draft tokens, for speculative decoding. The pool does not change.

    Args:
        q: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        k: Like q, with heads that divide its heads.
        v: Like k, with a last dim of its own. If q has the heads of k, v may have a multiple of them.
        decay: At least 0. Each token multiplies the state by exp(-decay). A number, [value heads], [tokens...,
            value heads], or [tokens..., value heads, dim] for each row of the state.
        pool: float32 [slots, value heads, dim, value dim], the states of all requests.
        slots: [batch], each request's slot in the pool. A negative one marks padding.
        beta: [tokens..., value heads], at least 0. It selects the delta rule.
        weight: [tokens..., value heads], a factor on what each token adds. It excludes `beta`.
        normalize: Whether q and k are first multiplied by rsqrt(sum(x ** 2) + 1e-6), in float32.
        transposed: Whether states are stored as [value dim, dim].
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        has_state: [batch]. A request whose flag is false starts from zero, whatever its slot holds. The default is
            true.
        round_states: Whether a bfloat16 or float16 pool is accepted. Rounding at each call loses slow decays.
        tree_mask: [batch, nodes, nodes], true at [b, i, j] if node j is i or an ancestor of i. Without it the tokens
            are a chain.
        snapshots: float32 [rows, steps, value heads, dim, value dim], to receive the state after each token of a chain.
        snapshot_rows: [batch], each request's row of `snapshots`. The default is its own number.
        scale: The factor on the output. The default is dim ** -0.5.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output, or with `snapshots` a pair of it and the new snapshots.
    """
    dispatch.require_known(backend)
    problem = calls.recurrence(q, k, v, Gates(decay, beta, weight, normalize), q_lens, cu_seqlens, scale, transposed)
    tokens = problem.tokens
    pool = calls.states("pool", pool, ("slots",), problem, round_states)
    places = calls.state_pool(pool, tokens.count, slots, has_state)
    tree = requests.tree(tree_mask, tokens, continues=False)
    if snapshots is None and snapshot_rows is not None:
        raise ValueError("snapshot_rows needs snapshots, got None")
    if snapshots is not None:
        if tree is not None:
            raise ValueError("snapshots are for chains, got a tree_mask: commit a tree with commit_linear_attention")
        snapshots = calls.states("snapshots", snapshots, ("rows", "steps"), problem, round_states)
        places = _with_snapshots(places, snapshots, snapshot_rows)
        if not tokens.is_packed and tokens.longest > snapshots.shape[1]:
            raise ValueError(
                f"snapshots must have a step for each of q's {tokens.longest} tokens, got {snapshots.shape[1]}"
            )
    if tokens.is_packed and tree is not None:
        places = replace(places, most_tokens=tree.size)
    if tokens.is_packed and snapshots is not None:
        places = replace(places, most_tokens=snapshots.shape[1])
    problem = replace(problem, initial=pool, pool=places, returns_states=False)
    checks.drafts(problem, tree, snapshots)
    out, made = _verify(problem, tree, snapshots, backend)
    return out if snapshots is None else (out, made)


def commit_linear_attention(
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    accepted: Values,
    *,
    beta: Values | None = None,
    weight: Values | None = None,
    normalize: bool = False,
    transposed: bool = False,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    has_state: Values | None = None,
    round_states: bool = False,
    backend: BackendName | None = None,
) -> Array:
    """Advances each request's state by the draft tokens that were accepted.

    Args:
        k: The keys that were verified: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens`.
        v: Their values. The decay and the other gates are also those that were verified.
        decay: At least 0. Each token multiplies the state by exp(-decay). A number, [value heads], [tokens...,
            value heads], or [tokens..., value heads, dim] for each row of the state.
        pool: float32 [slots, value heads, dim, value dim], the states of all requests.
        slots: [batch], each request's slot in the pool. A negative one marks padding.
        accepted: [batch] with each chain's count, or [batch, steps] with each tree's nodes from the root down, up to
            the first negative entry.
        beta: [tokens..., value heads], at least 0. It selects the delta rule.
        weight: [tokens..., value heads], a factor on what each token adds. It excludes `beta`.
        normalize: Whether q and k are first multiplied by rsqrt(sum(x ** 2) + 1e-6), in float32.
        transposed: Whether states are stored as [value dim, dim].
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        has_state: [batch]. A request whose flag is false starts from zero, whatever its slot holds. The default is
            true.
        round_states: Whether a bfloat16 or float16 pool is accepted. Rounding at each call loses slow decays.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The new pool.
    """
    dispatch.require_known(backend)
    k = arguments.activations("k", k, (*requests.token_axes(cu_seqlens is not None), "heads", "dim"))
    gates = Gates(decay, beta, weight, normalize)
    problem = calls.recurrence(k, k, v, gates, q_lens, cu_seqlens, 1.0, transposed, "k")
    pool = calls.states("pool", pool, ("slots",), problem, round_states)
    problem = replace(problem, pool=calls.state_pool(pool, problem.tokens.count, slots, has_state))
    accepted = requests.paths(accepted, problem.tokens.count, counts=True)
    checks.replay(problem, accepted)
    if 0 in (problem.tokens.rows, accepted.size, pool.size):
        return linear_api.without_tokens(problem, pool, backend)
    return _replay(replace(problem, q=None), accepted, pool, backend)


def commit_snapshots(
    snapshots: Values,
    pool: Values,
    slots: Values,
    accepted: Values,
    *,
    snapshot_rows: Values | None = None,
    round_states: bool = False,
    backend: BackendName | None = None,
) -> Array:
    """Sets each request's state to its snapshot after the draft tokens that were accepted.

    Args:
        snapshots: float32 [rows, steps, value heads, dim, value dim], from `verify_linear_attention`.
        pool: float32 [slots, value heads, dim, value dim], the states of all requests.
        slots: [batch], each request's slot in the pool. A negative one marks padding.
        accepted: [batch], the accepted tokens of each chain. With 0, the slot stays as it is.
        snapshot_rows: [batch], each request's row of `snapshots`. The default is its own number.
        round_states: Whether a bfloat16 or float16 pool is accepted. Rounding at each call loses slow decays.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The new pool.
    """
    dispatch.require_known(backend)
    pool = calls.stored("pool", pool, ("slots", "heads", "dim", "value dim"), round_states)
    snapshots = calls.stored("snapshots", snapshots, ("rows", "steps", *pool.shape[1:]), round_states)
    slots = arguments.integers("slots", slots, ("batch",))
    count = slots.shape[0]
    tokens = Segments(None, arguments.integers("accepted", accepted, (count,)), count, count * snapshots.shape[1])
    places = _with_snapshots(StatePool(slots, pool.shape[0]), snapshots, snapshot_rows)
    checks.restore(tokens, places)
    if 0 in (count, snapshots.size, pool.size):
        return pool
    return _restore(states.Move(tokens, places, states.snapshot_to_pool), snapshots, pool, backend)


def _with_snapshots(pool: StatePool, snapshots: Array, rows: Values | None) -> StatePool:
    count = pool.slots.shape[0]
    if rows is None and snapshots.shape[0] < count:
        raise ValueError(f"snapshots must have a row for each of the {count} requests, got {snapshots.shape[0]}")
    rows = arguments.optional_integers("snapshot_rows", rows, (count,))
    return replace(pool, snapshot_rows=rows, snapshot_count=snapshots.shape[0])


@functools.partial(jax.jit, static_argnames="backend")
def _verify(problem: Recurrence, tree: Tree | None, snapshots: Any, backend: BackendName | None) -> tuple[Array, Any]:
    def run(operands: Any) -> tuple[Array, Any]:
        return dispatch.run("verify", operands, (operands[0].out_type(), operands[2]), backend=backend)

    def on_device(problem: Recurrence, *others: Any) -> tuple[Array, Any]:
        out, made = autodiff.without_gradient("verify_linear_attention", (linear_api.flattened(problem), *others), run)
        return out.reshape(problem.out_type().shape), made

    pool: Any = problem.initial
    if 0 in (problem.tokens.rows, problem.tokens.count, pool.size):
        return linear_api.output_without_states(problem), snapshots
    written = snapshots if snapshots is not None and snapshots.size else None
    out, made = sharding.across_devices("verify", on_device, (problem, tree, written), (problem.out_type(), written))
    return out, snapshots if written is None else made


@functools.partial(jax.jit, static_argnames="backend")
def _replay(problem: Recurrence, accepted: Array, pool: Array, backend: BackendName | None) -> Array:
    def run(operands: Any) -> Array:
        return dispatch.run("replay", operands, operands[2], backend=backend)

    def on_device(problem: Recurrence, *others: Array) -> Array:
        return autodiff.without_gradient("commit_linear_attention", (linear_api.flattened(problem), *others), run)

    return sharding.across_devices("replay", on_device, (problem, accepted, pool), pool)


@functools.partial(jax.jit, static_argnames="backend")
def _restore(move: states.Move, snapshots: Array, pool: Array, backend: BackendName | None) -> Array:
    def run(operands: Any) -> Array:
        return dispatch.run("move_states", operands, operands[2], backend=backend)

    def on_device(move: states.Move, snapshots: Array, pool: Array) -> Array:
        return autodiff.without_gradient("commit_snapshots", (move, snapshots.reshape(-1, *pool.shape[1:]), pool), run)

    return sharding.across_devices("move_states", on_device, (move, snapshots, pool), pool)
