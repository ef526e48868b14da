"""Cuts the keys of decoding requests into parts of about equal size, on the device."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import indexed
from pallas_kernels.aliases import Ref
from pallas_kernels.integers import divide_up
from pallas_kernels.key_stream import KeyTiles
from pallas_kernels.launch import launch
from pallas_kernels.problem import Attention, Request
from pallas_kernels.registers import Fragment

KEYS = 64
"""In a tile of the decode kernel."""

MIN_TILES = 4
"""The least share of a part, so that starting it and merging it stay a small part of its cost."""

_CHUNK = Fragment(128, 128)


class Plan(NamedTuple):
    """Two running sums over the requests, [requests + 1] each."""

    first_part: Ref
    first_row: Ref  # in the buffer of partial results, where each part has a row per query token


@dataclass(frozen=True)
class Splitting:
    """Requests of 1 to `tokens` queries get one part each, and share up to `extra` more by their lengths."""

    tokens: int
    extra: int

    def most_parts(self, problem: Attention) -> int:
        return problem.queries.count + self.extra

    def most_rows(self, problem: Attention) -> int:
        return min(problem.queries.rows, problem.queries.count * self.tokens) + self.extra * self.tokens


def key_tiles(request: Request) -> KeyTiles:
    return KeyTiles.visible(request, 0, request.length, KEYS)


def make_plan(problem: Attention, splitting: Splitting) -> Plan:
    entries = problem.queries.count + 1
    chunks = -(-entries // _CHUNK.rows)

    def body(problem: Attention, plan: Plan, scratch: Ref) -> None:
        problem, zeros = indexed.with_vector_indexing(problem, _CHUNK.row_layout), _CHUNK.row_vector(0)

        def requests(chunk: Array) -> tuple[Array, Array, Array]:
            number = _CHUNK.row_numbers() + chunk * _CHUNK.rows
            request = problem.request(number)
            decodes = (request.length > 0) & (request.length <= splitting.tokens)
            return number, request.length, jnp.where(decodes, key_tiles(request).total, 0)

        def sums(values: Array) -> tuple[Array, Array]:
            """For each entry, the sum of those before it, and of all."""
            scratch[...] = values
            tile = _CHUNK.per_column(plgpu.load(scratch, layout=_CHUNK.column_layout, optimized=False))
            before = _CHUNK.column_numbers() < _CHUNK.per_row(_CHUNK.row_numbers())
            return jnp.where(before, tile, 0).sum(axis=1), tile.sum(axis=1)

        _, total = sums(lax.fori_loop(0, chunks, lambda chunk, total: total + requests(chunk)[2], zeros))
        share = jnp.maximum(divide_up(total, splitting.extra), MIN_TILES)

        def write(chunk: Array, carried: list[Array]) -> list[Array]:
            number, length, count = requests(chunk)
            parts, totals = divide_up(count, share), []
            for ref, values, earlier in zip(plan, (parts, parts * length), carried, strict=True):
                before, total = sums(values)
                indexed.scatter(ref, (number,), earlier + before, _CHUNK.row_layout)
                totals.append(earlier + total)
            return totals

        lax.fori_loop(0, chunks, write, [zeros, zeros])

    result = jax.ShapeDtypeStruct((entries,), jnp.int32)
    return launch("plan", body, problem, Plan(result, result), blocks=1, scratch=plgpu.SMEM((_CHUNK.rows,), jnp.int32))
