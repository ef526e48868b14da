"""Linear attention for prompts: a scan over chunks of 64 tokens, on the tensor cores.

A block owns 64 value columns of one head, and keeps their state, transposed, in float32 accumulators.
A decay is only ever multiplied by a distance >= 0, so no exponential can overflow.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import indexed, tiles
from pallas_kernels.aliases import Int, Ref
from pallas_kernels.integers import divide_up, split
from pallas_kernels.launch import block_index, launch
from pallas_kernels.recurrence import Recurrence, Sequence
from pallas_kernels.registers import F32, LOG2E, Fragment
from pallas_kernels.ring import Ring
from pallas_kernels.tiles import PANEL, ROWS, Tiles

CHUNK = ROWS
_STAGES = 2
_SQUARE = Fragment(CHUNK, PANEL)


class Shared(NamedTuple):
    q: Ring  # a step per chunk and query head
    k: Ring
    v: Ring
    state: Tiles  # rounded, as an operand
    state_scales: Ref | None
    out: Tiles


def linear_scan(problem: Recurrence, results: Any) -> tuple[Array, Array]:
    """Serves requests of two tokens or more, and zeroes the output rows that no token owns."""
    tokens, dtype, key_dim = problem.tokens, problem.q.dtype, problem.q.shape[-1]
    strips, gaps = tiles.panels_for(problem.v.shape[-1]), int(tokens.is_packed)
    # Most requests of a packed batch may be single steps. Blocks that skip many each cost less than idle ones.
    numbers = tokens.count + 2 * gaps
    stride = min(numbers, pl.cdiv(tokens.rows, CHUNK)) if gaps else numbers

    def body(problem: Recurrence, results: tuple[Ref, Ref], shared: Shared) -> None:
        block, strip = split(block_index(), strips)
        first, head = split(block, problem.heads)

        @pl.loop(0, divide_up(numbers - first, stride))
        def _(turn: Array) -> None:
            sequence = problem.sequence(first + turn * stride - gaps, results[1].shape[0])
            scan = _Scan(problem, sequence, head, strip * PANEL, shared, *results)
            pl.when(sequence.length > 1)(scan.run)
            pl.loop(sequence.length, sequence.span, step=CHUNK)(scan.zero_rows)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def ring(width: int) -> Ring:
        return Ring.allocate(Tiles.allocate(_STAGES, CHUNK, width, dtype), _STAGES, copies=tiles.panels_for(width))

    shared = Shared(
        q=ring(key_dim),
        k=ring(key_dim),
        v=ring(PANEL),
        state=Tiles.allocate(1, PANEL, key_dim, dtype),
        state_scales=plgpu.SMEM((PANEL,), F32) if dtype == jnp.float16 else None,
        out=Tiles.allocate(1, CHUNK, PANEL, dtype),
    )
    blocks = stride * problem.heads * strips
    return launch("linear_scan", body, problem, results, blocks=blocks, scratch=shared, manual_barriers=True)


@dataclass(frozen=True)
class _Scan:
    """One block's share of one request."""

    problem: Recurrence
    sequence: Sequence
    head: Array
    column: Array
    shared: Shared
    out_ref: Ref
    states: Ref

    def run(self) -> None:
        problem, shared, group = self.problem, self.shared, self.problem.group
        rate, chunks = -problem.decay_of(self.head) * LOG2E, divide_up(self.sequence.length, CHUNK)
        for step in range(_STAGES):
            self._fetch_queries(step)
            self._fetch_keys(step)
        gap = _SQUARE.minus_columns(_SQUARE.row_numbers())
        within = jnp.where(gap >= 0, jnp.exp2(rate * jnp.maximum(gap, 0)) * problem.scale[0], 0.0)
        carried = jnp.exp2(rate * (_SQUARE.row_numbers() + 1).astype(F32)) * problem.scale[0]

        def advance(chunk: Array, state: Array) -> Array:
            count = jnp.minimum(self.sequence.length - chunk * CHUNK, CHUNK)
            self._publish(state)
            for ring in (shared.k, shared.v):
                ring.tiles.keep_rows(ring.wait(chunk), 0, count)
            slot = shared.k.slot(chunk)

            def answer(member: Int) -> None:
                queries = shared.q.tiles, shared.q.wait(chunk * group + member)
                scores = tiles.row_products(*queries, shared.k.tiles, slot) * within
                out = self._unscale(tiles.row_products(*queries, shared.state, 0)) * _SQUARE.per_row(carried)
                out = tiles.add_weighted_rows(out, scores.astype(problem.q.dtype), shared.v.tiles, slot)
                self._write(out, chunk * CHUNK, count, member)
                self._fetch_queries(chunk * group + member + _STAGES)

            answer(0) if group == 1 else pl.loop(0, group)(answer)
            state = self._update(state, slot, rate, count)
            plgpu.commit_smem()  # every warp has finished with the slots before they are refilled
            self._fetch_keys(chunk + _STAGES)
            return state

        tile, earlier = Fragment(PANEL, shared.k.tiles.panels * PANEL), problem.earlier_states(self.states)
        element = self.head, tile.column_numbers(), tile.per_row(tile.row_numbers() + self.column)
        state = (
            tile.full(0.0)
            if earlier is None
            else indexed.gather(earlier, (self.sequence.source, *element), tile.layout)
        )
        state = lax.fori_loop(0, chunks, advance, state)
        indexed.scatter(self.states, (self.sequence.slot, *element), state, tile.layout)

    def zero_rows(self, first_token: Array) -> None:
        @pl.loop(0, self.problem.group)
        def _(member: Array) -> None:
            self._scatter(_SQUARE.full(0.0), first_token, self.sequence.span - first_token, member)

    def _rows(self, ref: Ref, first_token: Int, head: Array) -> Ref:
        return ref.at[pl.ds(self.sequence.start + first_token, CHUNK), head]

    def _fetch_queries(self, step: Int) -> None:
        chunk, member = split(step, self.problem.group)

        @pl.when(chunk * CHUNK < self.sequence.length)
        def _() -> None:
            source = self._rows(self.problem.q, chunk * CHUNK, self.head * self.problem.group + member)
            self.shared.q.fill(step, lambda tiles, slot, barrier: tiles.load(slot, 0, source, barrier))

    def _fetch_keys(self, chunk: Int) -> None:
        @pl.when(chunk * CHUNK < self.sequence.length)
        def _() -> None:
            k, v = (self._rows(ref, chunk * CHUNK, self.head) for ref in (self.problem.k, self.problem.v))
            self.shared.k.fill(chunk, lambda tiles, slot, barrier: tiles.load(slot, 0, k, barrier))
            self.shared.v.fill(chunk, lambda tiles, slot, barrier: tiles.load(slot, 0, v, barrier, self.column))

    def _publish(self, state: Array) -> None:
        """Rounds the state into shared memory. A sum can outgrow float16, so there each value column is scaled."""
        if self.shared.state_scales is not None:
            scales = jnp.maximum(jnp.abs(state).max(axis=1) * 2.0**-14, 1.0)
            self.shared.state_scales[...] = scales
            state *= Fragment(*state.shape).per_row(1 / scales)
        self.shared.state.write(0, state)
        plgpu.commit_smem()

    def _unscale(self, out: Array) -> Array:
        if self.shared.state_scales is None:
            return out
        return out * _SQUARE.per_column(
            plgpu.load(self.shared.state_scales, layout=_SQUARE.column_layout, optimized=False)
        )

    def _update(self, state: Array, slot: Array, rate: Array, count: Array) -> Array:
        """Adds a chunk. The decayed values go in as a rounded part and its remainder, so the state loses no bits."""
        dtype, keys = self.problem.q.dtype, self.shared.k.tiles
        values = plgpu.load(self.shared.v.tiles.panel(slot, 0).T, layout=_SQUARE.layout).astype(F32)
        values *= jnp.exp2(rate * jnp.maximum(_SQUARE.minus_columns(count - 1), 0))
        rounded = lax.optimization_barrier(values.astype(dtype))  # or it is converted twice, once slowly
        parts = rounded, (values - rounded.astype(F32)).astype(dtype)

        def add(accumulator: Ref) -> None:
            for part in parts:
                tiles.issue_weighted_rows(accumulator, part, keys, slot)

        return pl.run_state(add)(plgpu.ACC.init(state * jnp.exp2(rate * count.astype(F32))))

    def _write(self, out: Array, first_token: Array, count: Array, member: Int) -> None:
        """Also waits for every warp, so the slot of the queries may be refilled afterwards."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the last copy has left the staging tile

        def by_tma() -> None:
            self.shared.out.write(0, out)
            plgpu.commit_smem()
            rows = self._rows(self.out_ref, first_token, self.head * self.problem.group + member)
            self.shared.out.store(0, 0, rows, self.column)
            plgpu.commit_smem_to_gmem_group()

        lax.cond(count == CHUNK, by_tma, lambda: self._scatter(out, first_token, count, member))

    def _scatter(self, out: Array, first_token: Array, count: Array, member: Int) -> None:
        token = _SQUARE.row_numbers()
        row = jnp.where(token < count, self.sequence.start + first_token + token, -1)
        indexed.store_rows(self.out_ref, (row, self.head * self.problem.group + member), out, _SQUARE, self.column)
