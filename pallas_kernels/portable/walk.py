"""Takes a strip of a state through tokens one by one, in registers and in float32.

    state [dim, columns] = rule.step(state, token)
    out [columns]        = scale * q @ state

The vectors of 8 steps are fetched together, into shared memory. A step is one token and one query head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import divide_up, split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.portable.state_strip import StateStrip
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import NORM_EPSILON, Token, fade_of, safe_decay
from pallas_kernels.problems.state_pool import LinearRequest

STEPS = 8

type Answer = Callable[[Array, Array, Array, Array], None]
"""Follows each step, with its token's place on the way, its query head among the group, the state and the output."""


class Staged(NamedTuple):
    """Each holds a float32 vector for each step."""

    q: Ref | None
    k: Ref
    v: Ref
    fade: Ref | None
    strength: Ref | None

    @classmethod
    def allocate(cls, problem: Recurrence, strip: StateStrip) -> "Staged":
        def vectors(width: int, source: Ref) -> Any:
            tile = _rows(width, source.shape[-1])
            return plgpu.SMEM((tile.rows, width + -width % tile.columns), F32)

        keys = vectors(strip.keys, problem.k)
        values = vectors(strip.values, problem.v)
        return cls(
            q=None if problem.q is None else keys,
            k=keys,
            v=values,
            fade=None if problem.rule.form == "head" else keys,
            strength=None if problem.rule.strength is None else values,
        )


def _rows(width: int, dim: int) -> Fragment:
    """Returns the tile for a piece of the vectors of all steps, which are cut from rows of `dim`."""
    return Fragment.streaming(width, run=min(4, dim & -dim), rows=STEPS)


class Walk(NamedTuple):
    """The tokens come in their own order, or in that of `path`: an array of nodes, and the index of a row of it."""

    problem: Recurrence
    sequence: LinearRequest
    head: Array
    strip: StateStrip
    first_value: Array
    staged: Staged
    answer: Answer | None = None
    path: tuple[Ref, tuple[Array, ...]] | None = None

    def advance(self, first: Int, end: Int, state: Array) -> Array:
        """Takes the state through the places from `first` up to `end`."""
        members = self._members
        rule = self.problem.rule
        head_fade = None
        if rule.form == "head":
            head_fade = fade_of(safe_decay(rule.read_decay(indexed.element, None, self.head)))

        def some_steps(turn: Array, state: Array) -> Array:
            first_step = first * members + turn * STEPS
            self._stage(first_step, end)
            count = jnp.minimum(end * members - first_step, STEPS)
            return lax.fori_loop(0, count, lambda i, state: self._step(first_step, i, state, head_fade), state)

        return lax.fori_loop(0, divide_up((end - first) * members, STEPS), some_steps, state)

    @property
    def _members(self) -> int:
        return 1 if self.answer is None else self.problem.group

    def _step(self, first_step: Array, i: Array, state: Array, head_fade: Array | None) -> Array:
        rule = self.problem.rule
        strip = self.strip
        staged = self.staged
        place, member = split(first_step + i, self._members)

        def like_key(ref: Ref) -> Array:
            return plgpu.load(ref.at[i, pl.ds(0, strip.keys)], layout=strip.key_layout, optimized=False)

        def like_value(ref: Ref) -> Array:
            return plgpu.load(ref.at[i, pl.ds(0, strip.values)], layout=strip.value_layout, optimized=False)

        def advanced() -> Array:
            fade = like_key(staged.fade) if head_fade is None else head_fade
            strength = None if staged.strength is None else like_value(staged.strength)
            return rule.step(state, Token(like_key(staged.k), like_value(staged.v), fade, strength), strip)

        new = advanced() if self._members == 1 else lax.cond(member == 0, advanced, lambda: state)
        if self.answer is not None:
            out = strip.sum_over_keys(new * strip.along_keys(like_key(staged.q))) * self.problem.scale[0]
            self.answer(place, member, new, out)
        return new

    def _stage(self, first_step: Array, end: Int) -> None:
        """Each store waits for its load, so all loads come first."""
        problem = self.problem
        rule = problem.rule
        staged = self.staged
        keys = _rows(self.strip.keys, problem.k.shape[-1])
        values = _rows(self.strip.values, problem.v.shape[-1])
        key_row, member = self._tokens(keys, first_step, end)
        value_row, _ = self._tokens(values, first_step, end)
        key_columns = range(0, staged.k.shape[1], keys.columns)
        value_columns = range(0, staged.v.shape[1], values.columns)

        def like_keys(source: Ref, head: Int) -> list[Array]:
            return [indexed.load_rows(source, (key_row, head), keys, column) for column in key_columns]

        def decays(column: int) -> Array:
            if rule.form == "token":
                return keys.per_row(indexed.gather(rule.decay, (key_row, self.head), keys.row_layout))
            index = keys.per_row(key_row), self.head, keys.column_numbers() + column
            return indexed.gather(rule.decay, index, keys.layout, runs=rule.decay.shape[-1] % keys.run == 0)

        k = like_keys(problem.k, problem.key_head(self.head))
        v = [indexed.load_rows(problem.v, (value_row, self.head), values, self.first_value + x) for x in value_columns]
        q = [] if self.answer is None else like_keys(problem.q, problem.query_head(self.head, member))
        decay = [] if staged.fade is None else list(map(decays, key_columns))
        if rule.strength is not None:
            strength = indexed.gather(rule.strength, (value_row, self.head), values.row_layout)
            _store(staged.strength, [values.per_row(rule.safe_strength(strength))] * len(value_columns))
        _store(staged.k, _normalized(k, keys) if problem.normalize else k)
        _store(staged.v, v)
        _store(staged.q, _normalized(q, keys) if problem.normalize and q else q)
        _store(staged.fade, [fade_of(safe_decay(piece)) for piece in decay])

    def _tokens(self, tile: Fragment, first_step: Array, end: Int) -> tuple[Array, Array]:
        """Returns, along a tile's rows, each step's row of the inputs or -1, and its query head among the group."""
        place, member = split(tile.row_numbers() + first_step, self._members)
        token = place
        if self.path is not None:
            nodes, index = self.path
            token = indexed.gather(nodes, (*index, place), tile.row_layout)
        is_live = (place < end) & (token >= 0) & (token < self.sequence.length)
        return jnp.where(is_live, self.sequence.start + token, -1), member


def _normalized(pieces: list[Array], tile: Fragment) -> list[Array]:
    wide = [piece.astype(F32) for piece in pieces]
    factors = lax.rsqrt(sum((piece * piece).sum(axis=1) for piece in wide) + NORM_EPSILON)
    return [piece * tile.per_row(factors) for piece in wide]


def _store(ref: Ref, pieces: list[Array]) -> None:
    for i, piece in enumerate(pieces):
        ref[:, pl.ds(i * piece.shape[1], piece.shape[1])] = piece.astype(F32)
