"""One description for each op. Its torch function, schema, fake, gradient and buckets are all derived from that."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import jattn
from pallas_kernels.problems.patches import BLOCK
from torch_bridge._schema.pages import fused_query_heads
from torch_bridge._schema.parameters import (
    ABSORBED_ROLES,
    CONVOLUTION_ROLES,
    DENSE_ROLES,
    LATENT_ROLES,
    ROLES,
    SELECTION_ROLES,
)
from torch_bridge._schema.roles import Pool, Role
from torch_bridge._schema.slots import Slots, Values, listed


class TensorAxes(NamedTuple):
    """Names the axes of a call's tensors. They line up from the right, and "_" is one that nothing shares.

    "keys/128" has an entry for each 128 of the keys.
    """

    inputs: dict[str, str]
    results: dict[str, str]  # the new tensors that the op returns, in order
    extras: dict[str, str]  # the further ones that its backward pass needs
    counts: dict[str, str]  # for lengths and offsets, the axis that they count along
    dtypes: dict[str, torch.dtype] | None = None  # of the results, unless "out" has the usual one and the rest float32
    sizes: dict[str, Any] | None = None  # of the axes that no input has. One that is bucketed is a static of its name
    units: dict[str, int] | None = None  # for offsets that count in elements, those to a step along their axis


def varies(axis: str) -> bool:
    """Whether the axis of that name has another size from call to call, as those of heads do not."""
    return axis in ("batch", "queries", "keys", "entries") or axis.startswith("rows")


class Op:
    """`outputs` names everything that `axes` can return. The backward pass reads those that it `keeps`.

    A public function returns its results, and then the parameter that it `updates`. An op with an `internal` name has
    a function that returns all those as a dict, and autocast leaves its tensors as they are.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        axes: Callable[[Slots], TensorAxes],
        outputs: tuple[str, ...],
        *,
        keeps: tuple[str, ...] = (),
        updates: tuple[str, ...] = (),
        roles: dict[str, Role] = ROLES,
        internal: str | None = None,
    ) -> None:
        self.function = function
        self.axes = axes
        self.outputs = outputs
        self.keeps = keeps
        self.name = internal or function.__name__
        self.internal = internal is not None
        self.signature = inspect.signature(function)
        self.updates = updates
        self.parameters = {name: roles[name] for name in self.signature.parameters}
        self.optional = [name for name, x in self.signature.parameters.items() if x.default is None]
        self.roles: dict[str, Role] = {}
        self.types: dict[str, str] = {}
        self.defaults: Values = {}
        for name, role in self.parameters.items():
            for slot, (kind, default) in role.schema(name, self.signature.parameters[name].default).items():
                self.roles[slot] = role.of_slot(slot)
                self.types[slot] = kind
                self.defaults[slot] = default
        owned = [slot for name in updates for slot in roles[name].schema(name, None)]
        self.updated = [slot for slot in owned if self.types[slot] == "Tensor" and isinstance(self.roles[slot], Pool)]

    def returned(self, keywords: Values) -> tuple[str, ...]:
        """The outputs that the public function returns, before what it has updated."""
        if "return_lse" in self.parameters:
            return "out", *[name for name in ("lse", "max_logit") if keywords.get(f"return_{name}")]
        if self.outputs[:1] == ("q_latent_out",):
            return self.outputs[1:] if keywords.get("q_latent") is None else self.outputs
        return self.outputs[:1] if self.updates else self.outputs

    def updated_among(self, slots: Values) -> list[str]:
        """Some are optional."""
        return [slot for slot in self.updated if slot in slots]

    def role(self, slot: str) -> Role:
        return self.roles[slot.partition("[")[0]]

    def on_arrays(self, values: Values) -> Any:
        values = {slot: x for slot, x in self.defaults.items() if "Tensor" not in self.types[slot]} | values
        return self.function(**{name: role.join(name, values) for name, role in self.parameters.items()})


_TREES = {"tree_mask": "batch _ _"}


def tokens(slots: Slots, offsets: str, lengths: str, axis: str) -> tuple[str, dict[str, str], dict[str, str]]:
    """The leading axes of a padded or a packed input, and the axes and counts of what divides it."""
    if (
        axis == "queries"
        and ("tree_mask" in slots.tensors or "snapshots" in slots.tensors)
        and offsets not in slots.tensors
    ):
        return "batch drafts", {lengths: "batch"}, {}  # other sizes follow this one, so it is never padded
    if offsets in slots.tensors:
        return axis, {offsets: "batch", lengths: "batch"}, {offsets: axis}
    return f"batch {axis}", {lengths: "batch"}, {lengths: axis}


