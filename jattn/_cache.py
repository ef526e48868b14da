"""The paged KV cache, and appending to it."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jattn import _arguments as arguments
from jattn import _autodiff, _backend, _checking
from jattn._arguments import Values
from jattn._backend import BackendName
from jattn._traits import Traits
from pallas_kernels.aliases import like
from pallas_kernels.append import row_types
from pallas_kernels.keys import PagedKeys
from pallas_kernels.problem import MAX_ROWS
from pallas_kernels.segments import Segments

type Layout = Literal["NHD", "HND"]

_AXES = {"NHD": ("pages", "page_size", "heads"), "HND": ("pages", "heads", "page_size")}


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False)
class PagedKVCache:
    """Pages of keys and values: a pytree whose leaves are `k` and `v`.

    "NHD" is [pages, page_size, heads, dim] and "HND" is [pages, heads, page_size, dim]. V's dim may differ from K's.
    """

    k: Array
    v: Array
    layout: Layout

    def __init__(self, k: Any, v: Any, *, layout: Layout = "NHD") -> None:
        _axes(layout)
        if isinstance(k, Array | np.ndarray | list):  # else the leaves describe arrays: shapes, shardings or axes
            k, v = _checked_pages(k, v, layout)
        vars(self).update(k=k, v=v, layout=layout)

    @classmethod
    def empty(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        v_head_dim: int | None = None,
        layout: Layout = "NHD",
    ) -> "PagedKVCache":
        """A cache of zeros."""
        sizes = {
            "pages": _size("num_pages", num_pages, least=0),
            "page_size": _size("page_size", page_size),
            "heads": _size("num_kv_heads", num_kv_heads),
        }
        shape, dtype = [sizes[axis] for axis in _axes(layout)], arguments.float_type("dtype", dtype)
        dims = _size("head_dim", head_dim), _size("v_head_dim", head_dim if v_head_dim is None else v_head_dim)
        return cls(*(jnp.zeros((*shape, dim), dtype) for dim in dims), layout=layout)

    @property
    def num_pages(self) -> int:
        return self.k.shape[-4]

    @property
    def page_size(self) -> int:
        return self.k.shape[_AXES[self.layout].index("page_size") - 4]

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[_AXES[self.layout].index("heads") - 4]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], Layout]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("k", "v")], self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, leaves: Any) -> "PagedKVCache":
        """Checks nothing: JAX also puts shardings, and caches stacked over layers, in a pytree's leaves."""
        cache = object.__new__(cls)
        vars(cache).update(k=leaves[0], v=leaves[1], layout=layout)
        return cache


def append_kv(
    cache: PagedKVCache,
    k: Values,
    v: Values,
    page_table: Values,
    kv_lens: Values,
    *,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    backend: BackendName | None = None,
) -> PagedKVCache:
    """Returns the cache with each request's new tokens written as its last ones.

    k and v are [batch, length, heads, dim], right-padded if there are `q_lens`, or [tokens, heads, dim] with
    `cu_seqlens`. `kv_lens` counts the new tokens too. Under `jax.jit` with the cache donated, nothing is copied.
    """
    _backend.require_known(backend)
    pages = checked(cache)
    axes = arguments.token_axes(cu_seqlens is not None)
    k = arguments.activations("k", k, (*axes, pages.num_kv_heads, pages.k.shape[-1]), ("the cache", pages.k))
    v = arguments.activations("v", v, (*k.shape[:-1], pages.v.shape[-1]), ("the cache", pages.v))
    tokens = arguments.new_tokens(("k", k), ("cu_seqlens", cu_seqlens), q_lens)
    keys = paged_keys(pages, page_table, kv_lens, tokens.count)
    if _checking.enabled() and tokens.count:
        _checking.check_append(keys, tokens)
    if 0 in (tokens.rows, tokens.count, keys.capacity, pages.num_pages):
        return pages
    return PagedKVCache(*_append(keys, k, v, tokens, backend), layout=pages.layout)


def checked(cache: Any) -> PagedKVCache:
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"cache must be a PagedKVCache(k, v), got {type(cache).__name__}")
    return PagedKVCache(*_checked_pages(cache.k, cache.v, cache.layout), layout=cache.layout)


def paged_keys(cache: PagedKVCache, page_table: Values, kv_lens: Values, count: int) -> PagedKeys:
    table = arguments.integers("page_table", page_table, (count, "pages per request"))
    keys = PagedKeys(cache.k, cache.v, table, arguments.integers("kv_lens", kv_lens, (count,)), cache.layout == "HND")
    if keys.capacity > MAX_ROWS:
        raise ValueError(f"page_table may hold 2**29 tokens per request, got {keys.capacity}")
    return keys


@functools.partial(jax.jit, static_argnames="backend")
def _append(keys: PagedKeys, k: Array, v: Array, tokens: Segments, backend: BackendName | None) -> tuple[Array, Array]:
    traits = Traits(k.dtype, (k.shape[-1], v.shape[-1]), cached=True)
    run, types = functools.partial(_backend.run, backend=backend, traits=traits), (like(keys.k), like(keys.v))

    def write(operands: Any) -> tuple[Array, Array]:
        return run("append", operands, (operands[0].k, operands[0].v))

    def save(operands: Any) -> Any:
        """Keeping the old pages would cost a copy of them."""
        return write(operands), (replace(operands[0], k=None, v=None), operands[3])

    def pull_back(kept: tuple[PagedKeys, Segments], cotangents: Any, wanted: Any) -> Any:
        d_k, d_v = (jnp.zeros_like(x) if d is None else d for x, d in zip(types, cotangents, strict=True))
        keys, tokens = replace(kept[0], k=d_k, v=d_v), kept[1]
        (d_k, d_v), new = run("extract", (keys, tokens), ((d_k, d_v), row_types(keys, tokens)))
        return replace(_autodiff.no_gradients(keys), k=d_k, v=d_v), *new, None

    operands = keys, arguments.flatten_tokens(k), arguments.flatten_tokens(v), tokens
    return _autodiff.differentiable(operands, write, pull_back, save)


def _axes(layout: Any) -> tuple[str, ...]:
    if not isinstance(layout, str) or layout not in _AXES:
        raise ValueError(f"layout must be 'NHD' or 'HND', got {layout!r}")
    return _AXES[layout]


def _size(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer >= {least}, got {value!r}")
    return operator.index(value)


def _checked_pages(k: Values, v: Values, layout: Layout) -> tuple[Array, Array]:
    k = arguments.activations("the cache's k", k, (*_axes(layout), "dim"))
    v = arguments.activations("the cache's v", v, (*k.shape[:-1], "dim"), ("its k", k))
    if 0 in (*k.shape[1:], v.shape[-1]):
        raise ValueError(
            f"the cache's page size, heads and dims must be positive, got {list(k.shape)} and {list(v.shape)}"
        )
    return k, v
