"""The one call behind the functions of FlashAttention-3 and of its forks, under the original's names."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pallas_kernels.problems.attention import MAX_ROWS
from torch_bridge._latent_cache import LatentCache
from torch_bridge._ops.functions import CALLERS
from torch_bridge._ops.plan import Tensors
from torch_bridge._tensors import private
from torch_bridge.compat._common import require_axes
from torch_bridge.compat.flash_attn import _conventions as conventions
from torch_bridge.compat.flash_attn._conventions import Keywords
from torch_bridge.compat.flash_attn._forward import FORWARD

type Optional = Tensor | None
type Result = tuple[Tensor, Optional]
"""The output, and the LSE if the call asks for it."""


@dataclass(kw_only=True, slots=True)
class Call:
    """All but the keys. The options that only tune the original's kernels are not here."""

    q: Tensor
    qv: Optional = None
    cu_seqlens_q: Optional = None
    seqused_q: Optional = None
    descales: tuple[Optional, Optional, Optional] = (None, None, None)
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Any = None
    attention_chunk: int | None = 0
    softcap: float | None = 0.0
    alibi_slopes: Optional = None
    sinks: Optional = None
    num_splits: int | None = 0
    deterministic: bool = False
    return_lse: bool = False
    out: Optional = None
    version: int = 3  # version 2 gives +inf as the LSE of a row that sees no key

    def on_keys(self, k: Tensor, v: Tensor, cu_seqlens_k: Optional = None, seqused_k: Optional = None) -> Result:
        """Attends to dense or packed keys."""
        if (self.cu_seqlens_q is None) != (cu_seqlens_k is None):
            raise ValueError("without a page table, cu_seqlens_q and cu_seqlens_k go together")
        q = self.q
        if self.qv is not None:  # its product with v adds to the logits
            q = torch.cat([self.qv, q], -1)
            k = torch.cat([v, k], -1)
        keywords = self._keywords() | {"k": k, "v": v, "cu_seqlens_k": cu_seqlens_k, "kv_lens": seqused_k}
        if k.dtype == torch.float8_e4m3fn:
            keywords |= dict(zip(("q_descale", "k_descale", "v_descale"), map(_compact, self.descales), strict=True))
        return self._run(q, keywords)

    def on_pages(self, k: Tensor, v: Tensor, table: Tensor, lengths: Any, leftpad: Optional = None) -> Result:
        if self.qv is not None:
            return self._on_latents(k, v, table, lengths, leftpad)
        keywords = self._keywords() | {"cache_k": k, "cache_v": v, "page_table": table, "kv_lens": lengths}
        keywords |= {"kv_starts": leftpad, "num_splits": int(self.num_splits == 1)}
        if k.dtype == torch.float8_e4m3fn:
            keywords["q_descale"] = _compact(self.descales[0])
            for name, descale in zip("kv", map(_compact, self.descales[1:]), strict=True):
                is_by_request = descale is not None and descale.ndim == 2  # the others cost no conversion
                keywords[f"{name}_descale" if is_by_request else f"{name}_scale"] = descale
        return self._run(self.q, keywords)

    def with_kvcache(
        self,
        cache: tuple[Tensor, Tensor],
        new: tuple[Optional, Optional],
        rotary: tuple[Optional, Optional, bool],
        rotary_seqlens: Optional,
        cache_seqlens: Any,
        places: tuple[Optional, Optional, Optional],
    ) -> Result:
        """`places` is (cache_batch_idx, cache_leftpad, page_table)."""
        if any(x is not None for x in (*new, *rotary[:2])):
            others = {"qv": self.qv, "cu_seqlens_q": self.cu_seqlens_q, "rotary_seqlens": rotary_seqlens}
            others["an fp8 cache"] = cache[0] if cache[0].dtype == torch.float8_e4m3fn else None
            refuse("beside new k and v: append them first, with torch_bridge.append_kv", **others)
            refuse("beside new k and v", attention_chunk=self.attention_chunk)
            into = self._into() or {}
            splits = int(self.num_splits == 1)
            made = conventions.with_kvcache(
                self.q, cache, new, rotary, cache_seqlens, places, splits, self._scores(), into
            )
            return made["out"], made.get("softmax_lse")

        batch_idx, leftpad, table = places
        require_axes("k_cache", cache[0], "batch or pages", "length", "heads", "dim")
        count = self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1
        if table is None:
            rows = torch.arange(count, dtype=torch.int32, device=self.q.device) if batch_idx is None else batch_idx
            table = rows[:, None]
        elif batch_idx is not None:
            table = table[batch_idx]
        if not isinstance(cache_seqlens, Tensor):
            length = table.shape[-1] * cache[0].shape[1] if cache_seqlens is None else cache_seqlens
            cache_seqlens = torch.full((count,), length, dtype=torch.int32, device=self.q.device)
        with torch.no_grad():
            return self.on_pages(*cache, table, cache_seqlens, leftpad)

    def _on_latents(self, k: Tensor, v: Tensor, table: Tensor, lengths: Any, leftpad: Optional) -> Result:
        """v is the latent, and k the rotary key that follows it in each row of one cache."""
        scores = self._scores()
        others = {name: scores.get(name) for name in ("window", "softcap", "alibi_slopes", "sinks")}
        refuse("beside qv", cache_leftpad=leftpad, attention_chunk=self.attention_chunk, **others)
        refuse("beside qv: use torch_bridge.mla_attention", fp8=k.dtype == torch.float8_e4m3fn)
        follows = k.storage_offset() == v.storage_offset() + v.shape[-1] and k.stride()[:2] == v.stride()[:2]
        if not (follows and v.shape[2:-1] == (1,) and private.share_storage(k, v)):
            raise NotImplementedError(
                "with qv and a cache, v and k must be the leading and the last columns of one tensor with one head"
            )
        width = v.shape[-1] + k.shape[-1]
        cache = LatentCache(v.as_strided((*v.shape[:2], width), (*v.stride()[:2], 1)), rope_dim=k.shape[-1])
        keywords: Keywords = {"scale": width**-0.5 if self.softmax_scale is None else self.softmax_scale}
        keywords |= {"causal": bool(self.causal), "cu_seqlens_q": self.cu_seqlens_q, "q_lens": self.seqused_q}
        keywords |= {"return_lse": bool(self.return_lse), "split_size": MAX_ROWS if self.num_splits == 1 else None}
        made = CALLERS["mla_attention"]((self.qv, self.q, cache, table, lengths), keywords, self._into())
        return made["out"], made["lse"].transpose(-1, -2).contiguous() if self.return_lse else None

    def _scores(self) -> Keywords:
        left, right = (-1, -1) if self.window_size is None else conventions.window_sides(self.window_size)
        keywords = conventions.scores(
            self.softmax_scale, self.causal, left, right, self.softcap or 0, self.alibi_slopes
        )
        return keywords | {"sinks": self.sinks, "return_lse": bool(self.return_lse), "version": self.version}

    def _keywords(self) -> Keywords:
        keywords = self._scores() | {"cu_seqlens_q": self.cu_seqlens_q, "q_lens": self.seqused_q}
        return keywords | {"attention_chunk": int(self.attention_chunk or 0), "deterministic": bool(self.deterministic)}

    def _into(self) -> Tensors | None:
        return None if self.out is None else {"out": self.out}

    def _run(self, q: Tensor, keywords: Keywords) -> Result:
        made = FORWARD((q,), {name: x for name, x in keywords.items() if x is not None}, self._into())
        return made["out"], made.get("softmax_lse")


def refuse(when: str, **options: Any) -> None:
    """Raises if any of the options is set."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"jattn's FlashAttention-3 does not take {name} {when}".rstrip())


def no_schedule(like: Tensor) -> Tensor:
    """The kernels plan on the device, so the scheduler's metadata is empty."""
    return like.new_empty(0, dtype=torch.int32)


def _compact(descale: Optional) -> Optional:
    """Engines expand one number, or one for each head, to [batch, KV heads]."""
    if descale is None or descale.ndim != 2 or not descale.numel() or (descale.shape[0] > 1 and descale.stride(0)):
        return descale
    return descale[0] if descale.stride(1) else descale[0, 0]
