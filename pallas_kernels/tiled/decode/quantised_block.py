"""One block's work in a decode on a quantised cache, whose values reach the tensor cores without being scaled.

    q @ k.T     = ((q * k_scale) @ stored k.T) - sum(q * k_scale * k_zero)
    weights @ v = (weights @ stored v - sum(weights) * v_zero) * v_scale

A scale that is per token goes onto the products or the weights instead. Every warp has the same 16 queries, and 32 of
each tile's 128 keys, so that each value is dequantised once. Its products are `mma.sync` in float16 whatever q's type,
so queries and weights are first scaled into that range.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Int
from pallas_kernels.device import cache_scales, indexed, intrinsics
from pallas_kernels.device.fragments import ROWS, STRIP_TILE, WARP_ROWS, WARPS, Fragment, add_strips
from pallas_kernels.device.machine import machine
from pallas_kernels.device.online_softmax import ROW_LAYOUT, Running
from pallas_kernels.portable import merge
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.quantised import Coding
from pallas_kernels.tiled.decode.block import DecodeBlock, Shared, stages_for
from pallas_kernels.tiled.memory.kv_stream import allocate_quantised_pipelines, quantised_stage_bytes
from pallas_kernels.tiled.memory.quantised_tiles import KEYS, PAIRS, SLACK, TINY, TOP, unit_for

_BY_THREAD = Fragment.streaming(1, run=1, max_columns=1, rows=KEYS)


class QuantisedKeys:
    height = WARP_ROWS

    @staticmethod
    def keys(_: Attention) -> int:
        return KEYS

    @classmethod
    def allocate(cls, problem: Attention) -> Shared:
        stages = stages_for(quantised_stage_bytes(problem.keys, KEYS))
        spares = (2, ROWS), (ROWS, problem.value_dim)  # the warps merge through the tiles: LSEs in K's, outputs in V's
        return Shared(*allocate_quantised_pipelines(problem.keys, KEYS, stages, spares), None)

    @staticmethod
    def attend(block: DecodeBlock, _queries: None) -> None:
        block.start()
        keys: Any = block.problem.keys
        stream = block.stream
        queries = _Queries.load(block)
        rows = replace(block.rows, descale=queries.unit, slack=SLACK, top=TOP)
        slopes = block.rows.slopes()
        key_tiles: Any = stream.k.tiles
        values: Any = stream.v.tiles
        tile = values.fragment(block.problem.value_dim)

        def token_codings(i: Int) -> list[Coding | None]:
            key = _BY_THREAD.row_numbers() + stream.tiles.first_key(i)
            layout = _BY_THREAD.row_layout
            return [
                x and cache_scales.of_keys(x, keys, stream.request, block.head, key, layout)
                for x in keys.contents.codings
            ]

        def step(i: Array, carry: Any) -> Any:
            running, sums, by_thread = carry
            ahead = token_codings(i + 1)
            k, v = (x and x.map(lambda x: intrinsics.along_own_rows(x, _BY_THREAD.row_layout)) for x in by_thread)
            products = queries.products(stream.k.tiles, stream.keys(i), k)
            running, weights, rescale = rows.absorb(running, products, stream.tiles.first_key(i), slopes)
            return running, sums.add(values, stream.values(i), weights, rescale, v), ahead

        first_codings = token_codings(0)
        running = Running.empty(block.is_bad())
        running, sums, _ = block.scan(step, (running, _Sums.empty(tile, keys.v_coding), first_codings))
        out = sums.finish(
            tile, None if keys.v_coding.per_token else cache_scales.of_heads(keys.v_coding, block.head, tile)
        )
        takes_sinks = (STRIP_TILE.row_numbers() < WARP_ROWS) & block.takes_sinks
        out, *vectors = rows.finish(running, out, takes_sinks=takes_sinks, tile=tile)
        scratch = [key_tiles.spare.at[i] for i in range(len(vectors))]
        for ref, vector in zip(scratch, vectors, strict=True):
            ref[...] = vector
        _merge_warps(block, merge.Part(values.overwrite(out), *scratch))


class _Queries(NamedTuple):
    scaled: Array
    unit: Array  # what a product is to be multiplied by
    offset: Array | None  # the product with K's zero points, or with ones if those are per token

    @classmethod
    def load(cls, block: DecodeBlock) -> "_Queries":
        problem: Any = block.problem
        tile = block.stream.k.tiles.fragment(problem.q.shape[-1])  # type: ignore[attr-defined]
        coding = problem.keys.k_coding
        q = indexed.load_rows(problem.q, block.locate(block.rows.numbers(), ROW_LAYOUT)[:2], tile).astype(F32)
        fixed = (
            Coding(zero=None if coding.zero is None else 1.0)
            if coding.per_token
            else cache_scales.of_heads(coding, block.head, tile)
        )
        scale = 1.0 if fixed.scale is None else fixed.scale
        q, scale = (q * scale, 1.0) if jnp.ndim(scale) else (q, scale)
        unit = unit_for(jnp.abs(q).max(axis=1))
        scaled = (q * tile.per_row(1 / unit)).astype(jnp.float16)
        return cls(scaled, unit * scale, None if fixed.zero is None else (scaled.astype(F32) * fixed.zero).sum(axis=1))

    def products(self, tiles: Any, slot: Array, by_key: Coding | None) -> Array:
        products = tiles.products(slot, self.scaled)
        if self.offset is not None:
            products -= PAIRS.per_row(self.offset) * (1.0 if by_key is None else by_key.zero)
        return products if by_key is None else products * by_key.scale


class _Sums(NamedTuple):
    """The weighted values so far."""

    out: Array
    zeros: Array | None  # the weighted zero points, or the weights alone unless those are per token
    unit: Any  # the largest scale, if they are per token

    @classmethod
    def empty(cls, tile: Fragment, coding: Coding) -> "_Sums":
        zeros = None if coding.zero is None else STRIP_TILE.full(0.0)
        return cls(tile.full(0.0), zeros, STRIP_TILE.row_vector(TINY) if coding.per_token else None)

    def add(self, tiles: Any, slot: Array, weights: Array, rescale: Array, by_key: Coding | None) -> "_Sums":
        tile = tiles.fragment(self.out.shape[1])
        out, zeros, unit = self
        if by_key is not None and unit is not None:
            unit = jnp.maximum(unit, jnp.abs(by_key.scale).max(axis=1))
            weights *= by_key.scale * PAIRS.per_row(1 / unit)
            rescale *= self.unit / unit
        rounded = weights.astype(jnp.float16)
        if zeros is not None:
            zeros = add_strips(
                zeros * STRIP_TILE.per_row(rescale), rounded.astype(F32) * (by_key.zero if by_key else 1.0)
            )
        raised = intrinsics.any_in_warp(rescale != 1, ROW_LAYOUT)
        out = lax.cond(raised, lambda: out * tile.per_row(rescale), lambda: out)
        return _Sums(tiles.add_weighted(slot, out, rounded), zeros, unit)

    def finish(self, tile: Fragment, fixed: Coding | None) -> Array:
        zero = None if self.zeros is None else tile.per_row(self.zeros.sum(axis=1)) * (fixed.zero if fixed else 1.0)
        return Coding(fixed.scale if fixed else tile.per_row(self.unit), zero).decode(self.out)


def _merge_warps(block: DecodeBlock, scratch: merge.Part) -> None:
    """`scratch` holds each warp's results."""
    dim = scratch.out.shape[1]
    columns = math.gcd(dim, 32)
    tile = Fragment.streaming(dim, run=columns // 8, max_columns=columns, rows=WARP_ROWS)
    machine().publish()  # every warp sees the others' results
    _, head, row = block.locate(tile.row_numbers(), tile.row_layout)
    own = [pl.ds(warp * WARP_ROWS, WARP_ROWS) for warp in range(WARPS)]
    lses, remainders = (
        [plgpu.load(ref.at[rows], layout=tile.row_layout, optimized=False) for rows in own]
        for ref in (scratch.lse, scratch.remainder)
    )
    for column in range(0, dim, tile.columns):
        outs = [
            plgpu.load(scratch.out.at[rows, pl.ds(column, tile.columns)], layout=tile.layout, optimized=False)
            for rows in own
        ]
        merged = merge.nothing(tile).absorb(list(map(merge.Part, outs, lses, remainders)), tile.per_row)
        block.outlet.store(tile, (row, head), column, merged.finish(tile.per_row))
    machine().publish()  # every warp has read them before a copy writes there again
