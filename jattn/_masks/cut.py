"""Cuts a traced function in two: what is computed once for each token, and what is left to do for each pair.

The first part is computed before the attention, where any of JAX's operations works.
"""

import functools
from typing import Any

from jax import lax

from jattn._masks import tracing
from jattn._masks.steps import INT32, Steps
from pallas_kernels.problems import scalar_ops
from pallas_kernels.problems.formulas import Formula

_SIDES = frozenset({"query", "key"})
_CHEAP = frozenset({"add", "sub", "neg", "min", "max", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"})
_CHEAP |= {"convert_element_type"}


type Recipe = Formula | str
"""An operand's formula, or the name of the side whose origins it holds."""


@functools.lru_cache(maxsize=1024)
def cut(whole: Formula, shifted: frozenset[str]) -> tuple[Formula, tuple[Recipe, ...]]:
    """Returns the formula for a pair, and its operands' recipes. On the `shifted` sides, an index has an origin."""
    given = Steps()
    results = given.extend(whole)
    pair = Steps()
    recipes: list[Recipe] = []

    def operand(recipe: Recipe, dtype: Any, shape: tuple[int, ...] = ()) -> int:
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
