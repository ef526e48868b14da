"""Chooses a quantised cache's scales from sample keys and values."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jattn import _cache
from jattn._inputs import arguments
from jattn._inputs.arguments import Values
from pallas_kernels.problems.quantised import FP8, RANGES, Coding

_KEPT_AXES = {"tensor": 0, "head": 1, "channel": 2}


def calibrate_kv(
    k: Values,
    v: Values,
    dtype: DTypeLike,
    *,
    per: Literal["tensor", "head", "channel"] = "head",
    zero_points: bool = False,
    margin: float = 1.0,
) -> dict[str, Array]:
    """Chooses a quantised cache's scales and zero points from sample keys and values.

    Args:
        k: [..., heads, dim], as they will be stored, so after RoPE. NaN and infinities do not count.
        v: [..., heads, value dim].
        dtype: float8_e4m3fn, int8 or int4.
        per: What gets a scale of its own: the "tensor", each "head", or each "channel" of each head.
        zero_points: Whether to find zero points too, for int8 and int4.
        margin: The cache holds this many times the range of the samples.

    Returns:
        Keywords for `PagedKVCache` and its `empty`.
    """
    stored = _cache.stored_type("dtype", dtype)
    if stored not in RANGES:
        raise TypeError(f"dtype must be float8_e4m3fn, int8 or int4, got {stored}")
    if not isinstance(per, str) or per not in _KEPT_AXES:
        raise ValueError(f"per must be 'tensor', 'head' or 'channel', got {per!r}")
    if arguments.switch("zero_points", zero_points) and stored == FP8:
        raise ValueError("zero_points needs int8 or int4, got float8_e4m3fn")
    made: dict[str, Any] = {}
    for name, values in (("k", k), ("v", v)):
        x = arguments.activations(name, values, ("...", "heads", "dim")).astype(jnp.float32)
        if not x.size:
            raise ValueError(f"{name} must hold at least one sample, got shape {list(x.shape)}")
        x = jnp.where(jnp.isfinite(x), x, 0.0) * arguments.scalar("margin", margin, positive=True)[0]
        axes = *range(x.ndim - 2), *range(x.ndim - 2 + _KEPT_AXES[per], x.ndim)
        coding = Coding.covering(x.min(axes), x.max(axes), stored, with_zero=zero_points)
        made |= {f"{name}_scale": coding.scale} | ({f"{name}_zero": coding.zero} if zero_points else {})
    return made
