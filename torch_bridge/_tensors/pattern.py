"""Describes how a call's tensors lie, with a symbol for each number that may differ in the next call.

Those are the sizes that vary, and the place of a view in its base. The description is also Python source, which reads
the symbols from other tensors. That runs at every call, and takes a fraction of the time that a loop over them would.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from pallas_kernels.core import sizes
from pallas_kernels.core.views import View
from torch_bridge._tensors.operands import GPU_ALIGNMENT, Operand

type Match = Callable[[Sequence[Tensor]], tuple[int, ...] | None]
"""Returns the symbols' values for a call's tensors, or None if they lie in another way."""


class Pattern:
    """Takes the tensors of one call in turn. A size of 0 or 1, and a start of 0, get no symbol."""

    def __init__(self) -> None:
        self.examples: list[int] = []
        self.least: list[int] = []
        self.names: list[str | None] = []  # of the axis that each symbol is the size of, if any
        self._scope = sizes.Scope()
        self._sizes: dict[Hashable, Any] = {}
        self._lines: list[str] = []
        self._tensors = 0

    def size(self, name: str, example: int, source: str, least: int = 2) -> Any:
        """Axes of one name and size share their symbol, which `source` reads."""
        if (name, example) not in self._sizes:
            self._sizes[name, example] = self._symbol(example, least, source, name)
        return self._sizes[name, example]

    def shape(self, shape: Sequence[int], names: Sequence[str | None], extra: int, is_view: bool) -> tuple[Any, ...]:
        """Starts on the next tensor. An axis that has a name varies, and has `extra` entries beyond its size."""
        self._next_tensor()

        def least(name: str) -> int:
            return 1 if name == "entries" and not is_view else 2  # no code makes a case of a table's one column

        general = tuple(
            size
            if name is None
            else self.size(name, size - extra, f"shape[{axis}]" + " - 1" * extra, least(name)) + extra
            for axis, (size, name) in enumerate(zip(shape, names, strict=True))
        )
        self._require(f"shape == {sizes.text(general)}")
        return general

    def result(self, shape: tuple[Any, ...]) -> None:
        """Takes a whole tensor that is to receive a result, whose shape follows from those before."""
        self._next_tensor()
        self._require(f"shape == {sizes.text(shape)}")
        self.compact()

    def compact(self) -> None:
        """Ends a tensor that is contiguous and aligned."""
        self._require(f"tensor.is_contiguous() and not tensor.data_ptr() % {GPU_ALIGNMENT}")

    def view(self, shape: tuple[Any, ...], operand: Operand) -> View:
        """Ends a tensor that is a view."""
        view = operand.view
        assert view is not None
        moving = {axis: i for i, axis in enumerate(view.axes) if axis is not None and view.shape[i] > 1}
        self._lines.append("strides = tensor.stride()")
        base = list(view.base)
        for axis in sorted(moving, reverse=True):
            outer = max((other for other in moving if other < axis), default=None)
            if outer is None or base[axis] == view.shape[moving[axis]]:
                base[axis] += shape[moving[axis]] - view.shape[moving[axis]]
            elif sizes.varies(shape[moving[axis]]):
                between = math.prod(base[outer + 1 : axis] + base[axis + 1 :])
                base[axis] = self._symbol(base[axis], 2, f"strides[{moving[outer]}] // ({sizes.text(between)})")
        general = View(shape, view.axes, tuple(base), view.starts)
        for i, along in enumerate(view.axes):
            if view.shape[i] > 1:
                self._require(f"strides[{i}] == {sizes.text(0 if along is None else general.strides[along])}")
        return self._placed(general, operand.dtype.itemsize)

    def function(self, result: Any) -> str:
        """Returns the source of a function from the symbols to a nest of tuples of sizes."""
        return f"lambda {self._scope.symbols}: {sizes.text(result)}"

    def matcher(self) -> Match:
        return sizes.function_of("tensors", self._lines, f"({self._scope.symbols})")

    def _next_tensor(self) -> None:
        self._lines += [f"tensor = tensors[{self._tensors}]", "shape = tensor.shape"]
        self._tensors += 1

    def _placed(self, view: View, itemsize: int) -> View:
        """Finds where the view starts in its base, and that all of the base is memory."""
        strides = list(map(sizes.text, view.strides))
        starts = list(view.starts)
        if any(starts):
            self._lines.append(f"shift = tensor.storage_offset() % ({strides[0]}) + {starts[0]} * ({strides[0]})")
            for axis in range(1, len(starts) - 1):
                place = f"shift // ({strides[axis]}) % ({sizes.text(view.base[axis])})"
                starts[axis] = self._symbol(starts[axis], 1, place)
            view = View(view.shape, view.axes, view.base, tuple(starts))
            self._require(f"tensor.storage_offset() >= shift == {sizes.text(view.shift)}")
        self._require(f"not (tensor.data_ptr() - ({sizes.text(view.shift * itemsize)})) % {GPU_ALIGNMENT}")
        ends = zip(starts, view.sizes_in_base(), view.base, strict=True)
        spare = [extent - start - size for start, size, extent in ends]
        for room in filter(sizes.varies, spare):
            self._require(f"{sizes.text(room)} >= 0")
        if any(sizes.varies(x) or x for x in spare + starts):
            end = f"tensor.storage_offset() + {sizes.text(math.prod(view.base) - view.shift)}"
            self._require(f"({end}) * {itemsize} <= tensor.untyped_storage().nbytes()")
        return view

    def _symbol(self, example: int, least: int, source: str, name: str | None = None) -> Any:
        if example < least:
            return example
        self._lines.append(f"n{len(self.examples)} = {source}")
        self._require(f"n{len(self.examples)} >= {least}")
        self.examples.append(example)
        self.least.append(least)
        self.names.append(name)
        return self._scope.symbol(example, least)

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")
