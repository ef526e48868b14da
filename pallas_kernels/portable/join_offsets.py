"""Joins the offsets of many packed calls under `vmap` into those of one call.

    offsets[call * requests + i] = call * rows + the start of the call's request i - 1, where -1 is its first gap

A block takes one call, in vectors of 128 requests.
"""

import functools
import math

import jax
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import shaped_like
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.problems.mapped_offsets import Joined, MappedOffsets, start_and_length
from pallas_kernels.problems.segments import GAPS, Segments

_REQUESTS = Fragment.streaming(128, run=4)


def join_offsets(_target: Target, batches: list[MappedOffsets]) -> list[Joined]:
    """The batches, such as the queries and the keys, have the same numbers of calls and of requests."""
    *leading, calls, _ = batches[0].offsets.shape
    outer = math.prod(leading)
    grid = len(batches), outer, calls

    def body(batches: list[MappedOffsets], results: list[Joined], _scratch: None) -> None:
        batch, *place = unravel(block_index(), grid)
        for i in range(len(batches)):
            pl.when(batch == i)(functools.partial(_join_one, batches[i], results[i], *place))

    flat = jax.tree.map(lambda x: x.reshape(outer, *x.shape[-2:]), batches)
    made = launch("join_offsets", body, flat, [batch.result_types() for batch in flat], blocks=math.prod(grid))
    return shaped_like(made, [batch.result_types() for batch in batches])


def _join_one(mapped: MappedOffsets, joined: Joined, outer: Array, call: Array) -> None:
    layout = _REQUESTS.column_layout
    requests = mapped.count + GAPS
    offsets, lengths = (None if ref is None else ref.at[outer, call] for ref in (mapped.offsets, mapped.lengths))
    tokens = Segments(offsets, lengths, mapped.count, mapped.rows).surveyed(IN_WARP)

    @pl.loop(0, requests + 1, step=_REQUESTS.columns)
    def _(first: Array) -> None:
        own = _REQUESTS.column_vector_numbers() + first
        start, length = start_and_length(indexed.with_vector_indexing(tokens, layout), own - 1)
        place = call * requests + own
        # The end of each call is the start of the next, so both write the same there.
        indexed.scatter(joined.offsets, (outer, choose(own > requests, -1, place)), call * mapped.rows + start, layout)
        indexed.scatter(joined.lengths, (outer, choose(own >= requests, -1, place)), length, layout)
