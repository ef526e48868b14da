"""One head's gradients from its `ValueSums`, when each channel has a decay of its own.

This transposes the forward pass's products level by level. At each of the six levels, q and k are faded to the anchor
of their block, before which a token writes and from which on it reads. For the `weights` between the block's halves:

    d_q     += left * (weights of q @ faded k)
    d_k     += left * (weights of q.T @ faded q + (weights of k + weights of k.T) @ faded k)
    d_decay -= between.T @ (q * its share of d_q + k * its share of d_k)

`between` marks the decays between each token and its anchor. So every term is a path that crosses the decay, and
nothing cancels. The paths from and to the states are two more levels, with the chunk's ends for anchors.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.device import intrinsics, warp_products
from pallas_kernels.device.fragments import WARP_ROWS
from pallas_kernels.device.warp_products import BLOCKS
from pallas_kernels.hopper.gated.channel_decays import DECAY_UNIT, anchor_of, gather_decays, rounded_decays
from pallas_kernels.hopper.gated.gates import TOKEN_LANES
from pallas_kernels.hopper.gated.run import along_columns, panels_of, products
from pallas_kernels.hopper.gated_backward.consumer import (
    HALF_SQUARE,
    Consumer,
    KeyGradients,
    Scales,
    from_units,
    row_sums,
)
from pallas_kernels.hopper.gated_backward.layout import ChannelScratch, Partial
from pallas_kernels.hopper.gated_backward.tasks import Head
from pallas_kernels.hopper.gated_backward.value_sums import ValueSums, value_sums
from pallas_kernels.hopper.linear.chunks import CHUNK, SQUARE

_LEVELS = CHUNK.bit_length() - 1


class _Totals(NamedTuple):
    d_q: Array
    d_k: Array
    d_decay: Array
    written: Array  # the paths that start at each token, before its strength


def add_head(consumer: Consumer, scales: Scales, head: Head, totals: KeyGradients) -> KeyGradients:
    task = head.task
    assert task.shared.channels is not None
    rows = task.rows(warp_products.block_rows())
    decays = gather_decays(task.inputs.problem.rule.decay, rows, head.number, consumer.column)
    task.shared.channels.decays.write_square(consumer.number, 0, rounded_decays(decays))
    sums = value_sums(consumer, head)
    plgpu.barrier_wait(task.shared.barriers.gates_ready.at[head.gate_slot])
    unit = _share_pairs(consumer, scales, sums)
    levels = _Levels(consumer.afresh(), task.shared.channels, consumer.strengths(head, scales), unit)
    own = levels.add_own_keys(levels.add_states(scales, sums, totals))
    own = lax.fori_loop(0, _LEVELS, lambda i, own: levels._replace(consumer=consumer.afresh()).add_level(i, own), own)

    consumer.store_panel(consumer.gradients.decay, task.rows(warp_products.block_rows()), head.number, own.d_decay)
    if consumer.gradients.strength is not None:
        consumer.share(Partial.WRITTEN, own.written)
        consumer.meet()
        pl.when(consumer.number == 0)(
            lambda: consumer.store_strength_gradient(head, consumer.total(Partial.WRITTEN, TOKEN_LANES.column_layout))
        )
    consumer.close_exchange()
    return KeyGradients(own.d_q, own.d_k)


def _share_pairs(consumer: Consumer, scales: Scales, sums: ValueSums) -> Array | None:
    """Shares the weights, which have neither decay nor strength, and returns their unit."""
    ahead = consumer.writers_ahead()
    factors = zip(sums.pairs, (scales.q, -scales.k), strict=False)
    weights = [pairs * HALF_SQUARE.per_row(factor) for pairs, factor in factors]
    unit = consumer.publish_weights([jnp.where(ahead > 0, weight, 0.0) for weight in weights])
    consumer.share(Partial.OWN, row_sums(jnp.where(ahead == 0, weights[0], 0.0)))
    consumer.share(Partial.CROSSING, sums.crossing)
    consumer.meet()
    return unit


class _Levels(NamedTuple):
    consumer: Consumer
    scratch: ChannelScratch
    strength: Array
    unit: Array | None  # of the weights

    def add_states(self, scales: Scales, sums: ValueSums, totals: KeyGradients) -> _Totals:
        """The paths that cross the whole chunk join those that end at its last token."""
        consumer = self.consumer
        row = warp_products.block_rows()
        leaving = sums.writes * self._left(row + 1, row * 0 + CHUNK)
        d_k = totals.k + leaving * SQUARE.per_row(self.strength)
        leaving *= consumer.own_keys()
        written = row_sums(leaving)
        self._stage_paths(leaving * SQUARE.per_row(self.strength))
        d_decay = self._add_paths(None, row * 0, row)

        row = warp_products.block_rows()
        left = self._left(row * 0, row + 1)
        answered = sums.reads[0] * left * SQUARE.per_row(scales.q)
        d_q = totals.q + answered
        paths = answered * consumer.own_queries()
        for reads in sums.reads[1:]:
            recalled = reads * left * SQUARE.per_row(-scales.k)
            d_k += recalled
            paths += recalled * consumer.own_keys()
        crossing = along_columns(consumer.task.shared.partials.at[consumer.number, int(Partial.CROSSING)])
        paths += left * SQUARE.per_row(jnp.where(row == CHUNK - 1, 1.0, 0.0)) * crossing
        intrinsics.join_warps()  # the scratch may now be overwritten
        self._stage_paths(paths)
        return _Totals(d_q, d_k, self._add_paths(d_decay, row, row * 0 + CHUNK), written)

    def add_own_keys(self, totals: _Totals) -> _Totals:
        """A token's own key reaches its query unfaded."""
        own = self.consumer.total(Partial.OWN, SQUARE.row_layout)
        weight = SQUARE.per_row(own * self.strength)
        queries = self.consumer.own_queries()
        keys = self.consumer.own_keys()
        written = totals.written + own * row_sums(queries * keys)
        return _Totals(totals.d_q + weight * keys, totals.d_k + weight * queries, totals.d_decay, written)

    def add_level(self, level: Array, totals: _Totals) -> _Totals:
        consumer = self.consumer
        scratch = self.scratch
        size = 1 << level
        row = warp_products.block_rows()
        anchor = anchor_of(row, size)
        writes = row < anchor
        left = self._left(jnp.minimum(row + 1, anchor), jnp.maximum(row + 1, anchor))
        strength = SQUARE.per_row(jnp.where(writes, self.strength, 1.0))
        scratch.queries.write_square(consumer.number, 0, consumer.own_queries() * left)
        scratch.keys.write_square(consumer.number, 0, consumer.own_keys() * left * strength)
        plgpu.commit_smem()

        other_half = (row ^ size) & -size
        corners = _intervals(other_half, other_half + size, 1.0, scratch.keys.dtype)
        queries, keys = (x.panel(consumer.number, 0) for x in (scratch.queries, scratch.keys))
        read = consumer.task.shared.weights.read_square
        left = from_units(left, self.unit)
        (to_queries,) = products([(read(0, transposed=True) * corners, keys)])
        to_queries *= left
        d_q = totals.d_q + to_queries
        owed = self._stage_first_part(to_queries * consumer.own_queries())

        pairs = [(read(0) * corners, queries)]
        if consumer.task.layout.recalls:
            pairs.append(((read(1) + read(1, transposed=True)) * corners, keys))
        (to_keys,) = products(pairs)
        to_keys *= left
        d_k = totals.d_k + to_keys * strength
        to_keys *= consumer.own_keys()
        written = totals.written + jnp.where(writes, row_sums(to_keys), 0.0)
        self._stage_second_part(owed, to_keys * strength)

        half = row & -size
        d_decay = self._add_paths(totals.d_decay, jnp.where(writes, half, row), jnp.where(writes, row, half + size))
        return _Totals(d_q, d_k, d_decay, written)

    def _left(self, first: Array, end: Array) -> Array:
        """Returns what remains, for each row, after the decays of the tokens from its `first` up to its `end`."""
        decays = self.scratch.decays.panel(self.consumer.number, 0)
        return jnp.exp2(products([(_intervals(first, end, -DECAY_UNIT, jnp.float16), decays)])[0])

    def _stage_paths(self, paths: Array) -> None:
        """Stages a rounded part and its remainder."""
        rounded = lax.optimization_barrier(paths.astype(self.scratch.paths.dtype))
        self.scratch.paths.write_square(self.consumer.number, 0, rounded)
        self.scratch.paths.write_square(self.consumer.number, 1, paths - intrinsics.widened(rounded, SQUARE))
        plgpu.commit_smem()

    def _stage_first_part(self, paths: Array) -> Array | None:
        """Frees the registers, unless float16 inputs call for more precision. Then it returns the paths."""
        if self.scratch.keys.dtype == jnp.float16:
            return paths
        self.scratch.paths.write_square(self.consumer.number, 0, paths)
        return None

    def _stage_second_part(self, owed: Array | None, paths: Array) -> None:
        if owed is not None:
            return self._stage_paths(owed + paths)
        self.scratch.paths.write_square(self.consumer.number, 1, paths)
        return plgpu.commit_smem()

    def _add_paths(self, d_decay: Array | None, first: Array, end: Array) -> Array:
        """Each token's decay is on the staged paths of the rows from its `first` up to its `end`."""
        tiles = self.scratch.paths
        between = _intervals(first, end, -1.0, tiles.dtype)
        pairs = [(between, part) for part in panels_of(tiles, self.consumer.number)]
        return products(pairs, starts=[] if d_decay is None else [d_decay])[0]


def _intervals(first: Array, end: Array, value: float, dtype: DTypeLike) -> Array:
    """Returns the square that has the value in each row's columns from `first` up to `end`, and else zero.

    A bound that is no multiple of 16 must lie among the 16 tokens of the row's own warp.
    """
    own_start = warp_products.block_rows() & -WARP_ROWS
    column = BLOCKS.column_numbers()
    is_inside = (column >= BLOCKS.per_row(first - own_start)) & (column < BLOCKS.per_row(end - own_start))
    own = lax.optimization_barrier(jnp.where(is_inside, value, 0.0).astype(dtype))
    strips = []
    for start in range(0, CHUNK, WARP_ROWS):
        whole = jnp.where((first <= start) & (end > start), value, 0.0).astype(dtype)
        strips.append(warp_products.choose(own_start == start, own, BLOCKS.per_row(whole)))
    return jnp.concatenate(strips, axis=1)
