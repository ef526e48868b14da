"""One pass of an op, as a program sees it: the operands in order, the options that count, and the results."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from jattn._inputs import checks
from pallas_kernels.core.jax_private import keeping_64_bits
from torch_bridge._ops import destinations, resident
from torch_bridge._routes import route
from torch_bridge._routes.route import Traced
from torch_bridge._schema import roles
from torch_bridge._schema.passes import BackwardPass, Pass
from torch_bridge._schema.slots import Slots, Values
from torch_bridge._tensors import operands, private, settings
from torch_bridge._tensors.operands import Entry, Operand

type Tensors = dict[str, Tensor]
type Run = Callable[..., Any]
"""Takes the slots' tensors, those that are to receive outputs, and any symbols' values. It gives None for XLA."""


class _Type(NamedTuple):
    """All that a pass asks of a tensor while it is traced."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Plan:
    """It holds no tensor and no size, so it serves all calls with the same slots, types and options."""

    def __init__(self, pass_: Pass, slots: Slots) -> None:
        self.pass_ = pass_
        self.device = slots.first.device
        self.dtypes = {slot: x.dtype for slot, x in slots.tensors.items()}
        self.names = sorted(slots.tensors)  # of the operands
        defaults = pass_.op.defaults
        self.statics = {name: x for name, x in slots.statics.items() if x != defaults.get(name, False)}
        if "deterministic" in defaults and torch.are_deterministic_algorithms_enabled():
            self.statics["deterministic"] = True
        self.updated = [slot for slot in pass_.updated if slot in self.names]
        self.outputs = [*pass_.types(slots), *self.updated]
        self.updates = {self.outputs.index(slot): self.names.index(slot) for slot in self.updated}
        self.precision = "tensorfloat32" if slots.first.dtype == torch.float32 and private.allows_tf32() else "highest"

    def describe(self, statics: Values) -> str:
        """Returns all but the operands and the device that decides on a program."""
        kind = f"{self.pass_.op.name} {type(self.pass_).__name__}"
        return f"{kind} {self.names} {self.outputs} {sorted(statics.items())} {checks.mode()} {self.precision}"

    def shaped(self, shapes: dict[str, tuple[int, ...]], statics: Values) -> Slots:
        types: Any = {slot: _Type(shapes[slot], dtype) for slot, dtype in self.dtypes.items()}
        return Slots(types, statics)

    def trace(self, given: Sequence[Operand], statics: Values) -> Traced:
        slots = self.shaped({slot: x.shape for slot, x in zip(self.names, given, strict=True)}, statics)

        def function(*arrays: Any) -> list[Any]:
            made = self.pass_.run(dict(zip(self.names, arrays, strict=True)), slots)
            return [made[name] for name in self.outputs]

        with self._settings():
            jaxpr = jax.make_jaxpr(function)(*(x.type for x in given))
        return Traced(jaxpr, given, self.updates, is_one_op=True, settings=self._settings)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with keeping_64_bits(), jax.default_matmul_precision(self.precision):
            yield

    def is_pinned(self, slot: str) -> bool:
        return isinstance(self.pass_.role(slot), roles.Pool | roles.Unread)

    def enter(self, slot: str, tensor: Tensor, *, views: bool = True, in_pieces: bool = True) -> Entry:
        role = self.pass_.role(slot)
        if isinstance(role, roles.Activation) and tensor.device != self.device:
            raise ValueError(f"{slot} must be on {self.device} like the call's first tensor, got {tensor.device}")
        if slot in self.updated:
            operands.require_distinct_elements(slot, tensor)
        accepts = role.accepts if views else lambda _: False
        entry = operands.enter(slot, tensor, self.device, accepts, role.dtype(slot, tensor), in_pieces=in_pieces)
        if isinstance(role, roles.Pool) and tensor.is_cuda:
            operands.require_no_copy(slot, entry, "which a cache or pool on a GPU never is")
        if settings.current.strict and not isinstance(self.pass_, BackwardPass):  # autograd chooses how cotangents lie
            operands.require_no_copy(slot, entry, "which strict mode refuses")
        return entry

    def runner(self, entries: Sequence[Entry], into: Tensors, recipe: resident.Recipe) -> Run:
        """Takes the recipe of a route."""
        run = route.entering(entries, self.updates)
        outputs = self.outputs
        order, in_place = ([list(self.dtypes).index(slot) for slot in some] for some in (self.names, self.updated))
        in_order = operator.itemgetter(*order) if len(order) > 1 else lambda tensors: tensors[:1]
        buffers = list(enumerate(into, len(order)))
        offers = [(outputs.index(name), i) for i, name in buffers if destinations.lies_as_a_result(into[name])]
        require_apart = functools.partial(_require_apart, self.updated, in_place) if len(in_place) > 1 else None

        def prepared(tensors: list[Tensor], sizes: tuple[int, ...] = ()) -> Tensors | None:
            if require_apart is not None:
                require_apart(tensors)
            offered = {result: tensors[i] for result, i in offers} if offers else None
            if (results := run(resident.get(recipe), sizes, in_order(tensors), offered)) is None:
                return None
            made = dict(zip(outputs, results))  # noqa: B905
            for i, name in buffers:
                made[name] = destinations.deliver(made[name], tensors[i])
            return made

        return prepared


def _require_apart(names: list[str], in_place: list[int], tensors: list[Tensor]) -> None:
    places = {tensors[i].data_ptr() for i in in_place}
    if len(places) < len(in_place) and 0 not in places:
        raise ValueError(f"{' and '.join(names)} are updated in place, and must not be the same memory")
