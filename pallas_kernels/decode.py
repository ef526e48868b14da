"""Flash attention for a few queries on many keys.

A block takes one part of one request's keys, for one KV head. All query heads of that head share its 64
rows, so each key is read once. Memory is the limit, so one warpgroup both fetches and computes, and two
blocks share a multiprocessor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import indexed, tiles
from pallas_kernels.aliases import Ref
from pallas_kernels.integers import search, split
from pallas_kernels.key_stream import KeyStream, allocate_rings
from pallas_kernels.launch import block_index, launch
from pallas_kernels.plan import KEYS, MIN_TILES, Plan, Splitting, key_tiles
from pallas_kernels.primitive import Target
from pallas_kernels.problem import Attention
from pallas_kernels.registers import F32, Fragment
from pallas_kernels.ring import Ring
from pallas_kernels.softmax import ROW_LAYOUT, QueryRows, Running
from pallas_kernels.tiles import PANEL, ROWS, Tiles, tile_bytes

_MAX_TOKENS = 8
_BLOCKS_PER_MULTIPROCESSOR = 2


class Shared(NamedTuple):
    queries: Tiles
    k: Ring
    v: Ring


def choose_splitting(problem: Attention, target: Target) -> Splitting:
    """One request's parts are equal, and fill the chip once. Uneven ones are cut finer, so that none ends late."""
    tokens = max(1, min(problem.queries.longest, _MAX_TOKENS, ROWS // problem.group))
    waves = 1 if problem.queries.count == 1 else 2
    filling = waves * _BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors // _blocks_per_part(problem)
    possible = problem.queries.count * pl.cdiv(problem.keys.capacity, MIN_TILES * KEYS)
    return Splitting(tokens, max(1, min(filling, possible)))


def _blocks_per_part(problem: Attention) -> int:
    return problem.keys.heads * pl.cdiv(problem.group, ROWS)


def _stages(problem: Attention) -> int:
    key_dim = problem.q.shape[-1]
    room = tiles.SHARED_BYTES // _BLOCKS_PER_MULTIPROCESSOR - tile_bytes(ROWS, key_dim)
    return min(4, max(2, room // (tile_bytes(KEYS, key_dim) + tile_bytes(KEYS, problem.value_dim))))


def decode(problem: Attention, splitting: Splitting, plan: Plan) -> tuple[Array, Array]:
    """Returns each part's float32 output and LSE, at the rows that the plan gives."""
    count, group = problem.queries.count, problem.group

    def body(inputs: tuple[Attention, Plan], partials: tuple[Ref, Ref], shared: Shared) -> None:
        problem, plan = inputs
        number, place = split(block_index(), _blocks_per_part(problem))
        kv_head, overflow = split(place, pl.cdiv(group, ROWS))

        @pl.when(number < plan.first_part[count])
        def _() -> None:
            request = problem.request(search(lambda i: plan.first_part[i], count, number))
            first_part = plan.first_part[request.index]
            part, parts = number - first_part, plan.first_part[request.index + 1] - first_part
            stream = KeyStream(shared.k, shared.v, request, key_tiles(request).part(part, parts))

            rows = QueryRows(problem.scores, request, 0, kv_head * group + overflow * ROWS, splitting.tokens)
            token, head = rows.token_and_head()
            live = (token < request.length) & (head < (kv_head + 1) * group)
            query = jnp.where(live, request.start + token, -1), head
            running, out = _attend(problem, rows, query, kv_head, stream, shared.queries)
            out, lse, _ = rows.finish(running, out, takes_sinks=part == 0)
            index = jnp.where(live, plan.first_row[request.index] + part * request.length + token, -1), head
            indexed.store_rows(partials[0], index, out, Fragment(*out.shape))
            indexed.scatter(partials[1], index, lse, ROW_LAYOUT)

    shape = splitting.most_rows(problem), problem.heads
    queries = Tiles.allocate(1, ROWS, problem.q.shape[-1], problem.q.dtype)
    return launch(
        "decode",
        body,
        (problem, plan),
        (jax.ShapeDtypeStruct((*shape, problem.value_dim), F32), jax.ShapeDtypeStruct(shape, F32)),
        blocks=splitting.most_parts(problem) * _blocks_per_part(problem),
        scratch=Shared(queries, *allocate_rings(problem.keys, KEYS, _stages(problem))),
        manual_barriers=True,
    )


def _attend(
    problem: Attention, rows: QueryRows, query: Any, kv_head: Array, stream: KeyStream, queries: Tiles
) -> tuple[Running, Array]:
    output, slopes = Fragment(ROWS, stream.v.tiles.panels * PANEL), rows.slopes()
    stages, steps = stream.k.stages, stream.tiles.total

    def advance(i: Array, carry: tuple[Running, Array]) -> tuple[Running, Array]:
        (running, out), ahead = carry, stream.loads(problem.keys, kv_head, jnp.minimum(i + stages, steps - 1))
        products = tiles.row_products(queries, 0, stream.k.tiles, stream.keys(i))
        running, weights, rescale = rows.absorb(running, products, stream.tiles.first_key(i), slopes)
        out *= output.per_row(rescale)
        out = tiles.add_weighted_rows(out, weights.astype(queries.dtype), stream.v.tiles, stream.values(i))
        plgpu.commit_smem()  # every warp has finished with the slots before they are refilled
        pl.when(i + stages < steps)(lambda: stream.fill(i + stages, ahead))
        return running, out

    pl.loop(0, jnp.minimum(stages, steps))(lambda i: stream.fill(i, stream.loads(problem.keys, kv_head, i)))
    queries.write(0, indexed.load_rows(problem.q, query, Fragment(ROWS, queries.panels * PANEL)))
    plgpu.commit_smem()  # the tensor cores see the queries
    return lax.fori_loop(0, steps, advance, (Running.empty(), output.full(0.0)))
