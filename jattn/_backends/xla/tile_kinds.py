"""Tells which tiles of pairs a call's masks leave to visit."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.indexing import take
from pallas_kernels.core.integers import divide
from pallas_kernels.core.types import Int
from pallas_kernels.problems.pair_functions import Operand, PairFunction
from pallas_kernels.problems.patches import BLOCK, Patch, Side
from pallas_kernels.problems.tile_kinds import Extremes, TileShape, as_bounds
from pallas_kernels.problems.tile_kinds import classify as classify


def patch(request: Int, head: Int, queries: tuple[Array, Int | None], keys: tuple[Array, Int | None]) -> Patch:
    """Each side is given by its numbers and its request's first row. Here all indices broadcast by themselves."""
    of_queries, of_keys = (Side(number, start, divide(number, BLOCK)) for number, start in (queries, keys))
    return Patch(request, head, of_queries, of_keys, take, jnp.asarray)


def extremes(masks: Sequence[PairFunction], shape: TileShape) -> Extremes:
    return [[_extremes(operand, shape) for operand in mask.operands] for mask in masks]


def _extremes(operand: Operand, shape: TileShape) -> Array | None:
    type_ = shape.extremes_type(operand)
    if type_ is None:
        return None
    window = [shape.along(axis) if axis in operand.sizes else 1 for axis in operand.axes or ()]
    padding = [(0, -size % span) for size, span in zip(operand.values.shape, window, strict=True)]
    limits = (
        (-jnp.inf, jnp.inf) if type_.dtype.kind == "f" else (jnp.iinfo(type_.dtype).min, jnp.iinfo(type_.dtype).max)
    )
    least, most = (jnp.asarray(type_.dtype.type(limit), type_.dtype) for limit in limits)
    low, high = as_bounds(operand.values, type_.dtype)
    ends = (low, most, lax.min), (high, least, lax.max)
    return jnp.stack([lax.reduce_window(*end, window, window, padding) for end in ends])
