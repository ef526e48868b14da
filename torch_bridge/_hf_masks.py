"""Turns transformers' masks into lengths, windows and offsets, which skip tiles and take no quadratic memory.

Between a model's mask and its layers, only a tensor with four axes passes everywhere unchanged. So the numbers travel
as int32 [rows, 1, 1, n], a type that no real mask has, and the number of rows tells the form.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

_WINDOW, _PACKED, _PADDED = 2, 3, 5  # rows: the window's sides; then offsets, or q_offset, kv_starts and kv_lens
_UNBOUNDED = 2**30
_ENTRIES = 64  # in 256 bytes, so that each row is aligned


def cannot_wait() -> bool:
    return torch.compiler.is_compiling() or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())


def make_mask(*, mask_function: Any = None, attention_mask: Tensor | None = None, **given: Any) -> Tensor | None:
    """What this cannot describe becomes the boolean mask that SDPA gets."""
    masking_utils = sys.modules["transformers.masking_utils"]  # torch.compile cannot trace an import of it
    function = mask_function or masking_utils.causal_mask_function
    if (pattern := _pattern(function, masking_utils)) is not None:
        described = _describe(pattern, attention_mask, given)
        if described is not NotImplemented:
            return described
    given |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(mask_function=function, attention_mask=attention_mask, **given)


def read_mask(mask: Tensor | None, q: Tensor, keys: int, causal: bool, window: int | None) -> dict[str, Any]:
    """The options of `attention`, and perhaps "documents", a pair of offsets. Without a mask, the layer decides."""
    batch, queries = q.shape[:2]
    if mask is None or mask.ndim == 2:
        options: dict[str, Any] = {"causal": bool(causal)}
        options |= {} if window is None else {"window": (window - 1, None if causal else window - 1)}
        if mask is not None:  # with a static cache it is narrower than the keys
            padding = torch.nn.functional.pad(mask[:, -keys:] != 0, (0, max(keys - mask.shape[1], 0)))
            options |= {"mask": padding[:, None, None], "q_offset": min(mask.shape[1], keys) - queries}
        return options
    has_form = mask.shape[0] in (_WINDOW, _PACKED, _PADDED) and mask.shape[1:3] == (1, 1)
    if mask.dtype != torch.int32 or not has_form or mask.shape[3] % _ENTRIES:
        return {"bias" if mask.is_floating_point() else "mask": mask[..., :keys]}
    left, right, *rest = mask[:, 0, 0].unbind()
    options = {"window": (left[0], right[0])}
    if mask.shape[0] == _PACKED:
        return options | {"documents": (rest[0], rest[0])}
    return options | {name: row[:batch] for name, row in zip(("q_offset", "kv_starts", "kv_lens"), rest, strict=False)}


def document_offsets(starts: Tensor) -> Tensor:
    """From [batch, length] flags. A row's first token always starts a document."""
    first = torch.arange(starts.shape[1], device=starts.device) == 0
    return torch.cat([(starts | first).flatten(), first[:1]]).nonzero().view(-1).int()


def _pattern(function: Any, utils: Any) -> dict[str, Any] | None:
    """The window's sides and the document numbers, if the function is made only of transformers' usual parts."""
    if function is utils.causal_mask_function:
        return {"right": 0}
    if function is utils.bidirectional_mask_function:
        return {}
    if torch.compiler.is_compiling() or getattr(function, "__module__", None) != utils.__name__:
        return None
    maker, held = function.__qualname__.partition(".")[0], inspect.getclosurevars(function).nonlocals
    if maker == "sliding_window_overlay":
        return {"left": held["sliding_window"] - 1}
    if maker == "sliding_window_bidirectional_overlay":
        return dict.fromkeys(("left", "right"), held["sliding_window"])
    if maker == "packed_sequence_mask_function":
        return {"documents": held["packed_sequence_mask"]}
    if maker == "remap_positions_for_packed_sequence":  # positions rise by 1 within a document, as indices do
        inner = _pattern(held["mask_function"], utils)
        return None if inner is None else inner | {"remapped": True}
    if maker != "and_masks":
        return None
    parts: list[Any] = [_pattern(part, utils) for part in held["mask_functions"]]
    if None in parts or len({name for part in parts for name in part}) < sum(map(len, parts)):
        return None
    return {name: value for part in parts for name, value in part.items()}


def _describe(pattern: dict[str, Any], padding: Tensor | None, given: dict[str, Any]) -> Any:
    batch, queries, keys, device = given["batch_size"], given["q_length"], given["kv_length"], given.get("device")
    first_key = given.get("kv_offset", 0)
    q_offset, rows = given.get("q_offset", 0) - first_key, [pattern.get(side, _UNBOUNDED) for side in ("left", "right")]
    if padding is not None:
        if cannot_wait():
            return NotImplemented
        padding = padding[:, first_key : first_key + keys].bool()
        count, starts = padding.sum(dim=1), (padding.cumsum(dim=1) == 0).sum(dim=1)
        one_run = (padding.cumsum(dim=1) < count[:, None]).sum(dim=1) + 1 - starts == count
        one_run, full = torch.stack([(one_run | (count == 0)).all(), (count == keys).all()]).tolist()
        if not one_run:
            return NotImplemented
        padding = None if full else padding
    aligned = padding is None and not isinstance(q_offset, Tensor) and (q_offset == keys - queries or not pattern)
    if "documents" in pattern:
        if not aligned or queries != keys or cannot_wait():
            return NotImplemented
        numbers = pattern["documents"]
        rows.append(document_offsets(numbers.diff(prepend=numbers[:, :1]) != 0))
    elif "remapped" in pattern:
        return NotImplemented
    elif not aligned:
        rows += [q_offset, *((0, keys) if padding is None else (starts, starts + count))]
    elif "left" not in pattern and given.get("allow_is_causal_skip" if pattern else "allow_is_bidirectional_skip"):
        return None
    width = len(rows[2]) if len(rows) == _PACKED else batch
    shape = len(rows), 1, 1, width + -width % _ENTRIES
    described = torch.full(shape, -1, dtype=torch.int32, device=device)  # such offsets give empty documents
    for row, values in zip(described[..., :width], rows, strict=True):
        row.copy_(values) if isinstance(values, Tensor) else row.fill_(min(values, _UNBOUNDED))
    return described
