"""Launches a call directly, with programs that serve other sizes too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pallas_kernels.core.views import View
from torch_bridge._ops import destinations, resident
from torch_bridge._ops.plan import Plan, Tensors
from torch_bridge._routes.programs import Programs
from torch_bridge._routes.route import Traced
from torch_bridge._schema import roles
from torch_bridge._schema.descriptions import varies
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors.operands import Entry, Operand
from torch_bridge._tensors.pattern import Match, Pattern

type Launch = Callable[[list[Tensor]], list[Tensor]]
"""From the slots' tensors to the outputs. It checks nothing: their memory must lie as in the call that it came from."""


class AnySize:
    """Serves the calls whose tensors lie as those of one example do. With `exactly`, their sizes must be the same."""

    def __init__(self, plan: Plan, slots: Slots, into: Tensors, *, exactly: bool) -> None:
        self.pattern = pattern = Pattern()
        entries = {}
        general = {}
        for slot, names in axis_names(plan, slots).items():
            tensor = slots.tensors[slot]
            names = [None] * len(names) if exactly else names
            entries[slot] = plan.enter(slot, tensor, in_pieces=not any(names[-1:]))
            general[slot] = _generalised(pattern, entries[slot], names, getattr(plan.pass_.role(slot), "extra", 0))
        given = {} if exactly else plan.pass_.axes(slots).sizes or {}
        statics = {name: x for name, x in plan.statics.items() if not (name in given and varies(name))}
        counts = {name: pattern.size(name, x, str(x)) for name, x in plan.statics.items() if name not in statics}
        if into:
            types = plan.pass_.types(plan.shaped({slot: x.shape for slot, x in general.items()}, statics | counts))
            for name in into:
                pattern.result(types[name][0])

        is_general = all(
            _is_always_copied(plan, slot, slots.tensors[slot]) or not x.copy for slot, x in entries.items()
        )
        is_general &= all(map(destinations.lies_as_a_result, into.values()))
        self.match: Match | None = pattern.matcher() if is_general else None

        source = pattern.function((tuple(_spelled(general[slot]) for slot in plan.names), tuple(counts.items())))
        description = f"{plan.describe(statics)} {source} {pattern.least}"
        least = pattern.least

        def trace(*symbols: Any) -> Traced:
            spelled, counts = eval(source)(*symbols)
            return plan.trace(list(map(_operand, spelled)), statics | dict(counts))

        make = functools.partial(Programs, trace, least, plan.device, description)
        self._recipe = resident.Recipe(f"{plan.device} {description}", make)
        self.run = plan.runner([entries[slot] for slot in plan.names], into, self._recipe)
        self._order = [list(entries).index(slot) for slot in plan.names]
        enter_plainly = not any(x.copy or x.operand.lead for x in entries.values())
        self._needs_only_addresses = enter_plainly and not into and not plan.updates

    @property
    def programs(self) -> Programs:
        return resident.get(self._recipe)

    def launch(self, sizes: tuple[int, ...]) -> Launch | None:
        if not self._needs_only_addresses or (route := self.programs.route(sizes)) is None:
            return None
        order = self._order
        return lambda tensors: route(sizes, [tensors[i] for i in order], None)


def axis_names(plan: Plan, slots: Slots) -> dict[str, list[str | None]]:
    """Returns the name of each axis of each tensor, or None for one whose size is compiled in."""
    pass_ = plan.pass_
    axes = pass_.axes(slots)
    named = {}
    for slot, tensor in slots.tensors.items():
        names = [name if varies(name.partition("/")[0]) else None for name in axes.inputs.get(slot, "").split()]
        names = ([None] * tensor.ndim + names)[len(names) :]
        is_held = isinstance(pass_.role(slot), roles.Pool) or slot.removeprefix("d_") in pass_.op.updated
        if tensor.ndim > 1 and (is_held or slot in ("cos", "sin")):
            names[0] = names[0] or ("pool" if is_held else "angles")
        named[slot] = names
    return named


def _generalised(pattern: Pattern, entry: Entry, names: Sequence[str | None], extra: int) -> Operand:
    operand = entry.operand
    shape = pattern.shape(operand.shape, names, extra, is_view=operand.view is not None)
    if operand.view is not None:
        return Operand(shape, operand.dtype, pattern.view(shape, operand))
    if not entry.copy:
        pattern.compact()
    return Operand(shape, operand.dtype)


def _is_always_copied(plan: Plan, slot: str, tensor: Tensor) -> bool:
    return tensor.device != plan.device or tensor.dtype != plan.pass_.role(slot).dtype(slot, tensor)


def _spelled(operand: Operand) -> tuple[Any, ...]:
    view = operand.view
    return operand.shape, operand.dtype.name, view and (view.axes, view.base, view.starts)


def _operand(spelled: tuple[Any, ...]) -> Operand:
    shape, dtype, view = spelled
    return Operand(shape, np.dtype(dtype), view and View(shape, *view))
