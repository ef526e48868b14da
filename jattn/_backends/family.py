"""A family is a set of implementations that run on the same devices. It may serve some ops and leave the rest."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pallas_kernels.core.target import Target

type BackendName = Literal["mosaic", "mosaic_mma", "xla"]


class Call(NamedTuple):
    """One op on its operands. An implementation takes the target and then those, and returns the results."""

    op: str
    operands: tuple[Any, ...]
    result_types: Any = None


@dataclass(frozen=True)
class Family:
    """`obstacle` says why the family cannot serve a call of one of its ops. With no target, it judges the inputs alone.

    `ops` names each implementation as "module:function", so that no kernel is imported before it is needed.
    """

    backends: tuple[BackendName, ...]  # that include it
    ops: Mapping[str, str]
    obstacle: Callable[[Call, Target | None], str | None]
    prepare: str | None = None  # names a function that the operands of every op go through first
    machine: str | None = None  # names a function from a target to the context that gives kernels their `Machine`

    def run(self, op: str, target: Target, operands: tuple[Any, ...]) -> Any:
        if self.prepare is not None:
            operands = pkgutil.resolve_name(self.prepare)(operands)
        with nullcontext() if self.machine is None else pkgutil.resolve_name(self.machine)(target):
            return pkgutil.resolve_name(self.ops[op])(target, *operands)
