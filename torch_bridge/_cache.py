"""The paged KV cache, on tensors."""

import functools
from typing import Any

import jax
import torch
from torch import Tensor

import jattn
from jattn._cache import CODINGS, LEAVES, PageLayout, with_default_scales
from torch_bridge._containers import container
from torch_bridge._tensors.context import keeping_context
from torch_bridge._tensors.operands import FLOATS, QUANTISED, jax_dtype, require_dtype
from torch_bridge._wrap.api import wrap


@container
class PagedKVCache(jattn.PagedKVCache):
    """`jattn.PagedKVCache` with tensors, which it never copies. They may be views, such as the halves of one tensor."""

    def __init__(
        self,
        k: Any,
        v: Any,
        *,
        layout: PageLayout = "NHD",
        k_scale: Any = None,
        v_scale: Any = None,
        k_zero: Any = None,
        v_zero: Any = None,
    ) -> None:
        if not isinstance(k, Tensor) or not isinstance(v, Tensor):
            raise TypeError(f"the cache's k and v must be tensors, got {type(k).__name__} and {type(v).__name__}")
        given = dict(zip(CODINGS, (k_scale, v_scale, k_zero, v_zero), strict=True))
        codings = {name: x for name, x in given.items() if x is not None}
        usual = k.ndim == 4 and k.shape[:-1] == v.shape[:-1] and k.dtype == v.dtype and k.dtype in (*FLOATS, *QUANTISED)
        usual = usual and (k.is_floating_point() or (k_scale is not None and v_scale is not None))
        if not usual or layout not in ("NHD", "HND") or (codings and not torch.compiler.is_compiling()):
            _validate({"k": k, "v": v} | codings, layout)
        for name, x in codings.items():
            given[name] = x if isinstance(x, Tensor) else torch.as_tensor(x, dtype=torch.float32, device=k.device)
        for name, value in (("k", k), ("v", v), ("layout", layout), *given.items()):
            object.__setattr__(self, name, value)

    @classmethod
    @keeping_context
    def empty(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: Any,
        *,
        v_head_dim: int | None = None,
        layout: PageLayout = "NHD",
        k_scale: Any = None,
        v_scale: Any = None,
        k_zero: Any = None,
        v_zero: Any = None,
        device: Any = None,
    ) -> "PagedKVCache":
        """A cache of zeros. A scale or zero point given as "per_token" is computed by each append.

        That is the default for the scales of int8 and int4.
        """
        sizes = (num_pages, page_size, num_kv_heads, head_dim)
        stored = _stored_type(dtype)
        given = with_default_scales(stored, (k_scale, v_scale, k_zero, v_zero))
        named: dict[str, Any] = {name: x for name, x in given.items() if isinstance(x, str)}
        types = jax.eval_shape(
            lambda: jattn.PagedKVCache.empty(*sizes, stored, v_head_dim=v_head_dim, layout=layout, **named)
        )
        made = {name: getattr(types, name) for name in ("k", "v", *named)}
        made = {
            name: torch.zeros(x.shape, dtype=getattr(torch, x.dtype.name), device=device) for name, x in made.items()
        }
        given = {name: x.to(made["k"].device) if isinstance(x, Tensor) else x for name, x in given.items()}
        return cls(layout=layout, **given | made)


def calibrate_kv(
    k: Tensor, v: Tensor, dtype: Any, *, per: Any = "head", zero_points: bool = False, margin: float = 1.0
) -> dict[str, Tensor]:
    """`jattn.calibrate_kv` on tensors."""
    for name, x in (("k", k), ("v", v)):
        require_dtype(name, x, FLOATS)
    return _calibration(_stored_type(dtype), per, zero_points, margin)(k.detach(), v.detach())


@functools.lru_cache(maxsize=16)
def _calibration(dtype: Any, per: Any, zero_points: bool, margin: float) -> Any:
    return wrap(lambda k, v: jattn.calibrate_kv(k, v, dtype, per=per, zero_points=zero_points, margin=margin))


def _stored_type(dtype: Any) -> Any:
    dtype = torch.uint8 if dtype is torch.int4 else dtype
    if dtype not in (*FLOATS, *QUANTISED):
        raise TypeError(f"dtype must be torch.bfloat16, float16, float32, float8_e4m3fn, int8 or int4, got {dtype}")
    return jax_dtype("dtype", dtype)


@keeping_context
def _validate(leaves: dict[str, Any], layout: Any) -> None:
    """Lets JAX's class say what is wrong. It sees only the types of tensors, and remembers those that it accepts."""
    for name in "kv":
        require_dtype(f"the cache's {name}", leaves[name], (*FLOATS, *QUANTISED))
    tensors = {name: x for name, x in leaves.items() if isinstance(x, Tensor)}
    others = {name: leaves[name] for name in LEAVES if name in leaves and name not in tensors}
    types = tuple((name, tuple(map(int, x.shape)), x.dtype) for name, x in tensors.items())
    is_hashable = not others and isinstance(layout, str)
    check = _check_types if is_hashable else _check_types.__wrapped__
    check(types, layout, **others)


@functools.lru_cache(maxsize=256)
def _check_types(types: Any, layout: Any, **others: Any) -> None:
    arrays = {name: jax.ShapeDtypeStruct(shape, jax_dtype(name, dtype)) for name, shape, dtype in types}
    jax.eval_shape(lambda arrays: jattn.PagedKVCache(**arrays, **others, layout=layout), arrays)
