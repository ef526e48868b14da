"""Which rows of a flat buffer belong to which request."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.core.axes import PER_REQUEST, WHOLE
from pallas_kernels.core.integers import choose, clamp, divide, search, search_from, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.summary import Summary
from pallas_kernels.problems.survey import Scan, Surveyable

GAPS = 2
"""A packed batch may leave rows unused before its requests, and after them."""


class Token(NamedTuple):
    """The request that a row belongs to, and the row's place there."""

    request: Array
    number: Array  # within its request
    length: Array  # of its request
    is_live: Array
    is_bad: Array | bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments(Surveyable):
    """`count` requests in `rows` rows: packed at `offsets`, or else evenly spaced.

    A request owns a span of rows, of which the first `length` are live. The rows before and after all
    packed requests are the spans of two gaps, numbered -1 and `count`, so that they get written too.
    Only the requests before the first offset that decreases or leaves the buffer are `trusted`. The others are empty,
    so spans never overlap. They are idle if no offset from there on is positive, and else bad, from `first_bad` on.

    In a forward pass of softmax attention, q may lie elsewhere than the results, and v than k: from `sources` on.
    Offsets and sources count in `strides` to a row, and are bad unless they start one.

    Two fields serve `vmap`. Evenly spaced keys may have a `period`: request i + period reads the rows of request i.
    Packed requests may come in `calls`, which have equal shares of the requests and of the rows, and no bad offset.
    """

    offsets: Annotated[Ref | None, WHOLE]
    lengths: Annotated[Ref | None, PER_REQUEST]
    count: int = field(metadata={"static": True})
    rows: int = field(metadata={"static": True})
    trusted: Annotated[Array | None, WHOLE] = None
    sources: Annotated[Ref | None, PER_REQUEST] = None
    strides: tuple[int, int] = field(default=(1, 1), metadata={"static": True})
    first_bad: Annotated[Array | None, WHOLE] = None
    period: int | None = field(default=None, metadata={"static": True})
    calls: int | None = field(default=None, metadata={"static": True})
    summary: Annotated[Ref | None, WHOLE] = None  # the numbers of a `Summary`, for the kernels of a large batch

    @property
    def is_packed(self) -> bool:
        return self.offsets is not None

    @property
    def is_regular(self) -> bool:
        """Whether every request has the same number of rows, all of them live."""
        return self.offsets is None and self.lengths is None and self.sources is None

    @property
    def longest(self) -> int:
        """The most rows that a request can own."""
        return self.rows // (self.calls or 1) if self.is_packed else self.rows // max(self.count, 1)

    def offset(self, i: Any) -> Array:
        """Returns an offset as the caller gave it, in rows."""
        assert self.offsets is not None
        return row_at(self.offsets[i], self.strides[0])

    def start(self, request: Int) -> Array:
        if self.offsets is None:
            return jnp.asarray((request if self.period is None else split(request, self.period)[1]) * self.longest)
        last = self.count if self.trusted is None else self.trusted
        offset = clamp(self.offset(clamp(request, 0, last)), 0, self.rows)
        return choose(request < 0, 0, choose(request > self.count, self.rows, offset))

    def source(self, request: Int) -> Array:
        if self.sources is None:
            return self.start(request)
        source = row_at(self.sources[self.nearest(request)], self.strides[1])
        return choose((source < 0) | (source > self.rows), self.rows, source)

    def span(self, request: Int) -> Array:
        if self.offsets is None:
            return jnp.asarray(request * 0 + self.longest)
        return jnp.maximum(self.start(request + 1) - self.start(request), 0)

    def length(self, request: Int) -> Array:
        length = self.span(request)
        if self.lengths is not None:
            length = clamp(self.lengths[self.nearest(request)], 0, length)
        if self.sources is not None:
            length = jnp.minimum(length, self.rows - self.source(request))
        return choose(self.is_gap(request), 0, length)

    def is_gap(self, request: Int) -> Array:
        return jnp.asarray((request < 0) | (request >= self.count))

    def nearest(self, request: Int) -> Array:
        """An index that is safe for arrays with an entry per request."""
        return clamp(request, 0, self.count - 1)

    def owner(self, row: Array) -> Array:
        """The request whose span holds the row, if any does."""
        if self.offsets is None:
            return self.nearest(divide(row, self.longest))
        if self.calls is not None:
            requests = self.count // self.calls
            first = clamp(divide(row, self.longest), 0, self.calls - 1) * requests
            return first + search(lambda i: self.start(first + i), requests, row)
        if self.summary is None:
            return search(self.start, self.count, row)
        least, most = Summary.read(self.summary).drifts()
        found = search_from(self.start, row - most, most - least, self.count - 1, row)
        return choose(row < self.start(0), 0, choose(row >= self.start(self.count), self.count - 1, found))

    def token(self, row: Array) -> Token:
        request = self.owner(row)
        number = row - self.start(request)
        length = self.length(request)
        return Token(request, number, length, (number >= 0) & (number < length), self.is_bad(request))

    def holder(self, row: Array) -> Array:
        """The request or the gap whose span holds the row."""
        if self.offsets is None:
            return self.owner(row)
        return choose(row < self.start(0), -1, choose(row >= self.start(self.count), self.count, self.owner(row)))

    @property
    def may_be_bad(self) -> bool:
        return self.is_packed or self.lengths is not None or self.sources is not None

    def is_bad(self, request: Int) -> Array | bool:
        """Whether a request, or a gap that has taken its rows, is not where the caller says or not as long."""
        is_bad: Any = False
        if self.lengths is not None or self.sources is not None:
            stated = self.span(request) if self.lengths is None else self.lengths[self.nearest(request)]
            is_bad = ~self.is_gap(request) & (stated != self.length(request))
        if self.first_bad is not None:
            is_bad = (request >= self.first_bad) | is_bad
        return is_bad

    def surveyed(self, scan: Scan) -> "Segments":
        if self.offsets is None or self.trusted is not None or self.calls is not None:
            return self
        offsets = self.offsets
        count = self.count
        if self.summary is not None:
            summary = Summary.read(self.summary)
            is_mistake = -summary.minus_last_positive >= summary.first_fault
            bad = jnp.where(is_mistake, summary.first_fault - 1, count + 1)
            return replace(self, trusted=jnp.maximum(summary.first_fault - 1, 0), first_bad=bad)
        first_fault = scan.least(Segments._fault_numbers, self, count + 1)

        def first_bad() -> Array:
            is_mistake = scan.anywhere(lambda offsets, i: offsets[i] > 0, offsets, first_fault, count + 1, count + 1)
            return jnp.where(is_mistake, first_fault - 1, count + 1)

        return replace(
            self,
            trusted=jnp.maximum(first_fault - 1, 0),
            first_bad=lax.cond(first_fault <= count, first_bad, lambda: first_fault),
        )

    def summary_terms(self, numbers: Array) -> Summary:
        """Returns the terms of the offsets with those numbers. A number past the end stands for the last."""
        assert self.offsets is not None
        number = jnp.minimum(numbers, self.count)
        start, end = (clamp(self.offset(i), 0, self.rows) for i in (number, jnp.minimum(number + 1, self.count)))
        return Summary.terms(number, self._fault_numbers(number), self.offsets[number] > 0, start, end)

    def _fault_numbers(self, numbers: Array) -> Array:
        """Keeps the numbers of offsets that decrease or leave the buffer, and gives `count + 1` for the rest."""
        offset, before = (self.offset(clamp(i, 0, self.count)) for i in (numbers, numbers - 1))
        bad = (offset < jnp.maximum(before, 0)) | (offset > self.rows)
        return jnp.where(bad & (numbers <= self.count), numbers, self.count + 1)


def row_at(offset: Array, stride: int) -> Array:
    """Returns the row that an offset in elements starts, or -1 if it starts none."""
    if stride == 1:
        return offset
    row, rest = split(jnp.maximum(offset, 0), stride)
    return choose((offset < 0) | (rest != 0), -1, row)
