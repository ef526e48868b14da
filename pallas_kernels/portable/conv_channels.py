"""What the convolution's kernels share: a block's run of channels, and which tokens it takes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.core.views import Strided
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import LANES, WARPS, Fragment
from pallas_kernels.problems.convolution import Convolution
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import GAPS, Segments
from pallas_kernels.problems.state_pool import LinearRequest


def channel_tile(run: int) -> Fragment:
    """Returns a tile whose rows are the warps, and whose threads each hold one run of channels."""
    return Fragment.streaming(LANES * run, run=run, max_columns=LANES * run, rows=WARPS)


def count_tasks(tokens: Segments, size: int) -> int:
    """A task has up to `size` rows of one request or gap. Even an empty request has a first task."""
    if tokens.is_packed:
        return tokens.count + GAPS + TileSchedule(tokens, size, skip=size).tasks
    return tokens.count * pl.cdiv(tokens.longest, size)


def locate(tokens: Segments, size: int, task: Array) -> tuple[Array, Array, Array]:
    """Returns a task's request, its first token, and whether it exists."""
    if not tokens.is_packed:
        request, turn = split(task, pl.cdiv(tokens.longest, size))
        return request, turn * size, task >= 0

    def later() -> tuple[Array, Array, Array]:
        work = TileSchedule(tokens, size, skip=size, ascending=True).locate(task - tokens.count - GAPS)
        return work.request, work.first_token, work.exists & (work.first_token > 0)

    return lax.cond(task < tokens.count + GAPS, lambda: (task - 1, task * 0, task >= 0), later)


class Weights(NamedTuple):
    taps: list[Array]
    bias: Array | None

    def applied(self, window: list[Array]) -> Array:
        """Returns the sum before the activation."""
        total = self.bias
        for tap, inputs in zip(self.taps, window, strict=True):
            total = tap * inputs if total is None else total + tap * inputs
        assert total is not None
        return total


class Channels(NamedTuple):
    problem: Convolution
    tile: Fragment
    first: Array

    def numbers(self) -> Array:
        tile = self.tile
        return tile.per_row(tile.row_numbers() * tile.columns + self.first) + tile.column_numbers()

    def load(self, source: Ref, *index: Int) -> Array:
        return indexed.gather(source, (*index, self.numbers()), self.tile.layout, runs=True)

    def store(self, destination: Ref, index: tuple[Int, ...], values: Array) -> None:
        indexed.scatter(destination, (*index, self.numbers()), values, self.tile.layout, runs=True)

    def inputs_at(self, sequence: LinearRequest, earlier: Ref | None, place: Array, token: Array) -> Array:
        """Returns the input at a place on a request's way: that of the token there, or before 0 one from its state.

        `earlier` has the states that `sequence.source` indexes.
        """
        is_own = (place >= 0) & (token >= 0) & (token < sequence.length)
        own = self.load(self.problem.x, jnp.where(is_own, sequence.start + token, -1)).astype(F32)
        if earlier is None:
            return own
        stored = self.load(earlier, sequence.source, place + self.problem.width - 1)
        return jnp.where(place >= 0, own, stored.astype(F32))

    def weights(self) -> Weights:
        """A thread's weights lie side by side, so at the usual widths it loads them as one run."""
        problem = self.problem
        width = problem.width
        bias = None if problem.bias is None else self.load(problem.bias).astype(F32)
        if isinstance(problem.kernel, Strided) or width not in (2, 4):
            taps = [indexed.gather(problem.kernel, (self.numbers(), i), self.tile.layout) for i in range(width)]
            return Weights([tap.astype(F32) for tap in taps], bias)
        tile = channel_tile(self.tile.run * width)
        channel, tap = split(tile.per_row(tile.row_numbers() * tile.columns) + tile.column_numbers(), width)
        taps = [indexed.gather(problem.kernel, (channel + self.first, tap), tile.layout, runs=True).astype(F32)]
        while len(taps) < width:
            evens, odds = zip(*(intrinsics.deinterleave(mixed, tile) for mixed in taps), strict=True)
            taps = [*evens, *odds]
            tile = tile.halved()
        return Weights(taps, bias)
