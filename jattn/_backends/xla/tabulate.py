"""Computes small arrays entry by entry."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import take
from pallas_kernels.core.target import Target
from pallas_kernels.core.views import dense
from pallas_kernels.problems.survey import surveyed
from pallas_kernels.problems.table import Table


def tabulate(_: Target, tables: list[Table]) -> list[Array]:
    return list(map(_entries, surveyed(dense(tables))))


def _entries(table: Table) -> Array:
    operands = jax.tree.map(lambda x: _ZeroOutside(x) if x.ndim else x, table.operands)
    return jnp.broadcast_to(table.entry(*operands, *jnp.indices(table.shape)), table.shape).astype(table.dtype)


@dataclass(frozen=True)
class _ZeroOutside:
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __getitem__(self, index: Any) -> Array:
        return take(self.array, index)
