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

from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import LOG2E, PANEL, SQUARE, STRIP, WARP_ROWS, Fragment
from pallas_kernels.device.machine import machine
from pallas_kernels.device.warp_products import BLOCKS, blocks_of
from pallas_kernels.problems.rules import safe_decay
from pallas_kernels.tiled.gated.gates import STEEPEST
from pallas_kernels.tiled.gated.run import Chunk, products
from pallas_kernels.tiled.linear.chunks import CHUNK

DECAY_UNIT = 2.0**-8  # of the decays in float16, in which the steepest fits and one of 1e-7 keeps its precision
_LINE_BYTES = 128


class ChannelDecays(NamedTuple):
    """Its lists of tiles have an entry for q if there are queries, and then one for k if keys read the state."""

    chunk: Chunk
    solver: Int

    def load(self) -> None:
        """Brings the chunk's decays to shared memory, and those of the solver's next chunk to the L2 cache."""
        chunk = self.chunk
        run = chunk.run
        decay = run.problem.rule.decay
        token = warp_products.block_rows()
        rows = chunk.rows(token)
        loaded = [gather_decays(decay, rows, run.head, panel * PANEL) for panel in range(self._panels)]
        for panel, values in enumerate(loaded):
            self._decays(panel)[...] = rounded_decays(values)
        machine().publish()
        prefetch_decays(decay, chunk.later(run.layout.solvers).rows(token), run.head)

    def products(self) -> tuple[Array | None, Array | None]:
        """Returns the products of q and of k with k, where those are needed. Above the diagonal they hold anything."""
        layout = self.chunk.run.layout
        if not layout.answers and not layout.recalls:
            return None, None
        zeros = [BLOCKS.full(0.0)] * (layout.answers + layout.recalls)
        own = lax.fori_loop(0, self._panels, self._add_within_warps, zeros)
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

        @pl.loop(0, self._panels)
        def _(panel: Array) -> None:
            row = warp_products.block_rows()
            masks = _wide_mask(row, row * 0 + CHUNK), _wide_mask(row, row * 0)
            to_end, from_start = products(*([(mask, self._decays(panel))] for mask in masks))
            self._joining_keys(panel)[...] = _faded(_load(self._keys(panel)), jnp.exp2(to_end))
            left = jnp.exp2(from_start)
            for reader in self._readers(panel):
                reader[...] = _faded(_load(reader), left)
            intrinsics.store_last_row(chunk.run.shared.fades.at[chunk.stage, pl.ds(panel * PANEL, PANEL)], left, SQUARE)

    def _add_within_warps(self, panel: Array, totals: list[Array]) -> list[Array]:
        """Adds a panel to each warp's own 16 x 16 of the products."""
        queries = blocks_of(_load(self._readers(panel)[0])) if self.chunk.run.layout.answers else None
        decays = list(map(warp_products.transposed, blocks_of(_load(self._decays(panel)))))
        return _add_levels(totals, queries, blocks_of(_load(self._keys(panel))), decays)

    def _across_warps(self, size: int) -> list[Array]:
        """Returns the products for the blocks of twice that size, without the last columns, which none needs."""
        layout = self.chunk.run.layout

        def add_panel(panel: Array, totals: list[Array]) -> list[Array]:
            row = warp_products.block_rows()
            left = jnp.exp2(products([(_wide_mask(row, anchor_of(row, size)), self._decays(panel))])[0])
            scratch = self._joining_keys(panel)
            scratch[...] = _faded(_load(self._keys(panel)), left)
            readers = [_roughly_faded(_load(self._readers(panel)[0]), left)] if layout.answers else []
            machine().publish()

            def multiply(sums: list[Ref]) -> None:
                for own, reader in zip(sums, [*readers, scratch], strict=False):
                    machine().multiply(own, reader, scratch.at[pl.ds(0, CHUNK - size)].T)

            return machine().add_to(totals, multiply)

        zeros = [Fragment(CHUNK, CHUNK - size).full(0.0)] * (layout.answers + layout.recalls)
        totals = lax.fori_loop(0, self._panels, add_panel, zeros)
        intrinsics.join_warps()  # the scratch may now be overwritten
        return totals

    @property
    def _panels(self) -> int:
        return self.chunk.run.shared.k.panels

    def _decays(self, panel: Int) -> Ref:
        assert self.chunk.run.shared.decays is not None
        return self.chunk.run.shared.decays.panel(self.solver, panel)

    def _keys(self, panel: Int) -> Ref:
        return self.chunk.run.shared.k.panel(self.chunk.key_slot, panel)

    def _joining_keys(self, panel: Int) -> Ref:
        assert self.chunk.run.shared.joining_keys is not None
        return self.chunk.run.shared.joining_keys.panel(self.chunk.stage, panel)

    def _readers(self, panel: Int) -> list[Ref]:
        run = self.chunk.run
        queries = [] if run.shared.q is None else [run.shared.q.panel(self.chunk.key_slot, panel)]
        return queries + [self._keys(panel)] * run.layout.recalls


