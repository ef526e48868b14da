"""Runs one pass of an op on tensors. All decisions are taken once per signature."""

from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from jattn._inputs import checks
from pallas_kernels.core.jax_private import keeping_64_bits
from torch_bridge._ops import buckets, destinations
from torch_bridge._ops.host_checks import HostChecks
from torch_bridge._routes import choose
from torch_bridge._schema import roles
from torch_bridge._schema.passes import BackwardPass, ForwardPass, Pass
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import operands, private, settings
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import Entry, signature

MOST_SIGNATURES = 2**13  # forgetting one compiles nothing again
PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})

type Tensors = dict[str, Tensor]
type Prepared = Callable[[list[Tensor]], Tensors]
"""Takes the slots' tensors, followed by those that are to receive some of the outputs."""


def modes() -> tuple[Any, ...]:
    return settings.current, checks.mode(), torch.are_deterministic_algorithms_enabled(), private.allows_tf32()


class Runner:
    def __init__(self, pass_: Pass) -> None:
        self.pass_ = pass_
        self._buckets = buckets.Buckets(pass_)
        self._prepared: dict[Any, Prepared] = {}
        self._routes: dict[Any, choose.Route] = {}

    def __call__(self, slots: Slots, into: Tensors | None = None) -> Tensors:
        """Returns the pass's outputs, and the tensors that it has updated."""
        into = into or {}
        return self.prepared(slots, into)([*slots.tensors.values(), *into.values()])

    def prepared(self, slots: Slots, into: Tensors, padded: bool = False) -> Prepared:
        """Returns the pass as a function of tensors with the signatures of these."""
        tensors, statics = slots
        key = padded, modes(), *statics.items(), *tensors, *map(signature, tensors.values())
        if into:
            key += tuple(map(destinations.signature, into, into.values()))
        if (prepared := self._prepared.get(key)) is None:
            if len(self._prepared) >= MOST_SIGNATURES:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(slots, into, padded)
        return prepared

    @keeping_context
    def _prepare(self, slots: Slots, into: Tensors, padded: bool) -> Prepared:
        current = settings.current
        buckets = current.bucketing and not current.strict
        check = HostChecks(self.pass_, slots) if isinstance(self.pass_, ForwardPass) and not padded else None
        padding = self._buckets.choose(slots) if buckets and not padded and checks.mode() is None else None
        run = self._prepare_exactly(slots, into, buckets) if padding is None else self._prepare_padded(slots, padding)
        buffers = list(enumerate(into, len(slots.tensors)))
        for name, tensor in into.items():
            destinations.require_fit(name, tensor, *self.pass_.types(slots)[name], slots.first.device)
        check = check or None

        def checked(tensors: list[Tensor]) -> Tensors:
            if check is not None:
                check(tensors)
            made = run(tensors)
            for i, name in buffers:
                made[name] = destinations.deliver(made[name], tensors[i])
            return made

        return checked if check or buffers else run

    def _prepare_padded(self, slots: Slots, padding: buckets.Padding) -> Prepared:
        names = list(slots.tensors)
        statics = slots.statics | padding.statics
        types = self.pass_.types(slots)
        device = slots.first.device
        updates = bool(self.pass_.updated)

        def run(tensors: list[Tensor]) -> Tensors:
            named = padding.apply(dict(zip(names, tensors, strict=False)))
            # Once a pool has advanced, nothing may run out of memory.
            room = {name: torch.empty(x, dtype=dtype, device=device) for name, (x, dtype) in types.items() if updates}
            made = self.prepared(Slots(named, statics), {}, padded=True)(list(named.values()))
            return made | {name: buckets.cut(made[name], shape, room.get(name)) for name, (shape, _) in types.items()}

        return run

    def _prepare_exactly(self, slots: Slots, into: Tensors, buckets: bool) -> Prepared:
        pass_ = self.pass_
        device = slots.first.device
        names = sorted(slots.tensors)
        defaults = self.pass_.op.defaults
        statics = {name: x for name, x in slots.statics.items() if x != defaults.get(name, False)}
        if "deterministic" in defaults and torch.are_deterministic_algorithms_enabled():
            statics["deterministic"] = True
        entries = [self._enter(slot, slots.tensors[slot], device, views=True) for slot in names]
        call = device, frozenset(statics.items()), *names, *(entry.operand[:2] for entry in entries)
        layout = tuple(x.operand.view for slot, x in zip(names, entries, strict=True) if not self._is_pinned(slot))
        if buckets and not self._buckets.allows(call, layout):
            entries = [self._enter(slot, slots.tensors[slot], device, views=self._is_pinned(slot)) for slot in names]
        updated = [slot for slot in pass_.updated if slot in names]
        outputs = [*pass_.types(slots), *updated]
        operands = [entry.operand for entry in entries]
        updates = {len(outputs) - len(updated) + i: names.index(slot) for i, slot in enumerate(updated)}
        direct = settings.current.direct_launch
        precision = "tensorfloat32" if slots.first.dtype == torch.float32 and private.allows_tf32() else "highest"
        key = call, *operands, direct, checks.mode(), precision
        if key not in self._routes:
            choose.require_not_capturing(device)

            def function(*arrays: Any) -> list[Any]:
                made = pass_.run(dict(zip(names, arrays, strict=True)), slots._replace(statics=statics))
                return [made[name] for name in outputs]

            op = f"{pass_.op.name} {type(pass_).__name__} {names} {sorted(statics.items())} {checks.mode() is None}"
            op += f" {precision}"
            with keeping_64_bits(), jax.default_matmul_precision(precision):
                program = jax.make_jaxpr(function)(*(operand.type for operand in operands))
                route = choose.compile_route(program, operands, updates, device, direct_launch=direct, op=op)
            self._routes[key] = route
        run = choose.entering(self._routes[key], entries, updates)
        order, in_place = ([list(slots.tensors).index(slot) for slot in some] for some in (names, updated))
        buffers = enumerate(into.items(), len(names))
        offers = [(outputs.index(name), i) for i, (name, x) in buffers if destinations.lies_as_a_result(x)]

        def prepared(tensors: list[Tensor]) -> Tensors:
            if (
                len(in_place) > 1
                and len(places := {tensors[i].data_ptr() for i in in_place}) < len(in_place)
                and 0 not in places
            ):
                raise ValueError(f"{' and '.join(updated)} are updated in place, and must not be the same memory")
            offered = {result: tensors[i] for result, i in offers} if offers else None
            return dict(zip(outputs, run([tensors[i] for i in order], offered)))  # noqa: B905

        return prepared

    def _is_pinned(self, slot: str) -> bool:
        return isinstance(self.pass_.role(slot), roles.Pool | roles.Unread)

    def _enter(self, slot: str, tensor: Tensor, device: torch.device, *, views: bool) -> Entry:
        role = self.pass_.role(slot)
        if isinstance(role, roles.Activation) and tensor.device != device:
            raise ValueError(f"{slot} must be on {device} like the call's first tensor, got {tensor.device}")
        if slot in self.pass_.updated:
            operands.require_distinct_elements(slot, tensor)
        entry = operands.enter(
            slot, tensor, device, lambda view: views and role.accepts(view), role.dtype(slot, tensor)
        )
        if isinstance(role, roles.Pool) and tensor.is_cuda:
            operands.require_no_copy(slot, entry, "which a cache or pool on a GPU never is")
        if settings.current.strict and not isinstance(self.pass_, BackwardPass):  # autograd chooses how cotangents lie
            operands.require_no_copy(slot, entry, "which strict mode refuses")
        return entry
