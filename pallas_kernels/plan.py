"""Cuts the keys of decoding requests into parts, on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import indexed
from pallas_kernels.aliases import Ref
from pallas_kernels.integers import choose, divide, divide_up
from pallas_kernels.key_stream import KeyTiles
from pallas_kernels.keys import PagedKeys
from pallas_kernels.launch import launch
from pallas_kernels.problem import Attention, Request
from pallas_kernels.registers import Fragment

MIN_TILES = 4
"""The least share of a part, so that starting it and merging it stay a small part of its cost."""

CHUNK = Fragment(128, 128)


class Plan(NamedTuple):
    """Two running sums over the requests, [requests + 1] each."""

    first_part: Ref
    first_row: Ref  # in the buffer of partial results: a row per query token for each own part, then each shared one


@dataclass(frozen=True)
class Splitting:
    """Requests of 1 to `tokens` queries get one part each, and up to `extra` more between them.

    They share those by their lengths, unless each is cut at the multiples of `every` tiles. The keys that all have in
    common are cut apart from that, into up to `shared` parts.
    """

    tokens: int
    keys: int  # in a tile
    extra: int
    every: int | None = None
    shared: int = 0

    def most_parts(self, problem: Attention) -> int:
        return problem.queries.count + self.extra

    def most_rows(self, problem: Attention) -> int:
        rows = min(problem.queries.rows, problem.queries.count * self.tokens)
        if self.every:
            return rows * pl.cdiv(problem.keys.capacity, self.every * self.keys)
        return rows * (1 + self.shared) + self.extra * self.tokens

    def decodes(self, request: Request) -> Array:
        return (request.length > 0) & (request.length <= self.tokens)

    def prefix(self, problem: Attention) -> tuple[KeyTiles, Array]:
        """The whole tiles that the requests share, which may be none, and the number of their parts."""
        assert isinstance(problem.keys, PagedKeys)
        total = divide(problem.keys.shared_entries() * problem.keys.page_size, self.keys)
        return KeyTiles(total - 1, total, self.keys), divide_up(total, jnp.maximum(divide_up(total, self.shared), 1))

    def shares(self, problem: Attention, request: Request) -> Array:
        """Whether all its queries see the whole prefix, so that no mask is needed there."""
        end = request.end_key(0) if request.tree is None else jnp.minimum(request.end_key(0), request.root)
        last = replace(request, tree=None).first_key(request.length - 1)
        return self.decodes(request) & (last <= 0) & (end >= self.prefix(problem)[0].total * self.keys)

    def own(self, problem: Attention, request: Request) -> Request:
        """The request without the keys that are read once for all."""
        if not self.shared:
            return request
        start, end = 0 if request.key_start is None else request.key_start, self.prefix(problem)[0].total * self.keys
        return replace(request, key_start=choose(self.shares(problem, request), end, start))

    def tiles(self, request: Request) -> KeyTiles:
        return KeyTiles.visible(request, 0, request.length, self.keys)


def make_plan(problem: Attention, splitting: Splitting) -> Plan:
    chunks = pl.cdiv(problem.queries.count + 1, CHUNK.rows)

    def body(problem: Attention, plan: Plan, scratch: Ref) -> None:
        problem, zeros = indexed.with_vector_indexing(problem, CHUNK.row_layout), CHUNK.row_vector(0)

        def requests(chunk: Array) -> tuple[Request, Array]:
            """With the tiles of each, or its parts if those are fixed."""
            request = problem.request(CHUNK.row_numbers() + chunk * CHUNK.rows)
            tiles = splitting.tiles(splitting.own(problem, request))
            count = tiles.cuts(splitting.every) if splitting.every else tiles.total
            return request, jnp.where(splitting.decodes(request), count, 0)

        if not splitting.every:
            _, total = _sums(lax.fori_loop(0, chunks, lambda chunk, total: total + requests(chunk)[1], zeros), scratch)
            share = jnp.maximum(divide_up(total, splitting.extra), MIN_TILES)

        def amounts(chunk: Array) -> tuple[Array, Array]:
            request, count = requests(chunk)
            parts = count if splitting.every else divide_up(count, share)
            shared = (
                choose(splitting.shares(problem, request), splitting.prefix(problem)[1], 0) if splitting.shared else 0
            )
            return parts, (parts + shared) * request.length

        write_sums(plan, amounts, scratch)

    return launch_plan("plan", body, problem)


def launch_plan(name: str, body: Callable[[Attention, Plan, Ref], None], problem: Attention) -> Plan:
    result = jax.ShapeDtypeStruct((problem.queries.count + 1,), jnp.int32)
    return launch(name, body, problem, Plan(result, result), blocks=1, scratch=plgpu.SMEM((CHUNK.rows,), jnp.int32))


def write_sums(plan: Plan, amounts: Callable[[Array], tuple[Array, Array]], scratch: Ref) -> None:
    """`amounts` gives the parts and the rows of each request in a chunk, as row vectors of `CHUNK`."""

    def write(chunk: Array, carried: list[Array]) -> list[Array]:
        number, totals = CHUNK.row_numbers() + chunk * CHUNK.rows, []
        for ref, values, earlier in zip(plan, amounts(chunk), carried, strict=True):
            before, total = _sums(values, scratch)
            indexed.scatter(ref, (number,), earlier + before, CHUNK.row_layout)
            totals.append(earlier + total)
        return totals

    lax.fori_loop(0, pl.cdiv(plan.first_part.shape[0], CHUNK.rows), write, [CHUNK.row_vector(0)] * 2)


def _sums(values: Array, scratch: Ref) -> tuple[Array, Array]:
    """For each entry, the sum of those before it, and of all."""
    scratch[...] = values
    tile = CHUNK.per_column(plgpu.load(scratch, layout=CHUNK.column_layout, optimized=False))
    before = CHUNK.column_numbers() < CHUNK.per_row(CHUNK.row_numbers())
    return jnp.where(before, tile, 0).sum(axis=1), tile.sum(axis=1)
