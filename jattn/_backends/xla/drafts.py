"""Linear attention for draft tokens: verifying them on a pool that stays as it is, and replaying accepted ones."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import put, take
from jattn._backends.xla.blocks import product
from jattn._backends.xla.faults import spoiled
from jattn._backends.xla.linear import bad_rows, linear
from jattn._backends.xla.rows import live_mask
from pallas_kernels.core.target import Target
from pallas_kernels.core.views import bases, dense, rebased
from pallas_kernels.problems.recurrence import LinearRequest, Recurrence
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import PLAIN, surveyed
from pallas_kernels.problems.trees import Tree, follow


def verify(target: Target, problem: Recurrence, tree: Tree | None, snapshots: Any) -> tuple[Array, Any]:
    pool = problem.initial
    given = problem
    problem, tree = surveyed(dense((replace(problem, initial=None), tree)))
    sequence = problem.sequence(jnp.arange(problem.tokens.count), pool)
    if tree is not None:
        out = _on_trees(problem, tree, sequence, take(pool, sequence.source))
        return spoiled(out, bad_rows(problem, pool)), None
    out = linear(target, given, None)[0]
    return out, None if snapshots is None else _snapshots(problem, sequence, take(pool, sequence.source), snapshots)


def replay(target: Target, problem: Recurrence, accepted: Array, pool: Array) -> Array:
    problem, accepted = surveyed(dense((problem, accepted)))
    tokens = problem.tokens
    k = problem.k
    v = problem.v
    sequence = problem.sequence(jnp.arange(tokens.count), pool)
    requests = jnp.arange(tokens.count)
    path = jax.vmap(lambda request, nodes: follow(accepted, request, nodes, PLAIN))(requests, sequence.length)
    if accepted.ndim == 1:
        tokens = replace(tokens, lengths=path.length)
    else:
        k, v = (take(x, (sequence.start[:, None] + accepted).ravel()) for x in (k, v))
        tokens = Segments(None, path.length, tokens.count, accepted.size)
    pool = linear(target, replace(problem, q=k, k=k, v=v, tokens=tokens, slots=sequence.slot), pool)[1]
    return put(pool, jnp.where(sequence.is_bad | path.is_bad, sequence.named_slot, -1), jnp.asarray(jnp.nan))


def _on_trees(problem: Recurrence, tree: Tree, sequence: LinearRequest, states: Array) -> Array:
    node = jnp.arange(tree.size)
    mask = live_mask(tree, problem.tokens)
    rows = jnp.where(node < sequence.length[:, None], sequence.start[:, None] + node, -1)
    depth = mask.sum(axis=-1) - 1
    q, k, v = (take(x, rows).astype(jnp.float32) for x in (problem.q, problem.k, problem.v))
    q = q.reshape(*rows.shape, problem.heads, problem.group, -1)

    def faded(distance: Array) -> Array:
        """Returns what is left after a distance, with last axes for the heads and their groups."""
        return jnp.exp(-problem.decay_of(jnp.arange(problem.heads)) * jnp.maximum(distance, 0)[..., None])[..., None]

    scores = product("bthgd,bshd->btshg", q, k) * faded(depth[..., None] - depth[:, None])
    out = product("btshg,bshe->bthge", jnp.where(mask[..., None, None], scores, 0.0), v)
    out += product("bthgd,bhde->bthge", q, states) * faded(depth + 1)[..., None]
    return put(jnp.zeros_like(problem.out_type()), rows, out.reshape(*rows.shape, -1, v.shape[-1]) * problem.scale[0])


def _snapshots(problem: Recurrence, sequence: LinearRequest, states: Array, snapshots: Any) -> Any:
    fade = jnp.exp(-problem.decay_of(jnp.arange(problem.heads)))[:, None, None]

    def advance(token: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        live = token < sequence.length
        k, v = (
            take(x, jnp.where(live, sequence.start + token, -1)).astype(jnp.float32) for x in (problem.k, problem.v)
        )
        states = carry[0] * fade + k[..., None] * v[..., None, :]
        index = jnp.where(live, sequence.snapshot, -1), jnp.full_like(sequence.slot, token)
        return states, bases(put(rebased(snapshots, carry[1]), index, states))

    return rebased(snapshots, lax.fori_loop(0, snapshots.shape[1], advance, (states, bases(snapshots)))[1])
