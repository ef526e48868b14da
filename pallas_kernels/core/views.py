"""Operands that are views: transposes, slices and broadcasts of a compact array, read and written where they lie."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core import sized, sizes
from pallas_kernels.core.integers import choose, unravel
from pallas_kernels.core.types import Int, Ref

_MOST_EARLIER = 16  # entries of the outermost axis by which a base may start early, to be aligned


@dataclass(frozen=True)
class View:
    """Axis i of the view runs along `axes[i]` of the base, or repeats one element if that is None."""

    shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    base: tuple[int, ...]
    starts: tuple[int, ...]  # the index in the base of the view's first element

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        room: int,
        aligned: Callable[[int], bool] = lambda _: True,
        *,
        in_pieces: bool = True,
    ) -> "View | None":
        """Finds a base, at an `aligned` offset within a buffer of `room` elements. None if there is none.

        With `in_pieces`, the innermost axis is best one of several equal pieces, which leaves the view whole rows.
        """
        moving = sorted((i for i, size in enumerate(shape) if size > 1 and strides[i]), key=lambda i: -strides[i])
        levels: list[tuple[int | None, int]] = [(i, strides[i]) for i in moving]
        if not moving or strides[moving[-1]] > 1:
            choices = [[*levels, (None, 1)]]
        elif in_pieces and len(moving) > 1 and strides[moving[-2]] > (width := shape[moving[-1]]):
            choices = [[*levels[:-1], (None, width), levels[-1]], levels]
        else:
            choices = [levels]
        for levels in choices:
            outer = levels[0][1]  # views that start their bases share a compilation, so that comes first
            for shift in (0, *range(offset % outer, offset + 1, outer)[:_MOST_EARLIER]):
                view = cls._nested(tuple(shape), levels, shift) if aligned(offset - shift) else None
                if view is not None and offset - shift + math.prod(view.base) <= room:
                    return view
        return None

    @classmethod
    def _nested(cls, shape: tuple[int, ...], levels: list[tuple[int | None, int]], shift: int) -> "View | None":
        """`levels` gives each axis of the base its axis of the view, if any, and its stride."""
        owners = [owner for owner, _ in levels]
        strides = [stride for _, stride in levels]
        if any(outer % inner for outer, inner in itertools.pairwise(strides)):
            return None
        outermost = shift // strides[0] + (1 if owners[0] is None else shape[owners[0]])
        extents = [outermost, *map(operator.floordiv, strides, strides[1:])]
        for i in (i for i, size in enumerate(shape) if size == 1):
            place = max(1, len(owners) - (i < len(shape) - 1))
            owners.insert(place, i)
            extents.insert(place, 1)
        starts = tuple(shift // math.prod(extents[i + 1 :]) % extent for i, extent in enumerate(extents))
        axes = tuple(owners.index(i) if i in owners else None for i in range(len(shape)))
        view = cls(shape, axes, tuple(extents), starts)
        return view if all(map(operator.le, map(operator.add, starts, view.sizes_in_base()), extents)) else None

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the base, in elements."""
        return sized.strides(self.base)

    @property
    def shift(self) -> int:
        """The elements of the base before the view's first."""
        return sum(map(operator.mul, self.starts, self.strides))

    @property
    def has_whole_rows(self) -> bool:
        """Whether its last axis is all of the base's, and nothing repeats. TMA and wide accesses need that."""
        is_innermost = self.axes[-1] == len(self.base) - 1
        return None not in self.axes and is_innermost and sizes.are_same(self.shape[-1], self.base[-1])

    def has_runs(self, run: int) -> bool:
        """Whether aligned runs of so many elements along its last axis are such runs in the base too."""
        is_aligned = all(size % run == 0 for size in (self.shape[-1], self.base[-1], self.starts[-1]))
        return self.has_whole_rows or (self.axes[-1] == len(self.base) - 1 and is_aligned)

    def read(self, base: Array) -> Array:
        kept = sorted((axis, i) for i, axis in enumerate(self.axes) if axis is not None)
        part = lax.slice(base, self.starts, tuple(map(operator.add, self.starts, self.sizes_in_base())))
        part = part.reshape([self.shape[i] for _, i in kept]).transpose(_order([i for _, i in kept]))
        return lax.broadcast_in_dim(part, self.shape, sorted(i for _, i in kept))

    def write(self, base: Array, values: Array) -> Array:
        """Returns the base with new values for the view, in which no element may repeat."""
        return lax.dynamic_update_slice(
            base, values.transpose(_order(self.axes)).reshape(self.sizes_in_base()), self.starts
        )

    def sizes_in_base(self) -> list[int]:
        return [self.shape[self.axes.index(axis)] if axis in self.axes else 1 for axis in range(len(self.base))]


