"""The backward pass of the short convolution. With d_sums[t] = d_out[t] * the activation's slope at token t:

    d_x[t - (width - 1) + i] += kernel[:, i] * d_sums[t]
    d_kernel[:, i]           += x[t - (width - 1) + i] * d_sums[t]

A block owns up to 512 channels, and takes several tasks of 128 tokens in turn. Each thread slides two windows over its
4 channels: the inputs, and the gradients of those that later tokens still add to. A block keeps its share of the
weights' gradients in registers, and a second kernel adds the shares in order, so every run gives the same bits.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, clamp, divide, divide_up, split
from pallas_kernels.core.sizes import if_less
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Ref, like
from pallas_kernels.core.views import dense
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LOG2E
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.portable.conv_channels import Channels, Weights, channel_tile, count_tasks, locate
from pallas_kernels.portable.states import move_states
from pallas_kernels.problems import states
from pallas_kernels.problems.convolution import Convolution, within_reach
from pallas_kernels.problems.state_pool import LinearRequest

_TOKENS = 128
_IN_FLIGHT = 4  # tokens whose loads a thread starts together
_AHEAD = 8  # tokens, by which the L2 cache is asked before that
_RUN = 4  # channels of a thread
_BLOCKS_PER_MULTIPROCESSOR = 6  # two or three are there at once
_MOST_SHARES = 256  # they are added one after another


class _Inputs(NamedTuple):
    problem: Convolution
    d_out: Ref
    d_final: Ref | None  # like `problem.initial`, it has a state for each request


class _Results(NamedTuple):
    d_x: Ref
    d_initial: Ref | None
    shares: Ref  # [blocks along the tokens, taps and then the bias, channels]


def first_windows(target: Target, problem: Convolution, pool: Any) -> Array:
    """Returns each request's state in the pool, in float32."""
    return _move(target, problem, states.initial_from_pool, pool)


def conv_gradients(target: Target, problem: Convolution, d_out: Ref, d_states: Any) -> dict[str, Array | None]:
    """With a pool, `problem.initial` has the `first_windows`, and the gradient "states" is the pool's."""
    final_type = problem.final_type()
    has_states = math.prod(final_type.shape) > 0
    d_final = d_states if problem.pool is None else _move(target, problem, states.final_from_pool, d_states)
    inputs = _Inputs(problem, d_out, d_final) if has_states else _Inputs(replace(problem, initial=None), d_out, None)
    d_x, d_initial, shares = _slide_all(target, inputs)
    if not has_states and problem.initial is not None:
        d_initial = jnp.zeros_like(final_type)
    if problem.pool is not None:
        d_initial = _move(target, problem, states.initial_to_pool, d_initial, d_states)
    d_kernel, d_bias = _sum_shares(problem, shares)
    return {"x": d_x, "kernel": d_kernel, "bias": d_bias, "states": d_initial}


def _move(target: Target, problem: Convolution, choose: Any, source: Any, pool: Any = None) -> Array:
    """Moves windows as `move_states` does the states of linear attention, with their tokens for heads."""
    shape = (problem.tokens.count, *source.shape[1:]) if pool is None else pool.shape
    if not math.prod(source.shape) or not math.prod(shape):
        return jnp.zeros(shape, F32) if pool is None else dense(pool)
    columns = math.gcd(problem.channels, 128)
    source, pool = jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1, columns), dense((source, pool)))
    return move_states(target, states.Move(problem.tokens, problem.pool, choose), source, pool).reshape(shape)


