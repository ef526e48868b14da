"""Applies jattn's rules to the values that a call has on the host. Its compiled program sees only their types."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from jattn._inputs import checks
from jattn._transforms import rewrite
from pallas_kernels.core.jax_private import keeping_64_bits
from torch_bridge._schema.passes import ForwardPass
from torch_bridge._schema.roles import Role, Window
from torch_bridge._schema.slots import Slots, host_value
from torch_bridge._tensors.bounded import remember
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import jax_dtype

_MOST_REMEMBERED = 16
_INT32 = np.iinfo(np.int32)


class _Source(NamedTuple):
    """An operand of a rule is this one of the call's tensors, converted and reshaped."""

    place: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Rule(NamedTuple):
    run: Callable[[Sequence[Any]], None]
    sources: list[_Source]


class HostChecks:
    """Checks the calls with one signature. Making it raises what the op would for their shapes and options."""

    def __init__(self, pass_: ForwardPass, slots: Slots) -> None:
        tensors = list(slots.tensors.values())
        self._rules = [
            rule for rule in _rules(pass_, slots) if all(_may_be_known(tensors[x.place]) for x in rule.sources)
        ]
        self._places = sorted({source.place for rule in self._rules for source in rule.sources})
        self._passed: dict[int, None] = {}
        roles = ((i, slot, pass_.role(slot)) for i, (slot, x) in enumerate(slots.tensors.items()) if x.is_cpu)
        self._own = [(i, slot, role.check) for i, slot, role in roles if type(role).check is not Role.check]

    def __bool__(self) -> bool:
        return bool(self._rules or self._own)

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        """Every layer of a model repeats the same values, so those that have passed are remembered."""
        for i, slot, check in self._own:
            check(slot, tensors[i])
        values = {place: host_value(tensors[place]) for place in self._places}
        digest = hash(tuple([x.tobytes() if isinstance(x, np.ndarray) else repr(x) for x in values.values()]))
        if digest in self._passed:
            return
        for rule in self._rules:
            if all(values[source.place] is not None for source in rule.sources):
                rule.run([_as_operand(values[source.place], source) for source in rule.sources])
        remember(self._passed, digest, None, _MOST_REMEMBERED)


def has_host_values(pass_: ForwardPass, slots: Slots) -> bool:
    """Whether a call may have anything to check. A window's sides that were numbers have been checked as such."""
    named = slots.tensors.items()
    return any(x.is_cpu or (_may_be_known(x) and not isinstance(pass_.role(slot), Window)) for slot, x in named)


def _may_be_known(tensor: Tensor) -> bool:
    """A tensor with no axes may have been filled with a Python number."""
    return tensor.is_cpu or (tensor.ndim == 0 and not tensor.is_floating_point())


def _as_operand(value: Any, source: _Source) -> NDArray[Any]:
    array = np.asarray(value)
    if source.dtype == np.int32 and array.dtype != bool:
        array = array.astype(np.float64).clip(_INT32.min, _INT32.max)
    return array.astype(source.dtype).reshape(source.shape)


@keeping_context
def _rules(pass_: ForwardPass, slots: Slots) -> list[_Rule]:
    """Traces the op as far as its checks. Those that read something computed are left out."""
    runs: list[tuple[Callable[[Sequence[Any]], None], int]] = []

    def operands_of_checks(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(slots.tensors, arrays, strict=True)) | slots.statics
        waiting = checks.collected(lambda: pass_.op.on_arrays(values))
        runs.extend((check.bound(), len(check.device_arrays)) for check in waiting)
        return [array for check in waiting for array in check.device_arrays]

    types = [
        jax.ShapeDtypeStruct(x.shape, jax_dtype(slot, pass_.role(slot).dtype(slot, x)))
        for slot, x in slots.tensors.items()
    ]
    with keeping_64_bits():
        jaxpr = jax.make_jaxpr(operands_of_checks)(*types).jaxpr
    places = {id(variable): i for i, variable in enumerate(jaxpr.invars)}
    for step in jaxpr.eqns:
        is_copy = rewrite.keeps_elements(step) or step.primitive.name == "convert_element_type"
        if is_copy and id(step.invars[0]) in places:
            places[id(step.outvars[0])] = places[id(step.invars[0])]
    operands: Iterator[Any] = iter(jaxpr.outvars)
    rules = []
    for run, count in runs:
        own = [next(operands) for _ in range(count)]
        if all(id(x) in places for x in own):
            rules.append(_Rule(run, [_Source(places[id(x)], x.aval.shape, x.aval.dtype) for x in own]))
    return rules
