"""Appends to the cache of multi-head latent attention (MLA; DeepSeek-V2, 2024) in one pass, and transposes that.

    pages[place of the token] = concatenate(latent, rotate(k_rope))
    q_rope = rotate(q_rope)

`rotate` reads interleaved pairs, and writes their first and second channels as two halves. Tiles are [16 tokens, 64
columns].
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import split
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import PANEL, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.appends import LatentGradients, NewLatents, Rotated, gradient_types
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.rotation import Rotation

_TILE = Fragment.streaming(PANEL, rows=16)  # a token to a row
_HALF = _TILE.halved()
_AT_ONCE = 8  # tiles whose loads are in flight together


def latent_append(_target: Target, keys: LatentKeys, new: NewLatents) -> tuple[Array, Rotated]:
    """A block takes 16 tokens: their keys, or some heads of their queries."""
    heads = new.heads
    panels = range(0, keys.latent_dim, PANEL)

    def keys_job(block: _Block, pages: Ref, results: Rotated) -> None:
        latents = [indexed.load_rows(block.new.latent, (block.row,), _TILE, column) for column in panels]

        def store(values: Array, tile: Fragment, column: int) -> None:
            if keys.is_quantised:
                values = block.keys.k_coding.map(lambda scale: scale[0]).encode(values.astype(F32), FP8)
            indexed.store_rows(pages, block.place, values, tile, column)

        for _, column, values in block.rotated(block.new.k_rope, [()]):
            indexed.store_rows(results.k_rope, (block.row,), values, _HALF, column)
            store(values, _HALF, keys.latent_dim + column)
        for column, values in zip(panels, latents, strict=True):
            store(new.stored_latent(values, _TILE.per_row(block.position)), _TILE, column)

    def queries_job(block: _Block, results: Rotated, own: list[Array]) -> None:
        def store(ref: Ref, head: Array, values: Array, tile: Fragment, column: int) -> None:
            values = block.by_row.stored_query(values, block.row, head, tile.per_row)
            indexed.store_rows(ref, (block.row, head), values, tile, column)

        for (head,), column, values in block.rotated(block.new.q_rope, [(head,) for head in own]):
            store(results.q_rope, head, values, _HALF, column)
        if results.q_latent is not None:

            @pl.loop(own[0], jnp.minimum(own[-1] + 1, heads))
            def _(head: Array) -> None:
                loaded = [indexed.load_rows(block.new.q_latent, (block.row, head), _TILE, x) for x in panels]
                for column, values in zip(panels, loaded, strict=True):
                    values = jnp.where(_TILE.per_row(block.position) < 0, 0.0, values.astype(F32))
                    store(results.q_latent, head, values, _TILE, column)

    return _launch("latent_append", keys, new, new.result_types(), keys_job, queries_job)


def latent_extract(_target: Target, keys: LatentKeys, cotangents: NewLatents) -> tuple[Array, LatentGradients]:
    """Transposes `latent_append`: turns the cotangents of the pages, `q_rope` and `k_rope` into four gradients."""

    def keys_job(block: _Block, pages: Ref, results: LatentGradients) -> None:
        def taken(tile: Fragment, column: int) -> Array:
            values = indexed.load_rows(pages, block.place, tile, column)
            indexed.store_rows(pages, block.place, tile.full(0.0), tile, column)
            return values

        def cotangent(column: int) -> Array:
            returned = indexed.load_rows(block.new.k_rope, (block.row,), _HALF, column)
            return returned.astype(F32) + taken(_HALF, keys.latent_dim + column).astype(F32)

        block.rotate_back(results.k_rope, (), cotangent)
        for column in range(0, keys.latent_dim, PANEL):
            indexed.store_rows(results.latent, (block.row,), taken(_TILE, column), _TILE, column)

    def queries_job(block: _Block, results: LatentGradients, own: list[Array]) -> None:
        @pl.loop(own[0], own[-1] + 1)
        def _(head: Array) -> None:
            index = block.row, head
            block.rotate_back(
                results.q_rope, (head,), lambda x: indexed.load_rows(block.new.q_rope, index, _HALF, x).astype(F32)
            )

    return _launch("latent_extract", keys, cotangents, gradient_types(keys, cotangents), keys_job, queries_job)


def _launch(name: str, keys: LatentKeys, new: NewLatents, types: Any, keys_job: Any, queries_job: Any) -> Any:
    heads = new.heads
    together = max(1, min(heads, _AT_ONCE))
    jobs = 1 + pl.cdiv(heads, together)

    def body(inputs: tuple[LatentKeys, NewLatents], outputs: tuple[Ref, Any], _scratch: None) -> None:
        keys, new = inputs
        pages, results = outputs
        keys = replace(keys, k=pages)
        tokens, job = split(block_index(), jobs)
        row = _TILE.row_numbers() + tokens * _TILE.rows
        keys_by_row, by_row = indexed.with_vector_indexing((keys, new), _TILE.row_layout)
        block = _Block(keys, new, by_row, row, *by_row.locate(keys_by_row, row, lambda ref, i: ref[i]))
        pl.when(job == 0)(lambda: keys_job(block, pages, results))
        if heads:
            pl.when(job > 0)(lambda: queries_job(block, results, [(job - 1) * together + i for i in range(together)]))

    return launch(
        name, body, (keys.emptied(), new), (keys.k, types), blocks=pl.cdiv(new.tokens.rows, _TILE.rows) * jobs
    )


class _Block(NamedTuple):
    keys: LatentKeys
    new: NewLatents
    by_row: NewLatents
    row: Array
    position: Array
    place: tuple[Array, Array]

    def rotated(self, source: Ref, heads: list[tuple[Int, ...]]) -> Iterator[tuple[Any, int, Array]]:
        """Reads pairs, and yields (head, column, values) for pieces of both halves."""
        rotation = self.new.rotation
        if rotation is None:
            return
        pairs = source.shape[-1] // 2
        for first in range(0, pairs, _HALF.columns):
            loaded = [indexed.load_rows(source, (self.row, *head), _TILE, 2 * first) for head in heads]
            angles = self._angles(rotation, first)
            for head, values in zip(heads, loaded, strict=True):
                even, odd = intrinsics.deinterleave(values.astype(F32), _TILE)
                for column, turned in (
                    (first, rotation.turn(even, -odd, *angles)),
                    (pairs + first, rotation.turn(odd, even, *angles)),
                ):
                    yield head, column, rotation.settle(turned, _HALF.per_row(self.position))

    def rotate_back(self, result: Ref, head: tuple[Int, ...], read: Callable[[int], Array]) -> None:
        """`read` gives the piece of the cotangent that starts at a column."""
        if self.new.rotation is None:
            return
        rotation = replace(self.new.rotation, inverse=True)
        pairs = result.shape[-1] // 2
        for first in range(0, pairs, _HALF.columns):
            early = read(first)
            late = read(pairs + first)
            angles = self._angles(rotation, first)
            turned = intrinsics.interleave(
                rotation.turn(early, -late, *angles), rotation.turn(late, early, *angles), _TILE
            )
            indexed.store_rows(
                result, (self.row, *head), rotation.settle(turned, _TILE.per_row(self.position)), _TILE, 2 * first
            )

    def _angles(self, rotation: Rotation, first_pair: int) -> tuple[Array, ...]:
        cos = rotation.cos
        sin = rotation.sin
        index = (self.position,)
        if sin is None:
            return intrinsics.deinterleave(indexed.load_rows(cos, index, _TILE, 2 * first_pair).astype(F32), _TILE)
        return tuple(indexed.load_rows(table, index, _HALF, first_pair).astype(F32) for table in (cos, sin))