def _slide_all(target: Target, inputs: _Inputs) -> _Results:
    problem = inputs.problem
    tile = channel_tile(math.gcd(problem.channels, _RUN))
    strips = pl.cdiv(problem.channels, tile.rows * tile.columns)
    most = min(max(_BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // strips, 1), _MOST_SHARES)
    size = if_less(problem.tokens.rows, _TOKENS * most, _TOKENS // 4, _TOKENS)
    tasks = count_tasks(problem.tokens, size)
    blocks = pl.cdiv(tasks, pl.cdiv(tasks, most))
    sums = problem.width + (problem.bias is not None)

    def body(inputs: _Inputs, results: _Results, _scratch: None) -> None:
        problem = inputs.problem
        block, strip = split(block_index(), strips)
        channels = Channels(problem, tile, strip * tile.rows * tile.columns)
        weights = channels.weights()

        def take(turn: Array, totals: list[Array]) -> list[Array]:
            request, first, exists = locate(problem.tokens, size, block + turn * blocks)
            sequence = problem.sequence(request)
            entry = choose(problem.tokens.is_gap(request), -1, sequence.entry)
            task = _Task(inputs, results, channels, weights, sequence._replace(source=entry), first, size)
            return lax.cond(exists, task.serve, lambda totals: totals, totals)

        totals = lax.fori_loop(0, divide_up(tasks - block, blocks), take, [tile.full(0.0)] * sums)
        for i, total in enumerate(totals):
            channels.store(results.shares, (block, i), total)

    d_initial = None if problem.initial is None else like(problem.initial)
    results = _Results(like(problem.x), d_initial, jax.ShapeDtypeStruct((blocks, sums, problem.channels), F32))
    return launch("conv_gradients", body, inputs, results, blocks=blocks * strips)


class _Windows(NamedTuple):
    """What a thread holds of the last `width - 1` places, oldest first, and its totals for the weights."""

    inputs: list[Array]
    gradients: list[Array]
    totals: list[Array]
    reach: Array | None  # with segment ids, how many of those places the next token may read


class _Task(NamedTuple):
    """It owns `size` rows from `first` on. A request's first task also owns the places of its initial state."""

    inputs: _Inputs
    results: _Results
    channels: Channels
    weights: Weights
    sequence: LinearRequest
    first: Array
    size: int

    def serve(self, totals: list[Array]) -> list[Array]:
        """Its inputs are in the windows of `width - 1` later tokens too, so it goes on through those."""
        problem = self.inputs.problem
        sequence = self.sequence
        first = self.first
        history = problem.width - 1
        stop = clamp(sequence.length, first, first + self.size + history)
        for token in range(0, _AHEAD, _IN_FLIGHT):
            self._prefetch(first + token, stop)
        places = [first + i - history for i in range(history)]
        inputs = [self.channels.inputs_at(sequence, problem.initial, place, place) for place in places]
        windows = _Windows(inputs, [self.channels.tile.full(0.0)] * history, totals, problem.reach(sequence, first))

        start = first
        if self.results.d_initial is not None:
            start = choose(first > 0, first, jnp.minimum(stop, history))
            windows = lax.fori_loop(first, start, functools.partial(self._some_tokens, 1), windows)
        groups = divide(jnp.minimum(stop, first + self.size) - start, _IN_FLIGHT)

        def group(number: Array, windows: _Windows) -> _Windows:
            self._prefetch(start + number * _IN_FLIGHT + _AHEAD, stop)
            return self._some_tokens(_IN_FLIGHT, start + number * _IN_FLIGHT, windows)

        windows = lax.fori_loop(0, groups, group, windows)
        windows = lax.fori_loop(start + groups * _IN_FLIGHT, stop, functools.partial(self._some_tokens, 1), windows)

        @pl.when(stop == sequence.length)
        def _() -> None:
            gradients = windows.gradients
            if self.inputs.d_final is not None:
                finals = [
                    self.channels.load(self.inputs.d_final, sequence.source, i).astype(F32) for i in range(history)
                ]
                gradients = list(map(jnp.add, gradients, within_reach(finals, windows.reach)))
            for i, gradient in enumerate(gradients):
                self._write(stop - history + i, gradient, may_be_state=True)

        filler = self.channels.tile.full(sequence.filler)

        @pl.loop(jnp.maximum(sequence.length, first), jnp.minimum(sequence.span, first + self.size))
        def _(token: Array) -> None:
            self.channels.store(self.results.d_x, (sequence.start + token,), filler)

        return windows.totals

    def _some_tokens(self, count: int, token: Array, windows: _Windows) -> _Windows:
        row = self.sequence.start + token
        sources = self.inputs.problem.x, self.inputs.d_out
        loaded = [[self.channels.load(source, row + i) for source in sources] for i in range(count)]
        inputs, gradients, totals, reach = windows
        for i, (newest, d_out) in enumerate(loaded):
            reach = self.inputs.problem.reach_of(self.sequence, token + i, reach)
            inputs = [*within_reach(inputs, reach), intrinsics.widened(newest, self.channels.tile)]
            d_sums = self._through_activation(inputs, intrinsics.widened(d_out, self.channels.tile))
            *older, last = self.weights.taps
            added = within_reach([tap * d_sums for tap in older], reach)
            gradients = [own + more for own, more in zip(gradients, added, strict=True)] + [last * d_sums]
            self._write(token + i - len(older), gradients[0], may_be_state=count == 1)
            counted = d_sums if count > 1 else jnp.where(token < self.first + self.size, d_sums, 0.0)
            shares = [counted * own for own in inputs] + [counted]
            totals = [total + share for total, share in zip(totals, shares, strict=False)]
            inputs, gradients = inputs[1:], gradients[1:]
            reach = None if reach is None else reach + 1
        return _Windows(inputs, gradients, totals, reach)

    def _prefetch(self, token: Array, stop: Array) -> None:
        """Asks for a group of tokens. Each thread takes one of those, so together they reach every line."""
        channels = self.channels
        token += divide(channels.numbers(), channels.tile.run) & (_IN_FLIGHT - 1)
        index = choose(token >= stop, -1, self.sequence.start + token), channels.numbers()
        for source in (self.inputs.problem.x, self.inputs.d_out):
            indexed.prefetch(source, index, channels.tile.layout)

    def _through_activation(self, window: list[Array], d_out: Array) -> Array:
        if not self.inputs.problem.silu:
            return d_out
        total = self.weights.applied(window)
        root = lax.rsqrt(1 + jnp.exp2(total * -LOG2E))  # a division would take several times as long
        gate = root * root
        return d_out * gate * (1 + total * (1 - gate))

    def _write(self, place: Array, gradient: Array, *, may_be_state: bool) -> None:
        """Stores the gradient of an input, if the task owns its place."""
        sequence = self.sequence
        is_own = (place >= self.first) & (place < self.first + self.size)
        self.channels.store(self.results.d_x, (jnp.where(is_own, sequence.start + place, -1),), gradient)
        if may_be_state and self.results.d_initial is not None:
            index = choose(self.first > 0, -1, sequence.source), place + self.inputs.problem.width - 1
            self.channels.store(self.results.d_initial, index, gradient)


def _sum_shares(problem: Convolution, shares: Array) -> tuple[Array, Array | None]:
    """A block adds the shares of one tap, or of the bias, for 128 channels."""
    tile = channel_tile(1)
    count, sums, _ = shares.shape
    strips = pl.cdiv(problem.channels, tile.rows * tile.columns)

    def body(shares: Ref, results: tuple[Ref, Ref | None], _scratch: None) -> None:
        d_kernel, d_bias = results
        tap, strip = split(block_index(), strips)
        channels = Channels(problem, tile, strip * tile.rows * tile.columns)

        def add_some(turn: Array, total: Array) -> Array:
            return sum([channels.load(shares, turn * _IN_FLIGHT + i, tap) for i in range(_IN_FLIGHT)], total)

        total = lax.fori_loop(0, pl.cdiv(count, _IN_FLIGHT), add_some, tile.full(0.0))
        indexed.scatter(d_kernel, (channels.numbers(), tap), total, tile.layout)
        if d_bias is not None:
            pl.when(tap == problem.width)(lambda: channels.store(d_bias, (), total))

    results = like(problem.kernel), None if problem.bias is None else like(problem.bias)
    return launch("sum_conv_shares", body, shares, results, blocks=sums * strips)
