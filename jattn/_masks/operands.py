"""Computes what a traced function needs for each request, head and token, and so makes it a function of pairs."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._backends import tables
from jattn._masks import tracing
from jattn._masks.cut import Recipe, cut
from jattn._masks.tracing import Traced
from pallas_kernels.core.sizes import scope_of
from pallas_kernels.problems import scalar_ops
from pallas_kernels.problems.formulas import Formula
from pallas_kernels.problems.pair_functions import Operand, PairFunction
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed
from pallas_kernels.problems.table import Table

type Sides = dict[str, Numbering]
"""Those of "query" and of "key"."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Numbering:
    """Says what i is for each query, or j for each key: its number within its request, plus that one's origin.

    With `kv_lens` the index is a position among the request's keys, and else a row of its array.
    """

    tokens: Segments
    kv_lens: Any = None
    q_offset: Any = None

    @property
    def is_shifted(self) -> bool:
        return self.tokens.is_packed or self.kv_lens is not None

    def origin(self, request: Array) -> Array:
        if self.kv_lens is None:
            return self.tokens.start(request)
        if self.q_offset is not None:
            return self.q_offset[request * (self.q_offset.shape[0] > 1)]
        return self.kv_lens[request] - self.tokens.length(request)


@dataclass(frozen=True)
class _Grid:
    """The places at which an operand has values."""

    axes: Any
    shape: tuple[int, ...]
    side: str | None = None

    @classmethod
    def of(cls, used: frozenset[Hashable], sides: Sides, heads: int) -> "_Grid":
        count = sides["query"].tokens.count
        heads = heads if "head" in used else 1
        name = next((name for name in sides if name in used), None)
        if name is None:
            return cls(("request", "head"), (count if "request" in used else 1, heads))
        side = sides[name]
        if side.tokens.is_packed:
            return cls((f"{name} row", "head"), (side.tokens.rows, heads), name)
        requests = count if "request" in used or side.is_shifted else 1
        return cls(("request", "head", name), (requests, heads, side.tokens.longest), name)

    def indices(self, sides: Sides, first: Array, head: Array, number: Array | None = None) -> dict[Hashable, Array]:
        """Returns what the function's arguments are at a place."""
        if self.side is None:
            return {"request": first, "head": head}
        side = sides[self.side]
        request = first
        if number is None:
            request = side.tokens.owner(first)
            number = first - side.tokens.start(request)
        return {
            "request": request,
            "head": head,
            self.side: number + side.origin(request) if side.is_shifted else number,
        }


def pair_function(traced: Traced, queries: Numbering, keys: Numbering, heads: int) -> PairFunction:
    return _pair_function(traced, queries, keys, heads, scope_of(queries.tokens.rows, keys.tokens.rows))


@functools.partial(jax.jit, static_argnames=("heads", "_scope"))
def _pair_function(traced: Traced, queries: Numbering, keys: Numbering, heads: int, _scope: Any) -> PairFunction:
    """The scope keeps a trace on symbols apart from one on ints, since no array's shape need tell them apart."""
    sides = {"query": queries, "key": keys}
    formula, recipes = cut(traced.formula, frozenset(name for name, side in sides.items() if side.is_shifted))
    operands = tuple(_operand(recipe, traced, sides, heads) for recipe in recipes)
    return PairFunction(formula, *tables.computed(operands))


def _operand(recipe: Recipe, traced: Traced, sides: Sides, heads: int) -> Operand:
    """Its values may still be a `Table`."""
    arrays: dict[Hashable, Array] = dict(enumerate(traced.arrays))
    if isinstance(recipe, str):
        side = sides[recipe]
        if traced.is_on_one_device:
            return Operand(Table((side.tokens.count,), Numbering.origin, (side,)), ("request",))
        return Operand(surveyed(side).origin(jnp.arange(side.tokens.count, dtype=jnp.int32)), ("request",))
    result = recipe.steps[-1]
    if result.shape:
        return Operand(tracing.compute(recipe, arrays), None)
    grid = _Grid.of(recipe.inputs, sides, heads)
    dtype = np.dtype(np.int32) if result.dtype.kind == "b" else scalar_ops.held_type(result.dtype)
    if result.name == "input" and result.detail in arrays:
        return Operand(arrays[result.detail].astype(dtype).reshape(grid.shape), grid.axes)
    if traced.is_on_one_device and recipe.obstacle is None:
        read = {number: x.reshape(x.shape or 1) for number, x in arrays.items() if number in recipe.inputs}
        return Operand(
            Table(grid.shape, functools.partial(_entry, recipe, grid, dtype), (read, sides), dtype), grid.axes
        )
    indices = grid.indices(surveyed(sides), *jnp.ix_(*(jnp.arange(size, dtype=jnp.int32) for size in grid.shape)))

    def of_scalars(*own: Array) -> Array:
        return tracing.compute(recipe, arrays | dict(zip(indices, own, strict=True))).astype(dtype)

    return Operand(jnp.broadcast_to(jnp.vectorize(of_scalars)(*indices.values()), grid.shape), grid.axes)


def _entry(recipe: Formula, grid: _Grid, dtype: Any, arrays: dict[Hashable, Any], sides: Sides, *place: Array) -> Array:
    zeros = sum(place[1:], place[0]) * 0

    def spread(number: Any) -> Array:
        return zeros == int(not number) if number.dtype.kind == "b" else zeros.astype(number.dtype) + number

    inputs = grid.indices(sides, *place) | arrays
    for step in recipe.steps:
        if step.name == "input" and step.detail in arrays and not step.shape:
            inputs[step.detail] = arrays[step.detail][zeros]
    return scalar_ops.converted(recipe.evaluate(inputs, lambda table, index: table[index], spread)[0], dtype)
