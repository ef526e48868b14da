"""One head's gradients from its `ValueSums`, when each channel has a decay of its own.

This transposes the forward pass's products level by level. At each of the six levels, q and k are faded to the anchor
of their block, before which a token writes and from which on it reads. For the `weights` between the block's halves:

    d_q     += left * (weights of q @ faded k)
    d_k     += left * (weights of q.T @ faded q + (weights of k + weights of k.T) @ faded k)
    d_decay -= between.T @ (q * its share of d_q + k * its share of d_k)

`between` marks the decays between each token and its anchor. So every term is a path that crosses the decay, and
nothing cancels. Four levels stay within a warp's 16 tokens. The paths from and to the states are two more levels, with
the chunk's ends for anchors.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed, intrinsics, warp_products
from pallas_kernels.device.fragments import SQUARE, WARP_ROWS, Fragment
from pallas_kernels.device.machine import machine
from pallas_kernels.device.warp_products import BLOCKS, add_row_products, blocks_of, row_products, transposed
from pallas_kernels.tiled.gated.channel_decays import DECAY_UNIT, anchor_of, gather_decays, rounded_decays
from pallas_kernels.tiled.gated.gates import TOKEN_LANES
from pallas_kernels.tiled.gated.run import Pairs, along_columns, panels_of, products
from pallas_kernels.tiled.gated_backward.consumer import HALF_SQUARE, Consumer, KeyGradients, from_units, row_sums
from pallas_kernels.tiled.gated_backward.layout import ChannelScratch, Partial
from pallas_kernels.tiled.gated_backward.tasks import Head
from pallas_kernels.tiled.gated_backward.value_sums import ValueSums, value_sums
from pallas_kernels.tiled.linear.chunks import CHUNK

_WITHIN_WARPS = 4
_LEVELS = 6


class _Totals(NamedTuple):
    d_q: Array
    d_k: Array
    d_decay: Array
    written: Array  # the paths that start at each token, before its strength


def add_head(consumer: Consumer, head: Head, totals: KeyGradients | None) -> KeyGradients:
    assert totals is None, "they would not find registers"
    task = head.task
    scratch = task.shared.channels
    assert scratch is not None

    def load_decays() -> None:
        rows = task.rows(warp_products.block_rows())
        decays = gather_decays(task.inputs.problem.rule.decay, rows, head.number, consumer.afresh().column)
        scratch.decays.write_square(consumer.number, 0, rounded_decays(decays))

    if task.layout.lends_stage:
        sums = value_sums(consumer, head)
        intrinsics.join_warps()  # every warp has finished with the stage
        load_decays()
    else:
        sums = value_sums(consumer, head, after_first_strip=load_decays)
    plgpu.barrier_wait(task.shared.barriers.gates_ready.at[head.gate_slot])
    unit = _share_pairs(consumer, sums)

    def levels() -> _Levels:
        return _Levels(consumer.afresh(), head, scratch, unit)

    own = levels().add_own_keys(levels().add_states(sums))
    own = lax.fori_loop(_WITHIN_WARPS, _LEVELS, lambda level, own: levels().add_across_warps(level, own), own)
    own = levels().add_within_warps(own)

    rows = task.rows(warp_products.block_rows())
    consumer.afresh().store_panel(consumer.gradients.decay, rows, head.number, own.d_decay)
    if consumer.gradients.strength is not None:
        _store_strength_gradient(consumer, head, own.written)
    consumer.close_exchange()
    if task.layout.lends_stage:
        task.shared.values.release(head.step(task.layout.strips - 1))
    return KeyGradients(own.d_q, own.d_k)


def _store_strength_gradient(consumer: Consumer, head: Head, written: Array) -> None:
    layout = TOKEN_LANES.column_layout
    consumer.share(Partial.WRITTEN, written)
    consumer.meet()

    @pl.when(consumer.number == 0)
    def _() -> None:
        index = head.task.rows(TOKEN_LANES.column_vector_numbers()), head.gate_column
        values = consumer.total(Partial.WRITTEN, layout) * consumer.key_norms(layout)
        indexed.scatter(consumer.gradients.strength, index, values, layout)


def _share_pairs(consumer: Consumer, sums: ValueSums) -> Array | None:
    """Shares the weights, which have neither decay nor strength, and returns their unit."""
    factors = consumer.query_scales(), -consumer.key_norms()
    below = []
    diagonals = []
    for side, pairs in zip(consumer.sides, sums.pairs, strict=True):
        weights = [own * HALF_SQUARE.per_row(factor) for own, factor in zip(pairs, factors, strict=False)]
        below.append([side.where_ahead(operator.gt, weight) for weight in weights])
        diagonals.append(row_sums(side.where_ahead(operator.eq, weights[0])))
    unit = consumer.publish_weights(below)
    consumer.share(Partial.OWN, functools.reduce(operator.add, diagonals))
    consumer.share(Partial.CROSSING, sums.crossing)
    consumer.meet()
    return unit


class _Levels(NamedTuple):
    consumer: Consumer
    head: Head
    scratch: ChannelScratch
    unit: Array | None  # of the weights

    def add_states(self, sums: ValueSums) -> _Totals:
        """The paths that cross the whole chunk join those that end at its last token."""
        consumer = self.consumer
        row = warp_products.block_rows()
        strength = SQUARE.per_row(consumer.strengths(self.head))
        leaving = sums.writes * self._left(row + 1, row * 0 + CHUNK)
        d_k = leaving * strength
        leaving *= consumer.own_keys()
        written = row_sums(leaving)
        to_end = self._stage_paths(0, leaving * strength)

        row = warp_products.block_rows()
        left = self._left(row * 0, row + 1)
        d_q = sums.reads[0] * left * SQUARE.per_row(consumer.query_scales())
        crossing = along_columns(consumer.task.shared.partials.at[consumer.number, int(Partial.CROSSING)])
        paths = d_q * consumer.own_queries() + left * SQUARE.per_row(jnp.where(row == CHUNK - 1, 1.0, 0.0)) * crossing
        for reads in sums.reads[1:]:
            recalled = reads * left * SQUARE.per_row(-consumer.key_norms())
            d_k += recalled
            paths += recalled * consumer.own_keys()
        from_start = self._stage_paths(1, paths)
        machine().publish()
        (d_decay,) = products([*_crossed(row * 0, row, to_end), *_crossed(row, row * 0 + CHUNK, from_start)])
        return _Totals(d_q, d_k, d_decay, written)

    def add_own_keys(self, totals: _Totals) -> _Totals:
        """A token's own key reaches its query unfaded."""
        consumer = self.consumer
        own = consumer.total(Partial.OWN, SQUARE.row_layout)
        weight = SQUARE.per_row(own * consumer.strengths(self.head))
        queries = consumer.own_queries()
        keys = consumer.own_keys()
        written = totals.written + own * row_sums(queries * keys)
        return _Totals(totals.d_q + weight * keys, totals.d_k + weight * queries, totals.d_decay, written)

    def add_across_warps(self, level: Array, totals: _Totals) -> _Totals:
        consumer = self.consumer
        scratch = self.scratch
        size = 1 << level
        row = warp_products.block_rows()
        anchor = anchor_of(row, size)
        writes = row < anchor
        left = self._left(jnp.minimum(row + 1, anchor), jnp.maximum(row + 1, anchor))
        strength = SQUARE.per_row(jnp.where(writes, consumer.strengths(self.head), SQUARE.row_vector(1.0)))
        scratch.queries.write_square(consumer.number, 0, consumer.own_queries() * left)
        scratch.keys.write_square(consumer.number, 0, consumer.own_keys() * left * strength)
        machine().publish()

        def corners(weights: Array) -> Array:
            """Keeps the columns of the other half of each row's block."""
            other = (warp_products.block_rows() ^ size) & -size
            zeros = BLOCKS.full(0.0).astype(weights.dtype)
            blocks = enumerate(blocks_of(weights))
            kept = [warp_products.choose(other == (i * WARP_ROWS) & -size, block, zeros) for i, block in blocks]
            return jnp.concatenate(kept, axis=1)

        queries, keys = (x.panel(consumer.number, 0) for x in (scratch.queries, scratch.keys))
        reading, writing, *of_keys = self._weights()
        left = from_units(left, self.unit)
        to_queries = products([(corners(reading()), keys)])[0] * left
        d_q = totals.d_q + to_queries
        paths = self._stage_paths(0, to_queries * consumer.own_queries())

        to_keys = products([(corners(writing()), queries), *((corners(own()), keys) for own in of_keys)])[0] * left
        d_k = totals.d_k + to_keys * strength
        to_keys *= consumer.own_keys()
        written = totals.written + jnp.where(writes, row_sums(to_keys), 0.0)
        paths += self._stage_paths(1, to_keys * strength)
        machine().publish()

        row = warp_products.block_rows()
        half = row & -size
        pairs = _crossed(jnp.where(writes, half, row), jnp.where(writes, row, half + size), paths)
        (d_decay,) = products(pairs, starts=[totals.d_decay])
        return _Totals(d_q, d_k, d_decay, written)

    def add_within_warps(self, totals: _Totals) -> _Totals:
        """Each warp takes its own 16 x 16 of the weights, on 16 channels at a time, with no barrier."""
        weights = [warp_products.own_blocks(read()) for read in self._weights()]
        decays = list(map(transposed, blocks_of(self.scratch.decays.read_square(self.consumer.number))))
        return lax.fori_loop(0, _WITHIN_WARPS, lambda i, totals: self._add_level(weights, decays, i, totals), totals)

    def _add_level(self, weights: list[Array], decays: list[Array], level: Array, totals: _Totals) -> _Totals:
        consumer = self.consumer.afresh()
        dtype = self.scratch.keys.dtype
        size = 1 << level
        rows = warp_products.block_rows() & (WARP_ROWS - 1)
        row = BLOCKS.per_row(rows)
        column = BLOCKS.column_numbers()
        between = jnp.where((column <= row) ^ (column < anchor_of(row, size)), -1.0, 0.0)
        to_anchor = _rounded(between * DECAY_UNIT, jnp.float16)
        crossed = transposed(_rounded(between, jnp.bfloat16))
        corners = _rounded(jnp.where((row ^ column) >> level == 1, 1.0, 0.0), dtype)
        reading, writing, *of_keys = (own * corners for own in weights)
        writes = rows & size == 0
        strength = BLOCKS.per_row(jnp.where(writes, consumer.strengths(self.head), SQUARE.row_vector(1.0)))

        strips = []
        written = BLOCKS.full(0.0)
        tiles = consumer.own_queries(), consumer.own_keys(), totals.d_q, totals.d_k, totals.d_decay
        for decay, q, k, d_q, d_k, d_decay in zip(decays, *map(blocks_of, tiles), strict=True):
            left = jnp.exp2(row_products(to_anchor, decay))
            faded_q = q * left
            faded_k = k * left
            queries, keys = (transposed(_rounded(x, dtype)) for x in (faded_q, faded_k * strength))
            to_queries = from_units(row_products(reading, keys), self.unit)
            to_keys = row_products(writing, queries)
            for own in of_keys:
                to_keys = add_row_products(to_keys, own, keys)
            to_keys = from_units(to_keys, self.unit)
            written += to_keys * faded_k
            to_keys *= strength
            for part in self._in_parts(to_queries * faded_q + to_keys * faded_k):
                d_decay = add_row_products(d_decay, crossed, transposed(part))
            strips.append((d_q + to_queries * left, d_k + to_keys * left, d_decay))
        d_q, d_k, d_decay = (jnp.concatenate(own, axis=1) for own in zip(*strips, strict=True))
        return _Totals(d_q, d_k, d_decay, totals.written + jnp.where(writes, row_sums(written), 0.0))

    def _weights(self) -> list[Callable[[], Array]]:
        """Returns what loads those of q, their transpose, and for the delta rule those of k in both directions."""
        read = self.consumer.task.shared.weights.read_square
        of_queries = [lambda: read(0, transposed=True), lambda: read(0)]
        return of_queries + [lambda: read(1) + read(1, transposed=True)] * self.consumer.task.layout.recalls

    def _left(self, first: Array, end: Array) -> Array:
        """Returns what remains, for each row, after the decays of the tokens from its `first` up to its `end`."""
        decays = self.scratch.decays.panel(self.consumer.number, 0)
        return jnp.exp2(products([(_intervals(first, end, -DECAY_UNIT, jnp.float16), decays)])[0])

    def _in_parts(self, paths: Array) -> list[Array]:
        """Paths are bfloat16, whose range needs no unit. To match float16 inputs, their remainder counts too."""
        rounded = _rounded(paths, jnp.bfloat16)
        if self.scratch.keys.dtype == jnp.bfloat16:
            return [rounded]
        return [rounded, _rounded(paths - intrinsics.widened(rounded, Fragment(*paths.shape)), jnp.bfloat16)]

    def _stage_paths(self, place: int, paths: Array) -> list[Ref]:
        """Writes paths to one of their two places in the scratch, and returns their panels."""
        slot = self.consumer.number * 2 + place
        for panel, part in enumerate(self._in_parts(paths)[: self.scratch.paths.panels]):
            self.scratch.paths.write_square(slot, panel, part)
        return panels_of(self.scratch.paths, slot)


