"""Computes small arrays entry by entry, so that work on lengths, offsets and LSEs is one kernel and needs no XLA.

    result[index] = table.entry(*table.operands, *index)

A block computes 512 entries of one table, as a tile of [16, 32].
"""

import itertools
import math

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import LANES, Fragment
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.table import Table


def tabulate(_target: Target, tables: list[Table]) -> list[Array]:
    tile = Fragment.streaming(LANES, run=1, rows=16)
    size = tile.rows * tile.columns
    edges = list(itertools.accumulate((pl.cdiv(math.prod(table.shape), size) for table in tables), initial=0))

    def fill(table: Table, result: Ref, first: int, end: int) -> None:
        @pl.when((block_index() >= first) & (block_index() < end))
        def _() -> None:
            number = tile.per_row(tile.row_numbers() * tile.columns) + tile.column_numbers()
            index = unravel(number + (block_index() - first) * size, table.shape)
            entries = table.entry(*indexed.with_vector_indexing(table.operands, tile.layout), *index)
            indexed.scatter(result, index, jnp.broadcast_to(entries, tile.shape), tile.layout)

    def body(tables: list[Table], results: list[Ref], _scratch: None) -> None:
        for table, result, blocks in zip(tables, results, itertools.pairwise(edges), strict=True):
            fill(table, result, *blocks)

    return launch("tabulate", body, tables, [table.result_type() for table in tables], blocks=edges[-1])
