"""Linear attention for draft tokens: verifying them on a pool that stays as it is, and replaying accepted ones."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import put, take
from jattn._backends.xla.chunk import Tokens, by_state, tree_chunk
from jattn._backends.xla.faults import spoiled
from jattn._backends.xla.linear import bad_rows, linear, oriented
from jattn._backends.xla.rows import live_mask
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32
from pallas_kernels.core.views import bases, dense, rebased
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import Token, fade_of
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.problems.survey import PLAIN, surveyed
from pallas_kernels.problems.trees import Tree, follow


def verify(target: Target, problem: Recurrence, tree: Tree | None, snapshots: Any) -> tuple[Array, Any]:
    given = problem
    problem, tree = surveyed(dense((replace(problem, initial=None), tree)))
    sequence = problem.sequence(jnp.arange(problem.tokens.count))
    states = oriented(problem, take(given.initial, sequence.source).astype(F32))
    if tree is not None:
        return spoiled(_on_trees(problem, tree, sequence, states), bad_rows(problem.tokens, problem.sequence)), None
    out, _ = linear(target, given, None)
    return out, None if snapshots is None else _snapshots(problem, sequence, states, snapshots)


def replay(target: Target, problem: Recurrence, accepted: Array, pool: Array) -> Array:
    problem, accepted = surveyed(dense((problem, accepted)))
    assert problem.pool is not None
    count = problem.tokens.count
    requests = jnp.arange(count)
    sequence = problem.sequence(requests)
    path = jax.vmap(lambda request, nodes: follow(accepted, request, nodes, PLAIN))(requests, sequence.length)
    problem = replace(problem, pool=replace(problem.pool, slots=sequence.slot))
    if accepted.ndim == 1:
        problem = replace(problem, tokens=replace(problem.tokens, lengths=path.length))
    else:
        rows = (sequence.start[:, None] + accepted).ravel()
        problem = problem.with_tokens(lambda array: take(array, rows))
        problem = replace(problem, tokens=Segments(None, path.length, count, accepted.size))
    _, pool = linear(target, replace(problem, q=problem.k), pool)
    return put(pool, jnp.where(sequence.is_bad | path.is_bad, sequence.named_slot, -1), jnp.asarray(jnp.nan))


def _on_trees(problem: Recurrence, tree: Tree, sequence: LinearRequest, states: Array) -> Array:
    def one_tree(mask: Array, start: Array, length: Array, state: Array) -> tuple[Array, Array]:
        node = jnp.argsort(mask.sum(axis=1))  # by depth, so that parents come first
        rows = jnp.where(node < length, start + node, -1)
        return rows, tree_chunk(problem, Tokens.at(problem, rows), state, mask[node][:, node])

    rows, out = jax.vmap(one_tree)(live_mask(tree, problem.tokens), sequence.start, sequence.length, states)
    return put(jnp.zeros_like(problem.out_type()), rows, out)


class _PlainAxes:
    """The `StateAxes` of arrays whose last two axes are a state's."""

    def along_keys(self, vector: Array) -> Array:
        return vector[..., :, None]

    def along_values(self, vector: Array) -> Array:
        return vector[..., None, :]

    def sum_over_keys(self, state: Array) -> Array:
        return state.sum(axis=-2)


def _snapshots(problem: Recurrence, sequence: LinearRequest, states: Array, snapshots: Any) -> Any:
    def advance(number: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        states, base = carry
        is_live = number < sequence.length
        own = Tokens.at(problem, jnp.where(is_live, sequence.start + number, -1))
        strength = None if own.strength is None else own.strength[..., None]
        token = Token(by_state(problem, own.k), own.v, fade_of(own.decay), strength)
        states = problem.rule.step(states, token, _PlainAxes())
        index = jnp.where(is_live, sequence.snapshot, -1), jnp.full_like(sequence.slot, number)
        return states, bases(put(rebased(snapshots, base), index, oriented(problem, states)))

    return rebased(snapshots, lax.fori_loop(0, snapshots.shape[1], advance, (states, bases(snapshots)))[1])
