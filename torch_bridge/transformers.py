"""jattn as an attention implementation of Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge import _hf_masks, _private
from torch_bridge._functions import FUNCTIONS

__all__ = ["register"]

_attention, _varlen_attention = FUNCTIONS["attention"], FUNCTIONS["varlen_attention"]


def register() -> None:
    """Makes `attn_implementation="jattn"` available."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("torch_bridge.transformers.register needs transformers 5 or newer") from error
    AttentionInterface.register("jattn", _forward)
    AttentionMaskInterface.register("jattn", _hf_masks.make_mask)  # without it, transformers drops the padding


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and returns [batch, length, heads, dim]."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if not torch.is_autocast_enabled(q.device.type):  # some models leave q and k in float32 after a norm or a rotation
        q, k = q.to(v.dtype), k.to(v.dtype)
    options = {"scale": given.get("scaling"), "softcap": given.get("softcap") or None, "sinks": given.get("s_aux")}
    options |= {"dropout_rate": given["dropout"]} if given.get("dropout") else {}
    causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    options |= _hf_masks.read_mask(attention_mask, q, k.shape[1], causal, given.get("sliding_window"))
    offsets = options.pop("documents", None)
    if (bias := given.get("position_bias")) is not None:
        options["bias"] = bias + options["bias"] if "bias" in options else bias
    if "kv_lens" not in options:
        if given.get("cu_seq_lens_q") is not None and given.get("cu_seq_lens_k") is not None:
            offsets = given["cu_seq_lens_q"], given["cu_seq_lens_k"]
        elif offsets is None and "mask" not in options and "bias" not in options and q.shape[1] == k.shape[1] > 1:
            offsets = _documents(given.get("position_ids"), *q.shape[:2])
    if offsets is None:
        return _attention(q, k, v, **options), None
    if "mask" in options or "bias" in options:  # which the packed op does not take
        of_query, of_key = (_document_numbers(*pair) for pair in zip(offsets, (q, k), strict=True))
        together = of_query[:, None, :, None] == of_key[:, None, None, :]
        return _attention(
            q, k, v, **options | {"mask": together & options["mask"] if "mask" in options else together}
        ), None
    out = _varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), *offsets, **options)
    return out.unflatten(0, q.shape[:2]), None


def _document_numbers(offsets: Tensor, x: Tensor) -> Tensor:
    rows = torch.arange(x.shape[0] * x.shape[1], dtype=offsets.dtype, device=x.device)
    return torch.searchsorted(offsets, rows, right=True).view(x.shape[:2])


_last_positions: tuple[Any, ...] = (None,)


def _documents(positions: Tensor | None, batch: int, length: int) -> tuple[Tensor, Tensor] | None:
    """With a cache, transformers' masks ignore positions that start again. Finding them waits for the device."""
    global _last_positions
    if positions is None or positions.ndim != 2 or positions.shape[1] != length:
        return None
    if _hf_masks.cannot_wait():
        message = "in a compiled model, packed documents need use_cache=False or cu_seq_lens_q and cu_seq_lens_k"
        _private.assert_on_device((positions[:, 1:] != positions.min()).all(), message)
        return None
    known, stamp = _last_positions, (batch, _private.version(positions))  # every layer asks about the same tensor
    if known[0] is not positions or known[1] != stamp:
        offsets = _hf_masks.document_offsets((positions == positions.min()).expand(batch, length))
        known = _last_positions = positions, stamp, (offsets, offsets) if len(offsets) > batch + 1 else None
    return known[2]
