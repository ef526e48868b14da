"""Cuts a traced function in two: what is computed once for each token, and what is left to do for each pair.

XLA computes the first part before the attention, so any of JAX's operations works there.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._masks import tracing
from jattn._masks.steps import INT32, Steps
from jattn._masks.tracing import Traced
from pallas_kernels.problems import scalar_ops
from pallas_kernels.problems.formulas import Formula
from pallas_kernels.problems.pair_functions import Operand, PairFunction
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed

_SIDES = frozenset({"query", "key"})
_CHEAP = frozenset({"add", "sub", "neg", "min", "max", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"})
_CHEAP |= {"convert_element_type"}


class Numbering(NamedTuple):
    """Says what i is for each query, or j for each key: its number within its request, plus that one's origin."""

    tokens: Segments
    origins: Array | None = None  # [requests]


@functools.partial(jax.jit, static_argnames="heads")
def pair_function(traced: Traced, queries: Numbering, keys: Numbering, heads: int) -> PairFunction:
    sides = {"query": queries, "key": keys}
    shifted = frozenset(name for name, side in sides.items() if side.origins is not None)
    formula, recipes = _cut(traced.formula, shifted)
    arrays: dict[Hashable, Array] = dict(enumerate(traced.arrays))
    return PairFunction(formula, tuple(_operand(recipe, arrays, sides, heads) for recipe in recipes))


@functools.lru_cache(maxsize=1024)
def _cut(whole: Formula, shifted: frozenset[str]) -> tuple[Formula, tuple[Formula | str, ...]]:
    """Returns the formula for a pair, and for each of its operands a formula, or the side whose origins it holds."""
    given = Steps()
    results = given.extend(whole)
    pair = Steps()
    recipes: list[Formula | str] = []

    def operand(recipe: Formula | str, dtype: Any, shape: tuple[int, ...] = ()) -> int:
        recipes.append(recipe)
        return pair.input(len(recipes) - 1, dtype, shape)

    @functools.cache
    def is_free(value: int) -> bool:
        """Whether a kernel has the value without a load for each token, and with next to no work."""
        step = given[value]
        if step.shape or not given.inputs_of[value] & _SIDES:
            return not step.shape
        return step.name == "input" or (step.name in _CHEAP and all(map(is_free, step.operands)))

    def is_per_pair(value: int) -> bool:
        step = given[value]
        inputs = given.inputs_of[value]
        if "logit" in inputs or inputs >= _SIDES:
            return True
        if step.dtype is None or step.shape or step.dtype.name not in scalar_ops.TYPES:
            return step.dtype is None or bool(inputs.intersection(tracing.INDICES))  # no operand could hold it
        if not inputs:
            return not given.formula(value).obstacle and step.name != "lookup"
        return bool(inputs & _SIDES) and is_free(value)

    @functools.cache
    def in_pair(value: int) -> int:
        step = given[value]
        if not is_per_pair(value):
            return operand(given.formula(value), step.dtype, step.shape)
        own = pair.add(step._replace(operands=tuple(map(in_pair, step.operands))))
        is_shifted = step.name == "input" and step.detail in shifted
        return pair.apply(lax.add_p, own, operand(step.detail, INT32)) if is_shifted else own

    return pair.formula(*map(in_pair, results)), tuple(recipes)


def _operand(recipe: Formula | str, arrays: dict[Hashable, Array], sides: dict[str, Numbering], heads: int) -> Operand:
    if isinstance(recipe, str):
        return Operand(sides[recipe].origins, ("request",))
    if recipe.steps[-1].shape:
        table = tracing.compute(recipe, arrays)
        is_wide = table.dtype.name in scalar_ops.TYPES and table.dtype.itemsize > 4
        return Operand(scalar_ops.converted(table, table.dtype) if is_wide else table, None)
    indices, axes = _indices(recipe.inputs, sides, heads)

    def of_scalars(*own: Array) -> Array:
        value = tracing.compute(recipe, arrays | dict(zip(indices, own, strict=True)))
        return value.astype(jnp.int32 if value.dtype == bool else scalar_ops.held_type(value.dtype))

    return Operand(jnp.vectorize(of_scalars)(*indices.values()), axes)


def _indices(used: frozenset[Hashable], sides: dict[str, Numbering], heads: int) -> tuple[dict[Hashable, Array], Any]:
    """Returns the indices for which an operand has values, which broadcast to its shape, and its axes."""
    count = sides["query"].tokens.count
    request = jnp.arange(count if "request" in used else 1, dtype=jnp.int32)
    head = jnp.arange(heads if "head" in used else 1, dtype=jnp.int32)
    name = next((name for name in sides if name in used), None)
    if name is None:
        return {"request": request[:, None], "head": head[None]}, ("request", "head")
    tokens, origins = sides[name]
    if not tokens.is_packed:
        number = jnp.arange(tokens.longest, dtype=jnp.int32)[None, None]
        index = number if origins is None else number + origins[:, None, None]
        return {"request": request[:, None, None], "head": head[None, :, None], name: index}, ("request", "head", name)
    assert origins is not None
    tokens = surveyed(tokens)
    row = jnp.arange(tokens.rows, dtype=jnp.int32)[:, None]
    owner = tokens.owner(row)
    index = row - tokens.start(owner) + origins[owner]
    return {"request": owner, "head": head[None], name: index}, (f"{name} row", "head")
