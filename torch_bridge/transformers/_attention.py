"""The function that a model's attention layers call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.transformers import _blocks, _continuous, _decode, _documents, _keywords
from torch_bridge.transformers._description import Description, numbers
from torch_bridge.transformers._latents import Call
from torch_bridge.transformers._lazy_mask import LazyMask, State

type Keywords = dict[str, Any]

_PASSED = "softcap", "s_aux", "sinks", "position_bias", "indices", "sliding_window", "position_ids", "deterministic"


def forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and returns [batch, length, heads, dim]."""
    if (serve := getattr(type(module), "jattn_serve", None)) is not None:
        made = serve(module, Call(query, key, value, attention_mask, dropout, scaling, given))
        if isinstance(made, Tensor):
            return made, None
        query, key, value, attention_mask, dropout, scaling, given = made
    if "write_index" in given:
        return _continuous.attend(module, query, key, value, scaling, given), None
    is_plain = not torch.compiler.is_compiling() and not dropout and given.keys() <= _keywords.IDLE_IN_DECODE
    if is_plain and (out := _decode.attend(query, key, value, attention_mask, scaling)) is not None:
        return out, None
    blocks = given.pop("block_indices", None)
    _keywords.require_known(module, given)
    q = query.transpose(1, 2)
    k = key.transpose(1, 2)
    v = value.transpose(1, 2)
    # Some models leave q and k in float32 after a norm or a rotation.
    if not q.dtype == k.dtype == v.dtype and not torch.is_autocast_enabled(q.device.type):
        q = q.to(v.dtype)
        k = k.to(v.dtype)
    keywords = {name: given[name] for name in _PASSED if given.get(name) is not None}
    if blocks is not None:
        keywords |= {"blocks": blocks, "block_size": _block_size(module, attention_mask)}
    offsets_q = given.get("cu_seq_lens_q")
    offsets_k = given.get("cu_seq_lens_k")
    if offsets_q is not None or offsets_k is not None or ("position_ids" in keywords and q.shape[1] > 1):
        is_in_tower = _keywords.is_in_tower(module)
        if is_in_tower:
            keywords.pop("position_ids", None)
        has_own_offsets = not is_in_tower or getattr(module, "jattn_packs", False)
        if has_own_offsets and (offsets_q is not None or offsets_k is not None):
            keywords["cu_seq_lens_q"] = offsets_k if offsets_q is None else offsets_q
            keywords["cu_seq_lens_k"] = offsets_q if offsets_k is None else offsets_k
    causal = getattr(module, "is_causal", False) if given.get("is_causal") is None else given["is_causal"]
    return _attend(q, k, v, attention_mask, bool(causal), dropout, scaling, keywords), None


def _block_size(module: Any, mask: Tensor | None) -> int:
    if mask is None or type(module).__name__ != "MiniMaxM3VLAttention":
        raise NotImplementedError(
            f"jattn does not know what 'block_indices' does to the attention of {type(module).__name__}: call "
            "torch_bridge.transformers.apply(model), or load it with another attn_implementation, such as 'eager'"
        )
    size: int = module.indexer.block_size
    return size


@torch.compiler.allow_in_graph  # only the ops themselves show whether the model has changed a `LazyMask`
def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float, scale: Any, given: Keywords
) -> Tensor:
    state, bias = _read(mask, q, k, causal, given.get("sliding_window"))
    description = state.description
    options = {"scale": scale, "softcap": given.get("softcap"), "sinks": given.get("s_aux")}
    options |= {"dropout_rate": dropout} if dropout else {}
    options |= {"deterministic": True} if given.get("deterministic") else {}
    options |= {"return_lse": True} if "sinks" in given else {}
    if "position_bias" in given:
        position_bias = _with_four_axes(given["position_bias"])
        bias = position_bias if bias is None else bias + position_bias
    is_callers = mask is not None and mask.ndim > 2 and not isinstance(mask, LazyMask)
    if isinstance(mask, LazyMask) and mask.shape == (q.shape[0], 1, q.shape[1], k.shape[1]):
        state = mask.state  # it still knows the padding, even if the model has changed the mask
    offsets = _document_offsets(state, q, k, given, follows_positions=not is_callers)
    if "indices" in given:
        description = _restricted(description, _chosen(given["indices"], q, k))
    if "blocks" in given:
        blocks = given["blocks"]
        if bias is None and not dropout and _blocks.can_decode(description, blocks, q, k):
            return _blocks.decode(description, blocks, given["block_size"], (q, k, v), scale)
        description = _blocks.restricted(description, blocks, given["block_size"], q, k)
    if offsets is not None and bias is None and (packed := _for_packing(state, description, offsets, q, k)) is not None:
        options |= Description(description.causal, description.left, description.right).options()
        made = FUNCTIONS["varlen_attention"](*(x.flatten(0, 1) for x in (q, k, v)), *packed, **options)
    else:
        if offsets is not None:
            options["segment_ids"] = [numbers(own, *x.shape[:2]) for own, x in zip(offsets, (q, k), strict=True)]
        made = FUNCTIONS["attention"](q, k, v, bias=bias, **options, **description.options())
    shape = *q.shape[:3], v.shape[3]
    if "sinks" not in given:
        return made if made.ndim == 4 else made.view(shape)
    return _with_sinks(made[0].view(shape), made[1].view(shape[:3]), given["sinks"])


