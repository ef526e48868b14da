"""Attention of DeepSeek's kind on the latents themselves: absorbed in decode, and on chosen keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Parameter

from torch_bridge._latent_cache import LatentCache
from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.transformers import _keywords
from torch_bridge.transformers._lazy_mask import LazyMask

LAYER_MASK = "jattn_layer_mask"
"""The keyword under which a served layer hands on the mask that it was called with."""

_MOST_DECODED = 8  # queries. More of them take less arithmetic on expanded keys
_PAGE = 64
_FEWEST_ROWS = 1024
_STEP = 64  # channels, of which the kernels take multiples
_MOST_LATENT = 512
_MOST_ROTARY = 128


class Call(NamedTuple):
    """The arguments of transformers' attention function. Tensors are [batch, heads, length, dim]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    scale: float | None
    given: dict[str, Any]

    def without(self, keyword: str) -> "Call":
        return self._replace(given={name: x for name, x in self.given.items() if name != keyword})


def keep_latents(layer: Any, latent: Tensor, k_rope: Tensor) -> Any:
    """Takes the place of a layer's `expand_kv`, and leaves that to `absorbed`, which mostly does without."""
    return (latent, k_rope) if layer.config._attn_implementation == "jattn" else layer.jattn_expand(latent, k_rope)


def absorbed(layer: Any, call: Call) -> Tensor | Call:
    """Its key is the latent, and its value the rotary key. Returns the output, or else the call on expanded keys."""
    if layer.config._attn_implementation != "jattn":
        return call
    latent = call.key
    k_rope = call.value
    indices = call.given.get("indices")
    mask = call.mask
    if indices is None:
        has_form = isinstance(mask, LazyMask) and call.query.shape[2] <= _MOST_DECODED < latent.shape[2]
    else:
        has_form = mask is None or isinstance(mask, LazyMask)
    if not (has_form and _is_plain(call, latent.shape[3], k_rope.shape[3]) and _is_its_weight(layer.kv_b_proj)):
        key, value = layer.jattn_expand(latent, k_rope)
        return call._replace(key=key, value=value)
    _keywords.require_known(layer, call.given)
    up = layer.kv_b_proj.weight.view(call.query.shape[1], -1, latent.shape[3])
    k_up, v_up = up.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
    q, q_rope = call.query.transpose(1, 2).split([layer.qk_nope_head_dim, k_rope.shape[3]], dim=3)
    q_latent = torch.einsum("bthd,hdl->bthl", q.to(up.dtype), k_up)
    out = _attend(q_latent, q_rope.to(q_latent.dtype), [latent[:, 0], k_rope[:, 0]], mask, indices, call.scale, None)
    return torch.einsum("bthl,hdl->bthd", out, v_up)


def compressed(layer: Any, call: Call) -> Tensor | Call:
    """Serves DeepSeek-V4, whose one head is both key and value: a window of tokens, and then groups of them."""
    window = call.given.get(LAYER_MASK)
    window = window.get("sliding_attention") if isinstance(window, dict) else window
    call = call.without(LAYER_MASK)
    rows = call.key[:, 0]
    if layer.compressor is None or not isinstance(window, LazyMask) or not _is_plain(call, rows.shape[2], 0):
        return call
    assert call.mask is not None
    _keywords.require_known(layer, call.given)
    indexer = getattr(layer.compressor, "indexer", None)
    groups = rows.shape[1] - window.shape[3] if indexer is None else indexer.index_topk
    counts = (call.mask == 0)[:, 0].cumsum(dim=2, dtype=torch.int32)
    wanted = torch.arange(_rounded_up(layer.sliding_window + groups, _PAGE), dtype=torch.int32, device=rows.device)
    places = torch.searchsorted(counts, wanted.repeat(*counts.shape[:2], 1), right=True, out_int32=True)
    indices = places.masked_fill(places >= rows.shape[1], -1)
    return _attend(call.query.transpose(1, 2), None, [rows], None, indices, call.scale, call.given["s_aux"])


@torch.compiler.allow_in_graph  # only the ops themselves show whether the model has changed a `LazyMask`
def _attend(
    q: Tensor,
    q_rope: Tensor | None,
    parts: list[Tensor],
    mask: Any,
    indices: Tensor | None,
    scale: Any,
    sinks: Tensor | None,
) -> Tensor:
    """`parts` are [batch, keys, dim], and make the cache's rows. A mask is a `LazyMask`."""
    batch, keys, _ = parts[0].shape
    cache, table = _in_pages(parts, q.dtype)
    is_causal = False
    if mask is not None and indices is None and _is_only_causal(mask):
        is_causal = True
    elif mask is not None:
        if indices is None:
            indices = torch.arange(_rounded_up(keys, _FEWEST_ROWS), device=q.device).expand(*q.shape[:2], -1)
        entries = mask.dense()[:, 0].gather(2, indices.clamp(0, keys - 1).long())
        indices = indices.masked_fill(entries != 0, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=q.device)
    options = {"scale": scale, "causal": is_causal, "indices": indices, "sinks": sinks}
    out: Tensor = FUNCTIONS["mla_attention"](q, q_rope, cache, table, lengths, **options)
    return out


def _is_only_causal(mask: LazyMask) -> bool:
    causal, *others = mask.state.description
    return causal and mask.state.built is None and all(part is None for part in others)


def _in_pages(parts: list[Tensor], dtype: torch.dtype) -> tuple[LatentCache, Tensor]:
    """Returns a copy of the rows as a cache, and its page table. Each number of pages is compiled for."""
    batch, keys, latent_dim = parts[0].shape
    width = sum(part.shape[2] for part in parts)
    room = _rounded_up(keys, _FEWEST_ROWS)
    rows = parts[0].new_empty(_rounded_up(batch, 1), room, width, dtype=dtype)
    rows[:batch, :keys, :latent_dim] = parts[0]
    if width > latent_dim:
        rows[:batch, :keys, latent_dim:] = parts[1]
    table = torch.arange(batch * room // _PAGE, dtype=torch.int32, device=rows.device).view(batch, -1)
    return LatentCache(rows.view(-1, _PAGE, width), rope_dim=width - latent_dim), table


def _rounded_up(size: int, least: int) -> int:
    """Returns the least times a power of two."""
    while least < size:
        least *= 2
    return least


def _is_plain(call: Call, latent_dim: int, rope_dim: int) -> bool:
    """Whether the kernels for latents take a call. Continuous batching has a cache of its own."""
    fits = latent_dim <= _MOST_LATENT and rope_dim <= _MOST_ROTARY and not latent_dim % _STEP and not rope_dim % _STEP
    return fits and not call.dropout and "write_index" not in call.given and not call.given.get("deterministic")


def _is_its_weight(projection: Any) -> bool:
    """An adapter, a quantised or sharded weight, or a hook would be passed over by using the weight alone."""
    is_bare = type(projection) is Linear and projection.bias is None and "forward" not in vars(projection)
    has_hooks = any(getattr(projection, f"_{when}_hooks", None) for when in ("forward", "forward_pre", "backward"))
    return is_bare and not has_hooks and type(projection.weight) is Parameter
