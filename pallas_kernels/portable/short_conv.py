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
from pallas_kernels.core.types import F32, Ref, like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import LOG2E
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.portable.conv_channels import Channels, Weights, channel_tile, count_tasks, locate
from pallas_kernels.portable.trees import Branches, branches_of
from pallas_kernels.problems.convolution import Convolution, Ending, within_reach
from pallas_kernels.problems.state_pool import LinearRequest
from pallas_kernels.problems.trees import MAX_NODES

_TOKENS = 64
_IN_FLIGHT = 4  # tokens whose loads a thread starts together


def short_conv(_target: Target, problem: Convolution, pool: Any) -> tuple[Array, Array]:
    tokens = problem.tokens
    states = problem.final_type() if pool is None else pool
    has_states = math.prod(states.shape) > 0
    size = _TOKENS if problem.tree is None else MAX_NODES  # any node may read the state
    tile = channel_tile(math.gcd(problem.channels, 16 // problem.x.dtype.itemsize))
    strips = pl.cdiv(problem.channels, tile.rows * tile.columns)

    def body(inputs: tuple[Convolution, Branches | None], results: tuple[Ref, Ref | None], _scratch: None) -> None:
        problem, branches = inputs
        out_ref, states = results
        task, strip = split(block_index(), strips)
        request, first, exists = locate(problem.tokens, size, task)

        @pl.when(exists)
        def _() -> None:
            sequence = problem.sequence(request)
            ending = problem.ending(sequence, IN_WARP)
            earlier = None if not has_states else problem.initial if problem.pool is None else states
            channels = Channels(problem, tile, strip * tile.rows * tile.columns)
            block = _Block(problem, sequence, earlier, channels, out_ref)
            end = jnp.where(ending.is_bad, first, clamp(sequence.length, first, first + size))
            pl.when(end > first)(lambda: block.slide(first, end) if branches is None else block.climb(branches, end))
            filler = tile.full(jnp.where(ending.is_bad, jnp.nan, 0.0))
            pl.loop(end, jnp.minimum(sequence.span, first + size))(lambda token: block.write(token, filler))
            if states is not None:
                pl.when((first == 0) & ~problem.tokens.is_gap(request))(lambda: block.store_states(states, ending))

    tasks = count_tasks(tokens, size)
    branches = None if problem.tree is None else branches_of(problem.tree, tokens)
    inputs = problem if has_states else replace(problem, initial=None), branches
    out, made = launch(
        "short_conv", body, inputs, (like(problem.x), states if has_states else None), blocks=tasks * strips
    )
    return out, made if has_states else jnp.zeros(states.shape, states.dtype)


class _Block(NamedTuple):
    problem: Convolution
    sequence: LinearRequest
    earlier: Ref | None  # the states that `sequence.source` indexes
    channels: Channels
    out_ref: Ref

    def slide(self, first: Array, end: Array) -> None:
        """Writes the output of a chain's tokens."""
        problem = self.problem
        history = problem.width - 1
        window = [self._at(first + i - history, first + i - history) for i in range(history)]
        window = within_reach(window, problem.reach(self.sequence, first))
        weights = self.channels.weights()

        def some_tokens(count: int, start: Array, turn: Array, window: list[Array]) -> list[Array]:
            token = start + turn * count
            loaded = [self.channels.load(problem.x, self.sequence.start + token + i) for i in range(count)]
            has_ids = problem.segment_ids is not None
            begins = [problem.begins_segment(self.sequence, token + i) for i in range(count * has_ids)]
            for i, newest in enumerate(loaded):
                if begins:
                    window = [jnp.where(begins[i], 0.0, older) for older in window]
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
        weights = self.channels.weights()

        @pl.loop(0, end)
        def _(node: Array) -> None:
            depth = branches.depths[request, node]
            places = [depth + i - history for i in range(history)]
            window = [self._at(place, indexed.element(branches.nodes, (request, node, place))) for place in places]
            self.write(node, self._output(weights, [*window, self._at(node, node)]))

    def write(self, token: Array, out: Array) -> None:
        self.channels.store(self.out_ref, (self.sequence.start + token,), out)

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
                window = [self._at(place, token_at(place)) for place in places]
                for i, inputs in enumerate(within_reach(window, problem.reach(sequence, tokens))):
                    self.channels.store(states, (slot, i), jnp.where(ending.is_bad, jnp.nan, inputs))

        if problem.pool is not None and (checkpoints := problem.pool.checkpoints) is not None:
            count = choose(sequence.slot < 0, 0, checkpoints.count)
            pl.loop(0, count)(lambda number: store(*checkpoints.entry(sequence.entry, number)))
        store(ending.tokens, ending.slot)

    def _at(self, place: Array, token: Array) -> Array:
        return self.channels.inputs_at(self.sequence, self.earlier, place, token)

    def _output(self, weights: Weights, window: list[Array]) -> Array:
        total = weights.applied(window)
        if not self.problem.silu:
            return total
        root = lax.rsqrt(1 + jnp.exp2(total * -LOG2E))  # a division would take several times as long
        return total * root * root
