"""Lowers one launch, and reads from Mosaic's host function how the kernel is started.

That function loads each operand's address from a table, encodes the descriptors for TMA, and launches. A direct launch
does all of that itself, with the true sizes in place of Mosaic's placeholders.
"""

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.dialects.gpu import passes as passes  # importing them registers them

from jattn._launches.launch_list import Buffer, Step
from jattn._launches.machine_code import UnknownForm
from jattn._launches.program import DESCRIPTORS, Descriptor, Kernel
from pallas_kernels.core import jax_private, primitive, sized, sizes
from pallas_kernels.core.sizes import FIRST_SIZE

_CONFIG = "mhlo.backend_config"
# From Mosaic's numbers for element types, and its swizzles in bytes, to those of the driver.
_TMA_TYPES = {1: 0, 2: 1, 3: 2, 4: 4, 5: 6, 6: 7, 7: 9}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


class Lowered(NamedTuple):
    kernel: Kernel
    program: Any  # for XLA to compile. It has only this kernel


def lower(step: Step, scope: sizes.Scope, device: Any) -> Lowered:
    """`device` is JAX's. The kernel may leave further guards in the scope."""
    call = step.setting
    types = tuple((sized.placeholder(x.aval).shape, x.aval.dtype) for x in call.outvars)
    function = functools.partial(primitive.call_p.bind, **call.params | {"types": types})
    place = jax.sharding.SingleDeviceSharding(device)
    program = jax.jit(function, in_shardings=place, out_shardings=place, keep_unused=True).lower(
        *(sized.placeholder(x.aval) for x in call.invars)
    )
    module: Any = program.compiler_ir()
    with module.context, ir.Location.unknown():
        custom_call, buffers = _find_kernel(module, step.buffers, len(call.invars))
        config = {entry.name: entry.attr for entry in custom_call.attributes[_CONFIG]}
        mosaic = jax_private.read_mosaic(config["module"].value_bytes)
        kernel = _describe(mosaic, buffers, scope, primitive.kernel_of(call.params).blocks)  # type: ignore[union-attr]
        changed = jax_private.write_mosaic(mosaic)
        config["module"] = ir.StringAttr.get(changed)
        config["kernel_hash"] = ir.StringAttr.get(hashlib.sha256(changed).digest())
        custom_call.attributes[_CONFIG] = ir.DictAttr.get(config)
    return Lowered(kernel, program)


def _find_kernel(module: Any, buffers: Sequence[Buffer], inputs: int) -> tuple[Any, list[Buffer]]:
    """Returns the custom call, and the launch's buffers in the order of Mosaic's table."""
    functions = {op.name.value: op for op in _named(module.body, "func.func")}
    calls = []

    def run(name: str, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(functions[name].arguments, arguments, strict=True))
        *body, end = functions[name].entry_block.operations
        for op in body:
            made = [values[x] for x in op.operands]
            if op.operation.name == "func.call":
                made = run(op.callee.value, made)
            elif _CONFIG in op.attributes:
                calls.append((op, made))
                made = list(range(len(op.results)))
            elif op.operation.name != "stablehlo.optimization_barrier":
                raise UnknownForm(f"a launch has the step {op.operation.name}")
            values.update(zip(op.results, made, strict=True))
        return [values[x] for x in end.operands]

    results = dict(zip(run("main", buffers[:inputs]), buffers[inputs:], strict=True))
    ((call, operands),) = calls
    for alias in map(stablehlo.OutputOperandAlias, call.output_operand_aliases or ()):
        results[(alias.output_tuple_indices or [0])[0]] = operands[alias.operand_index]
    return call, [*operands, *(results[i] for i in range(len(call.results)))]


def _describe(mosaic: Any, buffers: Sequence[Buffer], scope: sizes.Scope, blocks: int) -> Kernel:
    """Makes the kernel a function of its own, which fixes the order of its parameters."""
    host = next(op for op in _named(mosaic.body, "func.func") if not op.is_external).entry_block
    descriptors = tuple(_descriptors(host, buffers))
    _share_sizes(host, scope)
    _sink_refs(host)
    passmanager.PassManager.parse("builtin.module(strip-debuginfo,gpu-kernel-outlining)").run(mosaic.operation)
    host = next(op for op in _named(mosaic.body, "func.func") if not op.is_external).entry_block
    (launch,) = _named(host, "gpu.launch_func")

    def parameter(value: ir.Value) -> Any:
        if "array" in str(value.type):
            return DESCRIPTORS
        entry = _entry(value)
        return buffers[entry] if entry < FIRST_SIZE else scope.parameters[entry - FIRST_SIZE]

    threads, shared_bytes = map(_constant, (launch.blockSizeX, launch.dynamicSharedMemorySize))
    name = launch.kernel.value[-1]
    return Kernel(name, blocks, threads, shared_bytes, tuple(map(parameter, launch.kernelOperands)), descriptors)


