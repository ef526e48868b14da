"""Runs one pass of an op on tensors. It decides how once for all sizes where it can, and else once for each."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jattn._inputs import checks
from torch_bridge._ops import buckets, destinations, resident
from torch_bridge._ops.any_size import AnySize, Launch
from torch_bridge._ops.host_checks import HostChecks, has_host_values
from torch_bridge._ops.plan import Plan, Run, Tensors
from torch_bridge._routes import through_xla
from torch_bridge._schema.passes import ForwardPass, Pass
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import private, settings
from torch_bridge._tensors.bounded import remember
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import signature
from torch_bridge._tensors.pattern import Match

MOST_KINDS = 2**10  # forgetting a kind or a signature compiles nothing again
MOST_SIGNATURES = 2**8  # of one kind
_MOST_PATTERNS = 32  # of one kind, which are tried in turn
PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})

type Prepared = Callable[[list[Tensor]], Tensors]
"""Takes the slots' tensors, followed by those that are to receive some of the outputs."""


def modes() -> tuple[Any, ...]:
    return settings.current, checks.mode(), private.is_deterministic(), private.allows_tf32()


class Runner:
    def __init__(self, pass_: Pass) -> None:
        self.pass_ = pass_
        self.buckets = buckets.Buckets(pass_)
        self._kinds: dict[Any, Kind] = {}

    def __call__(self, slots: Slots, into: Tensors | None = None) -> Tensors:
        """Returns the pass's outputs, and the tensors that it has updated."""
        into = into or {}
        return self.kind(slots, into).run([*slots.tensors.values(), *into.values()])

    def kind(self, slots: Slots, into: Tensors, padded: bool = False) -> "Kind":
        tensors, statics = slots
        key = padded, modes(), *statics.items(), *tensors, *[_type(x) for x in tensors.values()]
        if into:
            key += tuple(map(destinations.signature, into, into.values()))
        if (kind := self._kinds.get(key)) is None:
            kind = remember(self._kinds, key, Kind(self, slots, into, padded), MOST_KINDS)
        return kind


