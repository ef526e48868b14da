"""Finds the documents that are packed into a batch's rows, from positions that start again or from given offsets."""

import torch
from torch import Tensor

from torch_bridge._tensors import private
from torch_bridge.compat._documents import offsets_at

_SUGGESTION = "They must rise, and count every token of the batch, padding too, row after row"
_WHEN_COMPILED = (
    "in a compiled model, packed documents need cu_seq_lens_q and cu_seq_lens_k, or else use_cache=False and no "
    "attention_mask"
)


def can_wait(tensor: Tensor) -> bool:
    """Whether the host may read a tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_meta or private.is_virtual(tensor) or private.is_traced() or is_capturing())


def is_capturing() -> bool:
    return (
        not torch.compiler.is_compiling() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def from_positions(positions: Tensor, live: Tensor | None, batch: int, advice: str = _WHEN_COMPILED) -> Tensor | None:
    """Returns None if no row has two documents. transformers' own masks ignore them beside padding or a cache."""
    positions = positions.expand(batch, -1)
    live = torch.ones_like(positions, dtype=torch.bool) if live is None else live.expand(batch, -1)
    least = positions.masked_fill(~live, torch.iinfo(positions.dtype).max).min()
    restarts = live & (positions == least) & (live.cumsum(dim=1) > 1)
    if not can_wait(restarts):
        private.assert_on_device(~restarts.any(), f"jattn: {advice}")
        return None
    return offsets_at(restarts) if restarts.any() else None


def from_offsets(name: str, offsets: Tensor, live: Tensor | None, tokens: int, causal: bool) -> Tensor:
    """Returns offsets that reach the last token. Given ones may end before padding, marked or in a causal model not."""
    offsets = offsets.int()
    end = offsets.max()
    rising = offsets.cummax(0).values
    fits = (end <= tokens) & ((offsets == rising) | (offsets <= 0)).all()
    if live is not None:
        is_left_out = torch.arange(tokens, device=live.device).view(-1, live.shape[1]) >= end
        fits = fits & ~(live & is_left_out).any()
    elif not causal:
        fits = fits & (end == tokens)
    if not can_wait(offsets):
        private.assert_on_device(fits, f"jattn: {name} do not fit the batch. {_SUGGESTION}")
    elif not fits:
        raise ValueError(f"jattn: {name} end at {int(end)}, and this layer has {tokens} tokens. {_SUGGESTION}")
    return torch.cat([rising.new_zeros(1), rising.clamp(min=0), rising.new_full((1,), tokens)])


def cut_at_padding(offsets: Tensor, kv_starts: Tensor, kv_lens: Tensor, length: int) -> Tensor:
    """Makes each row's padding documents of its own, which no other token sees."""
    rows = torch.arange(len(kv_lens), dtype=torch.int32, device=offsets.device) * length
    return torch.cat([offsets, rows + kv_starts, rows + kv_lens]).sort().values
