"""The roles of masks, segment ids and score functions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

import jattn
from jattn._masks.tracing import OnOneDevice
from torch_bridge._masks import block_masks, recorded, symbols
from torch_bridge._masks.recorded import Recorded
from torch_bridge._schema import roles
from torch_bridge._schema.slots import REQUIRED, Declarations, Slots, Values, from_host, listed


class Table(roles.Reshaped):
    """A tensor that a function closes over. It keeps its type, also one of 64 bits."""

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        return tensor.dtype


class Function(roles.Role):
    """A function of tensors. It enters as its text, and the tensors that it closes over."""

    def schema(self, name: str, default: Any) -> Declarations:
        return {f"{name}_text": ("str", None), f"{name}_tensors": ("Tensor[]", REQUIRED)}

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if not isinstance(value, Recorded):
            if isinstance(value, Tensor) or not callable(value):
                raise TypeError(f"{name} must be a function of (logit, b, h, i, j), got {type(value).__name__}")
            value = symbols.record(name, value, slots.first.device)
        slots.statics[f"{name}_text"] = value.text
        for i, tensor in enumerate(value.tensors):
            slots.tensors[f"{name}_tensors[{i}]"] = tensor.detach() if tensor.requires_grad else tensor

    def join(self, name: str, values: Values) -> Any:
        text = values[f"{name}_text"]
        return None if text is None else OnOneDevice(recorded.on_arrays(text, listed(f"{name}_tensors", values)))

    def of_slot(self, slot: str) -> roles.Role:
        return _TABLE


class AnyMask(Function):
    """A tensor, a function, or a `BlockMask` of FlexAttention."""

    def schema(self, name: str, default: Any) -> Declarations:
        return {name: ("Tensor", None), "mask_kinds": ("Tensor", None)} | super().schema(name, default)

    def split(self, name: str, value: Any, slots: Slots) -> None:
        if isinstance(value, BlockMask):
            q = slots.first
            k = slots.tensors.get("k", q)
            if q.ndim == k.ndim == 4 and tuple(value.seq_lengths) != (q.shape[1], k.shape[1]):
                raise ValueError(
                    f"the block mask was built for {value.seq_lengths[0]} queries and {value.seq_lengths[1]} keys, "
                    f"and the call has {q.shape[1]} and {k.shape[1]}"
                )
            kinds, value = block_masks.kinds_and_rule(value)
            if kinds is not None:
                slots.tensors["mask_kinds"] = kinds
        if isinstance(value, Recorded) or (not isinstance(value, Tensor) and callable(value)):
            super().split(name, value, slots)
        else:
            _ARRAY.split(name, value, slots)

    def join(self, name: str, values: Values) -> Any:
        rule = super().join(name, values)
        return jattn.BlockMask(values["mask_kinds"], rule) if "mask_kinds" in values else rule or values.get(name)

    def of_slot(self, slot: str) -> roles.Role:
        return {"mask": _ARRAY, "mask_kinds": _KINDS}.get(slot, _TABLE)


class Kinds(roles.Reshaped, roles.Bias):
    """Like a bias, they broadcast along an axis of size 1."""

    differentiable = False

    def dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        return torch.int32


class Ids(roles.Reshaped, roles.Indices):
    """The segment ids of a recurrent layer. The program takes 32 bits, so wider ones are numbered anew."""

    def split(self, name: str, value: Any, slots: Slots) -> None:
        slots.tensors[name] = _narrowed([value if isinstance(value, Tensor) else from_host(name, value, slots)])[0]


class PairOfIds(Ids):
    """Softmax attention's segment ids. Queries and keys have a slot each, since their buckets may differ."""

    def schema(self, name: str, default: Any) -> Declarations:
        return dict.fromkeys((name, f"key_{name}"), ("Tensor", None))

    def split(self, name: str, value: Any, slots: Slots) -> None:
        def as_tensor(ids: Any) -> Tensor:
            return ids if isinstance(ids, Tensor) else from_host(name, ids, slots)

        is_pair = isinstance(value, (tuple, list)) and len(value) == 2 and as_tensor(value[0]).ndim == 2
        ids = _narrowed([as_tensor(x) for x in (value if is_pair else [value])])
        slots.tensors[name] = ids[0]
        slots.tensors[f"key_{name}"] = ids[-1]

    def join(self, name: str, values: Values) -> Any:
        return (values[name], values[f"key_{name}"]) if name in values else None


def restart_by_decays(slots: Slots) -> None:
    """Turns the segment ids of linear attention into infinite decays, as the op would with a step on XLA.

    Arguments that do not fit are left for the op to refuse.
    """
    ids, decay, k, v = (slots.tensors[name] for name in ("segment_ids", "decay", "k", "v"))
    by_token = v.shape[:3]
    fits = decay.shape in ((), by_token[2:], by_token, (*by_token, k.shape[-1])) and decay.is_floating_point()
    if not fits or v.ndim != 4 or ids.shape != by_token[:2] or ids.is_floating_point():
        return
    starts = (ids != torch.cat([ids[:, :1], ids[:, :-1]], dim=1)).to(v.device)[..., None]
    decay = decay.to(v.device)
    decay = torch.where(starts[..., None], torch.inf, decay) if decay.ndim == 4 else decay.expand(by_token)
    slots.tensors["decay"] = decay if decay.ndim == 4 else torch.where(starts, torch.inf, decay)
    del slots.tensors["segment_ids"]


def _narrowed(arrays: list[Tensor]) -> list[Tensor]:
    if all([x.dtype not in (torch.int64, torch.uint32) for x in arrays]):  # noqa: C419
        return [x.int() if x.dtype == torch.bool else x for x in arrays]
    arrays = [x.to(arrays[0].device, torch.int64).contiguous() for x in arrays]
    known = torch.cat([x.flatten() for x in arrays]).sort().values
    return [torch.searchsorted(known, x, out_int32=True) for x in arrays]


_TABLE = Table()
_KINDS = Kinds()
_ARRAY = roles.Mask()