def gather_decays(decay: Ref, rows: Array, head: Int, first_channel: Int) -> Array:
    """Returns a square of decays as they are stored."""
    index = SQUARE.per_row(rows), head, SQUARE.column_numbers() + first_channel
    return indexed.gather(decay, index, SQUARE.layout, runs=decay.shape[-1] % SQUARE.run == 0)


def rounded_decays(decays: Array) -> Array:
    """Returns decays as an operand: in base 2, in float16, and divided by `DECAY_UNIT`."""
    return (safe_decay(decays, STEEPEST) * (LOG2E / DECAY_UNIT)).astype(jnp.float16)


def prefetch_decays(decay: Ref, rows: Array, head: Int) -> None:
    """Brings all channels of those rows to the L2 cache."""
    strip = Fragment(CHUNK, STRIP)
    step = _LINE_BYTES // decay.dtype.itemsize // strip.run  # so that each thread's pair starts a line
    for first in range(0, decay.shape[-1], step * STRIP):
        indexed.prefetch(decay, (strip.per_row(rows), head, strip.column_numbers() * step + first), strip.layout)


def _add_levels(totals: list[Array], queries: list[Array] | None, keys: list[Array], decays: list[Array]) -> Any:
    """Adds the products over some channels, which come as strips of 16. The decays' blocks are transposed."""
    row = BLOCKS.per_row(warp_products.block_rows() & (WARP_ROWS - 1))
    column = BLOCKS.column_numbers()

    def add_level(level: Array, totals: list[Array]) -> list[Array]:
        size = 1 << level
        mask = jnp.where((column <= row) ^ (column < anchor_of(row, size)), -DECAY_UNIT, 0.0)
        mask = lax.optimization_barrier(mask.astype(jnp.float16))
        sums = totals
        for i, key in enumerate(keys):
            left = jnp.exp2(warp_products.row_products(mask, decays[i]))
            faded_key = _faded(key, left)
            readers = [faded_key] if queries is None else [_roughly_faded(queries[i], left), faded_key]
            sums = [warp_products.add_row_products(x, own, faded_key) for x, own in zip(sums, readers, strict=False)]
        is_own = (row ^ column) >> level == 1
        return [jnp.where(is_own, new, old) for new, old in zip(sums, totals, strict=True)]

    if queries is not None:  # a token's own key reaches its query unfaded
        unfaded = totals[0]
        for query, key in zip(queries, keys, strict=True):
            unfaded = warp_products.add_row_products(unfaded, query, key)
        totals = [jnp.where(row == column, unfaded, totals[0]), *totals[1:]]
    return lax.fori_loop(0, 4, add_level, totals)


def anchor_of(row: Array, size: Int) -> Array:
    """Returns the middle of each row's block of twice that size."""
    return (row & -size) | size


def _wide_mask(row: Array, anchor: Array) -> Array:
    """Returns the square that marks the tokens up to each row, less those before its anchor, which starts a strip."""
    triangle = jnp.where(BLOCKS.column_numbers() <= BLOCKS.per_row(row & (WARP_ROWS - 1)), DECAY_UNIT, 0.0)
    triangle = lax.optimization_barrier(triangle.astype(jnp.float16))
    sign = jnp.where(row >= anchor, -1.0, 1.0)
    strips = []
    for start in range(0, CHUNK, WARP_ROWS):
        is_own = jnp.where(row & -WARP_ROWS == start, sign, 0.0)
        rest = jnp.where((row >= start + WARP_ROWS) ^ (anchor > start), -DECAY_UNIT, 0.0)
        is_own, rest = (BLOCKS.per_row(x.astype(jnp.float16)) for x in (is_own, rest))
        strips.append(triangle * is_own + rest)
    return jnp.concatenate(strips, axis=1)


def _load(panel: Ref) -> Array:
    return plgpu.load(panel, layout=SQUARE.layout)


def _faded(tile: Array, left: Array) -> Array:
    return (intrinsics.widened(tile, Fragment(*tile.shape)) * left).astype(tile.dtype)


def _roughly_faded(tile: Array, left: Array) -> Array:
    """Rounds the factors too, in a third of the instructions. On repeated keys that would double the keys' error."""
    return tile * left.astype(tile.dtype)