def _crossed(first: Array, end: Array, paths: list[Ref]) -> Pairs:
    """Returns the products for d_decay, if each token's decay is on the paths of the rows from `first` up to `end`."""
    between = _intervals(first, end, -1.0, jnp.bfloat16)
    return [(between, panel) for panel in paths]


def _intervals(first: Array, end: Array, value: float, dtype: DTypeLike) -> Array:
    """Returns the square that has the value in each row's columns from `first` up to `end`, and else zero.

    A bound that is no multiple of 16 must lie among the 16 tokens of the row's own warp.
    """
    own_start = warp_products.block_rows() & -WARP_ROWS
    column = BLOCKS.column_numbers()
    is_inside = (column >= BLOCKS.per_row(first - own_start)) & (column < BLOCKS.per_row(end - own_start))
    own = _rounded(jnp.where(is_inside, value, 0.0), dtype)
    strips = []
    for start in range(0, CHUNK, WARP_ROWS):
        whole = jnp.where((first <= start) & (end > start), value, 0.0).astype(dtype)
        strips.append(warp_products.choose(own_start == start, own, BLOCKS.per_row(whole)))
    return jnp.concatenate(strips, axis=1)


def _rounded(tile: Array, dtype: DTypeLike) -> Array:
    return lax.optimization_barrier(tile.astype(dtype))  # or it is converted one element at a time
