"""The paged cache of multi-head latent attention."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jattn import _cache, _flax
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.quantised import FP8, Coding

TYPES = *arguments.FLOATS, FP8


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False)
class LatentCache:
    """The paged cache of multi-head latent attention (MLA): a pytree whose leaves are `kv`, and `scale` if any.

    Args:
        kv: [pages, page_size, latent dim + rope_dim]. A row is a token's latent, and then its rotated key.
        rope_dim: The channels of the rotated key, or 0 for none.
        scale: For pages of float8_e4m3fn, which stand for stored * scale. The default is 1.
    """

    kv: Array
    rope_dim: int
    scale: Array | None

    def __init__(self, kv: Any, *, rope_dim: int = 64, scale: Any = None) -> None:
        if (rope_dim := arguments.size("rope_dim", rope_dim, least=0)) % 2:
            raise ValueError(f"rope_dim must be even, got {rope_dim}")
        if isinstance(kv, Array | np.ndarray | list):  # else the leaves describe arrays: shapes, shardings or axes
            kv, scale = _checked_leaves(kv, scale, rope_dim)
        _flax.register(LatentCache)
        vars(self).update(kv=kv, rope_dim=rope_dim, scale=scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _flax.register(LatentCache)
        vars(self).update(state)

    @classmethod
    def empty(
        cls,
        num_pages: int,
        page_size: int,
        dtype: DTypeLike,
        *,
        latent_dim: int = 512,
        rope_dim: int = 64,
        scale: Any = None,
    ) -> "LatentCache":
        """Makes a cache of zeros.

        Args:
            num_pages: The number of pages.
            page_size: The tokens in a page. Multiples of 8 are fastest.
            dtype: That of the inputs, or float8_e4m3fn to quantise them.
            latent_dim: The channels of a latent.
            rope_dim: The channels of the rotated key, or 0 for none.
            scale: For pages of float8_e4m3fn, which stand for stored * scale. The default is 1.

        Returns:
            The cache.
        """
        width = arguments.size("latent_dim", latent_dim) + arguments.size("rope_dim", rope_dim, least=0)
        shape = arguments.size("num_pages", num_pages, least=0), arguments.size("page_size", page_size), width
        own = scale.copy() if isinstance(scale, Array) else scale  # donating the cache must not delete the caller's
        return cls(jnp.zeros(shape, arguments.one_of("dtype", dtype, TYPES)), rope_dim=rope_dim, scale=own)

    @property
    def num_pages(self) -> int:
        return self.kv.shape[-3]

    @property
    def page_size(self) -> int:
        return self.kv.shape[-2]

    @property
    def latent_dim(self) -> int:
        return self.kv.shape[-1] - self.rope_dim

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], int]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("kv", "scale")], self.rope_dim

    @classmethod
    def tree_unflatten(cls, rope_dim: int, leaves: Any) -> "LatentCache":
        """Checks nothing: JAX also puts shardings, and caches stacked over layers, in a pytree's leaves."""
        cache = object.__new__(cls)
        vars(cache).update(zip(("kv", "scale"), leaves, strict=True), rope_dim=rope_dim)
        return cache


def checked(cache: Any) -> LatentCache:
    if not isinstance(cache, LatentCache):
        raise TypeError(f"cache must be a LatentCache(kv), got {type(cache).__name__}")
    return LatentCache.tree_unflatten(cache.rope_dim, _checked_leaves(cache.kv, cache.scale, cache.rope_dim))


def latent_keys(cache: LatentCache, page_table: Values, kv_lens: Values, count: int) -> LatentKeys:
    table, lengths = _cache.table_and_lengths(page_table, kv_lens, count, cache.page_size)
    coding = Coding(cache.scale).map(jnp.atleast_1d)
    return LatentKeys(cache.kv, None, table, lengths, False, coding, latent_dim=cache.latent_dim)


def like(cache: LatentCache) -> tuple[str, Array] | None:
    """Returns the array whose type the inputs must have."""
    return None if cache.kv.dtype == FP8 else ("the cache", cache.kv)


def addressable(keys: LatentKeys) -> LatentKeys:
    """The backends need a page and a table to address, even where there is no key."""
    if keys.capacity and keys.k.shape[0]:
        return keys
    pages = jnp.zeros((1, *keys.k.shape[1:]), keys.k.dtype)
    table = jnp.full((keys.table.shape[0], 1), -1, jnp.int32)
    return replace(keys, k=pages, table=table)


def _checked_leaves(kv: Values, scale: Any, rope_dim: int) -> tuple[Array, Array | None]:
    pages = arguments.activations("the cache's kv", kv, ("pages", "page_size", "latent_dim + rope_dim"), None, TYPES)
    if pages.shape[1] == 0 or pages.shape[2] <= rope_dim:
        raise ValueError(
            f"the cache's kv must have a positive page size and rows wider than rope_dim={rope_dim}, "
            f"got {list(pages.shape)}"
        )
    if scale is None:
        return pages, None
    if pages.dtype != FP8:
        raise ValueError(f"the cache's scale needs pages of float8_e4m3fn, got {pages.dtype}")
    if isinstance(scale := arguments.floats("the cache's scale", scale, (), keep_shape=True), np.ndarray):
        arguments.require_finite("the cache's scale", scale, positive=True)
    return pages, jnp.asarray(scale)
