"""The paged KV cache, on tensors."""

from typing import Any

import jax
import torch
from torch import Tensor

import jattn
from jattn._cache import Layout
from torch_bridge._operands import FLOATS, float_type


@jax.tree_util.register_pytree_with_keys_class
class PagedKVCache(jattn.PagedKVCache):
    """`jattn.PagedKVCache` with tensors, which it never copies. They may be views, such as the halves of one tensor."""

    def __init__(self, k: Any, v: Any, *, layout: Layout = "NHD") -> None:
        if not isinstance(k, Tensor) or not isinstance(v, Tensor):
            raise TypeError(f"the cache's k and v must be tensors, got {type(k).__name__} and {type(v).__name__}")
        usual = k.ndim == 4 and k.shape[:-1] == v.shape[:-1] and k.dtype == v.dtype and k.dtype in FLOATS
        if not usual or layout not in ("NHD", "HND"):  # let JAX's class say what is wrong
            types = [float_type(f"the cache's {name}", x) for name, x in (("k", k), ("v", v))]
            jax.eval_shape(lambda k, v: jattn.PagedKVCache(k, v, layout=layout), *types)
        for name, value in (("k", k), ("v", v), ("layout", layout)):
            object.__setattr__(self, name, value)

    @classmethod
    def empty(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any,
        *,
        v_head_dim: int | None = None,
        layout: Layout = "NHD",
        device: Any = None,
    ) -> "PagedKVCache":
        """A cache of zeros."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be torch.bfloat16, float16 or float32, got {dtype}")
        sizes = num_pages, page_size, num_kv_heads, head_dim
        types = jax.eval_shape(
            lambda: jattn.PagedKVCache.empty(*sizes, "float32", v_head_dim=v_head_dim, layout=layout)
        )
        return cls(*(torch.zeros(x.shape, dtype=dtype, device=device) for x in (types.k, types.v)), layout=layout)
