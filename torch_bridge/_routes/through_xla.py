"""The DLPack route: XLA runs a program in torch's memory."""

import atexit
import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

from pallas_kernels.core import sized
from torch_bridge._routes.route import Route, Traced, require_not_capturing
from torch_bridge._tensors import dlpack, memory, private
from torch_bridge._tensors.bounded import remember
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import Operand, torch_dtype

_MOST_ADDRESSES = 512  # for each operand and result
_on_loan: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@keeping_context
def compile_route(traced: Traced, device: torch.device) -> Route:
    require_not_capturing(device)
    operands = traced.operands
    updates = traced.updates
    types = enumerate(traced.jaxpr.out_avals)
    results = [operands[updates[i]] if i in updates else Operand(x.shape, x.dtype) for i, x in types]
    route = OnGpu if device.type == "cuda" else OnCpu
    with traced.settings():
        return route(traced.on_bases(), operands, results, updates, dlpack.side_of(device))


class _Exchange:
    """The program takes donations for its results if it `donates`, the other operands, and `more`."""

    donates: bool

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Operand],
        results: Sequence[Operand],
        updates: Mapping[int, int],
        side: dlpack.Side,
        *more: jax.ShapeDtypeStruct,
    ) -> None:
        self.side = side
        self.operands = operands
        self.results = results
        self.updates = updates
        self.dtypes = [torch_dtype("a result", x.dtype) for x in results]
        self.computed = [i for i, x in enumerate(results) if x.type.size]
        self.donated = self.computed if self.donates else []
        given_up = {updates.get(i) for i in self.donated}
        self.read = [i for i, x in enumerate(operands) if x.type.size and i not in given_up]

        def run(donated: list[Array], read: list[Array], *_: Array) -> list[Array]:
            given = dict(zip(self.read, read, strict=True))
            given |= {updates[i]: x for i, x in zip(self.donated, donated, strict=True) if i in updates}
            made = function(*(given[i] if i in given else jnp.zeros_like(x.type) for i, x in enumerate(operands)))
            return [made[i] for i in self.computed]

        # JAX gives each result the first free donation of its type, so donations go in the order of the results.
        types = [results[i].base_type for i in self.donated], [operands[i].base_type for i in self.read], *more
        jitted = jax.jit(
            run, in_shardings=side.sharding, out_shardings=side.sharding, donate_argnums=0, keep_unused=True
        )
        self.run = jitted.lower(*types).compile()


class OnCpu(_Exchange):
    """A call waits for its results, so they may stay in XLA's memory.

    XLA updates no memory in place that it does not own. So it reads a snapshot, and only the changes are written back.
    """

    donates = False

    @keeping_context
    def __call__(self, _sizes: Any, tensors: Sequence[Tensor], _offered: Any) -> list[Tensor]:
        side = self.side
        updates = self.updates
        _require_memory(tensors)
        bases = {i: self.operands[i].base_of(tensors[i]) for i in self.read}
        snapshots = {i: bases[i].clone() for i in updates.values() if i in bases}
        made = self.run([], [side.borrow(_lent(x)) for x in (bases | snapshots).values()])
        results = {i: side.adopt(side.wait_for(array)) for i, array in zip(self.computed, made, strict=True)}
        for i, j in updates.items():
            if i in results:
                memory.write_changes(bases[j], snapshots[j], results[i])
            results[i] = tensors[j]
        return [
            results[i] if i in results else torch.empty(x.shape, dtype=self.dtypes[i], device="cpu")
            for i, x in enumerate(self.results)
        ]


def _lent(tensor: Tensor) -> Tensor:
    """Returns an alias that lives only as long as XLA holds it."""
    alias = tensor.detach()
    _on_loan[id(alias)] = alias
    return alias


@atexit.register
def _wait_for_loans() -> None:
    """A thread of XLA drops a CPU's operands just after the call. That takes the GIL, which aborts an ending Python."""
    deadline = time.monotonic() + 1
    while _on_loan and time.monotonic() < deadline:
        time.sleep(0.01)


class OnGpu(_Exchange):
    """torch allocates the results and donates them, and its stream waits for them. So torch may free all at once.

    An import takes as long as the rest of a call. But torch's allocator repeats addresses, and an array that owns
    nothing is good for any tensor of its type at its address, so those are kept. One fresh array, which the program
    does not read, orders it after torch's stream.
    """

    donates = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, jax.ShapeDtypeStruct((1,), jnp.uint8))
        device = self.side.device
        self._token = torch.empty(1, dtype=torch.uint8, device=device)
        allocate = private.allocator(device)
        types = zip(self.results, self.dtypes, strict=True)
        self._allocators = [functools.partial(allocate, x.shape, sized.strides(x.shape), dtype) for x, dtype in types]
        self._targets = [_Arrays(self.results[i], self.side) for i in self.donated]
        self._sources = [_Arrays(self.operands[i], self.side) for i in self.read]

    @keeping_context
    def __call__(self, _sizes: Any, tensors: Sequence[Tensor], _offered: Any) -> list[Tensor]:
        side = self.side
        updates = self.updates
        _require_memory(tensors)
        results = [tensors[updates[i]] if i in updates else allocate() for i, allocate in enumerate(self._allocators)]
        side.follow_torch()
        donated = [arrays.take(results[i]) for i, arrays in zip(self.donated, self._targets, strict=True)]
        read = [arrays.get(tensors[i]) for i, arrays in zip(self.read, self._sources, strict=True)]
        made = self.run(donated, read, side.borrow(self._token))
        for i, arrays, array in zip(self.donated, self._targets, made, strict=True):
            capsule = side.wait_for(array)
            if dlpack.address(capsule) != results[i].data_ptr() - arrays.lead:
                results[i] = self._moved(i, capsule, results[i])
            else:
                del capsule  # an array cannot be donated while it is exported
                arrays.put(results[i], array)
        return results

    def _moved(self, i: int, capsule: Any, wanted: Tensor) -> Tensor:
        """A result that XLA has put in memory of its own. Of a base, only the view's elements count."""
        tensor = self.side.adopt(capsule)
        view = self.results[i].view
        return tensor if view is None else tensor.as_strided(wanted.shape, wanted.stride(), view.shift)


def _require_memory(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.untyped_storage().nbytes():
            memory.require_memory("a tensor", tensor)


class _Arrays:
    """Arrays of one type, which own no memory, by the address of the tensor that they stand for."""

    def __init__(self, operand: Operand, side: dlpack.Side) -> None:
        self._side = side
        self.lead = operand.lead
        self._known = dict[int, Array]()
        self._type = operand.base_type.shape, torch_dtype("an operand", operand.dtype), side.device

    def get(self, tensor: Tensor) -> Array:
        if (array := self._known.get(tensor.data_ptr())) is None:
            self.put(tensor, array := self.take(tensor))
        return array

    def take(self, tensor: Tensor) -> Array:
        if (array := self._known.pop(tensor.data_ptr(), None)) is None:
            return self._side.borrow(private.tensor_at(tensor.data_ptr() - self.lead, *self._type))
        return array

    def put(self, tensor: Tensor, array: Array) -> None:
        remember(self._known, tensor.data_ptr(), array, _MOST_ADDRESSES)
