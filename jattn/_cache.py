"""The paged KV cache."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jattn import _flax
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.keys import Contents, PagedKeys, SlotKeys
from pallas_kernels.problems.quantised import FP8, INT4_PAIRS, RANGES, Coding, pack_int4, per_element

type PageLayout = Literal["NHD", "HND"]

CODINGS = "k_scale", "v_scale", "k_zero", "v_zero"
LEAVES = "k", "v", *CODINGS
PER_TOKEN = "per_token"

_AXES = {"NHD": ("pages", "page_size", "heads"), "HND": ("pages", "heads", "page_size")}


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False)
class PagedKVCache:
    """Pages of keys and values: a pytree whose leaves are `k`, `v`, and the scales and zero points that it has.

    Pages of float8_e4m3fn, int8 or uint8 (two int4 to a byte) are quantised: x = (stored - zero) * scale.

    Args:
        k: The pages of keys.
        v: The pages of values. Their last dim may differ from that of k.
        layout: "NHD" for pages of [pages, page_size, heads, dim], or "HND" for [pages, heads, page_size, dim].
        k_scale: K's scale: a number, [heads], [heads, dim], or per token in the shape of the pages without their last
            axis. Integer pages need one.
        v_scale: V's scale.
        k_zero: K's zero point, for int8 and int4, in any form that a scale may have. The default is 0.
        v_zero: V's zero point.
    """

    k: Array
    v: Array
    layout: PageLayout
    k_scale: Array | None
    v_scale: Array | None
    k_zero: Array | None
    v_zero: Array | None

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
        _axes(layout)
        leaves = dict(zip(LEAVES, (k, v, k_scale, v_scale, k_zero, v_zero), strict=True))
        if isinstance(k, Array | np.ndarray | list):  # else the leaves describe arrays: shapes, shardings or axes
            leaves = _checked_leaves(leaves, layout)
            _require_scales(leaves)
        _flax.register(PagedKVCache)
        vars(self).update(leaves, layout=layout)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _flax.register(PagedKVCache)
        vars(self).update(state)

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
        layout: PageLayout = "NHD",
        k_scale: Any = None,
        v_scale: Any = None,
        k_zero: Any = None,
        v_zero: Any = None,
    ) -> "PagedKVCache":
        """Makes a cache of zeros.

        Args:
            num_pages: The number of pages.
            page_size: The tokens in a page. Multiples of 8 are fastest.
            num_kv_heads: The heads of k and v.
            head_dim: The channels of a key.
            dtype: That of q, k and v, or float8_e4m3fn, int8 or int4 to quantise them.
            v_head_dim: The channels of a value, by default `head_dim`.
            layout: "NHD" for pages of [pages, page_size, heads, dim], or "HND" for [pages, heads, page_size, dim].
            k_scale: K's scale: a number, [heads], [heads, dim], or "per_token" to have each append compute it. That is
                the default for int8 and int4.
            v_scale: V's scale.
            k_zero: K's zero point, for int8 and int4, in any form that a scale may have. The default is 0.
            v_zero: V's zero point.

        Returns:
            The cache.
        """
        sizes = {
            "pages": arguments.size("num_pages", num_pages, least=0),
            "page_size": arguments.size("page_size", page_size),
            "heads": arguments.size("num_kv_heads", num_kv_heads),
        }
        shape = [sizes[axis] for axis in _axes(layout)]
        dtype = stored_type("dtype", dtype)
        dims = {"head_dim": head_dim, "v_head_dim": head_dim if v_head_dim is None else v_head_dim}
        widths = [_width(name, arguments.size(name, dim), dtype) for name, dim in dims.items()]
        codings = {}
        for name, value in with_default_scales(dtype, (k_scale, v_scale, k_zero, v_zero)).items():
            if isinstance(value, str) and value != PER_TOKEN:
                raise ValueError(f"{name} must be a number, an array or {PER_TOKEN!r}, got {value!r}")
            own = value.copy() if isinstance(value, Array) else value  # donating the cache must not delete the caller's
            codings[name] = jnp.zeros(shape, jnp.float32) if isinstance(value, str) else own
        return cls(*(jnp.zeros((*shape, width), dtype) for width in widths), layout=layout, **codings)

    @property
    def num_pages(self) -> int:
        return self.k.shape[-4]

    @property
    def page_size(self) -> int:
        return self.k.shape[_AXES[self.layout].index("page_size") - 4]

    @property
    def num_kv_heads(self) -> int:
        return self.k.shape[_AXES[self.layout].index("heads") - 4]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], PageLayout]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in LEAVES], self.layout

    @classmethod
    def tree_unflatten(cls, layout: PageLayout, leaves: Any) -> "PagedKVCache":
        """Checks nothing: JAX also puts shardings, and caches stacked over layers, in a pytree's leaves."""
        cache = object.__new__(cls)
        vars(cache).update(zip(LEAVES, leaves, strict=True), layout=layout)
        return cache


