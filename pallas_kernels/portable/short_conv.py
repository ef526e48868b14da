"""The short causal convolution before a recurrent layer, which mixes no channels:

    out[t, c] = activation(bias[c] + sum over i of kernel[c, i] * x[t - (width - 1) + i, c])

A block owns up to 1,024 channels of 64 tokens of one request. Each thread slides a window over 8 channels of its own,
so every input is loaded once. Only a request's first block reads its state, and its threads then write the new one.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, clamp, divide, split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.core.views import Strided
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, LOG2E, WARPS, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.portable.trees import Branches, branches_of
from pallas_kernels.problems.convolution import Convolution, Ending
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import GAPS, Segments
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.problems.trees import MAX_NODES

_TOKENS = 64
_IN_FLIGHT = 4  # tokens whose loads a thread starts together


def short_conv(_target: Target, problem: Convolution, pool: Any) -> tuple[Array, Array]:
    tokens = problem.tokens
    states = problem.final_type() if pool is None else pool
    has_states = math.prod(states.shape) > 0
    size = _TOKENS if problem.tree is None else MAX_NODES  # any node may read the state
    tile = _channel_tile(math.gcd(problem.channels, 16 // problem.x.dtype.itemsize))
    strips = pl.cdiv(problem.channels, tile.rows * tile.columns)

    def body(inputs: tuple[Convolution, Branches | None], results: tuple[Ref, Ref | None], _scratch: None) -> None:
        problem, branches = inputs
        out_ref, states = results
        task, strip = split(block_index(), strips)
        request, first, exists = _locate(problem.tokens, size, task)

        @pl.when(exists)
        def _() -> None:
            sequence = problem.sequence(request)
            ending = problem.ending(sequence, IN_WARP)
            earlier = None if not has_states else problem.initial if problem.pool is None else states
            block = _Block(problem, sequence, earlier, tile, strip * tile.rows * tile.columns, out_ref)
            end = jnp.where(ending.is_bad, first, clamp(sequence.length, first, first + size))
            pl.when(end > first)(lambda: block.slide(first, end) if branches is None else block.climb(branches, end))
            filler = tile.full(jnp.where(ending.is_bad, jnp.nan, 0.0))
            pl.loop(end, jnp.minimum(sequence.span, first + size))(lambda token: block.write(token, filler))
            if states is not None:
                pl.when((first == 0) & ~problem.tokens.is_gap(request))(lambda: block.store_states(states, ending))

    tasks = tokens.count * pl.cdiv(tokens.longest, size)
    if tokens.is_packed:
        tasks = tokens.count + GAPS + TileSchedule(tokens, size, skip=size).tasks
    branches = None if problem.tree is None else branches_of(problem.tree, tokens)
    inputs = problem if has_states else replace(problem, initial=None), branches
    out, made = launch(
        "short_conv", body, inputs, (like(problem.x), states if has_states else None), blocks=tasks * strips
    )
    return out, made if has_states else jnp.zeros(states.shape, states.dtype)


def _channel_tile(run: int) -> Fragment:
    """Returns a tile whose rows are the warps, and whose threads each hold one run of channels."""
    return Fragment.streaming(LANES * run, run=run, max_columns=LANES * run, rows=WARPS)


def _locate(tokens: Segments, size: int, task: Array) -> tuple[Array, Array, Array]:
    """Returns a task's request, its first token, and whether it exists. Even an empty request has a first task."""
    if not tokens.is_packed:
        request, turn = split(task, pl.cdiv(tokens.longest, size))
        return request, turn * size, task >= 0

    def later() -> tuple[Array, Array, Array]:
        work = TileSchedule(tokens, size, skip=size, ascending=True).locate(task - tokens.count - GAPS)
        return work.request, work.first_token, work.exists & (work.first_token > 0)

    return lax.cond(task < tokens.count + GAPS, lambda: (task - 1, task * 0, task >= 0), later)


class _Weights(NamedTuple):
    taps: list[Array]
    bias: Array | None


