"""Between padded batches and packed tokens."""

import torch
from torch import Tensor

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [batch, length, ...] that either [batch, length] mask marks.

    Returns them, their indices among batch * length, their offsets, the most in a sequence, and for each sequence the
    number that `attention_mask` marks.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and (mask.ndim != 2 or mask.shape != hidden_states.shape[:2]):
            raise ValueError(f"{name} must have shape {list(hidden_states.shape[:2])}, got {list(mask.shape)}")
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    lengths, indices = kept.sum(1, dtype=torch.int32), kept.flatten().nonzero().squeeze(1)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=torch.int32)])
    longest = int(lengths.max()) if len(lengths) else 0
    return hidden_states.flatten(0, 1)[indices], indices, offsets, longest, used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The opposite of `unpad_input`, with zeros for padding."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put_((indices,), hidden_states).unflatten(0, (batch, seqlen))
