"""Some queries against some keys, as a mask or a score function sees them. Both backends make these."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jax import Array

from pallas_kernels.core.types import Int
from pallas_kernels.problems.trees import Take

BLOCK = 128
"""The queries, and the keys, in one block of a block mask."""


@dataclass(frozen=True)
class Side:
    """The queries or the keys of a patch."""

    number: Array  # within the request
    start: Int | None  # the request's first row in q or k. Keys in pages have none
    block: Array  # the number divided by `BLOCK`. It is a scalar if all have the same

    @functools.cached_property
    def row(self) -> Array:
        assert self.start is not None
        return self.start + self.number


class Patch(NamedTuple):
    """In a kernel, an index is a scalar or a vector along one side, so that what it loads is loaded once for that side.

    `spread` gives any such value the patch's shape. `take` accepts all of them, and spreads its result.
    """

    request: Int
    head: Int
    queries: Side
    keys: Side
    take: Take
    spread: Callable[[Any], Array]


class ByPatch(Protocol):
    """Returns the arrays of `function(patch, values)` for a whole tile of pairs, which it may cut into patches."""

    def __call__(self, function: Callable[[Patch, Array], tuple[Array, ...]], values: Array) -> tuple[Array, ...]: ...


class Mask(Protocol):
    """Hides single pairs among those that a request's ranges of keys leave visible."""

    def allows(self, patch: Patch) -> Array: ...

    def touches(self, first_key: Array, end_key: Array) -> Array | bool:
        """Returns false only if it hides none of those keys from any query."""