class _Block(NamedTuple):
    problem: Convolution
    sequence: LinearRequest
    earlier: Ref | None  # the states that `sequence.source` indexes
    tile: Fragment
    first_channel: Array
    out_ref: Ref

    def slide(self, first: Array, end: Array) -> None:
        """Writes the output of a chain's tokens."""
        history = self.problem.width - 1
        window = [self._at(first + i - history, first + i - history) for i in range(history)]
        weights = self._weights()

        def some_tokens(count: int, start: Array, turn: Array, window: list[Array]) -> list[Array]:
            token = start + turn * count
            loaded = [self._load(self.problem.x, self.sequence.start + token + i) for i in range(count)]
            for i, newest in enumerate(loaded):
                window = [*window, newest.astype(F32)]
                self.write(token + i, self._output(weights, window))
                window = window[1:]
            return window

        groups = divide(end - first, _IN_FLIGHT)
        rest = first + groups * _IN_FLIGHT
        window = lax.fori_loop(0, groups, functools.partial(some_tokens, _IN_FLIGHT, first), window)
        lax.fori_loop(0, end - rest, functools.partial(some_tokens, 1, rest), window)

    def climb(self, branches: Branches, end: Array) -> None:
        """Writes the output of a tree's nodes, each of which has its ancestors in its window."""
        request = self.sequence.entry
        history = self.problem.width - 1
        weights = self._weights()

        @pl.loop(0, end)
        def _(node: Array) -> None:
            depth = branches.depths[request, node]
            places = [depth + i - history for i in range(history)]
            window = [self._at(place, indexed.element(branches.nodes, (request, node, place))) for place in places]
            self.write(node, self._output(weights, [*window, self._at(node, node)]))

    def write(self, token: Array, out: Array) -> None:
        self._store(self.out_ref, (self.sequence.start + token,), out)

    def store_states(self, states: Ref, ending: Ending) -> None:
        """The request's own slot comes last, since the checkpoints may read it."""
        problem = self.problem
        sequence = self.sequence
        history = problem.width - 1

        def token_at(place: Array) -> Array:
            is_path = problem.accepted is not None and not problem.counts_accepted
            return indexed.element(problem.accepted, (sequence.entry, place)) if is_path else place

        def store(tokens: Array, slot: Array) -> None:
            @pl.when(slot >= 0)
            def _() -> None:
                places = [tokens + i - history for i in range(history)]
                for i, inputs in enumerate([self._at(place, token_at(place)) for place in places]):
                    self._store(states, (slot, i), jnp.where(ending.is_bad, jnp.nan, inputs))

        if problem.pool is not None and (checkpoints := problem.pool.checkpoints) is not None:
            count = choose(sequence.slot < 0, 0, checkpoints.count)
            pl.loop(0, count)(lambda number: store(*checkpoints.entry(sequence.entry, number)))
        store(ending.tokens, ending.slot)

    def _at(self, place: Array, token: Array) -> Array:
        """Returns the input at a place on a request's way: that of the token there, or before 0 one from its state."""
        sequence = self.sequence
        is_own = (place >= 0) & (token >= 0) & (token < sequence.length)
        own = self._load(self.problem.x, jnp.where(is_own, sequence.start + token, -1)).astype(F32)
        if self.earlier is None:
            return own
        stored = self._load(self.earlier, sequence.source, place + self.problem.width - 1)
        return jnp.where(place >= 0, own, stored.astype(F32))

    def _output(self, weights: _Weights, window: list[Array]) -> Array:
        total = weights.bias
        for tap, inputs in zip(weights.taps, window, strict=True):
            total = tap * inputs if total is None else total + tap * inputs
        assert total is not None
        if not self.problem.silu:
            return total
        root = lax.rsqrt(1 + jnp.exp2(total * -LOG2E))  # a division would take several times as long
        return total * root * root

    def _weights(self) -> _Weights:
        """A thread's weights lie side by side, so at the usual widths it loads them as one run."""
        problem = self.problem
        width = problem.width
        bias = None if problem.bias is None else self._load(problem.bias).astype(F32)
        if isinstance(problem.kernel, Strided) or width not in (2, 4):
            taps = [indexed.gather(problem.kernel, (self._channels(), i), self.tile.layout) for i in range(width)]
            return _Weights([tap.astype(F32) for tap in taps], bias)
        tile = _channel_tile(self.tile.run * width)
        channel, tap = split(tile.per_row(tile.row_numbers() * tile.columns) + tile.column_numbers(), width)
        taps = [indexed.gather(problem.kernel, (channel + self.first_channel, tap), tile.layout, runs=True).astype(F32)]
        while len(taps) < width:
            evens, odds = zip(*(intrinsics.deinterleave(mixed, tile) for mixed in taps), strict=True)
            taps = [*evens, *odds]
            tile = tile.halved()
        return _Weights(taps, bias)

    def _channels(self) -> Array:
        tile = self.tile
        return tile.per_row(tile.row_numbers() * tile.columns + self.first_channel) + tile.column_numbers()

    def _load(self, source: Ref, *index: Int) -> Array:
        return indexed.gather(source, (*index, self._channels()), self.tile.layout, runs=True)

    def _store(self, destination: Ref, index: tuple[Int, ...], values: Array) -> None:
        indexed.scatter(destination, (*index, self._channels()), values, self.tile.layout, runs=True)
