"""From flash_attn's arguments to the programs' keywords. The public functions and the backend's both use these."""

from typing import Any

import torch
from torch import Tensor

from pallas_kernels.problems.attention import MAX_ROWS
from torch_bridge.compat._common import require_axes
from torch_bridge.compat.flash_attn import _kvcache
from torch_bridge.compat.flash_attn._forward import WEIGHTS

type Keywords = dict[str, Any]

_UNBOUNDED = 2 * MAX_ROWS
_ROUNDING = 128  # of both sides of S_dmask


def scores(scale: Any, causal: Any, left: Any, right: Any, softcap: Any, alibi_slopes: Tensor | None) -> Keywords:
    """If a window has one side, the other is data too, so that all windows share a compilation."""
    keywords: Keywords = {"causal": bool(causal)}
    if scale is not None:
        keywords["scale"] = scale
    if left >= 0 or (right >= 0 and not causal):
        left, right = (int(side) if side >= 0 else _UNBOUNDED for side in (left, right))
        keywords["window"] = left, None if causal else right
    if not softcap <= 0:
        keywords["softcap"] = softcap
    if alibi_slopes is not None:
        keywords["alibi_slopes"] = alibi_slopes
    return keywords


def window_sides(window_size: Any) -> Any:
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not hasattr(sides, "__len__") or len(sides) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    return sides


def draw_dropout(keywords: Keywords, rate: Any, q: Tensor, generator: torch.Generator | None = None) -> None:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {rate}")
    where: Keywords = {"device": q.device if generator is None else generator.device}
    where |= {} if generator is None else {"generator": generator}  # torch.compile cannot trace that keyword
    key = torch.randint(-(2**31), 2**31 - 1, (4,), dtype=torch.int32, **where)
    keywords |= {"dropout_rate": float(rate), "dropout_key": key.to(q.device)}


def packed(k: Tensor, v: Tensor, offsets_q: Tensor, offsets_k: Tensor, table: Tensor | None) -> Keywords:
    if offsets_q is None:
        raise TypeError("cu_seqlens_q must be a tensor of shape [batch + 1], got None")
    if table is None:
        return {"k": k, "v": v, "cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k}
    return {"cache_k": k, "cache_v": v, "page_table": table, "cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k}


def s_dmask(q: Tensor, keywords: Keywords, longest: tuple[Any, Any] | None) -> Tensor:
    """`longest` has the most queries and keys of a packed sequence."""
    sizes = (q.shape[1], keywords["k"].shape[1]) if longest is None else map(int, longest)
    height, width = (size + -size % _ROUNDING for size in sizes)
    return WEIGHTS((q,), keywords | {"height": height, "width": width}, {})["S_dmask"]


def with_kvcache(
    q: Tensor,
    cache: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    rotary: tuple[Tensor | None, Tensor | None, bool],
    cache_seqlens: Any,
    places: tuple[Tensor | None, Tensor | None, Tensor | None],
    num_splits: int,
    keywords: Keywords,
    into: dict[str, Tensor],
) -> dict[str, Tensor]:
    """`places` is (cache_batch_idx, cache_leftpad, block_table)."""
    k, v = new
    cos, sin, interleaved = rotary
    batch_idx, leftpad, table = places
    require_axes("q", q, "batch", "length", "heads", "dim")
    require_axes("k_cache", cache[0], "batch or blocks", "length", "heads", "dim")
    if table is not None:
        if batch_idx is not None:
            raise ValueError("pass block_table or cache_batch_idx, got both")
        keywords["page_table"] = table
    elif batch_idx is not None:
        keywords["cache_batch_idx"] = batch_idx
    elif cache[0].shape[0] < q.shape[0]:
        raise ValueError(f"k_cache must have a row for each of q's {len(q)} requests, got {len(cache[0])}")
    if leftpad is not None:
        keywords["kv_starts"] = leftpad
    if num_splits > 0:
        keywords["num_splits"] = num_splits
    if k is not None or v is not None:
        require_axes("k", k, "batch", "length", "heads", "dim")
        if v is None or cache_seqlens is None:
            raise ValueError("k needs v and cache_seqlens, got None")
        keywords |= {"k": k, "v": v}
    if cos is not None or sin is not None:
        if cos is None or sin is None or k is None:
            raise ValueError("rotary_cos and rotary_sin go together, and need new k and v")
        keywords |= {"cos": cos, "sin": sin, "interleaved": bool(interleaved)}
    if cache_seqlens is None or type(cache_seqlens) is int:
        room = cache[0].shape[1] * (1 if table is None else table.shape[-1]) - (0 if k is None else k.shape[1])
        cache_seqlens = room if cache_seqlens is None else cache_seqlens
        if not 0 <= cache_seqlens <= room:
            raise ValueError(f"cache_seqlens must be in [0, {room}], which leaves room for k, got {cache_seqlens}")
    return (_kvcache.READ if k is None else _kvcache.APPEND)((q, *cache, cache_seqlens), keywords, into)