def checked(cache: Any) -> PagedKVCache:
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"cache must be a PagedKVCache(k, v), got {type(cache).__name__}")
    _axes(cache.layout)
    leaves = _checked_leaves({name: getattr(cache, name) for name in LEAVES}, cache.layout)
    return PagedKVCache.tree_unflatten(cache.layout, leaves.values())


def with_default_scales(dtype: np.dtype[Any], codings: tuple[Any, ...]) -> dict[str, Any]:
    """Names an empty cache's `CODINGS`. A scale of 1 would round most keys and values to integers that are 0."""
    named = dict(zip(CODINGS, codings, strict=True))
    for name in "kv":
        has_fixed_zero = not isinstance(named[f"{name}_zero"], str | None)
        if jnp.issubdtype(dtype, jnp.integer) and named[f"{name}_scale"] is None and not has_fixed_zero:
            named[f"{name}_scale"] = PER_TOKEN
    return named


def dims(cache: PagedKVCache) -> tuple[int, int]:
    return cache.k.shape[-1] * per_element(cache.k.dtype), cache.v.shape[-1] * per_element(cache.v.dtype)


def like(cache: PagedKVCache) -> tuple[str, Array] | None:
    """Returns the named array whose dtype q, k and v must have, or None, since a quantised cache takes any."""
    return None if cache.k.dtype in RANGES else ("the cache", cache.k)


def paged_keys(cache: PagedKVCache, page_table: Values, kv_lens: Values, count: int | str) -> PagedKeys:
    table, lengths = table_and_lengths(page_table, kv_lens, count, cache.page_size)
    return PagedKeys(cache.k, cache.v, table, lengths, cache.layout == "HND", _coding(cache, "k"), _coding(cache, "v"))


def slot_keys(cache: PagedKVCache, slots: Array) -> SlotKeys:
    return SlotKeys(cache.k, cache.v, None, slots, cache.layout == "HND", _coding(cache, "k"), _coding(cache, "v"))


def table_and_lengths(page_table: Values, kv_lens: Values, count: int | str, page_size: int) -> tuple[Any, Any]:
    table = arguments.integers("page_table", page_table, (count, "pages per request"))
    if (capacity := table.shape[1] * page_size) > MAX_ROWS:
        raise ValueError(f"page_table may hold 2**29 tokens per request, got {capacity}")
    return table, arguments.integers("kv_lens", kv_lens, (table.shape[0],))


def holding(cache: PagedKVCache, contents: Contents) -> PagedKVCache:
    leaves = dict(vars(cache), k=contents.k, v=contents.v)
    for name, coding in zip("kv", contents.codings, strict=True):
        if coding is not None:
            leaves |= {f"{name}_scale": coding.scale, f"{name}_zero": coding.zero}
    return PagedKVCache.tree_unflatten(cache.layout, map(leaves.get, LEAVES))


