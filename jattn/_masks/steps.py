"""Builds a formula step by step."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.core.sizes import varies
from pallas_kernels.problems.formulas import Application, Formula, Step

INT32 = np.dtype(np.int32)
BOOL = np.dtype(bool)

_OF_THE_MESH = "sharding", "out_sharding"  # a formula also runs on one device's share, where those would not fit


class Steps:
    """Each method returns the number of a value. A step that is already there is not added again."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._numbers: dict[Step, int] = {}
        self.inputs_of: list[frozenset[Hashable]] = []  # that each value depends on

    def __getitem__(self, number: int) -> Step:
        return self._steps[number]

    def add(self, step: Step) -> int:
        if step not in self._numbers:
            self._numbers[step] = len(self._steps)
            self._steps.append(step)
            own = frozenset([step.detail] if step.name == "input" else [])
            self.inputs_of.append(own.union(*(self.inputs_of[number] for number in step.operands)))
        return self._numbers[step]

    def extend(self, formula: Formula) -> list[int]:
        """Adds all steps of a formula, and returns its results."""
        return formula.run(lambda step, operands: self.add(step._replace(operands=tuple(operands))))

    def input(self, name: Hashable, dtype: Any, shape: tuple[int, ...] = ()) -> int:
        return self.add(Step("input", (), dtype, shape, name))

    def constant(self, value: Any, dtype: Any = INT32) -> int:
        if varies(value):
            return self.converted(self.add(Step("size", (), INT32, (), value)), dtype)
        return self.add(Step("constant", (), dtype, (), np.asarray(value).astype(dtype).tobytes()))

    def apply(self, primitive: Any, *operands: int, dtype: Any = None, **parameters: Any) -> int:
        """Adds a primitive on scalars, whose result by default has the type of its last operand."""
        dtype = self[operands[-1]].dtype if dtype is None else dtype
        return self.add(Step(primitive.name, operands, dtype, (), application(primitive, parameters)))

    def compare(self, primitive: Any, value: int, number: int) -> int:
        return self.apply(primitive, value, self.constant(number, self[value].dtype), dtype=BOOL)

    def as_int32(self, value: int) -> int:
        return self.converted(value, INT32)

    def converted(self, value: int, dtype: Any) -> int:
        if self[value].dtype == dtype:
            return value
        parameters = {"new_dtype": dtype, "weak_type": False, "sharding": None}
        return self.apply(lax.convert_element_type_p, value, dtype=dtype, **parameters)

    def formula(self, *results: int) -> Formula:
        return Formula(tuple(self._steps), ()).only(*results)


def application(primitive: Any, parameters: Mapping[str, Any]) -> Application:
    parameters = {name: None if name in _OF_THE_MESH else x for name, x in parameters.items()}
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in _arrays_within(parameters)))
    return Application(primitive, parameters, f"{sorted(parameters.items())} {digest.hexdigest()}")


def _arrays_within(parameters: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the constants of a loop's body, which its text leaves out."""
    for program in jax.tree.leaves(dict(parameters)):
        if isinstance(program, core.ClosedJaxpr | core.Jaxpr):
            yield from getattr(program, "consts", ())
            for equation in getattr(program, "jaxpr", program).eqns:
                yield from (atom.val for atom in equation.invars if isinstance(atom, core.Literal))
                yield from _arrays_within(equation.params)
