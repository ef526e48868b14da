"""Attention on the blocks of keys that each token has chosen for each KV head, as in MiniMax-M3."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge._masks import symbols
from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.transformers._description import Description
from torch_bridge.transformers._latents import LAYER_MASK, Call
from torch_bridge.transformers._lazy_mask import lazy_mask


def with_layer_mask(_layer: Any, call: Call) -> Call:
    """Where transformers passes the blocks with no mask, the layer's own counts the live tokens up to each."""
    counts = call.given.get(LAYER_MASK)
    call = call.without(LAYER_MASK)
    if call.mask is not None or counts is None or call.given.get("block_indices") is None:
        return call
    batch, _, queries, _ = call.query.shape
    keys = call.key.shape[2]
    last = counts.shape[1] - 1
    places = (torch.arange(keys, device=counts.device) - counts[0, 0]).clamp(max=last - 1)
    is_live = counts.diff(dim=1)[:, places] > 0
    description = Description(causal=True, q_offset=(counts[0, 0] + last - queries).int(), pairs=is_live[:, None, None])
    mask = lazy_mask(call.query.new_empty(0), (batch, 1, queries, keys), tuple(description)[:-1], ())
    return call._replace(mask=mask)


def restricted(description: Description, blocks: Tensor, size: int, q: Tensor, k: Tensor) -> Description:
    """`blocks` is [batch, groups of heads, queries, count]. A negative entry picks none."""
    total = -(-k.shape[1] // size)
    is_chosen = blocks.new_zeros(*blocks.shape[:3], total + 1, dtype=torch.bool)
    is_chosen = is_chosen.scatter(3, blocks.long().masked_fill(blocks < 0, total), True)
    group = q.shape[2] // blocks.shape[1]
    earlier = description.rule

    def rule(b: Any, h: Any, i: Any, j: Any) -> Any:
        own = is_chosen[b, h // group, i, j // size]
        return own if earlier is None else own & symbols.call(earlier, b, h, i, j)

    return description._replace(rule=symbols.record("mask", rule, q.device))


def can_decode(description: Description, blocks: Tensor, q: Tensor, k: Tensor) -> bool:
    is_alike_for_heads = description.pairs is None or description.pairs.shape[1] == 1
    return q.shape[1] == 1 and blocks.shape[1] == k.shape[2] and is_alike_for_heads


def decode(description: Description, blocks: Tensor, size: int, qkv: tuple[Tensor, ...], scale: Any) -> Tensor:
    """Reads only the chosen blocks. Each KV head becomes a request, with a copy of those."""
    q, k, v = qkv
    batch, keys, heads, _ = k.shape
    places = (blocks[:, :, 0, :, None] * size + torch.arange(size, device=q.device)).flatten(2)
    inside = places.clamp(0, keys - 1)
    visible = description.visible((batch, 1, 1, keys), q.device)[:, 0].expand(-1, heads, -1)
    is_seen = (places == inside) & visible.gather(2, inside)
    rows = torch.arange(batch, device=q.device)[:, None, None], inside, torch.arange(heads, device=q.device)[:, None]
    k, v = (x[rows].flatten(0, 1)[:, :, None] for x in (k, v))
    mask = is_seen.view(batch * heads, 1, 1, -1)
    out: Tensor = FUNCTIONS["attention"](q.reshape(batch * heads, 1, -1, q.shape[3]), k, v, mask=mask, scale=scale)
    return out.view(batch, 1, q.shape[2], -1)