def _type(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.ndim, tensor.is_neg()


class Kind:
    """The calls of a pass that differ only in the shapes, strides and places of their tensors."""

    def __init__(self, runner: Runner, slots: Slots, into: Tensors, padded: bool) -> None:
        self.runner = runner
        self._pass = runner.pass_
        self._names = list(slots.tensors)
        self._into = list(into)
        self._statics = dict(slots.statics)
        self._padded = padded
        self._settings = current = settings.current
        self.is_on_gpu = slots.first.is_cuda
        self.is_direct = current.direct_launch and self.is_on_gpu and checks.mode() is None and not padded
        self._patterns: list[tuple[Match, Run, AnySize]] = []
        self._prepared: dict[Any, Prepared] = {}

    def run(self, tensors: list[Tensor]) -> Tensors:
        """See `Prepared`."""
        for match, run, _ in self._patterns:
            if (given := match(tensors)) is not None and (made := run(tensors, given)) is not None:
                return made
        key = tuple(map(signature, tensors))
        if (prepared := self._prepared.get(key)) is None:
            prepared = remember(self._prepared, key, self._prepare(tensors), MOST_SIGNATURES)
        return prepared(tensors)

    def launch_of(self, tensors: list[Tensor]) -> Launch | None:
        """Returns the launch of a call that has run, if it has one that needs only the tensors' addresses."""
        for match, _, general in self._patterns:
            if (given := match(tensors)) is not None:
                return general.launch(given)
        return None

    def named(self, tensors: list[Tensor]) -> tuple[Slots, Tensors]:
        count = len(self._names)
        slots = Slots(dict(zip(self._names, tensors[:count], strict=True)), self._statics)
        return slots, dict(zip(self._into, tensors[count:], strict=True))

    def generalise(self, slots: Slots, into: Tensors, *, remember: bool = True) -> tuple[AnySize, tuple[int, ...]]:
        """Returns what launches the call directly, and its sizes. If remembered, it gets all calls that lie alike."""
        tensors = [*slots.tensors.values(), *into.values()]
        for match, _, known in self._patterns:
            if (given := match(tensors)) is not None:
                return known, given
        general = AnySize(Plan(self._pass, slots), slots, into, exactly=not self._settings.bucketing)
        if remember and general.match is not None and self._settings.bucketing:
            self._patterns = [*self._patterns[1 - _MOST_PATTERNS :], (general.match, general.run, general)]
        return general, tuple(general.pattern.examples)

    @keeping_context
    def _prepare(self, tensors: list[Tensor]) -> Prepared:
        slots, into = self.named(tensors)
        check = None
        if isinstance(self._pass, ForwardPass) and not self._padded:
            # A direct launch has guards for the sizes that the op refuses. A bucket would hide them.
            needs_checks = not self.is_direct or has_host_values(self._pass, slots)
            check = HostChecks(self._pass, slots) if needs_checks else None
        try:
            for name, tensor in into.items():
                destinations.require_fit(name, tensor, *self._pass.types(slots)[name], slots.first.device)
            run = self._prepare_directly(slots, into, remember=not check) if self.is_direct else None
            run = run or self._prepare_through_xla(slots, into)
        except Exception:
            self._pass.validate(slots)  # a mistake in the arguments comes before what has followed from it
            raise
        if self._settings.recording is not None:
            self._settings.recording.add(self, tensors)
        if not check:
            return run

        def checked(tensors: list[Tensor]) -> Tensors:
            check(tensors)
            return run(tensors)

        return checked

    def _prepare_directly(self, slots: Slots, into: Tensors, *, remember: bool) -> Prepared | None:
        general, given = self.generalise(slots, into, remember=remember)
        return None if general.programs.route(given) is None else functools.partial(general.run, sizes=given)

    def _prepare_through_xla(self, slots: Slots, into: Tensors) -> Prepared:
        pads = self._settings.bucketing and not self._settings.strict
        if pads and not self._padded and checks.mode() is None and (padding := self.runner.buckets.choose(slots)):
            return self._prepare_padded(slots, padding)
        plan = Plan(self._pass, slots)
        entries = [plan.enter(slot, slots.tensors[slot]) for slot in plan.names]
        call = f"{plan.device} {plan.describe(plan.statics)} {[entry.operand[:2] for entry in entries]}"
        layout = tuple(x.operand.view for slot, x in zip(plan.names, entries, strict=True) if not plan.is_pinned(slot))
        if pads and not self.runner.buckets.allows(call, layout):
            entries = [plan.enter(slot, slots.tensors[slot], views=plan.is_pinned(slot)) for slot in plan.names]
        given = [entry.operand for entry in entries]
        description = f"{call} {[operand.view for operand in given]}"
        recipe = resident.Recipe(
            description, lambda: through_xla.compile_route(plan.trace(given, plan.statics), plan.device)
        )
        resident.get(recipe)
        return plan.runner(entries, into, recipe)

    def _prepare_padded(self, slots: Slots, padding: buckets.Padding) -> Prepared:
        names = self._names
        buffers = list(enumerate(self._into, len(names)))
        statics = slots.statics | padding.statics
        types = self._pass.types(slots)
        device = slots.first.device
        updates = bool(self._pass.updated)

        def run(tensors: list[Tensor]) -> Tensors:
            named = padding.apply(dict(zip(names, tensors, strict=False)))
            # Once a pool has advanced, nothing may run out of memory.
            room = {name: torch.empty(x, dtype=dtype, device=device) for name, (x, dtype) in types.items() if updates}
            made = self.runner.kind(Slots(named, statics), {}, padded=True).run(list(named.values()))
            made |= {name: buckets.cut(made[name], shape, room.get(name)) for name, (shape, _) in types.items()}
            return made | {name: destinations.deliver(made[name], tensors[i]) for i, name in buffers}

        return run
