"""How a call falls into independent pieces, and which of them each device takes."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax


class Axis(NamedTuple):
    """Pieces of a call that do not depend on each other, such as its requests."""

    name: str
    size: int


type Dim = tuple[Axis, ...]
"""The axes along one dimension of an array, outermost first. A later one is split only once the earlier are used up."""


@dataclass(frozen=True)
class Axes:
    """The axes that each dimension of one operand or result runs along."""

    shape: tuple[int, ...]
    dims: tuple[Dim, ...]
    name: str | None = None  # of an operand whose sharding decides. The others are small, and follow
    held: bool = False  # a cache or pool, which must already lie as the call needs it
    summed: bool = False  # a gradient, of which the pieces along every axis that it lacks hold shares


class Cut(NamedTuple):
    """A cut into `ways` equal parts, with the part that each device has."""

    ways: int = 1
    index: Any = 0

    def refines(self, other: "Cut") -> bool:
        return self.ways % other.ways == 0 and bool(np.all(self.index // (self.ways // other.ways) == other.index))

    def equals(self, other: "Cut") -> bool:
        return self.ways == other.ways and self.refines(other)

    @classmethod
    def joined(cls, cuts: Sequence["Cut"]) -> "Cut":
        ways = 1
        index = 0
        for cut in cuts:
            ways = ways * cut.ways
            index = index * cut.ways + cut.index
        return cls(ways, index)


type Split = dict[str, Cut]
"""By the name of an axis. One that is missing is whole."""


def cut_of(dim: Dim, split: Split) -> Cut:
    return Cut.joined([split.get(axis.name, Cut()) for axis in dim])


@dataclass(frozen=True)
class DeviceShare:
    """One device's part of a call, while that is traced: for each axis that is split, its parts, and which it has."""

    ways: Mapping[str, int]
    indices: Mapping[str, Any]  # int32[1]

    def at(self, indices: Mapping[str, Any]) -> "DeviceShare":
        return DeviceShare(self.ways, indices)

    def along(self, *names: str) -> Cut:
        return Cut.joined([Cut(self.ways[name], self.indices[name]) for name in names if name in self.ways])

    def shape(self, axes: Axes) -> tuple[int, ...]:
        ways = (math.prod(self.ways.get(axis.name, 1) for axis in dim) for dim in axes.dims)
        return tuple(map(operator.floordiv, axes.shape, ways))

    def slice(self, array: Array, axes: Axes) -> Array:
        """Returns this device's part of an array, which may also hold those of its neighbours."""
        for i, (size, dim) in enumerate(zip(self.shape(axes), axes.dims, strict=True)):
            if array.shape[i] != size:
                part = self.along(*(axis.name for axis in dim)).index[0]
                array = lax.dynamic_slice_in_dim(array, part * size % array.shape[i], size, i)
        return array


@dataclass(frozen=True, repr=False)
class Layout:
    """A call's flattened operands and results. `localise` makes the operands' pytree describe one device's share."""

    operands: tuple[Axes, ...]
    results: tuple[Axes, ...]
    localise: Callable[[Any, DeviceShare], Any]
    advice: str | None  # which shardings work. Without it, as for cotangents, an operand that does not fit is moved
    identity: str  # all that decides what the call computes, other than its shapes

    def __repr__(self) -> str:
        return f"Layout({', '.join(f'{axis.name}={axis.size}' for axis in self.axes)})"

    @property
    def axes(self) -> list[Axis]:
        return list(dict.fromkeys(axis for x in (*self.operands, *self.results) for dim in x.dims for axis in dim))

    def mapped(self, size: int, which: Sequence[bool]) -> "Layout":
        """Returns the layout with one more axis, before the others of every result and of some operands."""
        axis = Axis(f"mapped{len(self.axes)}", size)

        def extended(axes: Axes) -> Axes:
            return replace(axes, shape=(size, *axes.shape), dims=((axis,), *axes.dims))

        operands = tuple(extended(x) if mapped else x for x, mapped in zip(self.operands, which, strict=True))
        results = tuple(map(extended, self.results))
        return replace(self, operands=operands, results=results, identity=f"{self.identity} {list(which)}")

    def split(self, cuts: Sequence[Sequence[Cut]]) -> Split:
        """Follows the way that the operands lie, given a cut for each of their dimensions."""
        split: Split = {}
        deciding = [(axes, own) for axes, own in zip(self.operands, cuts, strict=True) if axes.name]
        for axes, own in deciding:
            for i, (dim, cut) in enumerate(zip(axes.dims, own, strict=True)):
                if (parts := _factored(cut, dim)) is None:
                    self._refuse(f"cannot split {axes.name}{list(axes.shape)} {cut.ways} ways along its axis {i}")
                elif (together := _together(split, parts)) is None:
                    self._refuse(f"needs {axes.name} sharded over the same devices as the call's other arrays")
                else:
                    split = together
        for axes, own in deciding:
            for i, (dim, cut) in enumerate(zip(axes.dims, own, strict=True)):
                if axes.held and not cut.equals(wanted := cut_of(dim, split)):
                    self._refuse(
                        f"would copy {axes.name}{list(axes.shape)}, which must be sharded {wanted.ways} ways along its "
                        f"axis {i} like the call's other arrays, and is sharded {cut.ways} ways"
                    )
        return split

    def _refuse(self, fault: str) -> None:
        if self.advice is not None:
            raise ValueError(f"jattn {fault}. {self.advice}")


def _factored(cut: Cut, dim: Dim) -> Split | None:
    parts = {}
    for axis in dim:
        ways = min(cut.ways, axis.size)
        if axis.size % ways or cut.ways % ways:
            return None
        outer, inner = divmod(cut.index, rest := cut.ways // ways)
        parts[axis.name] = Cut(ways, outer)
        cut = Cut(rest, inner)
    return {name: part for name, part in parts.items() if part.ways > 1} if cut.ways == 1 else None


def _together(split: Split, parts: Split) -> Split | None:
    """Returns the finer cut of each axis, if some device then has each combination of parts, and else None."""
    split = dict(split)
    for name, part in parts.items():
        if part.refines(known := split.get(name, Cut())):
            split[name] = part
        elif not known.refines(part):
            return None
    combinations = np.unique(Cut.joined(list(split.values())).index)
    return split if len(combinations) == math.prod(x.ways for x in split.values()) else None