def softmax(slots: Slots, keys: dict[str, str], key_counts: dict[str, str]) -> TensorAxes:
    rows, indices, counts = tokens(slots, "cu_seqlens_q", "q_lens", "queries")
    inputs = {"q": f"{rows} heads _", "alibi_slopes": "batch heads", "kv_starts": "batch", "q_offset": "batch"}
    inputs |= dict.fromkeys(("bias", "mask"), "batch heads queries keys")
    inputs |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), "batch _") | _TREES
    inputs |= {"segment_ids": "batch queries", "key_segment_ids": "batch keys"} | _tables(slots)
    inputs |= {"mask_kinds": f"batch _ queries/{BLOCK} keys/{BLOCK}"}
    results = {"out": f"{rows} heads value_dim"}
    extras: dict[str, str] = {}
    (results if slots.statics.get("return_lse") else extras)["lse"] = f"{rows} heads"
    if slots.statics.get("return_max_logit"):
        results["max_logit"] = "heads"
    if "bias" in slots.tensors:
        extras["remainder"] = f"{rows} heads"
    return TensorAxes(inputs | indices | keys, results, extras, counts | key_counts)


def _tables(slots: Slots) -> dict[str, str]:
    """Each axis of a tensor that a function closes over has a bucket of its own."""
    tables = {slot: x for slot, x in slots.tensors.items() if "_tensors[" in slot}
    return {slot: " ".join(f"rows{axis}_of_{slot}" for axis in range(x.ndim)) for slot, x in tables.items()}


def contiguous(slots: Slots) -> TensorAxes:
    rows, indices, counts = tokens(slots, "cu_seqlens_k", "kv_lens", "keys")
    return softmax(slots, {"k": f"{rows} _ _", "v": f"{rows} _ value_dim", "k_rope": f"{rows} _"} | indices, counts)


PAGES = {"cache_k": "_ _ _ _", "cache_v": "_ _ _ value_dim", "page_table": "batch entries", "kv_lens": "batch"}


def _append(slots: Slots) -> TensorAxes:
    if "slot_mapping" in slots.tensors:
        rows = "batch queries" if slots.tensors["k"].ndim == 4 else "queries"
        return TensorAxes(PAGES | {"k": f"{rows} _ _", "v": f"{rows} _ _", "slot_mapping": rows}, {}, {}, {})
    rows, indices, counts = tokens(slots, "cu_seqlens", "q_lens", "queries")
    return TensorAxes(PAGES | {"k": f"{rows} _ _", "v": f"{rows} _ _"} | indices, {}, {}, counts)


def _rotary_append(slots: Slots) -> TensorAxes:
    axes = _append(slots)
    q = axes.inputs["k"].removesuffix("_ _") + "heads dim"
    return axes._replace(
        inputs=axes.inputs | _TREES | {"q": q, "positions": q.removesuffix("heads dim")}, results={"out": q}
    )


def _append_attention(slots: Slots) -> TensorAxes:
    offsets = {"cu_seqlens_q": slots.tensors["cu_seqlens"]} if "cu_seqlens" in slots.tensors else {}
    axes = softmax(Slots(slots.tensors | offsets, slots.statics), PAGES, {})
    qkv = slots.tensors["qkv"]
    rows = axes.inputs["q"].removesuffix(" heads _")
    k = slots.tensors["cache_k"]
    inputs = axes.inputs | {"qkv": rows + " _" * (qkv.ndim - len(rows.split())), "positions": rows}
    counts = {slot.removesuffix("_q"): axis for slot, axis in axes.counts.items()}
    sizes = {"heads": fused_query_heads(slots)} if k.ndim == 4 and k.shape[-1] else {}
    return TensorAxes(inputs | {"cu_seqlens": "batch"}, axes.results, {}, counts, sizes=sizes)


def _latent(slots: Slots) -> TensorAxes:
    axes = softmax(slots, PAGES, {})
    q = axes.inputs["q"]
    inputs = {"q_latent": q.removesuffix("_") + "value_dim", "q_rope": q, "indices": q.replace(" heads", "")}
    return axes._replace(inputs=axes.inputs | inputs)


