"""`append_attention` with a gradient. Its backward pass reads the new cache, which one fused op could not keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jattn._serving.append_attention import split
from torch_bridge._ops.host_checks import HostChecks
from torch_bridge._ops.runner import MOST_KINDS, PLAIN_TENSORS
from torch_bridge._schema.descriptions import OPS
from torch_bridge._schema.pages import head_dim
from torch_bridge._schema.passes import ForwardPass
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors import private
from torch_bridge._tensors.bounded import remember

_OF_ROTATION = "cos", "sin", "positions", "interleaved"
_host_checks: dict[Any, HostChecks] = {}


def in_steps(functions: dict[str, Callable[..., Any]], given: dict[str, Any], slots: Slots) -> dict[str, Tensor]:
    cache = given.pop("cache")
    offsets = given.pop("cu_seqlens", None)
    qkv = slots.tensors["qkv"]
    rotation = {name: given.pop(name) for name in _OF_ROTATION if name in given}
    pages = (given.pop("page_table"), given.pop("kv_lens"))
    tokens = {"q_lens": given.get("q_lens")}
    del given["qkv"]
    if not torch.compiler.is_compiling():
        _validate(slots)
    dims = head_dim(cache.k), head_dim(cache.v)
    q, k, v = split(qkv.flatten(2 if offsets is None else 1), cache.num_kv_heads, dims)
    if rotation.get("cos") is None:
        functions["append_kv"](cache, k, v, *pages, cu_seqlens=offsets, **tokens)
    else:
        tokens["tree_mask"] = given.get("tree_mask") if rotation.get("positions") is None else None
        tables = rotation.pop("cos"), rotation.pop("sin")
        q, _ = functions["rotary_append_kv"](cache, q, k, v, *tables, *pages, cu_seqlens=offsets, **tokens, **rotation)
    made = functions["paged_attention"](q, cache, *pages, cu_seqlens_q=offsets, **given)
    return {"out": made[0], "lse": made[1]} if given.get("return_lse") else {"out": made}


def _validate(slots: Slots) -> None:
    """An error must come before the cache changes."""
    key = *slots.statics.items(), *((slot, x.shape, x.dtype, x.device) for slot, x in slots.tensors.items())
    if (check := _host_checks.get(key)) is None:
        check = remember(_host_checks, key, HostChecks(ForwardPass(OPS["append_attention"]), slots), MOST_KINDS)
    if PLAIN_TENSORS.issuperset(map(type, slots.tensors.values())) and not private.is_traced():
        check(list(slots.tensors.values()))