def stored_type(name: str, dtype: DTypeLike) -> np.dtype[Any]:
    """int4 is stored in pairs, as uint8."""
    types = (*arguments.FLOATS, *RANGES, jnp.dtype(jnp.int4))
    dtype = arguments.one_of(name, dtype, types)
    return INT4_PAIRS if dtype == jnp.int4 else dtype


def _coding(cache: PagedKVCache, name: str) -> Coding:
    return Coding(getattr(cache, f"{name}_scale"), getattr(cache, f"{name}_zero")).map(jnp.atleast_1d)


def _axes(layout: Any) -> tuple[str, ...]:
    if not isinstance(layout, str) or layout not in _AXES:
        raise ValueError(f"layout must be 'NHD' or 'HND', got {layout!r}")
    return _AXES[layout]


def _width(name: str, dim: int, dtype: Any) -> int:
    if dim % per_element(dtype):
        raise ValueError(f"{name} must be even for int4, which has two channels to a byte, got {dim}")
    return dim // per_element(dtype)


def _pages(name: str, value: Values, shape: arguments.Shape) -> Array:
    pages = arguments.typed(name, value, shape)
    if stored_type(name, pages.dtype) != pages.dtype:
        _width(f"the last dim of {name}", pages.shape[-1], INT4_PAIRS)
        return pack_int4(pages[..., ::2], pages[..., 1::2])
    return pages


def _checked_leaves(leaves: dict[str, Any], layout: PageLayout) -> dict[str, Any]:
    k = _pages("the cache's k", leaves["k"], (*_axes(layout), "dim"))
    v = _pages("the cache's v", leaves["v"], (*k.shape[:-1], "dim"))
    if v.dtype != k.dtype:
        raise TypeError(f"the cache's v must have the dtype of its k, {k.dtype}, got {v.dtype}")
    if 0 in (*k.shape[1:], v.shape[-1]):
        raise ValueError(
            f"the cache's page size, heads and dims must be positive, got {list(k.shape)} and {list(v.shape)}"
        )
    made: dict[str, Any] = {"k": k, "v": v}
    for name in CODINGS:
        made[name] = None if leaves[name] is None else _checked_coding(name, leaves[name], made[name[0]], layout)
    for name in "kv":
        scale = made[f"{name}_scale"]
        zero = made[f"{name}_zero"]
        if zero is not None and (zero.ndim == 3) != (scale is not None and scale.ndim == 3):
            raise ValueError(f"{name}_scale and {name}_zero must both be per token, or neither")
    return made


def _require_scales(leaves: dict[str, Any]) -> None:
    """The ops do not ask for them, since a stored cache of format 1 may have none, which stands for 1."""
    for name in ("k_scale", "v_scale"):
        if jnp.issubdtype(leaves["k"].dtype, jnp.integer) and leaves[name] is None:
            raise ValueError(
                f"pages of {leaves['k'].dtype} need {name}: pass the one that they were written with, or 1.0 if the "
                "integers are the values. PagedKVCache.empty makes a cache that finds a scale for each token"
            )


def _checked_coding(name: str, value: Values, pages: Array, layout: PageLayout) -> Array:
    if pages.dtype not in RANGES or (name.endswith("zero") and pages.dtype == FP8):
        kinds = "int8 or int4" if name.endswith("zero") else "float8_e4m3fn, int8 or int4"
        raise ValueError(f"{name} needs a cache of {kinds}, got {pages.dtype}")
    heads = pages.shape[_AXES[layout].index("heads")]
    shapes = (), (heads,), (heads, pages.shape[-1] * per_element(pages.dtype)), pages.shape[:-1]
    array = arguments.floats(name, value, *shapes, keep_shape=True)
    if isinstance(array, np.ndarray) and array.ndim < 3:
        arguments.require_finite(name, array, positive=name.endswith("scale"))
    return jnp.asarray(array)
