"""Linear attention for draft tokens, one by one: a state stays in registers while a few tokens pass.

    state [dim, columns] = exp(-decay) * state + outer(k, v)
    out [columns]        = scale * q @ state

A block holds one strip of one head's state, as in `linear_step`, and fetches the vectors of 8 steps together.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide_up, split, unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.portable.linear_step import state_tile
from pallas_kernels.problems.recurrence import LinearRequest, Recurrence
from pallas_kernels.problems.trees import follow

STEPS = 8
"""The steps whose vectors are fetched together. A step is one token and one query head."""


class Staged(NamedTuple):
    q: Ref | None
    k: Ref
    v: Ref


def walk_chains(problem: Recurrence, results: Any, *, longest: int | None = None) -> tuple[Array, Array | None]:
    """Returns the output and the snapshots, if there are any. The pool is `problem.initial`, and is only read.

    With `longest`, longer requests and the rows that no token owns are left to `linear_scan`.
    """
    pool: Any = problem.initial
    tile = state_tile(*pool.shape[2:])
    gaps = int(problem.tokens.is_packed and longest is None)
    grid = problem.tokens.count + 2 * gaps, problem.heads, pl.cdiv(pool.shape[3], tile.columns)

    def body(problem: Recurrence, results: tuple[Ref, Ref | None], staged: Staged) -> None:
        out_ref, snapshots = results
        number, head, strip = unravel(block_index(), grid)
        sequence = problem.sequence(number - gaps, None)
        column = strip * tile.columns

        def write(token: Array, member: Array, out: Array) -> None:
            index = sequence.start + token, head * problem.group + member, tile.column_vector_numbers() + column
            indexed.scatter(out_ref, index, out, tile.column_layout, runs=True)

        def answer(token: Array, member: Array, state: Array, query: Array) -> None:
            if snapshots is not None:
                index = sequence.snapshot, token, head, tile.row_numbers()
                pl.when(member == 0)(lambda: indexed.store_rows(snapshots, index, state, tile, column))
            write(token, member, (state * tile.per_row(query)).sum(axis=0) * problem.scale[0])

        @pl.when((sequence.length > 0) & (sequence.length <= (longest or problem.tokens.rows)))
        def _() -> None:
            _Walk(problem, sequence, head, column, staged).run(problem.initial, sequence.length, None, answer)

        if longest is None:
            filler = plgpu.layout_cast(jnp.full(tile.columns, sequence.filler, F32), tile.column_layout)
            steps = sequence.length * problem.group, sequence.span * problem.group
            pl.loop(*steps)(lambda step: write(*split(step, problem.group), filler))

    return launch("walk_chains", body, problem, results, blocks=math.prod(grid), scratch=_allocate(problem, tile))


def replay(_target: Target, problem: Recurrence, accepted: Array, pool: Array) -> Array:
    """Advances each state by its accepted tokens, or makes it NaN if the request is bad. There is no q."""
    tile = state_tile(*pool.shape[2:])
    grid = problem.tokens.count, problem.heads, pl.cdiv(pool.shape[3], tile.columns)

    def body(inputs: tuple[Recurrence, Ref], pool: Ref, staged: Staged) -> None:
        problem, accepted = inputs
        number, head, strip = unravel(block_index(), grid)
        sequence = problem.sequence(number, pool)
        column = strip * tile.columns
        path = follow(accepted, number, sequence.length, IN_WARP)
        is_bad = sequence.is_bad | path.is_bad
        slot = jnp.where(is_bad, sequence.named_slot, sequence._replace(length=path.length).changed_slot)

        @pl.when(slot >= 0)
        def _() -> None:
            nodes = None if len(accepted.shape) == 1 else (accepted, number)
            state = _Walk(problem, sequence, head, column, staged).run(pool, path.length, nodes, None)
            state *= jnp.where(is_bad, jnp.nan, 1.0)
            indexed.store_rows(pool, (slot, head, tile.row_numbers()), state, tile, column)

    return launch("replay", body, (problem, accepted), pool, blocks=math.prod(grid), scratch=_allocate(problem, tile))


def _vectors(width: int, dim: int) -> Fragment:
    """Returns the tile for the vectors of all steps, which are cut from rows of `dim`."""
    return Fragment.streaming(width, run=min(4, dim & -dim), rows=STEPS)


def _allocate(problem: Recurrence, tile: Fragment) -> Staged:
    k, v = (
        plgpu.SMEM(_staged_shape(width, x), F32) for width, x in ((tile.rows, problem.k), (tile.columns, problem.v))
    )
    return Staged(None if problem.q is None else k, k, v)


def _staged_shape(width: int, source: Ref) -> tuple[int, int]:
    tile = _vectors(width, source.shape[-1])
    return tile.rows, width + -width % tile.columns


class _Walk(NamedTuple):
    problem: Recurrence
    sequence: LinearRequest
    head: Array
    column: Array
    staged: Staged

    def run(self, states: Ref, length: Array, path: tuple[Ref, Array] | None, answer: Any) -> Array:
        """Returns the last state. `answer(token, member, state, query)` follows each step."""
        problem = self.problem
        staged = self.staged
        tile = state_tile(*states.shape[2:])
        members = 1 if answer is None else problem.group
        fade = jnp.exp(-problem.decay_of(self.head))

        def fetch(ref: Ref, source: Ref, first_step: Array, width: int, first_column: Any) -> list[tuple[Ref, Array]]:
            """Returns pieces of `ref`, and what they are to hold."""
            rows = _vectors(width, source.shape[-1])
            token, member = split(rows.row_numbers() + first_step, members)
            own = token
            if path is not None:
                accepted, request = path
                own = indexed.gather(accepted, (request, token), rows.row_layout)
            row = jnp.where(token < length, self.sequence.start + own, -1)
            head = self.head
            index = row, head * members + member if ref is staged.q else head
            return [
                (ref.at[:, pl.ds(column, rows.columns)], indexed.load_rows(source, index, rows, first_column + column))
                for column in range(0, ref.shape[1], rows.columns)
            ]

        def vector(ref: Ref, i: Array, size: int, layout: Any) -> Array:
            return plgpu.load(ref.at[i, pl.ds(0, size)], layout=layout, optimized=False)

        def some_steps(turn: Array, state: Array) -> Array:
            def step(i: Array, state: Array) -> Array:
                token, member = split(turn * STEPS + i, members)
                key = vector(staged.k, i, tile.rows, tile.row_layout)
                value = vector(staged.v, i, tile.columns, tile.column_layout)

                def advanced() -> Array:
                    return state * fade + tile.per_row(key) * tile.per_column(value)

                new = advanced() if members == 1 else lax.cond(member == 0, advanced, lambda: state)
                if answer is not None:
                    answer(token, member, new, vector(staged.q, i, tile.rows, tile.row_layout))
                return new

            pieces = fetch(staged.k, problem.k, turn * STEPS, tile.rows, 0)
            pieces += fetch(staged.v, problem.v, turn * STEPS, tile.columns, self.column)
            pieces += [] if answer is None else fetch(staged.q, problem.q, turn * STEPS, tile.rows, 0)
            for piece, values in pieces:  # each store waits for its load, so all loads come first
                piece[...] = values.astype(F32)
            return lax.fori_loop(0, jnp.minimum(length * members - turn * STEPS, STEPS), step, state)

        state = indexed.load_rows(states, (self.sequence.source, self.head, tile.row_numbers()), tile, self.column)
        return lax.fori_loop(0, divide_up(length * members, STEPS), some_steps, state)
