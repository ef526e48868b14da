"""A chunk's products when each channel has a decay of its own, as in KDA and GLA.

    scores[i, j] = sum over channels of q[i] * k[j] * exp(-(the decays after token j, up to token i))

That is a product of two tiles only if the exponential is cut in two at an *anchor*. With j < anchor <= i both parts are
at most 1, so a decay needs no bound, and no result depends on a later token. The middles of the blocks of 2, 4, ..., 64
tokens are such anchors, and each pair has exactly one. So there are six products, each kept in the lower left quarters
of its blocks. Four stay within a warp's 16 tokens.

A distance to an anchor is a product too, of a mask with the decays. So nothing is subtracted, and no warp needs a sum
from another.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import LOG2E, PANEL, WARP_ROWS, Fragment, keep_columns
from pallas_kernels.device.warp_products import BLOCKS, blocks_of
from pallas_kernels.hopper.gated.run import STEEPEST, Chunk, by_rows, panels_of, products
from pallas_kernels.hopper.linear.chunks import CHUNK, SQUARE
from pallas_kernels.problems.rules import safe_decay

_UNIT = 2.0**-8  # of the decays in float16, in which the steepest fits and one of 1e-7 keeps its precision


def load_decays(chunk: Chunk) -> list[Array]:
    """Returns the panels of a chunk's decays, as they are stored."""
    decay = chunk.run.problem.rule.decay
    rows = SQUARE.per_row(chunk.row_numbers())
    runs = decay.shape[-1] % SQUARE.run == 0
    panels = range(0, chunk.run.layout.key_dim, PANEL)
    indices = [(rows, chunk.run.head, SQUARE.column_numbers() + column) for column in panels]
    return [indexed.gather(decay, index, SQUARE.layout, runs=runs) for index in indices]


