"""SGLang's segmented linear attention: `SegLaMeta` and `seg_la_fwd`."""

from dataclasses import dataclass
from typing import Any

import torch
from jax import Array
from torch import Tensor

import jattn
from jattn._inputs.requests import RowOffsets
from jattn._linear.calls import Tracked
from torch_bridge._schema import descriptions, roles
from torch_bridge._schema.descriptions import TensorAxes
from torch_bridge._schema.slots import Slots
from torch_bridge.compat._common import program, require_axes, vector

__all__ = ["SegLaMeta", "seg_la_fwd"]


@dataclass
class SegLaMeta:
    """Request b has `q_lengths[b]` tokens from row `q_offsets[b]` on, and its state in slot `s_offsets[b]`.

    That state counts if `s_scales[b]` is not 0. `mask` [batch, nodes, nodes] makes each request a tree.
    """

    batch_size: int
    max_q_length: int | None
    q_offsets: Tensor | None
    s_offsets: Tensor
    q_lengths: Tensor | None
    s_scales: Tensor | None
    s_offsets_stride: int = 0
    q_offsets_stride: int = 0
    s_scales_stride: int = 0
    decay_scales_stride: int = 0
    mask: Tensor | None = None


def seg_la_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    decay_scales: Tensor,
    meta: SegLaMeta,
    caches: Tensor | None = None,
    cache_indices: Tensor | None = None,
    track_lens: Tensor | None = None,
    track_state_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    decouple: bool = False,
) -> Tensor:
    """Returns the output for q, k and v of [tokens, heads, dim], and advances the pool `s` in place.

    With `caches` it verifies chains, and writes their states to `caches[cache_indices]`. With `meta.mask` it verifies
    trees. Neither changes the pool. Otherwise the state after `track_lens[b]` tokens also goes to the slot
    `track_state_indices[b]`, unless that length is 0 or the slot negative.
    """
    if track_lens is not None and not isinstance(track_lens, Tensor):
        raise TypeError(f"track_lens must be a torch.Tensor, got {track_lens!r}: pass softmax_scale by keyword")
    count = meta.batch_size
    offsets = meta.q_offsets
    if offsets is None or offsets.shape[0] != count + 1:
        offsets = _offsets(q, meta)
    arguments = q, k, v, decay_scales, s, _first("s_offsets", meta.s_offsets, count), offsets
    keywords = {
        "q_lens": _first("q_lengths", meta.q_lengths, count),
        "has_state": _first("s_scales", meta.s_scales, count),
        "scale": softmax_scale,
    }
    if caches is None and meta.mask is None:
        keywords["checkpoint_at"] = _first("track_lens", track_lens, count)
        keywords["checkpoint_slots"] = _first("track_state_indices", track_state_indices, count)
        return _ADVANCE(arguments, keywords, {})["out"]
    if track_lens is not None or track_state_indices is not None:
        raise ValueError(
            "track_lens and track_state_indices store states in the pool, which a call that verifies leaves alone"
        )
    keywords |= {"tree_mask": meta.mask, "snapshots": caches}
    if caches is not None:
        keywords["snapshot_rows"] = _first("cache_indices", cache_indices, count)
    return _VERIFY(arguments, keywords, {})["out"]


def _first(name: str, entries: Any, count: int) -> Any:
    """SGLang's buffers may be longer than the batch."""
    if entries is None or entries.shape[0] == count:
        return entries
    if entries.shape[0] < count:
        raise ValueError(f"{name} must have an entry for each of batch_size={count} requests, got {len(entries)}")
    return entries[:count]


def _offsets(q: Tensor, meta: SegLaMeta) -> Tensor:
    require_axes("q", q, "tokens", "heads", "dim")
    count = meta.batch_size
    rows = q.shape[0]
    if meta.q_offsets is None:
        if not count or rows % count:
            raise ValueError(f"without q_offsets, q must have a multiple of batch_size={count} tokens, got {rows}")
        return torch.arange(count + 1, dtype=torch.int32, device=q.device) * (rows // count)
    if meta.q_offsets.shape[0] > count:
        return meta.q_offsets[: count + 1]
    return torch.nn.functional.pad(_first("q_offsets", meta.q_offsets, count), (0, 1), value=rows)


def _options(cu_seqlens: Array, q_lens: Array | None, has_state: Array | None, scale: Any) -> dict[str, Any]:
    return {"cu_seqlens": RowOffsets(cu_seqlens, q_lens), "has_state": has_state, "scale": scale, "round_states": True}


def _advance(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    pool: Array,
    slots: Array,
    cu_seqlens: Array,
    *,
    q_lens: Array | None = None,
    has_state: Array | None = None,
    scale: Any = None,
    checkpoint_at: Array | None = None,
    checkpoint_slots: Array | None = None,
) -> dict[str, Array]:
    options = _options(cu_seqlens, q_lens, has_state, scale)
    options |= {
        "checkpoint_at": None if checkpoint_at is None else Tracked(checkpoint_at),
        "checkpoint_slots": checkpoint_slots,
    }
    out, pool = jattn.segmented_linear_attention(q, k, v, vector("decay_scales", decay), pool, slots, **options)
    return {"out": out, "pool": pool}


def _verify(
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    pool: Array,
    slots: Array,
    cu_seqlens: Array,
    *,
    q_lens: Array | None = None,
    has_state: Array | None = None,
    scale: Any = None,
    tree_mask: Array | None = None,
    snapshots: Array | None = None,
    snapshot_rows: Array | None = None,
) -> dict[str, Array]:
    options = _options(cu_seqlens, q_lens, has_state, scale)
    options |= {"tree_mask": tree_mask, "snapshots": snapshots, "snapshot_rows": snapshot_rows}
    made = jattn.verify_linear_attention(q, k, v, vector("decay_scales", decay), pool, slots, **options)
    return {"out": made} if snapshots is None else {"out": made[0], "snapshots": made[1]}


class _Decay(roles.Reshaped, roles.Decay):
    pass


def _axes(slots: Slots) -> TensorAxes:
    """The decay is [heads, 1, 1] here, which is not one for each token."""
    axes = descriptions.verify(slots)
    return axes._replace(inputs={name: own for name, own in axes.inputs.items() if name != "decay"})


_ADVANCE = program("seg_la_advance", _advance, _axes, ("out",), {"decay": _Decay()}, updates=("pool",))
_VERIFY = program("seg_la_verify", _verify, _axes, ("out",), {"decay": _Decay()}, updates=("snapshots",))
