"""A function of a query and a key with the arrays that it reads: any mask but a tree's, or a score function."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import WHOLE, Along
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.formulas import Formula
from pallas_kernels.problems.patches import Patch

type Axis = Literal["request", "head", "query", "key", "query row", "key row", "query block", "key block"]
"""A "query" or "key" counts within its request, and a row within the packed q or k."""

_LETTERS = {"request": "b", "head": "h", "query row": "t", "key row": "t"}


def _along(operand: "Operand", _: Any) -> Along:
    if operand.axes is None:
        return WHOLE
    letters = "".join(_LETTERS.get(axis, "-") for axis in operand.axes)
    return Along(letters, operand.name, repeats=letters[0] == "b")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Operand:
    """An array with one value for each pair, which repeats along its axes of size 1 and along those that it lacks.

    The first axis is that of the requests or of rows. An array with no `axes` is a table, which the formula indexes.
    """

    values: Annotated[Ref, _along]
    axes: tuple[Axis, ...] | None = field(metadata={"static": True})
    name: str | None = field(default=None, metadata={"static": True})  # of the argument, if its sharding decides

    @property
    def sizes(self) -> dict[Axis, int]:
        """The axes along which the values differ."""
        return {axis: size for axis, size in zip(self.axes or (), self.values.shape, strict=False) if size > 1}

    def place(self, patch: Patch) -> tuple[Int, ...]:
        assert self.axes is not None
        return tuple(_index(patch, axis) if axis in self.sizes else 0 for axis in self.axes)


def _index(patch: Patch, axis: Axis) -> Int:
    if axis in ("request", "head"):
        return getattr(patch, axis)
    side, _, unit = axis.partition(" ")
    return getattr(patch.queries if side == "query" else patch.keys, unit or "number")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PairFunction:
    """The formula's inputs are "query", "key", "logit", and the operands by their numbers.

    A mask's one result says whether the key is visible. A score's are the new logit, and its derivative by the old.
    """

    formula: Formula = field(metadata={"static": True})
    operands: tuple[Operand, ...]

    @property
    def differs_by_head(self) -> bool:
        return any("head" in operand.sizes for operand in self.operands)

    def allows(self, patch: Patch) -> Array:
        return self._evaluate(self.formula, patch)[0]

    def touches(self, first_key: Array, end_key: Array) -> bool:
        """Only a list of tiles knows better."""
        return True

    def score(self, patch: Patch, logits: Array) -> tuple[Array, ...]:
        return self._evaluate(self.formula.only(self.formula.results[0]), patch, logits)

    def score_and_derivative(self, patch: Patch, logits: Array) -> tuple[Array, ...]:
        return self._evaluate(self.formula, patch, logits)

    def _evaluate(self, formula: Formula, patch: Patch, logits: Array | None = None) -> tuple[Array, ...]:
        tables: dict[Hashable, Any] = {}
        scalars: dict[Hashable, Array] = {} if logits is None else {"logit": logits}
        for name, side in (("query", patch.queries), ("key", patch.keys)):
            if name in formula.inputs:
                scalars[name] = patch.spread(side.number)
        for number, operand in enumerate(self.operands):
            if operand.axes is None:
                tables[number] = operand.values
            elif number in formula.inputs:
                scalars[number] = patch.take(operand.values, operand.place(patch))

        def evaluate(*values: Array) -> tuple[Array, ...]:
            inputs = tables | dict(zip(scalars, values, strict=True))
            return tuple(formula.evaluate(inputs, patch.take, patch.spread))

        if formula.obstacle is None:
            return evaluate(*scalars.values())
        # Only XLA gets here, and maps the function of scalars over its tile.
        takes, gives = (",".join("()" for _ in values) for values in (scalars, formula.results))
        results = jnp.vectorize(evaluate, signature=f"{takes}->{gives}")(*scalars.values())
        return results if isinstance(results, tuple) else (results,)
