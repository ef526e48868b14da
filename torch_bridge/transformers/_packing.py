"""Tells all layers of a hybrid model where its packed documents start.

Few models pass their positions on to their recurrent layers, but all pass `seq_idx`. So a hook on the model finds the
documents once, and sends them down under that name. As arguments, they also reach a layer that is run again for its
gradients.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge.compat._documents import PackedRows, offsets_at, starts_in
from torch_bridge.transformers import _documents
from torch_bridge.transformers._lazy_mask import LazyMask

type Keywords = dict[str, Any]


@dataclass
class Documents:
    rows: PackedRows
    reached: set[str] = field(default_factory=set)  # the kinds of layer that have asked for them


def rows_for(kind: str, given: Keywords) -> PackedRows | None:
    """Returns the documents among the keywords of a layer's call. Without the hook, they may have other forms."""
    documents = given.get("seq_idx")
    if isinstance(documents, Documents):
        documents.reached.add(kind)
        return documents.rows
    if documents is not None:
        return PackedRows(offsets_at(starts_in(documents)), *documents.shape)
    if given.get("cu_seqlens") is not None or given.get("cu_seq_lens_q") is not None:
        raise ValueError("jattn: a recurrent layer that is called by itself needs seq_idx for packed documents")
    return None


class PackingHooks(NamedTuple):
    """They go before and after the call of a model that has recurrent layers or indexers."""

    positional: tuple[str, ...]  # the names of its arguments
    kinds: frozenset[str]  # of its layers that are served
    leaking: tuple[str, ...]  # the classes of its layers that cannot keep documents apart
    adds_offsets: bool  # for its softmax layers. The masks of indexers would take all rows for one

    @classmethod
    def attach(cls, model: Any, kinds: frozenset[str], leaking: tuple[str, ...], *, adds_offsets: bool) -> None:
        hooks = cls(tuple(inspect.signature(model.forward).parameters), kinds, leaking, adds_offsets)
        model.register_forward_pre_hook(hooks.before, with_kwargs=True)
        model.register_forward_hook(hooks.after, with_kwargs=True)

    def before(self, _model: Any, arguments: tuple[Any, ...], keywords: Keywords) -> tuple[Any, Keywords]:
        if isinstance(keywords.get("seq_idx"), Documents):  # from the model around this one
            return arguments, keywords
        rows = _packed_rows(dict(zip(self.positional, arguments, strict=False)) | keywords)
        if rows is None:
            return arguments, keywords
        if self.leaking:
            raise NotImplementedError(
                f"packed documents would leak through {self.leaking[0]}: give each document a row of its own"
            )
        names = ("cu_seq_lens_q", "cu_seq_lens_k") if self.adds_offsets else ()
        offsets = {name: rows.offsets for name in names if keywords.get(name) is None}
        return arguments, keywords | offsets | {"seq_idx": Documents(rows)}

    def after(self, model: Any, _arguments: Any, keywords: Keywords, _output: Any) -> None:
        documents = keywords.get("seq_idx")
        if isinstance(documents, Documents) and (missed := self.kinds - documents.reached):
            raise NotImplementedError(
                f"packed documents have leaked, since {type(model).__name__} does not pass its keywords on to its "
                f"{min(missed)}: give each document a row of its own"
            )


def _packed_rows(given: Keywords) -> PackedRows | None:
    """Offsets come first, then `seq_idx`, then a mask for the pairs, and then positions that start again."""
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None or tokens.shape[1] < 2:
        return None
    batch, length = tokens.shape[:2]
    masks = given.get("attention_mask")
    masks = list(masks.values()) if isinstance(masks, dict) else [masks]
    plain = [mask for mask in masks if type(mask) is Tensor]
    live = next((mask[:, -length:] != 0 for mask in plain if mask.ndim == 2), None)
    pairs = next((mask for mask in plain if mask.shape[2:] == (length, length)), None)
    # `generate` makes the masks for a static cache itself. They hide padding, after which its positions start again.
    has_cache = any(given.get(name) is not None for name in ("cache", "past_key_values", "cache_params"))
    is_generating = has_cache and any(isinstance(mask, LazyMask) for mask in masks)
    positions = None if is_generating else _text_positions(given.get("position_ids"))
    offsets = None
    if (stated := given.get("cu_seq_lens_q", given.get("cu_seq_lens_k"))) is not None:
        offsets = _documents.from_offsets("cu_seq_lens_q", stated.to(tokens.device), live, batch * length, True)
        row_starts = torch.arange(1, batch, dtype=offsets.dtype, device=offsets.device) * length
        offsets = torch.cat([offsets, row_starts]).sort().values if batch > 1 else offsets
    elif isinstance(numbers := given.get("seq_idx"), Tensor):
        offsets = offsets_at(starts_in(numbers.expand(batch, length)))
    elif pairs is not None:
        offsets = _from_pairs(pairs.expand(batch, -1, -1, -1))
    elif positions is not None and positions.shape[1] == length:
        advice = "a compiled hybrid model needs cu_seq_lens_q and cu_seq_lens_k for packed documents"
        offsets = _documents.from_positions(positions.to(tokens.device, torch.int64), live, batch, advice)
    return None if offsets is None else PackedRows(offsets, batch, length)


def _from_pairs(mask: Tensor) -> Tensor | None:
    """A token that does not see the one before it starts a document."""
    entries = mask[:, 0].diagonal(-1, 1, 2)
    is_hidden = entries < torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else entries == 0
    return offsets_at(torch.nn.functional.pad(is_hidden, (1, 0))) if is_hidden.any() else None


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """Models with three axes of rotary positions put those of the text in front of them, or have none."""
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if positions.ndim == 3 and len(positions) == 4 else None
