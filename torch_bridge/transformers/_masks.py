"""Makes a model's mask, from transformers' mask function and padding."""

import sys
from typing import Any

import torch
from torch import Tensor

from torch_bridge._masks import symbols
from torch_bridge._tensors import private
from torch_bridge.compat._documents import offsets_at, starts_in
from torch_bridge.transformers import _documents
from torch_bridge.transformers._description import Description
from torch_bridge.transformers._lazy_mask import lazy_mask
from torch_bridge.transformers._patterns import Pattern, pattern_of

_DECODE = 8  # queries, for which a flag for each pair takes no more memory than the keys do


def make_mask(*, mask_function: Any = None, attention_mask: Tensor | None = None, **given: Any) -> Tensor:
    """It is never None, since then a layer's `is_causal` would decide, which is often wrong."""
    utils = sys.modules["transformers.masking_utils"]  # torch.compile cannot trace an import of it
    function = utils.causal_mask_function if mask_function is None else mask_function
    shape = given["batch_size"], 1, given["q_length"], given["kv_length"]
    anchor = torch.empty(0, dtype=given.get("dtype") or torch.float32, device=given.get("device"))
    given = {**given, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if private.is_exporting() or torch.jit.is_tracing() or not anchor.is_floating_point():
        return utils.eager_mask(mask_function=function, attention_mask=attention_mask, **given)
    pattern = pattern_of(function, utils)
    description = None if pattern is None else _describe(pattern, attention_mask, given, anchor.device)
    if description is None and shape[2] > _DECODE:
        description = _by_rule(function, attention_mask, given, anchor.device)
    if description is None:
        pairs = utils.sdpa_mask(mask_function=function, attention_mask=attention_mask, **given)
        description = Description(pairs=pairs)
    return lazy_mask(anchor, shape, tuple(description)[:-1], tuple(description.rule or ()))


def _describe(
    pattern: Pattern, padding: Tensor | None, given: dict[str, Any], device: torch.device
) -> Description | None:
    queries = given["q_length"]
    keys = given["kv_length"]
    first_key = given.get("kv_offset", 0)
    if isinstance(first_key, Tensor) or (padding is not None and padding.ndim != 2):
        return None
    q_offset = given.get("q_offset", 0) - first_key
    left, right = (_number(pattern[side], device) if side in pattern else None for side in ("left", "right"))
    description = Description("causal" in pattern, left, right)
    is_aligned = not isinstance(q_offset, Tensor) and (q_offset == keys - queries or not pattern)
    if "documents" in pattern:
        if not is_aligned or queries != keys or padding is not None or _documents.is_capturing():
            return None
        return description._replace(offsets=offsets_at(starts_in(pattern["documents"])))
    if "remapped" in pattern:
        return None
    if padding is not None:
        description = _with_padding(description, _live_keys(padding, given))
    if is_aligned and description.kv_lens is None:
        return description
    return description._replace(q_offset=_number(q_offset, device))


def _by_rule(function: Any, padding: Tensor | None, given: dict[str, Any], device: torch.device) -> Description | None:
    """Returns None for a function that cannot be recorded."""
    first_key = given.get("kv_offset", 0)
    if isinstance(first_key, Tensor) or (padding is not None and padding.ndim != 2):
        return None
    first_query = _number(given.get("q_offset", 0), device)

    def rule(b: Any, _head: Any, i: Any, j: Any) -> Any:
        return function(b, i.new_zeros(()), i + first_query, j + first_key).bool()

    try:
        description = Description(rule=symbols.record("mask", rule, device))
    except (NotImplementedError, TypeError):
        return None
    return description if padding is None else _with_padding(description, _live_keys(padding, given))


def _live_keys(padding: Tensor, given: dict[str, Any]) -> Tensor:
    first_key = given.get("kv_offset", 0)
    live = padding[: given["batch_size"], first_key : first_key + given["kv_length"]].bool()
    missing = given["kv_length"] - live.shape[1]
    return torch.nn.functional.pad(live, (0, missing)) if missing else live


def _with_padding(description: Description, live: Tensor) -> Description:
    """Holes need a flag for each key, which slows the kernels. So do all keys, if the host cannot look for holes."""
    can_wait = _documents.can_wait(live)
    if can_wait and live.all():
        return description
    count = live.sum(dim=1, dtype=torch.int32)
    seen = live.cumsum(dim=1)
    starts = (seen == 0).sum(dim=1, dtype=torch.int32)
    ends = ((seen < count[:, None]).sum(dim=1, dtype=torch.int32) + 1).clamp(max=live.shape[1])
    has_holes = not can_wait or (ends - starts > count).any()
    return description._replace(kv_starts=starts, kv_lens=ends, pairs=live[:, None, None] if has_holes else None)


def _number(value: int | Tensor, device: torch.device) -> Tensor:
    """A tensor is copied, since a static cache advances its own in place."""
    if isinstance(value, Tensor):
        return value.reshape(()).to(device, torch.int32, copy=True)
    return torch.full((), min(value, 2**30), dtype=torch.int32, device=device)