class ChannelDecays(NamedTuple):
    """Its lists of tiles have an entry for q if there are queries, and then one for k if keys read the state."""

    chunk: Chunk
    solver: Int

    def publish(self, decays: list[Array]) -> None:
        for panel, decay in zip(self._decays, decays, strict=True):
            panel[...] = (safe_decay(decay, STEEPEST / LOG2E) * (LOG2E / _UNIT)).astype(jnp.float16)
        plgpu.commit_smem()

    def products(self) -> tuple[Array | None, Array | None]:
        """Returns the products of q and of k with k, where those are needed. Above the diagonal they hold anything."""
        layout = self.chunk.run.layout
        if not self._readers:
            return None, None
        own = self._within_warps()
        warp = BLOCKS.per_row(warp_products.block_rows() >> 4)
        near = [jnp.where(warp < 2, x[:, :WARP_ROWS], x[:, 2 * WARP_ROWS :]) for x in self._across_warps(WARP_ROWS)]
        far = list(map(blocks_of, self._across_warps(2 * WARP_ROWS)))

        def joined(own: Array, near: Array, far: list[Array]) -> Array:
            first = jnp.where(warp == 0, own, jnp.where(warp == 1, near, far[0]))
            return jnp.concatenate([first, jnp.where(warp == 1, own, far[1]), jnp.where(warp == 2, own, near), own], 1)

        squares = list(map(joined, own, near, far))
        return squares[0] if layout.answers else None, squares[-1] if layout.recalls else None

    def fade_tiles(self) -> None:
        """Fades the tiles that read the state from the chunk's start, and the keys that join it up to its end."""
        chunk = self.chunk
        row = warp_products.block_rows()
        to_end = _mask(SQUARE, row, row * 0 + CHUNK)
        for decays, keys, joining in zip(self._decays, self._keys, self._joining_keys, strict=True):
            joining[...] = _faded(_load(keys), _left(to_end, decays))
        if self._readers:
            from_start = _mask(SQUARE, row, row * 0)
            for panel, decays in enumerate(self._decays):
                left = _left(from_start, decays)
                for reader in self._readers:
                    reader[panel][...] = _faded(_load(reader[panel]), left)
        whole = lax.optimization_barrier(SQUARE.full(-_UNIT).astype(jnp.float16))  # or it holds registers for good
        for panel, decays in enumerate(self._decays):
            fade = jnp.exp2(intrinsics.any_row(products([(whole, decays)])[0], SQUARE))
            fades = chunk.run.shared.fades.at[chunk.stage, pl.ds(panel * PANEL, PANEL)]
            intrinsics.store_runs(fades, fade, SQUARE.column_layout)

    def _within_warps(self) -> list[Array]:
        """Returns each warp's own 16 x 16 of the products."""
        answers = self.chunk.run.layout.answers
        readers = self._readers

        def strips(panels: list[Ref]) -> Any:
            return (block for panel in panels for block in blocks_of(_load(panel)))

        def add_level(level: Array, totals: list[Array]) -> list[Array]:
            size = 1 << level
            row = warp_products.block_rows() & (WARP_ROWS - 1)
            mask = _mask(BLOCKS, row, _anchor(row, size))
            sums = [BLOCKS.full(0.0) for _ in readers]
            queries = strips(readers[0])
            for decays, keys in zip(strips(self._decays), strips(self._keys), strict=True):
                left = jnp.exp2(warp_products.row_products(mask, warp_products.transposed(decays)))
                faded_keys = _faded(keys, left)
                faded = [_faded(next(queries), left), faded_keys] if answers else [faded_keys]
                sums = [warp_products.add_row_products(x, own, faded_keys) for x, own in zip(sums, faded, strict=False)]
            differing = BLOCKS.per_row(row) ^ BLOCKS.column_numbers()
            is_own = (differing >= size) & (differing < 2 * size)
            return [jnp.where(is_own, new, old) for new, old in zip(sums, totals, strict=True)]

        totals = [BLOCKS.full(0.0) for _ in readers]
        if answers:  # a token's own key reaches its query unfaded
            for queries, keys in zip(strips(readers[0]), strips(self._keys), strict=True):
                totals[0] = warp_products.add_row_products(totals[0], queries, keys)
        return lax.fori_loop(0, 4, add_level, totals)

    def _across_warps(self, size: int) -> tuple[Array, ...]:
        """Returns the products for the blocks of twice that size, without the last columns, which none needs."""
        layout = self.chunk.run.layout
        row = warp_products.block_rows()
        mask = _mask(SQUARE, row, _anchor(row, size))
        scratch = self._joining_keys
        queries = []
        for panel, decays in enumerate(self._decays):
            left = _left(mask, decays)
            scratch[panel][...] = _faded(_load(self._keys[panel]), left)
            if layout.answers:
                queries.append(_faded(_load(self._readers[0][panel]), left))
        plgpu.commit_smem()
        earlier = [panel.at[pl.ds(0, CHUNK - size)] for panel in scratch]
        readers = [queries] * layout.answers + [scratch] * layout.recalls
        results = products(*(by_rows(reader, earlier) for reader in readers))
        intrinsics.join_warps()  # the scratch may now be overwritten
        return results

    @property
    def _decays(self) -> list[Ref]:
        assert self.chunk.run.shared.decays is not None
        return panels_of(self.chunk.run.shared.decays, self.solver)

    @property
    def _keys(self) -> list[Ref]:
        return panels_of(self.chunk.run.shared.k, self.chunk.key_slot)

    @property
    def _joining_keys(self) -> list[Ref]:
        assert self.chunk.run.shared.joining_keys is not None
        return panels_of(self.chunk.run.shared.joining_keys, self.chunk.stage)

    @property
    def _readers(self) -> list[list[Ref]]:
        run = self.chunk.run
        queries = [] if run.shared.q is None else [panels_of(run.shared.q, self.chunk.key_slot)]
        return queries + [self._keys] * run.layout.recalls


def _anchor(row: Array, size: Int) -> Array:
    """Returns the middle of each row's block of twice that size."""
    return (row & -size) | size


def _mask(tile: Fragment, row: Array, anchor: Array) -> Array:
    """Returns the tile whose product with the decays is minus each row's distance from its anchor, in base 2."""
    mask = keep_columns(tile.full(-_UNIT), row * 0, jnp.minimum(row + 1, anchor), jnp.maximum(row + 1, anchor), 0.0)
    return lax.optimization_barrier(mask.astype(jnp.float16))


def _left(mask: Array, decays: Ref) -> Array:
    return jnp.exp2(products([(mask, decays)])[0])


def _load(panel: Ref) -> Array:
    return plgpu.load(panel, layout=SQUARE.layout)


def _faded(tile: Array, left: Array) -> Array:
    return lax.optimization_barrier((tile.astype(F32) * left).astype(tile.dtype))