def _selection(slots: Slots) -> TensorAxes:
    """A score sums over the heads, so those are not an axis that ranks could share."""
    tensors = slots.tensors
    rows = "queries" if tensors["q"].ndim == 3 else "batch queries"
    inputs = {"q": f"{rows} _ _", "weights": f"{rows} _", "starts": rows, "ends": rows}
    if "page_table" in tensors:
        inputs |= {"page_table": "batch entries", "cu_seqlens_q": "batch"}
        counts = {"cu_seqlens_q": "queries"} if "cu_seqlens_q" in tensors else {}
    else:
        inputs["k"] = rows.replace("queries", "keys _")
        counts = {"ends": "keys"}
    sizes = {"count": slots.statics["count"]}
    return TensorAxes(inputs, {"indices": f"{rows} count"}, {}, counts, {"indices": torch.int32}, sizes)


def _append_latents(slots: Slots) -> TensorAxes:
    rows, indices, counts = tokens(slots, "cu_seqlens", "q_lens", "queries")
    return TensorAxes(PAGES | {"rows": f"{rows} _"} | indices, {}, {}, counts)


def _latent_append(slots: Slots) -> TensorAxes:
    rows, indices, counts = tokens(slots, "cu_seqlens", "q_lens", "queries")
    turned = {"q_latent": f"{rows} heads latent_dim", "q_rope": f"{rows} heads dim", "k_rope": f"{rows} dim"}
    inputs = PAGES | turned | {"latent": f"{rows} _", "positions": rows, "q_descale": "batch _"} | indices
    results = {f"{name}_out": axes for name, axes in turned.items() if name in slots.tensors}
    dtype = slots.tensors["k_rope"].dtype
    dtypes = dict.fromkeys(results, torch.float8_e4m3fn if "q_descale" in slots.tensors else dtype)
    return TensorAxes(inputs, results, {}, counts, dtypes | {"k_rope_out": dtype})


def _rotary(slots: Slots) -> TensorAxes:
    rows, indices, counts = tokens(slots, "cu_seqlens", "q_lens", "queries")
    if slots.tensors["x"].ndim == 3 and "cu_seqlens" not in slots.tensors:
        rows = "queries"
        counts = {}
    inputs = {"x": f"{rows} heads dim", "positions": rows, "q_offset": "batch"}
    return TensorAxes(inputs | indices, {"out": inputs["x"]}, {}, counts)


def _commit(slots: Slots) -> TensorAxes:
    accepted = "batch _" if slots.tensors["accepted"].ndim == 2 else "batch"
    axes = linear(slots) if "k" in slots.tensors else TensorAxes(PAGES | {"tree_sizes": "batch"}, {}, {}, {})
    return TensorAxes(
        axes.inputs | {"accepted": accepted, "slots": "batch", "snapshot_rows": "batch"}, {}, {}, axes.counts
    )


def verify(slots: Slots) -> TensorAxes:
    axes = linear(slots)
    return axes._replace(inputs=axes.inputs | _TREES | {"snapshot_rows": "batch"}, extras={})


def by_request(slots: Slots, *names: str) -> dict[str, str]:
    """Returns the axes of those tensors that are given, whose first is the batch whatever their rank."""
    return {name: "batch" + " _" * (slots.tensors[name].ndim - 1) for name in names if name in slots.tensors}


def _checkpoints(slots: Slots) -> dict[str, str]:
    return by_request(slots, "checkpoint_at", "checkpoint_slots")


def linear(slots: Slots) -> TensorAxes:
    rows, indices, counts = tokens(slots, "cu_seqlens", "q_lens", "queries")
    tensors = slots.tensors
    states = "batch value_heads " + ("value_dim dim" if slots.statics.get("transposed") else "dim value_dim")
    inputs = {"q": f"{rows} heads dim", "k": f"{rows} key_heads dim", "v": f"{rows} value_heads value_dim"}
    inputs |= {"initial_state": states, "slots": "batch", "has_state": "batch"} | _checkpoints(slots)
    inputs |= {"segment_ids": rows}
    inputs |= dict.fromkeys(("beta", "weight"), f"{rows} value_heads")
    if (rank := tensors["decay"].ndim) > 1:
        inputs["decay"] = f"{rows} value_heads" + " dim" * (rank == tensors["k"].ndim)
    has_more_values = tensors["v"].shape[-2:-1] != tensors["k"].shape[-2:-1]
    results = {"out": f"{rows} {'value_heads' if has_more_values else 'heads'} value_dim"}
    extras: dict[str, str] = {}
    (extras if "pool" in slots.tensors else results)["states"] = states
    return TensorAxes(inputs | indices, results, extras, counts)


