"""Fetches tiles of keys by TMA, with the copies shared out among the warps. Single latent rows come by `cp.async`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device.fragments import ROWS, WARPS
from pallas_kernels.device.intrinsics import each_warp
from pallas_kernels.device.machine import Loads, Window
from pallas_kernels.problems.keys import ChosenKeys, Keys, PagedKeys, Place
from pallas_kernels.tiled.memory.key_copy import KeyCopy
from pallas_kernels.tiled.memory.kv_stream import KeyStream
from pallas_kernels.tiled.memory.tiles import Tiles

_LOOKUPS_AT_ONCE = 4


def keys_per_copy(keys: Keys) -> int:
    """Returns how many keys one TMA copy takes. A request's only page may be overrun, since no key follows it."""
    if not isinstance(keys, PagedKeys):
        return ROWS
    is_plain = keys.v is not None and not keys.is_quantised
    is_uneven = keys.page_size > ROWS and keys.page_size % ROWS != 0
    return ROWS if is_plain and is_uneven and keys.table.shape[1] == 1 else math.gcd(keys.page_size, ROWS)


def arrivals(copies: int) -> int:
    """Returns how many arrivals the barrier of a `share_out` of so many copies has to await."""
    return max(WARPS, copies)


def share_out(copies: int, copy: Callable[[Array], None], barrier: Ref) -> None:
    """Lets the warps take the copies in turn. If all ran the code for each, they would slow the warps that compute.

    A warp without one arrives all the same, so that it cannot fall a turn of the pipeline behind.
    """

    def serve(warp: Array) -> None:
        whole = copies - copies % WARPS
        if whole:
            pl.loop(0, whole, step=WARPS, unroll=whole <= 2 * WARPS)(lambda first: copy(first + warp))
        if whole < copies:
            pl.when(whole + warp < copies)(lambda: copy(whole + warp))
        if copies < WARPS:
            pl.when(warp >= copies)(lambda: plgpu.barrier_arrive(barrier))

    each_warp(serve)


def _is_by_rows(keys: Keys) -> bool:
    """TMA would take five times as long for those."""
    return isinstance(keys, ChosenKeys)


def received(stream: KeyStream, keys: Keys, i: Int) -> Array:
    """Waits for a tile of keys, and returns its slot. The rows outside the request's keys are zeros."""
    return stream.keys(i) if _is_by_rows(keys) else stream.cleaned(stream.k, i)


def tile_arrivals(keys: Keys, tiles: Tiles) -> int:
    return 1 if _is_by_rows(keys) else arrivals(tiles.rows // keys_per_copy(keys) * tiles.panels)


def tile_loads(keys: Keys, request: Array, head: Array, first_key: Array, size: int) -> Loads:
    """Returns the copies for a tile of K and of V. A warp copies panels of a few long runs, or else whole runs."""
    if _is_by_rows(keys):
        return KeyCopy.of(keys, request, head, first_key, size, (0, keys.length(request))).loads()
    run_length = keys_per_copy(keys)
    runs = size // run_length

    def find(run: Int) -> Place:
        return keys.find(request, first_key + run * run_length)

    # A few long runs are looked up now, so that the wait for a free slot hides it.
    early = [find(run) for run in range(runs if runs < WARPS else 0)]

    def load(source: Ref, rest: Ref | None, shift: Array | None, tiles: Tiles, slot: Array, barrier: Ref) -> None:
        def rows_of(array: Ref, place: Place, head: Int) -> Window:
            page, row = place
            return Window(array, keys.index(page, pl.ds(row if shift is None else row + shift, run_length), head))

        def copy(piece: Array) -> None:
            run, panel = split(piece, tiles.panels)
            place = early[0]
            own = source.shape[-1]
            for other in range(1, runs):
                place = jax.tree.map(functools.partial(jnp.where, run == other), early[other], place)
            load_panel = functools.partial(tiles.load_panel, slot, run * run_length, panel)
            if rest is None:
                return load_panel(rows_of(source, place, head), barrier)
            lax.cond(
                panel * tiles.columns < own,
                lambda: load_panel(rows_of(source, place, head), barrier),
                lambda: load_panel(rows_of(rest, place, 0), barrier, -own),
            )

        def by_run(warp: Array) -> None:
            batch = min(runs // WARPS, _LOOKUPS_AT_ONCE)

            @pl.loop(0, runs // WARPS, step=batch)
            def _(first: Array) -> None:
                own = [(first + n) * WARPS + warp for n in range(batch)]
                for run, place in zip(own, list(map(find, own)), strict=True):
                    tiles.load(slot, run * run_length, rows_of(source, place, head), barrier)

        share_out(runs * tiles.panels, copy, barrier) if early else each_warp(by_run)

    shift = keys.value_shift(request)
    return Loads(functools.partial(load, keys.k, keys.k_rope, None), functools.partial(load, keys.v, None, shift))
