"""Rotary embedding: of one tensor, of fused projections in place, and as a module that keeps its tables."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge.compat._common import require_axes
from torch_bridge.compat.flash_attn.ops.triton.rotary import apply_rotary

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels by a right angle."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-second, first], axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Uses torch's own ops. The tables have a row for each token, and may have a batch axis."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos and sin may have {x.shape[-1] // 2} columns, one for each pair, got {cos.shape[-1]}")
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    turned, rest = x.split([width, x.shape[-1] - width], -1)
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns x, which is [batch, length, heads, dim] or packed. Token i stands at `seqlen_offsets` + i."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in [batch, length, 3, heads, dim] or in [batch, length, heads of all three, dim]."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        places: tuple[Any, Any] = 0, 1
    elif qkv.ndim == 4 and num_heads_q and (others := qkv.shape[2] - num_heads_q) > 0 and others % 2 == 0:
        places = slice(num_heads_q), slice(num_heads_q, num_heads_q + others // 2)
    else:
        raise ValueError(
            "qkv must have shape [batch, length, 3, heads, dim], or [batch, length, num_heads_q + 2 * KV heads, dim], "
            f"got {list(qkv.shape)} and num_heads_q={num_heads_q}"
        )
    of_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for place, tables in zip(places, ((cos, sin), of_k), strict=True):
        apply_rotary_emb(qkv[:, :, place], *tables, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place, in [batch, length, 2, heads, dim]."""
    require_axes("kv", kv, "batch", "length", "2", "heads", "dim")
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


apply_rotary_emb_func = apply_rotary_emb


class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """With `scale_base` it is XPos (Sun et al., 2022), which scales q and k in opposite ways along the sequence.

    Callers read the tables from the attributes that end in `_cached`, so those have flash_attn's names.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.base = float(base)
        self.interleaved = interleaved
        self.scale_base = scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decays(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns qkv in place or, beside `kv`, q and kv. A tensor of offsets needs `max_seqlen` at least once."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = seqlen_offset + max(qkv.shape[1], 0 if kv is None else kv.shape[1])
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("a tensor for seqlen_offset needs max_seqlen, which sizes the tables")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** -self._pair_fractions(device)

    def _decays(self, device: Any) -> Tensor:
        return (self._pair_fractions(device) + 0.4) / 1.4

    def _pair_fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Angles are computed in float32, whatever type the module has been cast to."""
        old = self._cos_cached
        fits = old is not None and seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype)
        if fits and not (self.training and old.is_inference()):
            return
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        factor: Any = 1.0
        if self.scale_base is not None:
            factor = self._decays(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((x / factor).to(dtype) for x in (angles.cos(), angles.sin()))
        self._cos_cached, self._sin_cached = ((x * factor).to(dtype) for x in (angles.cos(), angles.sin()))
        self._seq_len_cached = seqlen
