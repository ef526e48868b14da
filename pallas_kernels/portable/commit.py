"""Moves the keys of an accepted path to the start of their tree, in place."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, clamp, unravel
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import F32, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.keys import Contents, PagedKeys, Place
from pallas_kernels.problems.survey import IN_WARP, Scan
from pallas_kernels.problems.trees import Path, follow


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paths:
    """Both backends use it."""

    accepted: Ref  # [requests, steps]
    sizes: Ref  # of the trees: one for all, or one each

    def nodes(self, request: Any) -> Array:
        return clamp(self.sizes[request if self.sizes.shape[0] > 1 else request * 0], 0, MAX_ROWS)

    def follow(self, request: Array, scan: Scan) -> Path:
        return follow(self.accepted, request, self.nodes(request), scan)

    def move(self, keys: PagedKeys, request: Int, step: Array, path: Path) -> tuple[Place, Place]:
        """Returns the source and the destination of a step. Either may lack a page.

        A bad request moves nothing. The first key of its tree arrives from no page instead, which makes it NaN.
        """
        kv_len = clamp(keys.lengths[request], 0, MAX_ROWS)
        root = kv_len - self.nodes(request)
        is_bad = (kv_len > 0) & (path.is_bad | ((root < 0) & (path.length > 0)))
        node = self.accepted[request, jnp.minimum(step, self.accepted.shape[1] - 1)]
        moves = (step < choose(is_bad, 0, path.length)) & (node != step)
        source = jnp.where(moves, root + node, -1)
        destination = jnp.where(moves, root + step, -1)
        destination = choose(step < choose(is_bad, 1, 0), jnp.maximum(root, 0), destination)
        return keys.find(request, source), keys.find(request, destination)


def arriving(values: Array, is_found: Array) -> Array:
    """A key whose page is missing arrives as NaN, so that the rejected key in its place is not taken for it."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return jnp.where(is_found, values.astype(F32), jnp.nan)


def commit(keys: PagedKeys, paths: Paths) -> Contents:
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
        scales = jax.tree.leaves(contents[2:])
        rows = [indexed.load_rows(pages, source, tile, column) for pages in contents[:2]]
        entries = [indexed.gather(ref, source, tile.row_layout) for ref in scales]
        plgpu.commit_smem()  # every warp has read
        for pages, values in zip(contents[:2], rows, strict=True):
            indexed.store_rows(pages, destination, arriving(values, tile.per_row(page) < pages_end), tile, column)

        @pl.when(strip == 0)
        def _() -> None:
            for ref, values in zip(scales, entries, strict=True):
                indexed.scatter(ref, destination, arriving(values, page < pages_end), tile.row_layout)

    return launch("commit", body, (keys.emptied(), paths), keys.contents, blocks=count * grid[1] * grid[2])