def _order(keys: Sequence[Any]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


@dataclass(frozen=True, eq=False)
class Strided:
    """An array or a ref seen through a view. Each of its axes is one group of the view's axes, flattened.

    It is not a pytree, so code that does not know it fails, and cannot take the base for the view.
    """

    base: Any
    view: View
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def whole(cls, base: Any, view: View) -> "Strided":
        return cls(base, view, tuple((i,) for i in range(len(view.shape))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(self.view.shape[i] for i in group) for group in self.groups)

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    @property
    def at(self) -> "_Slicer":
        return _Slicer(self)

    def __getitem__(self, index: Any) -> Array:
        """Reads one element, which must exist."""
        return self.base[tuple(self._place(index if isinstance(index, tuple) else (index,)))]

    def reshaped(self, shape: Sequence[int]) -> "Strided | None":
        """Returns the view in a new shape, or None unless that only flattens neighbouring axes or adds unit ones."""
        own = self.view.shape
        groups = list[tuple[int, ...]]()
        end = len(self.view.shape)
        for size in reversed(shape):
            start = max(end - 1, 0) if size > 1 or (end and own[end - 1] == 1) else end
            while start and math.prod(own[start:end]) < size:
                start -= 1
            groups.insert(0, tuple(range(start, end)))
            end = start
        groups[:1] = [(*range(end), *group) for group in groups[:1]]
        result = replace(self, groups=tuple(groups))
        return result if result.shape == tuple(shape) and groups[-1:] == [(len(own) - 1,)] else None

    def locate(self, index: Sequence[Int]) -> list[Any]:
        """The index in the base. One outside the view stays outside the base."""
        place = self._place(index)
        view = self.view
        inside = []
        for i, group, size in zip(index, self.groups, self.shape, strict=True):
            axis = view.axes[group[0]] if len(group) == 1 else None
            if axis is None or not sizes.are_same(view.base[axis], size):
                inside.append((i >= 0) & (i < size))
        if inside:
            place[0] = choose(functools.reduce(operator.and_, inside), place[0], view.base[0])
        return place

    def run_from(self, index: Sequence[Int], axis: int) -> tuple[list[Any], int]:
        """Returns a whole row's index in the base, and the axis there along which a run of such rows goes on."""
        along = self.view.axes[self.groups[axis][-1]]
        assert self.view.has_whole_rows and along is not None
        return self._place([*index, 0])[:-1], along

    def _place(self, index: Sequence[Int]) -> list[Any]:
        place: list[Any] = list(self.view.starts)
        for i, group in zip(index, self.groups, strict=True):
            parts = unravel(jnp.asarray(i), tuple(self.view.shape[axis] for axis in group))
            for axis, part in zip((self.view.axes[axis] for axis in group), parts, strict=False):
                if axis is not None:
                    place[axis] = part + place[axis] if sizes.varies(place[axis]) or place[axis] else part
        return place


@dataclass(frozen=True)
class _Slicer:
    operand: Strided

    def __getitem__(self, index: tuple[Any, ...]) -> Ref:
        """A run of whole rows, for TMA. It does not follow a flattened axis into the next of its parts."""
        operand = self.operand
        view = self.operand.view
        assert view.has_whole_rows
        place = operand._place([*(i.start if isinstance(i, pl.Slice) else i for i in index), 0])[:-1]
        if not isinstance(index[0], pl.Slice) and view.axes[0] != 0:  # the page past the end must read as zeros
            place[0] = jnp.where(index[0] < operand.shape[0], place[0], view.base[0])
        for i, group in zip(index, operand.groups, strict=False):
            if isinstance(i, pl.Slice):
                axis: Any = view.axes[group[-1]]
                place[axis] = pl.ds(place[axis], i.size)
        return sized.memory_of(operand.base).at[tuple(place)]


def dense[Tree](tree: Tree) -> Tree:
    """Returns the tree with plain arrays in place of views. XLA may copy them."""
    return jax.tree.map(lambda x: x.view.read(x.base).reshape(x.shape) if isinstance(x, Strided) else x, tree)


def reshape(array: Any, shape: tuple[int, ...]) -> Any:
    """A view stays one if it can."""
    if isinstance(array, Strided) and (view := array if shape == array.shape else array.reshaped(shape)) is not None:
        return view
    return dense(array).reshape(shape)


def bases[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.base if isinstance(x, Strided) else x, tree)


def rebased[Tree](tree: Tree, new_bases: Any) -> Tree:
    """The opposite of `bases`: the views of `tree`, on other arrays."""
    return jax.tree.map(lambda x, base: replace(x, base=base) if isinstance(x, Strided) else base, tree, new_bases)
