"""A launch list as plain data, ready to be stored and run. It holds no size, only the way to find each.

A call first evaluates the program's `source` on its sizes. That gives its *values*: every number that a step needs.
The address of each block and the stream follow them, and the steps refer to all by their places there.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jattn._launches.launch_list import Buffer, LaunchList, Step
from pallas_kernels.core import sized, sizes

_ALIGNMENT = 512  # as torch's allocator gives it

DESCRIPTORS = "descriptors"
"""Stands for the parameter that holds all of a kernel's descriptors."""


class Descriptor(NamedTuple):
    """How TMA sees an operand. Axes go from the outermost inwards, and types and swizzles have the driver's numbers."""

    buffer: Buffer
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]  # the shape of one copy
    swizzle: int


class Kernel(NamedTuple):
    name: str
    blocks: int
    threads: int
    shared_bytes: int
    parameters: tuple[Any, ...]  # each is a `Buffer`, a size or `DESCRIPTORS`
    descriptors: tuple[Descriptor, ...]


class Encoding(NamedTuple):
    """A `Descriptor` as the driver takes it, innermost axis first."""

    dtype: int
    box: tuple[int, ...]
    swizzle: int
    values: tuple[int, ...]  # the address, the shape, and the strides in bytes but for the innermost


class Launch(NamedTuple):
    name: str
    machine_code: bytes
    threads: int
    shared_bytes: int
    blocks: int  # a value, as each parameter is but that of the descriptors
    parameters: tuple[int | None, ...]
    encodings: tuple[Encoding, ...]


class Zeroing(NamedTuple):
    address: int
    nbytes: int


class Array(NamedTuple):
    """A block that is a tensor. Its shape and strides are values."""

    tensor: int
    shape: int
    strides: int
    dtype: str


class ByTorch(NamedTuple):
    kind: str
    source: Array
    result: Array
    axes: tuple[int, ...] | None


class Span(NamedTuple):
    """The memory of a tensor, as values in bytes. That of a view is its base."""

    lead: int  # before the tensor's first element
    nbytes: int


class Program(NamedTuple):
    """The tensors are the operands, then the results and whatever else torch's ops touch. Other blocks share one."""

    source: str
    operands: int
    views: tuple[int, ...]  # the operands that may have a lead
    spans: tuple[Span, ...]  # of each tensor
    fresh: tuple[Array, ...]  # the tensors that a call allocates
    shared: tuple[int, ...]  # values: the start of each other block, and then the shape of them all
    steps: tuple[Launch | Zeroing | ByTorch, ...]
    results: tuple[int, ...]  # among the tensors


STREAM = -1
"""The last of a call's values. The addresses come before it, backwards."""


def address_of(tensor: int) -> int:
    return STREAM - 1 - tensor


def assemble(launches: LaunchList, kernels: Sequence[Kernel], leads: Sequence[int], scope: sizes.Scope) -> Program:
    """Takes each launch's kernel, and the bytes that each operand has before its tensor. It adds no machine code."""
    count = len(launches.operands)
    by_torch = [x for step in launches.steps if step.kind not in ("launch", "zero") for x in step.buffers]
    own = {x.block: x for x in (*by_torch, *launches.results) if x.block >= count}
    others = {x.block: x for step in launches.steps for x in step.buffers if x.block >= count and x.block not in own}
    table = _Table({block: i for i, block in enumerate([*range(count), *own, *others])})
    room = (x.nbytes + -x.nbytes % _ALIGNMENT for x in others.values())
    *starts, total = itertools.accumulate(room, initial=0)
    shared = tuple(map(table.value, [*starts, (total,)])) if others else ()
    tensors = itertools.zip_longest(leads, [*launches.operands, *own.values()], fillvalue=0)
    spans = tuple(Span(table.value(lead), table.value(x.nbytes)) for lead, x in tensors)  # type: ignore[union-attr]
    remaining = iter(kernels)
    steps = tuple(table.launch(next(remaining)) if x.kind == "launch" else table.step(x) for x in launches.steps)
    fresh = tuple(map(table.array, own.values()))
    views = tuple(i for i, lead in enumerate(leads) if sizes.varies(lead) or lead)
    results = tuple(table.places[x.block] for x in launches.results)
    return Program(scope.function(tuple(table.sizes)), count, views, spans, fresh, shared, steps, results)


class _Table:
    """Gives each size its place among the values."""

    def __init__(self, places: dict[int, int]) -> None:
        self.places = places  # of each block among the addresses
        self.sizes: list[Any] = []
        self._known: dict[str, int] = {}

    def value(self, size: Any) -> int:
        if isinstance(size, Buffer):
            return address_of(self.places[size.block])
        if (text := sizes.text(size)) not in self._known:
            self._known[text] = len(self.sizes)
            self.sizes.append(size)
        return self._known[text]

    def array(self, buffer: Buffer) -> Array:
        shape = buffer.shape
        return Array(self.places[buffer.block], self.value(shape), self.value(sized.strides(shape)), buffer.dtype)

    def step(self, step: Step) -> Zeroing | ByTorch:
        if step.kind == "zero":
            return Zeroing(self.value(step.buffers[0]), self.value(step.buffers[0].nbytes))
        source, result = map(self.array, step.buffers)
        return ByTorch(step.kind, source, result, step.setting)

    def launch(self, kernel: Kernel) -> Launch:
        parameters = tuple(None if x is DESCRIPTORS else self.value(x) for x in kernel.parameters)
        encodings = tuple(map(self._encoding, kernel.descriptors))
        blocks = self.value(kernel.blocks)
        return Launch(kernel.name, b"", kernel.threads, kernel.shared_bytes, blocks, parameters, encodings)

    def _encoding(self, descriptor: Descriptor) -> Encoding:
        itemsize = jnp.dtype(descriptor.buffer.dtype).itemsize
        strides = [stride * itemsize for stride in descriptor.strides[-2::-1]]
        values = tuple(map(self.value, [descriptor.buffer, *descriptor.shape[::-1], *strides]))
        return Encoding(descriptor.dtype, descriptor.box[::-1], descriptor.swizzle, values)
