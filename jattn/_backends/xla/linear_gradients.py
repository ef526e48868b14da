"""The backward pass of linear attention: a scan that keeps the state before each chunk, and one that goes back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import add, put, take
from jattn._backends.xla.chunk import Tokens
from jattn._backends.xla.faults import spoiled
from jattn._backends.xla.linear import Cohort, bad_rows, for_each_cohort, oriented
from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32
from pallas_kernels.core.views import dense
from pallas_kernels.problems.recurrence import LinearBackward
from pallas_kernels.problems.rules import HeadDecay
from pallas_kernels.problems.survey import surveyed

type Gradients = dict[str, Array]


def linear_gradients(target: Target, backward: LinearBackward) -> Gradients:
    backward = surveyed(dense(backward))
    problem = backward.problem
    by_request = {"initial", "decay"} if isinstance(problem.rule, HeadDecay) else {"initial"}

    def serve(cohort: Cohort, gradients: Gradients) -> Gradients:
        sequence = cohort.sequence
        earlier_states = _states_before_chunks(cohort)
        turns = divide_up(sequence.length.max(), cohort.size)

        def go_back(done: Array, carry: tuple[Gradients, Array]) -> tuple[Gradients, Array]:
            gradients, d_state = carry
            turn = turns - 1 - done
            rows = cohort.rows(turn, 0, sequence.length)
            _, pull_back = jax.vjp(cohort.step, Tokens.at(problem, rows), take(earlier_states, _places(cohort, turn)))
            d_tokens, d_earlier = pull_back((take(backward.d_out, rows).astype(F32), d_state))
            gradients = dict(gradients)
            for name in sorted(backward.wanted - by_request):
                shares = getattr(d_tokens, name).reshape(*rows.shape, *gradients[name].shape[1:])
                gradients[name] = put(gradients[name], rows, shares)
            if "decay" in backward.wanted & by_request:
                shares = jnp.where(rows[..., None] >= 0, d_tokens.decay[..., 0], 0.0).sum(axis=1)
                gradients["decay"] = add(gradients["decay"], sequence.slot, shares)
            return gradients, jnp.where(rows[:, 0, None, None, None] >= 0, d_earlier, d_state)

        d_final = cohort.load(backward.d_final, sequence.slot)
        gradients, d_state = lax.fori_loop(0, turns, go_back, (gradients, d_final))
        if "initial" not in gradients:
            return gradients
        return gradients | {"initial": put(gradients["initial"], sequence.slot, oriented(problem, d_state))}

    gradients = for_each_cohort(target, problem, serve, jax.tree.map(jnp.zeros_like, backward.gradient_types()))
    is_bad = bad_rows(problem.tokens, problem.sequence)
    return {name: x if name in by_request else spoiled(x, is_bad) for name, x in gradients.items()}


def _states_before_chunks(cohort: Cohort) -> Array:
    problem = cohort.problem
    sequence = cohort.sequence
    width = len(sequence.length)
    capacity = min(width * -(-problem.tokens.longest // cohort.size), problem.tokens.rows // cohort.size + width)

    def one_chunk(turn: Array, carry: tuple[Array, Array]) -> Any:
        kept, states = carry
        _, later = cohort.step(Tokens.at(problem, cohort.rows(turn, 0, sequence.length)), states)
        return put(kept, _places(cohort, turn), states), later

    first = cohort.load(problem.initial, sequence.source)
    start = jnp.zeros((capacity, *first.shape[1:]), F32), first
    return lax.fori_loop(0, divide_up(sequence.length.max(), cohort.size), one_chunk, start)[0]


def _places(cohort: Cohort, turn: Array) -> Array:
    """Returns where each request keeps its state before a chunk, or -1 if it has ended."""
    chunks = divide_up(cohort.sequence.length, cohort.size)
    return jnp.where(turn < chunks, jnp.cumsum(chunks) - chunks + turn, -1)
