"""The indexers of DeepSeek-V3.2, GLM-5 and DeepSeek-V4 on `select_keys`, with no score for each head of each pair."""

import sys
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._documents import PackedRows
from torch_bridge.transformers import _documents, _packing
from torch_bridge.transformers._description import Description, numbers
from torch_bridge.transformers._lazy_mask import LazyMask, lazy_mask

INDEXER = "indexer"

_ROTATIONS = {"DeepseekV32Indexer": "apply_rotary_pos_emb", "GlmMoeDsaIndexer": "apply_rotary_pos_emb_interleave"}


class _Projected(NamedTuple):
    """Positive factors on all scores change no choice, and are left out."""

    q: Tensor  # [batch, queries, heads, dim]
    k: Tensor  # [batch, keys, dim]
    weights: Tensor

    @classmethod
    def of(cls, indexer: Any, hidden: Tensor, q_resid: Tensor, angles: tuple[Tensor, Tensor]) -> "_Projected":
        rotate = getattr(_module_of(indexer), _ROTATIONS[type(indexer).__name__])
        turned = indexer.qk_rope_head_dim
        q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, indexer.head_dim))
        k = indexer.k_norm(indexer.wk(hidden))[:, :, None]
        q_rope, k_rope = rotate(q[..., :turned], k[..., :turned], *angles, unsqueeze_dim=2)
        return cls(
            torch.cat([q_rope, q[..., turned:]], dim=3).to(q.dtype),
            torch.cat([k_rope, k[..., turned:]], dim=3)[:, :, 0],
            indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)),
        )

    def best(self, count: int, **ranges: Tensor) -> Tensor:
        own = {name: x.expand(self.q.shape[:2]) for name, x in ranges.items()}
        indices: Tensor = FUNCTIONS["select_keys"](self.q, self.k.to(self.q.dtype), self.weights, count, **own)
        return indices


@torch.no_grad()
def by_counts(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Is the `forward` of an indexer whose mask counts the live tokens, and whose cache holds only those."""
    batch, length = hidden_states.shape[:2]
    own = _Projected.of(self, hidden_states, q_resid, position_embeddings)
    keys = _module_of(self).prepare_indexer_keys(own.k, attention_mask, **kwargs)
    if cache is not None:
        keys = cache.update_compressed_states(keys, self.layer_idx, attention_mask, length)
    counts = torch.atleast_2d(attention_mask)
    before = counts[:, -length - 1 : -1]
    ends = counts[:, -length:]
    opens_document = ends > before + 1  # transformers leaves a gap between the documents that it knows of
    if (documents := _packing.rows_for(INDEXER, kwargs)) is not None:
        opens_document = opens_document | (_ids(documents).diff(dim=1, prepend=before.new_full((batch, 1), -1)) != 0)
    starts = torch.where(opens_document, torch.maximum(ends - 1, before), 0).cummax(dim=1).values
    chosen = own._replace(k=keys).best(self.index_topk, starts=starts, ends=ends.masked_fill(ends == before, 0))
    places = torch.searchsorted(counts, chosen.flatten(1), right=True).view_as(chosen) + counts[0, 0] - 1
    return torch.where((chosen < 0) | (chosen >= keys.shape[1]), chosen, places.int())


@torch.no_grad()
def by_pairs(
    self: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    position_ids: Tensor,
    past_key_values: Any = None,
) -> Tensor:
    """Is the `forward` of an indexer whose mask has an entry for each pair, as in transformers 5.17."""
    is_served = self.config._attn_implementation == "jattn"
    ranges = _ranges(attention_mask) if is_served and _documents.can_wait(attention_mask) else None
    if ranges is None:
        arguments = hidden_states, q_resid, position_embeddings, attention_mask, position_ids, past_key_values
        theirs: Tensor = self._served_from.forward(self, *arguments)
        return torch.nn.functional.pad(theirs, (0, (self.index_topk - theirs.shape[2]) * is_served), value=-1)
    own = _Projected.of(self, hidden_states, q_resid, position_embeddings)
    if past_key_values is not None:
        own = own._replace(k=past_key_values.update_indexer(own.k, self.layer_idx))
    return own.best(self.index_topk, **ranges)


def _ranges(mask: Tensor) -> dict[str, Tensor] | None:
    """Returns None unless each query sees one run of keys, and the mask adds nothing to their scores."""
    is_seen = mask if mask.dtype == torch.bool else mask == 0
    is_plain = ((is_seen[..., 1:] & ~is_seen[..., :-1]).sum(dim=2) + is_seen[..., 0] <= 1).all()
    if mask.is_floating_point():
        is_plain &= (is_seen | (mask <= torch.finfo(mask.dtype).min)).all()
    starts = is_seen.byte().argmax(dim=2)
    return {"starts": starts, "ends": starts + is_seen.sum(dim=2)} if is_plain else None


def with_documents(mask: Tensor, documents: PackedRows) -> Tensor:
    """Returns a mask for the pairs that also keeps packed documents apart."""
    if mask.shape[3] != documents.length:
        raise NotImplementedError("jattn: packed documents in a model with an indexer need use_cache=False")
    ids = _ids(documents)[:, None]
    is_apart = ids[..., None] != ids[:, :, None]
    if isinstance(mask, LazyMask):
        pairs = ~is_apart & (mask == 0)
        return lazy_mask(mask.anchor, tuple(mask.shape), tuple(Description(pairs=pairs))[:-1], ())
    return mask.masked_fill(is_apart, torch.finfo(mask.dtype).min if mask.is_floating_point() else 0)


def lazy_scores(self: Any, q: Tensor, compressed_kv: Tensor, hidden_states: Tensor) -> "_Scores":
    """Is the `forward` of DeepSeek-V4's scorer."""
    return _Scores(_Projected(q, compressed_kv, self.weights_proj(hidden_states)))


class _Best(NamedTuple):
    values: Tensor  # they only say which entries count
    indices: Tensor


@dataclass(frozen=True)
class _Scores:
    """Stands for [batch, queries, keys] while the model hides each row's last keys and asks for the best."""

    projected: _Projected
    ends: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.projected.q.shape[:2], self.projected.k.shape[1]

    @property
    def device(self) -> torch.device:
        return self.projected.q.device

    def masked_fill(self, is_later: Tensor, _minus_infinity: float) -> "_Scores":
        return replace(self, ends=self.shape[2] - is_later.sum(dim=2))

    def topk(self, count: int, dim: int) -> _Best:
        batch, queries, keys = self.shape
        ends = torch.full((batch, queries), keys, device=self.device) if self.ends is None else self.ends
        if count == keys:
            everything = torch.arange(keys, device=self.device).expand(self.shape)
            indices = everything.masked_fill(everything >= ends[..., None], -1)
        else:
            indices = self.projected.best(count, ends=ends).long()
        return _Best(torch.where(indices < 0, -torch.inf, 0.0), indices)


def _ids(documents: PackedRows) -> Tensor:
    return numbers(documents.offsets, documents.batch, documents.length)


def _module_of(indexer: Any) -> Any:
    return sys.modules[type(indexer).__module__]
