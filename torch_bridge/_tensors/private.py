"""Every private name that this package takes from JAX and from torch."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from jax._src import lib, xla_bridge
from jax._src.lib import _jax
from torch.autograd import forward_ad
from torch.utils import _pytree

import_capsule = _jax.dlpack_managed_tensor_to_buffer
export_capsule = _jax.buffer_to_dlpack_managed_tensor
jax_has_started = xla_bridge.backends_are_initialized
cuda_folder = lib.cuda_path
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # the public one builds an object, slowly
autocast_is_on = torch._C._is_any_autocast_enabled
assert_on_device = torch._assert_async
map_only = _pytree.tree_map_only
no_torch_function = torch._C._disabled_torch_function_impl
share_storage = torch._C._is_alias_of
is_deterministic = torch._C._get_deterministic_algorithms

_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_transforms = torch._C._are_functorch_transforms_active
_has_function_modes = torch._C._is_torch_function_mode_enabled
_tracing_state = torch._C._get_tracing_state


def allows_tf32() -> bool:
    """`torch.backends.cuda.matmul.fp32_precision`, which all of torch's older switches set too, without its lookups."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer must see each op."""
    return bool(_dispatch_modes() or _has_transforms() or _has_function_modes() or _tracing_state())


def takes_no_plain_calls() -> bool:
    """Whether calls are intercepted, cast, or differentiated in forward mode."""
    if _dispatch_modes() or _has_transforms() or _has_function_modes() or _tracing_state() or autocast_is_on():
        return True
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether a tracer records each op, and would miss whatever is not one."""
    state = torch._C
    if not state._len_torch_dispatch_stack() and not state._is_torch_function_mode_enabled():
        return bool(state._get_tracing_state())
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    is_fake = state._get_dispatch_mode(state._TorchDispatchModeKey.FAKE) is not None
    return bool(state._get_tracing_state()) or is_fake or get_proxy_mode() is not None


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values of a collective's result, or of the zeros that autograd does not allocate."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.clone()  # it waits, and unlike its own method for that keeps the gradient
    return allocated(tensor)


def allocated(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor._is_zerotensor():
        return tensor
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def is_virtual(tensor: torch.Tensor) -> bool:
    """Whether a subclass or a transform decides what ops do with a tensor."""
    state = torch._C
    is_wrapped = state._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    return is_wrapped or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def register_pytree(
    kind: type, flatten: Callable[[Any], tuple[dict[str, Any], Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """`flatten` returns the leaves by their attributes' names, and what else `unflatten` needs."""

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        leaves, context = flatten(node)
        return [(_pytree.GetAttrKey(name), leaf) for name, leaf in leaves.items()], context

    def without_keys(node: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(node)
        return list(leaves.values()), context

    name = f"torch_bridge.{kind.__name__}"
    _pytree.register_pytree_node(
        kind, without_keys, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def without_memory(kind: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns an instance of a subclass whose `__torch_dispatch__` supplies its values."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def writes_or_views(op: Any) -> bool:
    """Whether an op changes an operand, or returns a tensor in its memory."""
    return any(argument.alias_info is not None for argument in op._schema.arguments)


def torch_has_opened(device: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(device)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def autograd_may_update(tensor: torch.Tensor) -> bool:
    """Whether autograd would accept an update in place. It says so itself only afterwards."""
    if not tensor._is_view():
        return not (tensor.is_leaf and tensor.requires_grad) and not tensor.is_inference()
    plain = torch._C._autograd._get_creation_meta(tensor) == torch._C._autograd.CreationMeta.DEFAULT
    return plain and autograd_may_update(tensor._base)


def guard(tensors: list[torch.Tensor], *, any_size: bool = False) -> Callable[..., bool]:
    """Tests whether others have these ones' class, dtype, device, shape, strides, `requires_grad` and lazy negation.

    With `any_size`, only the number of axes counts of the shape and the strides. If these are all different tensors,
    the others must be too.
    """
    if len(set(map(id, tensors))) < len(tensors):
        each = [guard([tensor], any_size=any_size) for tensor in tensors]
        return lambda *others: all(map(operator.call, each, others))
    free = [[None] * tensor.ndim for tensor in tensors] if any_size else None
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check


def plain_apply(function: Any) -> Callable[..., Any]:
    """Returns an autograd function's `apply` without its Python part, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply


def version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on a GPU. On the current one it takes Inductor's way, which is several times faster."""
    index = device.index
    current = torch._C._cuda_getDevice
    fast = torch._C._dynamo.guards._empty_strided_cuda

    def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if current() == index:
            return fast(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def tensor_at(address: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It does not own its memory."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)


def fix_place(name: str, tensor: torch.Tensor) -> None:
    """Makes the shape and the place of a fake tensor that is updated constants of the compiled graph.

    Inductor takes a view's symbolic offset to be 0, and would update the wrong part of its base. The offset of a
    graph's own input is a plain symbol, which does no harm, and stays so that all layers share one graph.
    """
    if torch.__version__ < "2.14" and tensor._base is not None and tensor._base.storage_offset() != 0:
        raise NotImplementedError(
            f"{name} is a slice of an input that is itself a slice, which Inductor misplaces before torch 2.14: take "
            "the slice outside the compiled function, or pass the whole tensor"
        )
    offset = tensor.storage_offset()
    is_computed = isinstance(offset, torch.SymInt) and not offset.node.expr.is_symbol
    for size in (*tensor.shape, *tensor.stride(), *[offset] * is_computed):
        int(size)
