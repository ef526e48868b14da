"""Moves the keys of an accepted path to the start of their tree, in place.

    cache[root + i] = cache[root + accepted[i]], where root = kv_len - the tree's nodes

A block holds a tile of [all steps, up to 128 columns] of one request and head.
"""

import math

import jax
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.target import Target
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.problems.appends import Paths, arriving
from pallas_kernels.problems.keys import Contents, PagedKeys


def commit(_target: Target, keys: PagedKeys, paths: Paths) -> Contents:
    """A block has some columns of one head, and all steps: it reads them all before it writes one."""
    count, steps = paths.accepted.shape
    widths = (keys.k.shape[-1], keys.v.shape[-1])
    tile = Fragment.streaming(max(widths), run=math.gcd(8, *widths), max_columns=128 if steps <= 32 else 32, rows=steps)
    grid = count, keys.heads, pl.cdiv(max(widths), tile.columns)

    def body(inputs: tuple[PagedKeys, Paths], contents: Contents, _scratch: None) -> None:
        request, head, strip = unravel(block_index(), grid)
        keys, paths = inputs
        path = paths.follow(request, IN_WARP)
        column = strip * tile.columns
        keys, paths = indexed.with_vector_indexing((keys.holding(contents), paths), tile.row_layout)
        source, destination = (
            keys.index(*place, head) for place in paths.move(keys, request, tile.row_numbers(), path)
        )
        page = source[0]
        pages_end = keys.k.shape[0]
        scales = jax.tree.leaves(contents.codings)
        rows = [indexed.load_rows(pages, source, tile, column) for pages in contents.pages]
        entries = [indexed.gather(ref, source, tile.row_layout) for ref in scales]
        intrinsics.join_warps()  # every warp has read
        for pages, values in zip(contents.pages, rows, strict=True):
            indexed.store_rows(pages, destination, arriving(values, tile.per_row(page) < pages_end), tile, column)

        @pl.when(strip == 0)
        def _() -> None:
            for ref, values in zip(scales, entries, strict=True):
                indexed.scatter(ref, destination, arriving(values, page < pages_end), tile.row_layout)

    return launch("commit", body, (keys.emptied(), paths), keys.contents, blocks=math.prod(grid))
