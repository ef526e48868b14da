"""Absorbed multi-head latent attention (MLA; DeepSeek-V2, 2024), which reads each tile once, as keys and as values.

    products [64, 32]    = q_latent [64, latent dim] @ latent.T + q_rope [64, rope dim] @ k_rope.T
    out [64, latent dim] = softmax(scale * products) @ latent [64, latent dim]

The 64 rows are the heads of one token after another's, and a tile has 32 keys. Each of two warpgroups keeps one half of
the latent columns in its registers, of both the queries and the output. They exchange their shares of the products,
and each then takes the whole softmax. So the tiles fit in the shared memory of the smallest card. Beside a wide fp8
cache, one panel of each warpgroup's queries stays in shared memory, which leaves registers for dequantising.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import PANEL, ROWS, Fragment
from pallas_kernels.device.launch import warpgroup_index
from pallas_kernels.device.online_softmax import ROW_LAYOUT, Running
from pallas_kernels.mma.products import Matrix, add_products, products
from pallas_kernels.portable.list_chosen import with_listed_keys
from pallas_kernels.portable.split_keys import SplitBlock, launch_split
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.key_tiles import KeyTiles
from pallas_kernels.tiled.latent.job import LatentJob, product_type
from pallas_kernels.tiled.latent.splitting import LatentSplitting
from pallas_kernels.tiled.memory import copies
from pallas_kernels.tiled.memory.key_copy import KeyCopy
from pallas_kernels.tiled.memory.quantised_tiles import QuantisedTiles
from pallas_kernels.tiled.memory.shares import summed
from pallas_kernels.tiled.memory.tiles import Tiles, most_room, tile_bytes

_WARPGROUPS = 2
_KEYS = 32
_OWN_KEYS = _KEYS // _WARPGROUPS  # that a warpgroup fetches
_WIDE = 7 * PANEL  # latent columns, from which on each warpgroup has four panels
_PAIRS = Fragment(ROWS, _KEYS)


class Shared(NamedTuple):
    keys: Tiles  # one for each stage
    quantised: QuantisedTiles | None  # each warpgroup's keys as they are stored, with a single stage of `keys`
    q_rope: Tiles | None
    q_last: Tiles | None  # each warpgroup's last panel of queries, if that is not in registers
    shares: Ref  # for `summed`
    joined: Ref  # for `copies.join_block`


def latent_attention(target: Target, problem: Attention) -> Results:
    problem = with_listed_keys(problem)
    splitting = LatentSplitting.choose(problem, target.multiprocessors)
    stages = _stages(problem)

    def body(block: SplitBlock) -> None:
        def serve(number: Array, step: Int) -> Array:
            task = splitting.task(block.problem, block.plan, number)
            _Job(block.problem, task, block.results, block.partials, block.shared, stages, warpgroup_index()).run()
            return number * 0 + step

        block.each_task(serve)

    keys = problem.keys
    width, latent_dim = keys.dims
    dtype = product_type(problem)
    shared = Shared(
        Tiles.allocate(stages, _KEYS, max(width, latent_dim + latent_dim % (_WARPGROUPS * PANEL)), dtype),
        QuantisedTiles.in_panels(_WARPGROUPS, _OWN_KEYS, keys.k, 2 * PANEL) if keys.is_quantised else None,
        Tiles.allocate(1, ROWS, width - latent_dim, dtype) if width > latent_dim else None,
        Tiles.allocate(_WARPGROUPS, ROWS, PANEL, dtype) if _stores_last_queries(problem) else None,
        plgpu.SMEM((_WARPGROUPS, ROWS, _KEYS), F32),
        plgpu.Barrier(num_arrivals=_WARPGROUPS),
    )
    cuts = splitting.cuts(problem)
    types = problem.result_types()
    made = launch_split("latent_attention_mma", body, problem, cuts, types, scratch=shared, warpgroups=_WARPGROUPS)
    return splitting.merge(problem, made)


def _room_for_keys(problem: Attention) -> int:
    width, latent_dim = problem.keys.dims
    return most_room() - tile_bytes(ROWS, width - latent_dim) - _WARPGROUPS * tile_bytes(ROWS, _KEYS, 4)


def _stages(problem: Attention) -> int:
    keys = problem.keys
    return 1 if keys.is_quantised else min(2, _room_for_keys(problem) // tile_bytes(_KEYS, keys.dims[0]))


def _stores_last_queries(problem: Attention) -> bool:
    """Dequantising takes registers, and at the widest latents there are none to spare."""
    width, latent_dim = problem.keys.dims
    left = _room_for_keys(problem) - tile_bytes(_KEYS, width) - tile_bytes(_KEYS, width, 1)
    return problem.keys.is_quantised and latent_dim >= _WIDE and left >= _WARPGROUPS * tile_bytes(ROWS, PANEL)


@dataclass(frozen=True)
class _Job(LatentJob):
    shared: Shared
    stages: int
    me: Array

    def run(self) -> None:
        """If the number of panels is odd, the second warpgroup takes one more, with queries of zero."""
        shared = self.shared
        me = self.me
        tiles = self._tiles
        self._fetch(0)
        half = pl.cdiv(self.problem.value_dim // PANEL, _WARPGROUPS)
        panels, q_rope, rows = self.queries(shared.keys.dtype, [(me * half + i) * PANEL for i in range(half)])
        if shared.q_last is not None:
            shared.q_last.write(me, panels.pop())
        queries = jnp.concatenate(panels, axis=1)
        if shared.q_rope is not None and q_rope is not None:
            pl.when(me == 1)(functools.partial(shared.q_rope.write, 0, q_rope))
        output = Fragment(ROWS, half * PANEL)

        def step(i: Array, carry: tuple[Running, Array]) -> tuple[Running, Array]:
            running, out = carry
            slot = self._receive(i)
            latents = Matrix.tile(shared.keys, slot, me * half, half)
            share = self._share(queries, slot, me * half)
            whole = summed(share, me, shared.shares, lambda: copies.join_block(shared.joined))
            number = i if shared.quantised is None else intrinsics.uniform(i)  # which frees registers to dequantise
            running, weights, rescale = rows.absorb(running, whole, tiles.first_key(number), None)
            raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
            out = lax.cond(raised, lambda: out * output.per_row(rescale), lambda: out)
            (out,) = add_products([out], [weights.astype(latents.dtype)], latents)
            if self.stages == 1 and shared.quantised is None:
                copies.join_block(shared.joined)
                self._fetch_next(i)
            return running, out

        running, out = lax.fori_loop(0, tiles.total, step, (Running.empty(is_bad=False), output.full(0.0)))
        copies.join_block(shared.joined)  # the tiles are free for the next task
        is_bad = jnp.where(self.is_bad(), jnp.nan, 0.0)
        factor, lse, remainder = rows.normaliser(running.plus(output.row_vector(is_bad)), self.task.is_first)
        self.write(out, self.output_factor(factor), me * half * PANEL)
        pl.when(me == 0)(lambda: self.write(None, factor, 0, (lse, remainder)))

    @property
    def _tiles(self) -> KeyTiles:
        last, total, size = self.task.tiles
        each = size // _KEYS
        return KeyTiles((last + 1) * each - 1, total * each, _KEYS)

    def _share(self, queries: Array, slot: Int, first_panel: Array) -> Array:
        """Returns the products over the warpgroup's columns. The second one's include the rotary part."""
        shared = self.shared
        held = queries.shape[1] // PANEL

        def of_rope() -> Array:
            if shared.q_rope is None:
                return _PAIRS.full(0.0)
            k_rope = Matrix.tile(shared.keys, slot, self.problem.value_dim // PANEL, shared.q_rope.panels)
            return products([Matrix.tile(shared.q_rope, 0)], k_rope.T)[0]

        share = lax.cond(self.me == 1, of_rope, lambda: _PAIRS.full(0.0))
        (share,) = add_products([share], [queries], Matrix.tile(shared.keys, slot, first_panel, held).T)
        if shared.q_last is not None:
            last = Matrix.tile(shared.keys, slot, first_panel + held, 1)
            (share,) = add_products([share], [Matrix.tile(shared.q_last, self.me)], last.T)
        return share

    def _receive(self, i: Array) -> Int:
        """Returns the slot of a step's keys, and fetches the next ones if there is room for them already."""
        shared = self.shared
        copies.await_copies(shared.joined)
        if shared.quantised is not None:
            shared.quantised.dequantise_into(self.me, shared.keys, 0, self.me * _OWN_KEYS)
            copies.join_block(shared.joined)
        if self.stages == 2 or shared.quantised is not None:
            self._fetch_next(i)
        return self._slot(i)

    def _slot(self, i: Int) -> Int:
        return i & 1 if self.stages == 2 else 0

    def _fetch_next(self, i: Array) -> None:
        pl.when(i + 1 < self._tiles.total)(lambda: self._fetch(i + 1))

    def _fetch(self, i: Int) -> None:
        request = self.task.request
        row = self.me * _OWN_KEYS
        first = self._tiles.first_key(i) + row
        copy = KeyCopy.of(self.problem.keys, request.index, 0, first, _OWN_KEYS, request.live_keys())
        if self.shared.quantised is None:
            copy.fetch_keys(self.shared.keys, self._slot(i), row)
        else:
            copy.fetch_keys(self.shared.quantised, self.me)