def _descriptors(host: Any, buffers: Sequence[Buffer]) -> Iterator[Descriptor]:
    """Before each call that encodes one, the host looks at the ref, and stores the shape of a copy last."""
    ref: Any = None
    stored = []
    for op in host.operations:
        name = op.operation.name
        if name == "memref.extract_strided_metadata" and "i64" not in str(op.operands[0].type):
            ref = op.operands[0]
        elif name in ("llvm.store", "memref.store"):
            stored.append(op.operands[0])
        elif name == "func.call":
            if op.callee.value != "mosaic_gpu_init_tma_desc":
                raise UnknownForm(f"the host calls {op.callee.value}")
            dtype, rank, swizzle = (_constant(op.operands[i]) for i in (2, 3, 6))
            buffer = buffers[_entry(_address_of(ref))]
            strides, offset = ref.type.get_strides_and_offset()
            if offset:
                raise UnknownForm("TMA starts within an operand")
            axes = [_true_axis(buffer, *axis) for axis in zip(ref.type.shape, strides, strict=True)]
            shape, strides = zip(*axes, strict=True)
            box = tuple(map(_constant, stored[-rank:]))
            yield Descriptor(buffer, _TMA_TYPES[dtype], shape, strides, box, _SWIZZLES[swizzle])


def _true_axis(buffer: Buffer, size: int, stride: int) -> tuple[int, int]:
    """Takes the size and the stride of an axis of a transposed placeholder, and returns what they stand for."""
    if size == 1 or not sizes.varies(*buffer.shape):
        return size, stride
    shape = sized.placeholder(buffer).shape
    for axis, own in enumerate(zip(shape, sized.strides(shape), strict=True)):
        if own == (size, stride):
            return buffer.shape[axis], math.prod(buffer.shape[axis + 1 :])
    raise UnknownForm("TMA splits or joins the axes of an operand")


def _share_sizes(host: Any, scope: sizes.Scope) -> None:
    """Each use of a size has loaded it, and one parameter serves them all."""
    first: dict[tuple[str, str], ir.Value] = {}
    for load in _named(host, "llvm.load"):
        if isinstance(load.result.type, ir.IntegerType):
            size = scope.parameters[_entry(load.result) - FIRST_SIZE]
            shared = first.setdefault((sizes.text(size), str(load.result.type)), load.result)
            if shared != load.result:
                load.result.replace_all_uses_with(shared)


def _sink_refs(host: Any) -> None:
    """Builds each ref inside the kernel, which then takes only its address."""
    (launch,) = _named(host, "gpu.launch")
    inside = launch.body.blocks[0].operations[0]

    def rebuilt(value: ir.Value) -> ir.Value:
        op = value.owner.operation
        if op.name == "llvm.load":
            return value
        operands = list(map(rebuilt, op.operands))
        copy = op.clone(ip=ir.InsertionPoint(inside))
        for i, operand in enumerate(operands):
            copy.operands[i] = operand
        return copy.result

    for cast in _named(host, "builtin.unrealized_conversion_cast"):
        on_host = [use.owner.operation for use in cast.result.uses if use.owner.operation.block == host]
        if isinstance(cast.result.type, ir.MemRefType) and len(on_host) < len(list(cast.result.uses)):
            cast.result.replace_all_uses_except(rebuilt(cast.result), on_host)


def _address_of(ref: ir.Value) -> ir.Value:
    """Follows a ref back through its transposes, and the fields of its record, to the first, which is its address."""
    op = ref.owner.operation
    is_first_field = op.name == "llvm.insertvalue" and op.operands[1].owner.operation.name == "llvm.load"
    return op.operands[1] if is_first_field else _address_of(op.operands[0])


def _entry(loaded: ir.Value) -> int:
    """Returns the place in the host's table from which a value was loaded."""
    if loaded.owner.operation.name != "llvm.load":
        raise UnknownForm(f"a kernel takes the result of {loaded.owner.operation.name} from the host")
    (entry,) = loaded.owner.operands[0].owner.attributes["rawConstantIndices"]
    return entry


def _constant(value: ir.Value) -> int:
    return value.owner.attributes["value"].value


def _named(block: Any, name: str) -> list[Any]:
    return [op for op in block.operations if op.operation.name == name]
