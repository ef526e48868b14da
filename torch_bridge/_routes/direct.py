"""The direct route: a launch list's kernels go onto torch's current stream, in torch's memory."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

import jattn
from jattn._backends import dispatch
from torch_bridge._routes import launch_list
from torch_bridge._routes.launch_list import Buffer, LaunchList, Step
from torch_bridge._tensors import dlpack, driver, memory, private
from torch_bridge._tensors.driver import driver_of
from torch_bridge._tensors.operands import Operand

_ALIGNMENT = 512  # as torch's allocator gives it

type Action = Callable[[int, list[int], list[Tensor]], None]
"""Takes the stream, every block's address, and the blocks that are tensors."""


class Direct:
    """Results, and blocks that torch's own ops touch, are tensors. All other blocks share one."""

    def __init__(self, launches: LaunchList, operands: Sequence[Operand], device: torch.device) -> None:
        self._index = device.index
        self._driver = driver_of(device.index)
        self._operands = operands
        self._leads = [(i, operand.lead) for i, operand in enumerate(operands) if operand.lead]
        self._sizes = [operand.base_type.size * operand.dtype.itemsize for operand in operands]
        own = {x.block: x for step in launches.steps if step.kind not in ("launch", "zero") for x in step.buffers}
        own = {
            block: x
            for block, x in (own | {x.block: x for x in launches.results}).items()
            if block >= launches.operands
        }
        shared = {x.block: x.nbytes for step in launches.steps for x in step.buffers}
        shared = {block: size for block, size in shared.items() if block >= launches.operands and block not in own}
        *self._offsets, total = itertools.accumulate((x + -x % _ALIGNMENT for x in shared.values()), initial=0)
        self._allocators = [private.allocator(device, x.shape, getattr(torch, x.dtype)) for x in own.values()]
        self._allocate_shared = private.allocator(device, (total,), torch.uint8)
        self._place = {block: i for i, block in enumerate([*range(launches.operands), *own, *shared])}
        self._results = [self._place[x.block] for x in launches.results]
        self._offers = {i: (self._place[x.block], x.nbytes) for i, x in enumerate(launches.results) if x.block in own}
        modules = {step.setting for step in launches.steps if step.kind == "launch"}
        with ThreadPoolExecutor() as threads:
            list(threads.map(functools.partial(_kernel, device.index), modules))
        self._actions = [self._action(step) for step in launches.steps]

    def __call__(self, operands: Sequence[Tensor], offered: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        tensors = [*operands]
        addresses = list(map(Tensor.data_ptr, operands))
        if 0 in addresses:
            for tensor in operands:
                memory.require_memory("a tensor", tensor)
        for i, lead in self._leads:
            addresses[i] -= lead
        if offered:
            tensors += self._take_or_allocate(offered, addresses)
        else:
            tensors += map(operator.call, self._allocators)
        addresses += map(Tensor.data_ptr, tensors[len(operands) :])
        if self._offsets:
            shared = self._allocate_shared()
            addresses += map(shared.data_ptr().__add__, self._offsets)
        stream = private.current_stream(self._index)
        with self._driver:
            for action in self._actions:
                action(stream, addresses, tensors)
        return [tensors[i] for i in self._results]

    def _take_or_allocate(self, offered: Mapping[int, Tensor], addresses: list[int]) -> list[Tensor]:
        """Takes an offered tensor if it lies apart from all that the kernels read."""
        own: list[Tensor | None] = [None] * len(self._allocators)
        for i, tensor in offered.items():
            if i in self._offers:
                place, nbytes = self._offers[i]
                first = tensor.data_ptr()
                for address, size in zip(addresses, self._sizes):  # noqa: B905
                    if -nbytes < first - address < size:
                        break
                else:
                    own[place - len(addresses)] = tensor
        return [make() if x is None else x for x, make in zip(own, self._allocators)]  # noqa: B905

    def _action(self, step: Step) -> Action:
        places = [self._place[x.block] for x in step.buffers]
        if step.kind == "launch":
            launch = _kernel(self._index, step.setting)
            pack = struct.Struct(f"{len(places) + 1}Q").pack
            pick = operator.itemgetter(*places, 0)  # a tuple, even for one buffer

            def start(stream: int, addresses: list[int], _: list[Tensor]) -> None:
                if status := launch(stream, pack(*pick(addresses))):
                    raise driver.error(status)

            return start
        if step.kind == "zero":
            zero = self._driver.zero
            place = places[0]
            nbytes = step.buffers[0].nbytes
            return lambda stream, addresses, _: zero(addresses[place], nbytes, stream)
        return lambda _stream, _addresses, tensors: _by_torch(step, *(self._whole(i, tensors[i]) for i in places))

    def _whole(self, place: int, tensor: Tensor) -> Tensor:
        return self._operands[place].base_of(tensor) if place < len(self._operands) else tensor


def _by_torch(step: Step, *blocks: Tensor) -> None:
    source, result = map(_as_array, step.buffers, blocks)
    if step.kind == "sum" and step.setting:
        torch.sum(source, step.setting, out=result)
    elif step.kind == "max" and step.setting:
        torch.amax(source, step.setting, out=result)
    elif source.shape == result.shape:
        result.copy_(source)
    else:
        common = tuple(slice(min(sizes)) for sizes in zip(source.shape, result.shape, strict=True))
        (result if result[common].shape == result.shape else result.zero_())[common] = source[common]


def _as_array(buffer: Buffer, block: Tensor) -> Tensor:
    return block.view(-1).view(getattr(torch, buffer.dtype)).view(buffer.shape)


@functools.cache
def _kernel(device: int, module: bytes) -> private.Launch:
    """A kernel is never unloaded, since a CUDA graph may hold it."""
    with driver_of(device):
        return private.compile_kernel(module, device)


def lower(function: Callable[..., Any], operands: Sequence[Any], device: torch.device) -> Any:
    place = dlpack.side_of(device).sharding
    return jax.jit(function, in_shardings=place, keep_unused=True).lower(*operands).compiler_ir()


@functools.cache
def works(device: torch.device) -> bool:
    """Direct launch rests on a private entry point, so its first use on each device runs a merge that it knows."""
    operands = [Operand(shape, np.dtype("float32")) for shape in ((2, 1, 8), (2, 1))]
    try:
        launches = launch_list.read_launches(
            lower(jattn.merge_states, [x.type for x in operands], device), len(operands), {}
        )
        merge = Direct(launches, operands, device)
        with torch.cuda.stream(torch.cuda.Stream(device)):  # reading the result then waits for none of the user's work
            outs = torch.arange(16, dtype=torch.float32, device=device).view(2, 1, 8)
            out = merge([outs, outs.new_zeros(2, 1)])[0].view(-1).tolist()
        if any(not abs(value - (i + 4)) < 1e-3 for i, value in enumerate(out)):
            raise ArithmeticError(f"its test gave {out}")
    except Exception as error:  # whatever has changed in JAX, the other route still works
        cause = f"torch_bridge cannot launch kernels directly, and uses DLPack, which is slower: {error!r}"
        dispatch.warn_of_fallback(cause, "direct_launch=False to torch_bridge.configure")
        return False
    return True
