"""The direct route: a program's kernels go onto torch's current stream, in torch's memory."""

import collections
import ctypes
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from jattn._launches.program import STREAM, Array, ByTorch, Launch, Program, Zeroing
from torch_bridge._tensors import driver, memory, private
from torch_bridge._tensors.driver import Driver, driver_of

_DESCRIPTOR_BYTES = 128
_DESCRIPTOR_ALIGNMENT = 64

type Action = Callable[[list[Any], list[Tensor]], None]
"""Takes a call's values and its tensors."""

_unused: collections.deque[tuple[Driver, list[Any]]] = collections.deque()
"""Modules of programs that are gone. Unloading waits for the device, so it is left to the next load."""


class Direct:
    """A program that is loaded on one device."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._index = device.index
        self._driver = driver_of(device.index)
        self._operands = program.operands
        self._spans = program.spans
        self._leads = [(i, program.spans[i].lead) for i in program.views]
        self._fresh = [(x.shape, x.strides, getattr(torch, x.dtype)) for x in program.fresh]
        self._shared = operator.itemgetter(*program.shared) if program.shared else None
        self._results = program.results
        self._allocate = private.allocator(device)
        self._launching = threading.Lock()  # each launch has one buffer for its parameters
        self._modules: list[Any] = []
        _unload_unused()
        with self._driver:
            self._actions = list(map(self._action, program.steps))
        weakref.finalize(self, _unused.append, (self._driver, self._modules))

    def __call__(
        self, values: tuple[Any, ...], operands: Sequence[Tensor], offered: Mapping[int, Tensor] | None
    ) -> list[Tensor]:
        """Takes what the program's source gives for the call's sizes."""
        tensors = [*operands]
        addresses = list(map(Tensor.data_ptr, operands))
        if 0 in addresses:
            for tensor in operands:
                memory.require_memory("a tensor", tensor)
        for i, lead in self._leads:
            addresses[i] -= values[lead]
        allocate = self._allocate
        taken = self._take(offered, values, addresses) if offered else ()
        for shape, strides, dtype in self._fresh:
            place = len(tensors)
            tensor = taken[place] if place in taken else allocate(values[shape], values[strides], dtype)
            tensors.append(tensor)
            addresses.append(tensor.data_ptr())
        if self._shared is not None:
            *starts, shape = self._shared(values)
            shared = allocate(shape, (1,), torch.uint8)
            addresses += map(shared.data_ptr().__add__, starts)
        stream = private.current_stream(self._index)
        own = [*values, *reversed(addresses), stream]
        with self._launching, self._driver:
            if stream and self._modules and self._driver.is_capturing(stream):
                self._modules.clear()  # a graph may outlive the program, so they are never unloaded
            for action in self._actions:
                action(own, tensors)
        return [tensors[i] for i in self._results]

    def _take(self, offered: Mapping[int, Tensor], values: tuple[Any, ...], addresses: list[int]) -> Any:
        """Returns the offered tensors that lie apart from all that the kernels read, by their places."""
        taken = {}
        spans = self._spans
        for result, tensor in offered.items():
            place = self._results[result]
            first = tensor.data_ptr()
            nbytes = values[spans[place].nbytes]
            for address, span in zip(addresses, spans):  # noqa: B905
                if -nbytes < first - address < values[span.nbytes]:
                    break
            else:
                taken[place] = tensor
        return taken

    def _action(self, step: Launch | Zeroing | ByTorch) -> Action:
        spans = self._spans
        if isinstance(step, Launch):
            module, function = self._driver.load(step.machine_code, step.name, step.shared_bytes)
            self._modules.append(module)
            return _launcher(step, function)
        if isinstance(step, Zeroing):
            zero = self._driver.zero
            address, nbytes = step
            return lambda values, _: zero(values[address], values[nbytes], values[STREAM])

        def as_tensor(array: Array, values: list[Any], tensors: list[Tensor]) -> Tensor:
            tensor = tensors[array.tensor].detach()
            lead, size = (values[i] // tensor.itemsize for i in spans[array.tensor])
            block = tensor.as_strided((size,), (1,), tensor.storage_offset() - lead)
            return block.view(getattr(torch, array.dtype)).view(values[array.shape])

        return lambda *call: _by_torch(step, as_tensor(step.source, *call), as_tensor(step.result, *call))


def _launcher(launch: Launch, function: ctypes.c_void_p) -> Action:
    """All that changes between calls lies in one buffer of 64-bit words, at which the driver's arguments point.

    A parameter of 32 bits is the lower half of its word.
    """
    places = [STREAM, launch.blocks]

    def add(values: Sequence[int]) -> int:
        places.extend(values)
        return 8 * (len(places) - len(values))

    parameters = [None if value is None else add([value]) for value in launch.parameters]
    encodings = [(x, add(x.values)) for x in launch.encodings]
    words = (ctypes.c_int64 * len(places))()
    room = ctypes.create_string_buffer(_DESCRIPTOR_BYTES * len(encodings) + _DESCRIPTOR_ALIGNMENT)
    skipped = -ctypes.addressof(room) % _DESCRIPTOR_ALIGNMENT
    to_encode = []
    for i, (encoding, offset) in enumerate(encodings):
        rank = len(encoding.box)
        descriptor = ctypes.byref(room, skipped + _DESCRIPTOR_BYTES * i)
        address = ctypes.c_void_p.from_buffer(words, offset)
        shape, strides = (ctypes.byref(words, offset + 8 * first) for first in (1, 1 + rank))
        box, steps = ((ctypes.c_uint32 * rank)(*x) for x in (encoding.box, [1] * rank))
        to_encode.append(
            (descriptor, encoding.dtype, rank, address, shape, strides, box, steps, 0, encoding.swizzle, 0, 0)
        )
    addresses = [ctypes.addressof(room) + skipped if x is None else ctypes.addressof(words) + x for x in parameters]
    table = (ctypes.c_void_p * len(addresses))(*addresses)
    stream = ctypes.c_void_p.from_buffer(words, 0)
    blocks = ctypes.c_uint32.from_buffer(words, 8)
    to_launch = function, blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream, table, None
    fill = struct.Struct(f"{len(places)}q").pack_into
    pick = operator.itemgetter(*places)
    encode, start = driver.launching_functions()

    def run(values: list[Any], _: list[Tensor]) -> None:
        fill(words, 0, *pick(values))
        for arguments in to_encode:
            if status := encode(*arguments):
                raise driver.error(status)
        if status := start(*to_launch):
            raise driver.error(status)

    return run


def _by_torch(step: ByTorch, source: Tensor, result: Tensor) -> None:
    if step.kind == "sum" and step.axes:
        torch.sum(source, step.axes, out=result)
    elif step.kind == "max" and step.axes:
        torch.amax(source, step.axes, out=result)
    elif source.shape == result.shape:
        result.copy_(source)
    else:
        common = tuple(slice(min(sizes)) for sizes in zip(source.shape, result.shape, strict=True))
        (result if result[common].shape == result.shape else result.zero_())[common] = source[common]


def _unload_unused() -> None:
    while _unused:
        owner, modules = _unused.popleft()
        owner.unload(modules)
