"""Linear attention: requests, several at once, each in a float32 scan over chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import put, take
from jattn._backends.xla.blocks import blocks_at_once, tokens_per_block
from jattn._backends.xla.chunk import Tokens, chunk
from jattn._backends.xla.faults import spoiled
from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int
from pallas_kernels.core.views import bases, dense, rebased
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import CHECKPOINT_STEP, LinearRequest, StatePool
from pallas_kernels.problems.states import Move
from pallas_kernels.problems.survey import surveyed

type Results = tuple[Array, Any]


class Cohort(NamedTuple):
    """Requests that go through their chunks side by side. States here are [requests, heads, key dim, value dim]."""

    problem: Recurrence
    sequence: LinearRequest
    size: int  # of a chunk

    def rows(self, turn: Array, first: Any, end: Array) -> Array:
        """Returns the rows of one chunk of the tokens from `first` up to `end`, with -1 past those."""
        token = (first + turn * self.size)[..., None] + jnp.arange(self.size)
        return jnp.where(token < end[:, None], self.sequence.start[:, None] + token, -1)

    def step(self, tokens: Tokens, states: Array) -> Results:
        return jax.vmap(lambda *one: chunk(self.problem, *one))(tokens, states)

    def advance(self, first: Any, end: Array, carry: Results) -> Results:
        """Carries the whole output and the requests' states."""

        def one_chunk(turn: Array, carry: Results) -> Results:
            out, states = carry
            rows = self.rows(turn, first, end)
            answers, states = self.step(Tokens.at(self.problem, rows), states)
            return put(out, rows, answers), states

        return lax.fori_loop(0, divide_up((end - first).max(), self.size), one_chunk, carry)

    def load(self, states: Any, places: Array) -> Array:
        problem = self.problem
        if states is None:
            return jnp.zeros((len(places), problem.heads, problem.k.shape[-1], problem.v.shape[-1]), F32)
        return oriented(problem, take(states, places).astype(F32))


def oriented(problem: Recurrence, states: Array) -> Array:
    """Turns states from [key dim, value dim] to the order in which they are stored, or back."""
    return states.mT if problem.transposed else states


def for_each_cohort[Carry](
    target: Target, problem: Recurrence, serve: Callable[[Cohort, Carry], Carry], start: Carry
) -> Carry:
    count = problem.tokens.count
    size = tokens_per_block(problem.tokens, CHECKPOINT_STEP)
    elements = problem.heads * problem.group * (size + problem.k.shape[-1]) * (size + problem.v.shape[-1])
    width = blocks_at_once(target, count, elements)

    def one_cohort(number: Int, carry: Any) -> Any:
        sequence = jax.vmap(problem.sequence)(number * width + jnp.arange(width))
        return bases(serve(Cohort(problem, sequence, size), rebased(start, carry)))

    return rebased(start, lax.fori_loop(0, -(-count // width), one_cohort, bases(start)))


def linear(target: Target, problem: Recurrence, pool: Array | None) -> Results:
    problem = surveyed(dense(problem))

    def serve(cohort: Cohort, results: Results) -> Results:
        out, states = results
        sequence = cohort.sequence
        state = cohort.load(problem.earlier_states(states), sequence.source)
        done: Any = 0
        if problem.checkpoints is not None:
            done, out, state, states = _through_checkpoints(cohort, out, state, states)
        out, state = cohort.advance(done, sequence.length, (out, state))
        slots = sequence.slot if pool is None else sequence.changed_slot
        return out, None if states is None else put(states, slots, oriented(problem, spoiled(state, sequence.is_bad)))

    states = jax.tree.map(jnp.zeros_like, problem.final_type()) if pool is None else pool
    out, states = for_each_cohort(target, problem, serve, (jnp.zeros_like(problem.out_type()), states))
    return spoiled(out, bad_rows(problem.tokens, problem.sequence)), states


def _through_checkpoints(cohort: Cohort, out: Array, state: Array, pool: Any) -> tuple[Array, Array, Array, Any]:
    """Takes each request as far as its last checkpoint. Returns the tokens that it has done, and the other three."""
    checkpoints = cohort.problem.checkpoints
    sequence = cohort.sequence
    assert checkpoints is not None
    at, slots = jax.vmap(lambda number: checkpoints.entry(sequence.entry, number))(jnp.arange(checkpoints.count))
    slots = jnp.where(sequence.slot >= 0, slots, -1)
    at, slots = lax.sort((jnp.where(slots >= 0, at, 0), slots), dimension=0)

    def to_next(number: Array, carry: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        done, out, state, base = carry
        out, state = cohort.advance(done, at[number], (out, state))
        return at[number], out, state, bases(put(rebased(pool, base), slots[number], oriented(cohort.problem, state)))

    done, out, state, base = lax.fori_loop(0, len(at), to_next, (at[0] * 0, out, state, bases(pool)))
    return done, out, state, rebased(pool, base)


def bad_rows(tokens: Segments, sequence: Callable[[Array], LinearRequest]) -> Array:
    """Marks the rows of the bad requests of a surveyed call."""
    return sequence(tokens.holder(jnp.arange(tokens.rows, dtype=jnp.int32))).is_bad


def move_states(_: Target, move: Move, source: Array, pool: Array | None) -> Array:
    route = surveyed(dense(move)).route(jnp.arange(move.tokens.count))
    states = spoiled(take(source, route.read).astype(F32), route.is_spoiled)
    return states if pool is None else put(pool, route.written, states)


def live_lengths(_: Target, tokens: Segments, pool: StatePool) -> Array:
    tokens, pool = surveyed(dense((tokens, pool)))
    return pool.request(tokens, jnp.arange(tokens.count)).length
