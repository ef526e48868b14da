"""The latent cache, on tensors."""

import functools
from typing import Any

import jax
import torch
from torch import Tensor

import jattn
from torch_bridge._containers import container
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import FLOATS, jax_dtype, require_dtype

_TYPES = *FLOATS, torch.float8_e4m3fn


@container
class LatentCache(jattn.LatentCache):
    """`jattn.LatentCache` with a tensor, which it never copies. That may be a view, such as one layer of a stack."""

    def __init__(self, kv: Any, *, rope_dim: int = 64, scale: Any = None) -> None:
        if not isinstance(kv, Tensor):
            raise TypeError(f"the cache's kv must be a tensor, got {type(kv).__name__}")
        if not torch.compiler.is_compiling():
            require_dtype("the cache's kv", kv, _TYPES)
            described = _type(scale) if isinstance(scale, Tensor) else scale
            known = type(rope_dim) is int and (scale is None or isinstance(scale, Tensor | float))
            (_check if known else _check.__wrapped__)(_type(kv), rope_dim, described)
        if scale is not None and not isinstance(scale, Tensor):
            scale = torch.as_tensor(scale, dtype=torch.float32, device=kv.device)
        for name, value in (("kv", kv), ("rope_dim", int(rope_dim)), ("scale", scale)):
            object.__setattr__(self, name, value)

    @classmethod
    @keeping_context
    def empty(
        cls,
        num_pages: int,
        page_size: int,
        dtype: Any,
        *,
        latent_dim: int = 512,
        rope_dim: int = 64,
        scale: Any = None,
        device: Any = None,
    ) -> "LatentCache":
        """A cache of zeros."""
        if dtype not in _TYPES:
            raise TypeError(f"dtype must be torch.bfloat16, float16, float32 or float8_e4m3fn, got {dtype}")
        sizes = num_pages, page_size, jax_dtype("dtype", dtype)
        types = jax.eval_shape(lambda: jattn.LatentCache.empty(*sizes, latent_dim=latent_dim, rope_dim=rope_dim))
        kv = torch.zeros(types.kv.shape, dtype=dtype, device=device)
        return cls(kv, rope_dim=rope_dim, scale=scale.to(kv.device) if isinstance(scale, Tensor) else scale)


def _type(tensor: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(map(int, tensor.shape)), jax_dtype("the cache", tensor.dtype))


@functools.lru_cache(maxsize=256)
@keeping_context
def _check(kv: jax.ShapeDtypeStruct, rope_dim: Any, scale: Any) -> None:
    """Lets JAX's class say what is wrong. It sees only the types of tensors, and remembers those that it accepts."""
    traced = {"scale": scale} if isinstance(scale, jax.ShapeDtypeStruct) else {}
    jax.eval_shape(lambda kv, more: jattn.LatentCache(kv, rope_dim=rope_dim, **{"scale": scale} | more), kv, traced)