def _convolution(slots: Slots) -> TensorAxes:
    tensors = slots.tensors
    rows, indices, counts = tokens(slots, "cu_seqlens", "q_lens", "queries")
    states = "batch history channels"
    inputs = {"x": f"{rows} channels", "initial_state": states, "slots": "batch", "has_state": "batch"}
    inputs |= indices | _checkpoints(slots) | _TREES | {"segment_ids": rows}
    if "accepted" in tensors:
        inputs["accepted"] = " ".join(("batch", "_")[: tensors["accepted"].ndim])
    results = {"out": inputs["x"]}
    extras: dict[str, str] = {}
    (extras if "pool" in tensors else results)["states"] = states
    dtypes = {"out": tensors["x"].dtype}
    if "pool" not in tensors:
        dtypes["states"] = tensors.get("initial_state", tensors["x"]).dtype
    sizes = {"history": max(tensors["kernel"].shape[-1] - 1, 0)} if tensors["kernel"].ndim else {}
    return TensorAxes(inputs, results, extras, counts, dtypes, sizes)


def _merge(slots: Slots) -> TensorAxes:
    count = slots.tensors["outs[0]"].ndim - 1 - slots.statics.get("outs_stacked", False)
    by_head = "out_shift" in slots.tensors or "out_smooth" in slots.tensors  # then that axis is never padded
    rows = " ".join("heads" if by_head and i == count - 1 else f"rows{i}" for i in range(count))
    inputs: dict[str, str] = {}
    for name, last in (("outs", " dim"), ("lses", "")):
        first = "_ " if slots.statics.get(f"{name}_stacked") else ""
        inputs |= {f"{name}[{i}]": first + rows + last for i in range(len(listed(name, slots.tensors)))}
    return TensorAxes(inputs, {"out": f"{rows} dim", "lse": rows}, {}, {})


_SOFTMAX = "out", "lse", "remainder"
_WITHOUT_BIAS = "out", "lse", "max_logit"
_ROTATED = "q_latent_out", "q_rope_out", "k_rope_out"

OPS = {
    op.name: op
    for op in (
        Op(jattn.attention, contiguous, (*_SOFTMAX, "max_logit"), keeps=_SOFTMAX, roles=DENSE_ROLES),
        Op(jattn.varlen_attention, contiguous, _WITHOUT_BIAS, keeps=_SOFTMAX[:2]),
        Op(jattn.paged_attention, lambda slots: softmax(slots, PAGES, {}), _WITHOUT_BIAS, keeps=_SOFTMAX[:2]),
        Op(jattn.append_kv, _append, (), updates=("cache",)),
        Op(jattn.append_attention, _append_attention, _SOFTMAX[:2], updates=("cache",)),
        Op(jattn.merge_states, _merge, ("out", "lse")),
        Op(jattn.linear_attention, linear, ("out", "states")),
        Op(jattn.segmented_linear_attention, linear, ("out", "states"), keeps=("states",), updates=("pool",)),
        Op(jattn.causal_conv, _convolution, ("out", "states"), roles=CONVOLUTION_ROLES),
        Op(
            jattn.segmented_causal_conv,
            _convolution,
            ("out", "states"),
            keeps=("states",),
            updates=("pool",),
            roles=CONVOLUTION_ROLES,
        ),
        Op(jattn.apply_rotary, _rotary, ("out",)),
        Op(jattn.rotary_append_kv, _rotary_append, ("out",), updates=("cache",)),
        Op(jattn.commit_kv, _commit, (), updates=("cache",)),
        Op(jattn.verify_linear_attention, verify, ("out",), updates=("snapshots",)),
        Op(jattn.commit_linear_attention, _commit, (), updates=("pool",)),
        Op(jattn.commit_snapshots, _commit, (), updates=("pool",)),
        Op(jattn.mla_append, _latent_append, _ROTATED, updates=("cache",), roles=LATENT_ROLES),
        Op(jattn.mla_attention, _latent, _SOFTMAX[:2], keeps=_SOFTMAX[:2], roles=ABSORBED_ROLES),
        Op(jattn.append_latents, _append_latents, (), updates=("cache",), roles=LATENT_ROLES),
        Op(jattn.select_keys, _selection, ("indices",), roles=SELECTION_ROLES),
    )
}

CHECKPOINT_NAMES = {"jattn_out": ("out",), "jattn_lse": ("lse", "remainder"), "jattn_states": ("states",)}
"""The outputs that a differentiated op marks with each name, in order."""
