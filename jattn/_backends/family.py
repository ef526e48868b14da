"""A family is a set of implementations that run on the same devices. It may serve some ops and leave the rest."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pallas_kernels.core.target import Target

type BackendName = Literal["mosaic", "xla"]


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

    backend: BackendName
    ops: Mapping[str, str]
    obstacle: Callable[[Call, Target | None], str | None]

    def implementation(self, op: str) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.ops[op])
