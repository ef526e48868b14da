"""What a kernel needs to know about all the offsets of a large packed batch, as a few numbers.

Each block of a small batch looks over the offsets itself, which takes less time than a launch. In a large batch that
would take time quadratic in the requests, so a kernel of its own finds these numbers first.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref

MOST_WITHOUT_SUMMARY = 256
"""The requests in a small batch."""
SHORT = 8
"""The most rows of a request that a decode's kernels take."""
_NONE = 2**30


class Summary(NamedTuple):
    """Each number is the least of one term for each offset, so a greatest one is stored negated.

    A request's drift is the number of one of its rows, less its own number. In a batch of single tokens, all are equal.
    """

    first_fault: Array  # the first offset that decreases or leaves the buffer, or `count + 1`
    minus_last_positive: Array  # the last offset above 0. A fault after it is padding
    least_drift: Array
    minus_most_drift: Array
    first_above_one: Array  # the first request with more than one row
    minus_last_above_one: Array
    first_above_short: Array
    minus_last_above_short: Array

    @classmethod
    def terms(cls, number: Array, fault: Array, is_positive: Array, start: Array, end: Array) -> "Summary":
        """Returns the terms of some offsets, each of which begins the rows [start, end)."""

        def where(condition: Array, term: Array) -> Array:
            return choose(~condition, _NONE, term)

        rows = end - start
        return cls(
            fault,
            where(is_positive, -number),
            where(rows > 0, start - number),
            where(rows > 0, number - (end - 1)),
            where(rows > 1, number),
            where(rows > 1, -number),
            where(rows > SHORT, number),
            where(rows > SHORT, -number),
        )

    @classmethod
    def read(cls, ref: Ref) -> "Summary":
        return cls(*(ref[i, 0] for i in range(len(cls._fields))))

    def drifts(self) -> tuple[Array, Array]:
        """Returns the least and the greatest drift of any row, or zeros if no request has a row."""
        has_rows = self.least_drift < _NONE
        return jnp.where(has_rows, self.least_drift, 0), jnp.where(has_rows, -self.minus_most_drift, 0)

    def longer_than(self, rows: int, count: int) -> tuple[Array, Array]:
        """Returns a range of the `count` requests that holds all with more than so many rows, which is at least 1."""
        first = self.first_above_short if rows >= SHORT else self.first_above_one
        minus_last = self.minus_last_above_short if rows >= SHORT else self.minus_last_above_one
        first = jnp.minimum(first, count)
        return first, jnp.maximum(1 - minus_last, first)


class Shortcut(NamedTuple):
    """Renumbers tasks without two runs of them: those of the short requests before and after all long ones."""

    early: tuple[Array, Array]
    late: tuple[Array, Array]

    @classmethod
    def of(cls, long: tuple[Array, Array], count: int, first_task: Callable[[Array], Array]) -> "Shortcut":
        first, end = long
        return cls((first_task(first * 0), first_task(first)), (first_task(end), first_task(end * 0 + count)))

    @property
    def left_out(self) -> Array:
        return (self.early[1] - self.early[0]) + (self.late[1] - self.late[0])

    def task(self, number: Array) -> Array:
        for start, end in (self.early, self.late):
            number += jnp.where(number >= start, end - start, 0)
        return number
