"""`torch.nn.attention.flex_attention` on jattn. It needs no `torch.compile`, and works under it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, and_masks, create_block_mask, or_masks

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes, require_groups

__all__ = ["AuxOutput", "AuxRequest", "BlockMask", "and_masks", "create_block_mask", "flex_attention", "or_masks"]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]:
    """Attends on [batch, heads, length, dim]. `kernel_options` only tune torch's kernels, and have no effect."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        require_axes(name, x, "batch", "heads", "length", "dim")
    require_groups(query.shape[1], key.shape[1], enable_gqa)
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, as from create_block_mask, got {type(block_mask).__name__}")
    if return_lse and return_aux is not None:
        raise ValueError("pass return_lse or return_aux, got both")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError(
            "jattn has no max_scores for each row: torch_bridge.attention(return_max_logit=True) gives each head's"
        )
    with_lse = return_lse or (return_aux is not None and return_aux.lse)
    k, v = (x.expand(len(query), -1, -1, -1) if len(x) == 1 else x for x in (key, value))
    made = FUNCTIONS["attention"](
        *(x.transpose(1, 2) for x in (query, k, v)), mask=block_mask, score=score_mod, scale=scale, return_lse=with_lse
    )
    out, lse = (x.transpose(1, 2) for x in made) if with_lse else (made.transpose(1, 2), None)
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out
