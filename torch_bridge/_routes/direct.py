"""The direct route: a program's kernels go onto torch's current stream, in torch's memory.

A program is written out as one Python function, since a loop over its steps would take longer than the launches:

    def run(sizes, operands, offered):
        n0, = sizes
        if not (n0 >= 2): return None
        tensor0, = operands
        address0 = tensor0.data_ptr()
        ...
        with lock:
            fill0(words0, 0, stream, (n0 + 15) // 16, address0, address1, n0)
            if status := start(*launch0): raise error(status)
"""

import collections
import ctypes
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jattn._launches.program import Array, Launch, OnArrays, Program, Zeroing
from torch_bridge._routes.route import Route
from torch_bridge._tensors import driver, memory, private
from torch_bridge._tensors.driver import Driver, driver_of

_DESCRIPTOR_BYTES = 128
_DESCRIPTOR_ALIGNMENT = 64

_unused: collections.deque[tuple[Driver, list[Any]]] = collections.deque()
"""Modules of programs that are gone. Unloading waits for the device, so it is left to the next load."""


def load(program: Program, device: torch.device) -> Route:
    """Puts a program on a device. The route returns None, and does nothing, for sizes that the program cannot serve."""
    while _unused:
        owner, modules = _unused.popleft()
        owner.unload(modules)
    writer = _Writer(program, device)
    with writer.driver:
        lines = [*writer.find_memory(), *writer.launch()]
    exec("\n    ".join(["def run(sizes, operands, offered):", *lines]), writer.names)
    run = writer.names.pop("run")
    weakref.finalize(run, _unused.append, (writer.driver, writer.modules))
    return run


