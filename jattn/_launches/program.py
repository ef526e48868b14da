"""A launch list as plain data, ready to be stored and run.

It holds no size, only a Python expression for each. Those may name the symbols, and whatever `Program.lines` assign.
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

type Expression = str
"""It may also name `address0` and so on, which are those of the blocks in the program's order."""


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
    values: tuple[Expression, ...]  # the address, the shape, and the strides in bytes but for the innermost


class Launch(NamedTuple):
    name: str
    machine_code: bytes
    threads: int
    shared_bytes: int
    blocks: Expression
    parameters: tuple[Expression | None, ...]  # None stands for the descriptors
    encodings: tuple[Encoding, ...]


class Zeroing(NamedTuple):
    address: Expression
    nbytes: Expression


class Array(NamedTuple):
    """A block that is a tensor."""

    block: int
    shape: Expression
    strides: Expression
    dtype: str


class OnArrays(NamedTuple):
    """A small step, of one of the kinds that a `Step` has."""

    kind: str
    source: Array
    result: Array
    axes: tuple[int, ...] | None


class Span(NamedTuple):
    """The memory of a tensor, in bytes. That of a view is its base."""

    lead: Expression  # before the tensor's first element
    nbytes: Expression


class Program(NamedTuple):
    """The first blocks are tensors: the operands, then the results and the others that small steps touch."""

    symbols: str
    lines: tuple[str, ...]  # statements, which return None if a guard fails
    operands: int
    spans: tuple[Span, ...]  # of each tensor
    fresh: tuple[Array, ...]  # the tensors that a call allocates
    shared: tuple[Expression, ...]  # the start of each other block in one allocation, and then its size
    steps: tuple[Launch | Zeroing | OnArrays, ...]
    results: tuple[int, ...]


def assemble(launches: LaunchList, kernels: Sequence[Kernel], leads: Sequence[int], scope: sizes.Scope) -> Program:
    """Takes each launch's kernel, and the bytes that each operand has before its tensor. It adds no machine code."""
    count = len(launches.operands)
    on_arrays = [x for step in launches.steps if step.kind not in ("launch", "zero") for x in step.buffers]
    own = {x.block: x for x in (*on_arrays, *launches.results) if x.block >= count}
    others = {x.block: x for step in launches.steps for x in step.buffers if x.block >= count and x.block not in own}
    writer = _Writer({block: i for i, block in enumerate([*range(count), *own, *others])})
    room = (x.nbytes + -x.nbytes % _ALIGNMENT for x in others.values())
    shared = tuple(map(writer.text, itertools.accumulate(room, initial=0))) if others else ()
    tensors = zip([*leads, *[0] * len(own)], [*launches.operands, *own.values()], strict=True)
    spans = tuple(Span(writer.text(lead), writer.text(x.nbytes)) for lead, x in tensors)
    remaining = iter(kernels)
    steps = tuple(writer.launch(next(remaining)) if x.kind == "launch" else writer.step(x) for x in launches.steps)
    fresh = tuple(map(writer.array, own.values()))
    results = tuple(writer.blocks[x.block] for x in launches.results)
    return Program(scope.symbols, scope.lines(writer.written), count, spans, fresh, shared, steps, results)


class _Writer:
    def __init__(self, blocks: dict[int, int]) -> None:
        self.blocks = blocks  # from the launch list's numbers to the program's
        self.written: list[Any] = []  # the sizes

    def text(self, value: Any) -> Expression:
        if isinstance(value, Buffer):
            return f"address{self.blocks[value.block]}"
        self.written.append(value)
        return sizes.text(value)

    def array(self, buffer: Buffer) -> Array:
        shape = buffer.shape
        return Array(self.blocks[buffer.block], self.text(shape), self.text(sized.strides(shape)), buffer.dtype)

    def step(self, step: Step) -> Zeroing | OnArrays:
        if step.kind == "zero":
            return Zeroing(self.text(step.buffers[0]), self.text(step.buffers[0].nbytes))
        source, result = map(self.array, step.buffers)
        return OnArrays(step.kind, source, result, step.setting)

    def launch(self, kernel: Kernel) -> Launch:
        parameters = tuple(None if x is DESCRIPTORS else self.text(x) for x in kernel.parameters)
        encodings = tuple(map(self._encoding, kernel.descriptors))
        blocks = self.text(kernel.blocks)
        return Launch(kernel.name, b"", kernel.threads, kernel.shared_bytes, blocks, parameters, encodings)

    def _encoding(self, descriptor: Descriptor) -> Encoding:
        itemsize = jnp.dtype(descriptor.buffer.dtype).itemsize
        strides = [stride * itemsize for stride in descriptor.strides[-2::-1]]
        values = tuple(map(self.text, [descriptor.buffer, *descriptor.shape[::-1], *strides]))
        return Encoding(descriptor.dtype, descriptor.box[::-1], descriptor.swizzle, values)
