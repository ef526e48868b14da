"""Speculative decoding with linear attention: verifying draft tokens, and committing those that are accepted."""

import functools
from dataclasses import replace
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._linear import api as linear_api
from jattn._transforms import autodiff, sharding
from pallas_kernels.problems import states
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.trees import Tree


def verify_linear_attention(
    q: Values,
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    has_state: Values | None = None,
    tree_mask: Values | None = None,
    snapshots: Values | None = None,
    snapshot_rows: Values | None = None,
    scale: ArrayLike | None = None,
    backend: BackendName | None = None,
) -> Any:
    """`segmented_linear_attention` that leaves the pool as it is. Returns the output, or (output, snapshots).

    With `tree_mask`, each token follows its ancestors alone. Without, request b may also write the state after its
    token i to snapshots[snapshot_rows[b], i]. The rows default to the requests' numbers.
    """
    dispatch.require_known(backend)
    problem = linear_api.with_slots(linear_api.recurrence(q, k, v, decay, q_lens, cu_seqlens, scale), slots, has_state)
    pool = linear_api.states("pool", pool, ("slots",), problem)
    tokens = problem.tokens
    tree = requests.tree(tree_mask, tokens, continues=False)
    if snapshots is None and snapshot_rows is not None:
        raise ValueError("snapshot_rows needs snapshots, got None")
    if snapshots is not None:
        if tree is not None:
            raise ValueError("snapshots are for chains, got a tree_mask: commit a tree with commit_linear_attention")
        snapshots = linear_api.states("snapshots", snapshots, ("rows", "steps"), problem)
        problem = _with_snapshots(problem, snapshots, snapshot_rows)
        if not tokens.is_packed and tokens.longest > snapshots.shape[1]:
            raise ValueError(
                f"snapshots must have a step for each of q's {tokens.longest} tokens, got {snapshots.shape[1]}"
            )
    if tokens.is_packed and tree is not None:
        problem = replace(problem, most_tokens=tree.size)
    if tokens.is_packed and snapshots is not None:
        problem = replace(problem, most_tokens=snapshots.shape[1])
    checks.drafts(problem, pool, tree, snapshots)
    out, made = _verify(replace(problem, initial=pool, returns_states=False), tree, snapshots, backend)
    return out if snapshots is None else (out, made)


def commit_linear_attention(
    k: Values,
    v: Values,
    decay: Values,
    pool: Values,
    slots: Values,
    accepted: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    has_state: Values | None = None,
    backend: BackendName | None = None,
) -> Array:
    """Returns the pool, advanced by the accepted ones among the k and v that were verified.

    `accepted` is [batch] with each chain's count, or [batch, steps] with each tree's nodes from the root down, ending
    at the first negative entry.
    """
    dispatch.require_known(backend)
    k = arguments.activations("k", k, (*requests.token_axes(cu_seqlens is not None), "heads", "dim"))
    problem = linear_api.with_slots(
        linear_api.recurrence(k, k, v, decay, q_lens, cu_seqlens, 1.0, "k"), slots, has_state
    )
    pool = linear_api.states("pool", pool, ("slots",), problem)
    accepted = requests.paths(accepted, problem.tokens.count, counts=True)
    checks.replay(problem, pool, accepted)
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
    backend: BackendName | None = None,
) -> Array:
    """Returns the pool, where request b's slot holds its snapshot after `accepted[b]` tokens, unless that is 0."""
    dispatch.require_known(backend)
    pool = linear_api.float32("pool", pool, ("slots", "heads", "dim", "value dim"))
    snapshots = linear_api.float32("snapshots", snapshots, ("rows", "steps", *pool.shape[1:]))
    slots = arguments.integers("slots", slots, ("batch",))
    count = len(slots)
    tokens = Segments(None, arguments.integers("accepted", accepted, (count,)), count, count * snapshots.shape[1])
    problem = _with_snapshots(
        Recurrence(None, None, None, None, Constant(1.0), tokens, slots=slots), snapshots, snapshot_rows
    )
    checks.restore(problem, pool)
    return pool if 0 in (count, snapshots.size, pool.size) else _restore(problem, snapshots, pool, backend)


def _with_snapshots(problem: Recurrence, snapshots: Array, rows: Values | None) -> Recurrence:
    count = problem.tokens.count
    if rows is None and len(snapshots) < count:
        raise ValueError(f"snapshots must have a row for each of the {count} requests, got {len(snapshots)}")
    rows = arguments.optional_integers("snapshot_rows", rows, (count,))
    return replace(problem, snapshot_rows=rows, snapshot_count=len(snapshots))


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
def _restore(problem: Recurrence, snapshots: Array, pool: Array, backend: BackendName | None) -> Array:
    def run(operands: Any) -> Array:
        return dispatch.run("move_states", operands, operands[3], backend=backend)

    def on_device(problem: Recurrence, move: states.Move, snapshots: Array, pool: Array) -> Array:
        operands = problem, move, snapshots.reshape(-1, *pool.shape[1:]), pool
        return autodiff.without_gradient("commit_snapshots", operands, run)

    operands = problem, states.Move(states.snapshot_to_pool, len(pool)), snapshots, pool
    return sharding.across_devices("move_states", on_device, operands, pool)
