"""Says which requests are decodes, and where their keys are cut."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import choose, divide, divide_up
from pallas_kernels.core.sizes import least
from pallas_kernels.device import intrinsics
from pallas_kernels.portable.split_plan import MIN_TILES, Amounts, Planner, Requests, SplitPlan, Workload
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.problems.keys import PagedKeys

_STRETCHES = 1.001, 1.12


class DecodeShare(NamedTuple):
    request: Request
    tiles: KeyTiles
    is_first: Array | bool
    is_partial: Array | bool
    first_row: Array  # among the partial results if it is, and else in the output


@dataclass(frozen=True)
class Splitting:
    """Requests of 1 to `tokens` queries get one part each, and up to `extra` more between them.

    They share those by their lengths, unless each is cut at the multiples of `every` tiles. The keys that all have in
    common are cut apart from that, into up to `shared` parts. A request's partial results are those of its own parts,
    and then those of the shared ones.
    """

    tokens: int
    keys: int  # in a tile
    extra: int
    every: int | None = None
    shared: int = 0
    at_once: int | None = None  # parts that fill the chip. Where requests can be cut into about so many, they are

    @property
    def is_trivial(self) -> bool:
        """Whether every request is a decode in one part, so that nothing is planned or merged."""
        return not (self.extra or self.every)

    def most_parts(self, problem: Attention) -> int:
        return problem.queries.count + self.extra

    def most_rows(self, problem: Attention) -> int:
        rows = least(problem.queries.rows, problem.queries.count * self.tokens)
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
        start = 0 if request.key_start is None else request.key_start
        end = self.prefix(problem)[0].total * self.keys
        return replace(request, key_start=choose(self.shares(problem, request), end, start))

    def tiles(self, request: Request) -> KeyTiles:
        return KeyTiles.visible(request, 0, request.length, self.keys)

    def share(self, problem: Attention, plan: SplitPlan | None, number: Array) -> DecodeShare:
        """Returns the part with that number."""
        request = self.own(
            problem, problem.request(number if plan is None else plan.owner(number, problem.queries.count))
        )
        if plan is None:
            return DecodeShare(request, self.tiles(request), True, False, request.start)
        first = plan.first_part(request.index)
        whole = self.tiles(request)
        part = number - first
        parts = plan.parts[request.index] - first
        tiles = whole.cut(part, self.every) if self.every else whole.part(part, parts)
        is_partial = bool(self.shared) or parts > 1
        row = plan.first_row(request.index) + part * request.length
        return DecodeShare(request, tiles, part == 0, is_partial, jnp.where(is_partial, row, request.start))

    def planner(self, problem: Attention) -> Planner:
        return Planner(self._rule, inline=Requests(problem).chunks == 1)

    def _rule(self, requests: Requests) -> Amounts:
        def count(request: Request) -> Array:
            """Returns a request's tiles, or its parts if those are fixed."""
            tiles = self.tiles(self.own(requests.problem, request))
            return jnp.where(self.decodes(request), tiles.cuts(self.every) if self.every else tiles.total, 0)

        def amounts(request: Request) -> tuple[Array, Array]:
            parts = count(request) if self.every else divide_up(count(request), share)
            if not self.shared:
                return parts, choose(parts == 1, 0, parts * request.length)
            problem = requests.problem
            return parts, (parts + choose(self.shares(problem, request), self.prefix(problem)[1], 0)) * request.length

        if self.at_once is not None:
            share = Workload(requests, count, lambda _: 1).share(self.at_once, _STRETCHES, self.extra)
        elif not self.every:
            total = intrinsics.uniform(requests.sums(lambda request: [count(request)])[0])
            share = jnp.maximum(divide_up(total, self.extra), MIN_TILES)
        return amounts