def _read(mask: Tensor | None, q: Tensor, k: Tensor, causal: bool, window: int | None) -> tuple[State, Tensor | None]:
    """Returns what hides keys, and a bias. Only without a mask for the pairs do the layer's own settings count."""
    batch, queries = q.shape[:2]
    keys = k.shape[1]
    if isinstance(mask, LazyMask):
        if mask.state.built is None and mask.shape == (batch, 1, queries, keys):
            return mask.state, None
        mask = mask.dense()
    if mask is not None and mask.is_floating_point():
        return State(Description()), _with_four_axes(mask[..., :keys])
    if mask is not None and mask.ndim > 2:
        return State(Description(pairs=_with_four_axes(mask[..., :keys]).bool())), None
    side = None if window is None else torch.full((), window - 1, dtype=torch.int32, device=q.device)
    description = Description(causal, side, None if causal else side)
    if mask is not None:  # it marks padding, and with a static cache it is narrower than the keys
        live = torch.nn.functional.pad(mask[:, -keys:] != 0, (0, max(keys - mask.shape[1], 0)))
        q_offset = torch.full((), min(mask.shape[1], keys) - queries, dtype=torch.int32, device=q.device)
        description = description._replace(pairs=live[:, None, None], q_offset=q_offset)
    return State(description), None


def _document_offsets(
    state: State, q: Tensor, k: Tensor, given: Keywords, *, follows_positions: bool
) -> tuple[Tensor, Tensor] | None:
    """Returns those of the queries and of the keys. A caller's own mask for the pairs overrules the positions."""
    description = state.description
    batch, queries = q.shape[:2]
    keys = k.shape[1]
    if "cu_seq_lens_q" in given:

        def checked(name: str, length: int) -> Tensor:
            live = description.live_keys(keys) if length == keys else None
            is_causal = description.causal or not follows_positions or description.hides_pairs
            return _documents.from_offsets(name, given[name].to(q.device), live, batch * length, is_causal)

        names = "cu_seq_lens_q", "cu_seq_lens_k"
        sources = tuple(given[name] for name in names)
        return _once(state, "offsets", sources, lambda: (checked(names[0], queries), checked(names[1], keys)))
    offsets = description.offsets
    positions: Any = given.get("position_ids")
    has_positions = queries == keys > 1 and positions is not None and positions.shape in ((1, keys), (batch, keys))
    if offsets is None and follows_positions and has_positions:
        offsets = _once(
            state,
            "positions",
            (positions,),
            lambda: _documents.from_positions(positions.to(q.device, torch.int64), description.live_keys(keys), batch),
        )
    return None if offsets is None else (offsets, offsets)


def _for_packing(
    state: State, description: Description, offsets: tuple[Tensor, Tensor], q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Returns the offsets for `varlen_attention`, or None if that cannot apply the rest of the mask."""
    length = k.shape[1]
    kv_starts = description.kv_starts
    kv_lens = description.kv_lens
    if description.hides_pairs:
        return None
    if kv_starts is None or kv_lens is None:
        return offsets
    if q.shape[1] != length:
        return None

    def cut() -> tuple[Tensor, Tensor]:
        of_queries, of_keys = (_documents.cut_at_padding(x, kv_starts, kv_lens, length) for x in offsets)
        return of_queries, of_keys

    return _once(state, "cut", offsets, cut)


def _once[Result](state: State, name: str, sources: tuple[Tensor, ...], compute: Callable[[], Result]) -> Result:
    """Every layer asks the same, and the answer waits for the device. A mask lasts for one forward pass."""
    if not _documents.can_wait(sources[0]):
        return compute()
    known = state.remembered.get(name)
    if known is None or any(a is not b for a, b in zip(known[0], sources, strict=True)):
        known = state.remembered[name] = sources, compute()
    return known[1]


def _restricted(description: Description, pairs: Tensor) -> Description:
    return description._replace(pairs=pairs if description.pairs is None else description.pairs & pairs)


def _chosen(indices: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """From the keys that sparse attention has picked for each query to flags. Negative entries pick none."""
    if indices.ndim != 3 or indices.shape[:2] != q.shape[:2]:
        raise NotImplementedError(f"jattn takes indices of [batch, queries, keys chosen], got {list(indices.shape)}")
    keys = k.shape[1]
    flags = torch.zeros(*indices.shape[:2], keys + 1, dtype=torch.bool, device=q.device)
    flags = flags.scatter(2, indices.long().masked_fill((indices < 0) | (indices > keys), keys), True)
    return flags[:, None, :, :keys]


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more logit, with a value of zero. There is one for each head, or [batch, heads, queries, 1]."""
    if sinks.ndim not in (1, 4) or (sinks.ndim == 4 and sinks.shape[3] != 1):
        raise NotImplementedError(
            f"jattn takes sinks of [heads] or [batch, heads, queries, 1], got {list(sinks.shape)}"
        )
    logits = sinks if sinks.ndim == 1 else sinks[..., 0].transpose(1, 2)
    share = torch.sigmoid(lse.clamp(min=torch.finfo(lse.dtype).min) - logits.float())
    return (out * share[..., None]).to(out.dtype)


def _with_four_axes(pairs: Tensor) -> Tensor:
    """Returns the mask as broadcasting in eager attention reads it."""
    return pairs[(None,) * (4 - pairs.ndim)] if pairs.ndim < 4 else pairs
