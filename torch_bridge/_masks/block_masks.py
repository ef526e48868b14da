"""Reads the `BlockMask` of torch's FlexAttention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from pallas_kernels.problems.patches import BLOCK


def kinds_and_rule(mask: BlockMask) -> tuple[Tensor | None, Callable[..., Any]]:
    """Returns the kinds of its blocks, and its rule. Blocks of another size than jattn's are part of the rule."""
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    kinds = _listed(mask.kv_num_blocks, mask.kv_indices, columns)
    if mask.full_kv_num_blocks is not None:
        kinds = torch.maximum(kinds, 2 * _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns))
    kinds = kinds[(None,) * (4 - kinds.ndim)]
    if tuple(mask.BLOCK_SIZE) == (BLOCK, BLOCK):
        return kinds, mask.mask_mod

    def rule(b: Any, h: Any, i: Any, j: Any) -> Any:
        request, head = (index if size > 1 else 0 for index, size in zip((b, h), kinds.shape, strict=False))
        kind = kinds[request, head, i // mask.BLOCK_SIZE[0], j // mask.BLOCK_SIZE[1]]
        return (kind == 2) | ((kind == 1) & mask.mask_mod(b, h, i, j))

    return None, rule


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Returns 1 for each block that is among the first so many of its row's list, and else 0."""
    counts_at = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(counts_at, indices, columns).long()
    return indices.new_zeros(*indices.shape[:-1], columns + 1, dtype=torch.int32).scatter(-1, places, 1)[..., :columns]