class _Writer:
    """Yields the lines of a program's function, and collects the names that they use."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self.program = program
        self.index = device.index
        self.driver = own = driver_of(device.index)
        self.modules: list[Any] = []
        get_context, encode, start = driver.launching_functions()
        self.names: dict[str, Any] = {
            "torch": torch,
            "allocate": private.allocator(device),
            "current_stream": private.current_stream,
            "require_memory": _require_memory,
            "as_array": _as_array,
            "on_arrays": _on_arrays,
            "lock": threading.Lock(),  # each launch has one buffer for its parameters
            "driver": own,
            "get_context": get_context,
            "context": (context := ctypes.c_void_p()),
            "context_pointer": ctypes.byref(context),
            "modules": self.modules,
            "encode": encode,
            "start": start,
            "error": driver.error,
        }

    def find_memory(self) -> Iterator[str]:
        program = self.program
        operands = range(program.operands)
        yield f"({program.symbols}) = sizes"
        yield from program.lines
        yield f"({''.join(f'tensor{i}, ' for i in operands)}) = operands"
        yield from (f"address{i} = tensor{i}.data_ptr()" for i in operands)
        yield f"if not ({' and '.join(f'address{i}' for i in operands) or 1}): require_memory(operands)"
        yield from (f"address{i} -= {program.spans[i].lead}" for i in operands if program.spans[i].lead != "0")
        for array in program.fresh:
            yield from self._allocate(array)
        if program.shared:
            *starts, nbytes = program.shared
            yield f"shared = allocate(({nbytes},), (1,), torch.uint8) if {nbytes} else None"
            yield "first = 0 if shared is None else shared.data_ptr()"
            yield from (f"address{i} = first + {start}" for i, start in enumerate(starts, len(program.spans)))

    def launch(self) -> Iterator[str]:
        yield f"stream = current_stream({self.index})"
        yield "with lock:"
        yield "    get_context(context_pointer)"  # asking takes less time than pushing and popping
        yield f"    if is_pushed := context.value != {self.driver.context}: driver.push()"
        yield "    try:"
        # A graph may outlive the program, so the kernels that it has captured are never unloaded.
        yield "        if stream and modules and driver.is_capturing(stream): modules.clear()"
        for number, step in enumerate(self.program.steps):
            yield from (f"        {line}" for line in self._step(number, step))
        yield "    finally:"
        yield "        if is_pushed: driver.pop()"
        yield f"return [{', '.join(f'tensor{block}' for block in self.program.results)}]"

    def _allocate(self, array: Array) -> Iterator[str]:
        """Takes the tensor that is offered for a result, if it lies apart from all that the kernels read."""
        program = self.program
        tensor = f"tensor{array.block}"
        address = f"address{array.block}"
        indent = ""
        if array.block in program.results:
            own = program.spans[array.block].nbytes
            spans = enumerate(program.spans[: program.operands])
            meets = "".join(f" or -({own}) < {address} - address{i} < {span.nbytes}" for i, span in spans)
            yield f"{tensor} = offered.get({program.results.index(array.block)}) if offered else None"
            yield f"if {tensor} is None or not ({address} := {tensor}.data_ptr()){meets}:"
            indent = "    "
        yield f"{indent}{tensor} = allocate({array.shape}, {array.strides}, torch.{array.dtype})"
        yield f"{indent}{address} = {tensor}.data_ptr()"

    def _step(self, number: int, step: Launch | Zeroing | OnArrays) -> Iterator[str]:
        if isinstance(step, Launch):
            yield from self._launch(number, step)
        elif isinstance(step, Zeroing):
            yield f"if {step.nbytes}: driver.zero({step.address}, {step.nbytes}, stream)"
        else:
            source, result = (
                f"as_array(tensor{x.block}, {', '.join(self.program.spans[x.block])}, {x.shape}, torch.{x.dtype})"
                for x in (step.source, step.result)
            )
            yield f"on_arrays({step.kind!r}, {source}, {result}, {step.axes})"

    def _launch(self, number: int, launch: Launch) -> Iterator[str]:
        """All that changes between calls lies in one buffer of 64-bit words, at which the driver's arguments point.

        A parameter of 32 bits is the lower half of its word.
        """
        values = ["stream", launch.blocks]

        def add(more: Sequence[str]) -> int:
            values.extend(more)
            return 8 * (len(values) - len(more))

        parameters = [None if value is None else add([value]) for value in launch.parameters]
        encodings = [(x, add(x.values)) for x in launch.encodings]
        words = (ctypes.c_int64 * len(values))()
        room = ctypes.create_string_buffer(_DESCRIPTOR_BYTES * len(encodings) + _DESCRIPTOR_ALIGNMENT)
        skipped = -ctypes.addressof(room) % _DESCRIPTOR_ALIGNMENT
        self.names |= {f"words{number}": words, f"fill{number}": struct.Struct(f"{len(values)}q").pack_into}
        yield f"fill{number}(words{number}, 0, {', '.join(values)})"

        for i, (encoding, offset) in enumerate(encodings):
            rank = len(encoding.box)
            descriptor = ctypes.byref(room, skipped + _DESCRIPTOR_BYTES * i)
            address = ctypes.c_void_p.from_buffer(words, offset)
            shape, strides = (ctypes.byref(words, offset + 8 * first) for first in (1, 1 + rank))
            box, steps = ((ctypes.c_uint32 * rank)(*x) for x in (encoding.box, [1] * rank))
            tensor_map = descriptor, encoding.dtype, rank, address, shape, strides, box, steps
            self.names[f"encoding{number}_{i}"] = *tensor_map, 0, encoding.swizzle, 0, 0
            yield f"if status := encode(*encoding{number}_{i}): raise error(status)"

        module, function = self.driver.load(launch.machine_code, launch.name, launch.shared_bytes)
        self.modules.append(module)
        places = [ctypes.addressof(room) + skipped if x is None else ctypes.addressof(words) + x for x in parameters]
        table = (ctypes.c_void_p * len(places))(*places)
        stream = ctypes.c_void_p.from_buffer(words, 0)
        blocks = ctypes.c_uint32.from_buffer(words, 8)
        arguments = function, blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream, table, None
        self.names[f"launch{number}"] = arguments
        yield f"if status := start(*launch{number}): raise error(status)"


def _require_memory(operands: Sequence[Tensor]) -> None:
    for tensor in operands:
        memory.require_memory("a tensor", tensor)


def _as_array(tensor: Tensor, lead: int, nbytes: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = tensor.itemsize
    block = tensor.detach().as_strided((nbytes // size,), (1,), tensor.storage_offset() - lead // size)
    return block.view(dtype).view(shape)


def _on_arrays(kind: str, source: Tensor, result: Tensor, axes: tuple[int, ...] | None) -> None:
    if kind == "sum" and axes:
        torch.sum(source, axes, out=result)
    elif kind == "max" and axes:
        torch.amax(source, axes, out=result)
    elif kind == "broadcast" or source.shape == result.shape:
        result.copy_(source)
    else:
        common = tuple(slice(min(sizes)) for sizes in zip(source.shape, result.shape, strict=True))
        (result if result[common].shape == result.shape else result.zero_())[common] = source[common]
