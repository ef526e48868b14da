"""Pads the sizes of a call through XLA, which takes only constant ones, so that a few compilations serve them all.

Padding can change a result's last bits. So a bucket follows from the size alone, and not from the calls before.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._schema.descriptions import varies
from torch_bridge._schema.passes import Pass
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors.bounded import remember

_MOST_REMEMBERED = 2**12
_LAYOUTS = 4  # of views, for one set of sizes
_LARGE = 1024  # tokens. A tensor that fills its bucket stays a view from here on, which costs a compilation
_DECODE = 8  # queries, which have a kernel of their own
_DOUBLING = 4096  # beyond this there are four buckets to each doubling


def bucket(axis: str, size: int) -> int:
    power = 1 << (size - 1).bit_length()
    if power > _DOUBLING:
        return size + -size % (power // 8)
    return power if axis in ("batch", "entries") else _DECODE if size <= _DECODE else max(power, 32)


class Padding(NamedTuple):
    """The changes that take the tensors of one signature to their buckets."""

    shapes: dict[str, tuple[int, ...]]  # of those that are copied
    fills: dict[str, int | None]
    lengths: dict[str, int]  # what each may be at most, which is also its default
    offsets: dict[str, int]  # the rows that each may reach
    requests: int
    statics: dict[str, int]  # that are sizes

    def apply(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors = dict(tensors)
        device = next(iter(tensors.values())).device
        for slot, most in self.lengths.items():
            if slot in tensors:
                tensors[slot] = _spoiled_past(tensors[slot], most)
            else:
                tensors[slot] = torch.full((self.requests,), most, dtype=torch.int32, device=device)
        if "snapshots" in tensors and "snapshot_rows" not in tensors:  # the added requests have no row
            tensors["snapshot_rows"] = torch.arange(self.requests, dtype=torch.int32, device=device)
        for slot, most in self.offsets.items():
            tensors[slot] = _spoiled_past(tensors[slot], most)
        for slot, shape in self.shapes.items():
            old = tensors[slot]
            fill = self.fills[slot]
            old = _signed(old) if fill else old
            tensors[slot] = new = old.new_empty(shape) if fill is None else old.new_full(shape, fill)
            new.as_strided(old.shape, new.stride()).copy_(old)
        for slot in ("bias", "mask"):  # the padded batch may happen to be as large as the heads
            if slot in tensors and tensors[slot].ndim == 3:
                tensors[slot] = tensors[slot][None]
        return tensors


def _signed(indices: Tensor) -> Tensor:
    return indices if indices.dtype == torch.int32 else indices.long()


def _spoiled_past(counts: Tensor, most: int) -> Tensor:
    """A count that reaches into the padding must stay as bad as it was without."""
    counts = _signed(counts)
    largest = torch.iinfo(torch.int32).max
    return counts.masked_fill(counts > min(most, largest), largest)


def cut(tensor: Tensor, shape: tuple[int, ...], room: Tensor | None) -> Tensor:
    """Returns the leading part of a result. If that needs a copy, it is made in `room` if there is any."""
    if tensor.shape == shape:
        return tensor
    part = tensor.as_strided(shape, tensor.stride()[tensor.ndim - len(shape) :])
    return part.contiguous().detach() if room is None or part.is_contiguous() else room.copy_(part)


class Buckets:
    """One pass's memory of the buckets and layouts that it has seen. A family is a call without its sizes."""

    def __init__(self, pass_: Pass) -> None:
        self._pass = pass_
        self._valid: dict[Any, None] = {}
        self._layouts: dict[Any, set[Any]] = {}

    def choose(self, slots: Slots) -> Padding | None:
        """Returns None for a call that runs as it is, which includes one whose shapes disagree."""
        axes = self._pass.axes(slots)
        named = dict[str, list[str | None]]()
        given = {axis: size for axis, size in (axes.sizes or {}).items() if varies(axis) and size > 0}
        sizes = dict(given)
        for slot, tensor in slots.tensors.items():
            role = self._pass.role(slot)
            names = axes.inputs.get(slot, "").split()
            named[slot] = [None] * tensor.ndim
            for i, (axis, size) in enumerate(zip(reversed(names), reversed(tensor.shape), strict=False), start=1):
                if varies(axis) and not (size == 1 and role.broadcasts):
                    named[slot][-i] = axis
                    size -= getattr(role, "extra", 0)
                    if size < 1 or sizes.setdefault(axis, size) != size:
                        return None
        shapes = {slot: (*map(_named_or_size, named[slot], x.shape), x.dtype) for slot, x in slots.tensors.items()}
        shapes |= {slot: shapes[slot][:2] for slot in shapes if "/" in axes.inputs.get(slot, "")}
        family = frozenset(slots.statics.items() - given.items()), frozenset(shapes.items()), slots.first.device
        padded = {axis: bucket(axis, size) for axis, size in sizes.items() if size > 1}
        if not padded:
            return None
        if (key := (family, *(sizes | padded).items())) not in self._valid:
            self._pass.validate(slots)  # with the caller's own shapes and lengths
            remember(self._valid, key, None, _MOST_REMEMBERED)
        counts = {slot: sizes[axis] * (axes.units or {}).get(slot, 1) for slot, axis in axes.counts.items()}
        offsets = {slot: size for slot, size in counts.items() if getattr(self._pass.role(slot), "extra", 0)}
        lengths = {slot: size for slot, size in counts.items() if slot not in offsets}
        added = [*lengths, *(["snapshot_rows"] if "snapshots" in slots.tensors else [])]
        has_more_requests = padded.get("batch", 0) > sizes.get("batch", 0)
        new: dict[str, Any] = {slot: (padded["batch"],) for slot in added if has_more_requests and slot not in named}
        for slot, tensor in slots.tensors.items():
            growth = [padded[axis] - sizes[axis] if axis in padded else 0 for axis in named[slot]]
            for i, (axis, _, unit) in enumerate(name.partition("/") for name in axes.inputs.get(slot, "").split()):
                if unit and axis in padded and len(growth) == 4:
                    growth[i] = -(-padded[axis] // int(unit)) - -(-sizes[axis] // int(unit))
            own = {axis: sizes[axis] for axis in named[slot] if axis}
            small = math.prod(own.values()) < max(_LARGE, own.get("batch", 0) + 1)  # a decode's q always is
            if any(growth) or (small and padded.keys() & named[slot] and not tensor.is_contiguous()):
                new[slot] = tuple(size + more for size, more in zip(tensor.shape, growth, strict=True))
        fills = {slot: self._pass.role(slot).padding for slot in new}
        statics = {axis: padded[axis] for axis in given if axis in padded}
        return Padding(new, fills, lengths, offsets, sizes.get("batch", 0), statics)

    def allows(self, call: Any, layout: Any) -> bool:
        """Whether one more layout of views may be compiled. A slice that slides has a new one at each call."""
        if (known := self._layouts.get(call)) is None:
            known = remember(self._layouts, call, set[Any](), _MOST_REMEMBERED)
        if len(known) < _LAYOUTS:
            known.add(layout)
        return layout in known


def _named_or_size(axis: str | None, size: int) -> str | int:
    return axis or size
