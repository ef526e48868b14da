"""The program behind `bwd` and `varlen_bwd`. It takes the caller's output and LSE, which may be those of more keys."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from jattn._inputs import arguments, checks
from jattn._softmax import fp8, passes
from jattn._softmax.options import Options
from pallas_kernels.problems.quantised import FP8
from torch_bridge._schema import descriptions, roles
from torch_bridge._schema.descriptions import TensorAxes
from torch_bridge._schema.roles import Role
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors.operands import output_type
from torch_bridge.compat._common import program
from torch_bridge.compat.flash_attn import _lse
from torch_bridge.compat.flash_attn._forward import contiguous, lse_axes

GRADIENTS = "dq", "dk", "dv"

_NOT_OPTIONS = "q k v out softmax_lse dout cu_seqlens_q cu_seqlens_k descale_o descale_do dq_dtype dk_dtype dv_dtype"


def _backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    softmax_lse: Array,
    dout: Array,
    *,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    causal: bool = False,
    scale: Any = None,
    window: Any = None,
    softcap: Any = None,
    alibi_slopes: Array | None = None,
    dropout_rate: Any = 0.0,
    dropout_key: Array | None = None,
    deterministic: bool = False,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    descale_o: Array | None = None,
    descale_do: Array | None = None,
    dq_dtype: Any = None,
    dk_dtype: Any = None,
    dv_dtype: Any = None,
) -> dict[str, Array]:
    options = replace(Options.among(locals(), besides=_NOT_OPTIONS), return_lse=True)
    lses = []
    problem: Any = contiguous(options, q, k, v, cu_seqlens_q, cu_seqlens_k)
    dtype = problem.out_dtype
    queries = problem.queries
    keys = problem.keys.segments
    if (descales := problem.descales) is not None:
        k = fp8.rescaled(k, descales.k, keys, dtype)
        v = fp8.rescaled(v, descales.v, keys, dtype)
        q = fp8.rescaled(q, descales.q, queries, dtype)
        stored = problem
        problem = replace(problem, q=q, keys=replace(problem.keys, k=k, v=v), descales=None)
        lses = [options.run(x)[1] for x in (stored, problem)]  # rounding the values has moved the logits

    def dequantised(name: str, x: Array, descale_name: str, descale: Array | None, dtype: Any) -> Array:
        arguments.require_shape(name, x, (*q.shape[:-1], v.shape[-1]))
        return fp8.rescaled(x, arguments.descale(descale_name, descale, queries.count, q.shape[-2]), queries, dtype)

    out = dequantised("out", out, "descale_o", descale_o, jnp.float32 if out.dtype == FP8 else out.dtype)
    dout = dequantised("dout", dout, "descale_do", descale_do, dtype)
    if softmax_lse.dtype != jnp.float32:
        raise TypeError(f"softmax_lse must be float32, got {softmax_lse.dtype}")
    arguments.require_shape("softmax_lse", softmax_lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]))
    checks.attention(problem)
    gradients = passes.gradients_from(problem, out, _lse.from_flash(softmax_lse, *lses), dout, deterministic)
    made = {"delta": _lse.heads_first(gradients["delta"])}
    for name, wanted, tokens in zip(GRADIENTS, (dq_dtype, dk_dtype, dv_dtype), (queries, keys, keys), strict=True):
        if wanted == FP8:
            made[name], made[f"descale_{name}"] = fp8.fitted(gradients[name[1]], tokens)
        else:
            made[name] = fp8.rescaled(gradients[name[1]], None, tokens, dtype if wanted is None else wanted)
    return made


def _axes(slots: Slots) -> TensorAxes:
    axes = descriptions.contiguous(slots)
    q = slots.tensors["q"]
    inputs = axes.inputs | {"softmax_lse": lse_axes(axes), "descale_o": "batch _", "descale_do": "batch _"}
    inputs |= dict.fromkeys(("out", "dout"), axes.results["out"])
    inputs["q"] = inputs["q"].replace("_", "dim")
    inputs["k"] = inputs["k"].replace("_ _", "kv_heads dim")
    inputs["v"] = inputs["v"].replace("_ value_dim", "kv_heads value_dim")
    results = {"delta": inputs["softmax_lse"]}
    dtypes = {name: slots.statics.get(f"{name}_dtype") or output_type(q.dtype) for name in GRADIENTS}
    for name in GRADIENTS:
        results[name] = inputs[name[1]]
        if dtypes[name] == torch.float8_e4m3fn:
            results[f"descale_{name}"] = "batch heads" if name == "dq" else "batch kv_heads"
    return TensorAxes(inputs, results, {}, axes.counts, dtypes)


_ROLES: dict[str, Role] = {"out": roles.Heads(), "dout": roles.Heads(), "softmax_lse": roles.Compact()}
_ROLES |= {"descale_o": roles.Floats(), "descale_do": roles.Floats()}
_ROLES |= {f"{name}_dtype": roles.OutputType() for name in GRADIENTS}

BACKWARD = program(
    "flash_backward", _backward, _axes, ("delta", *GRADIENTS, *(f"descale_{x}" for x in GRADIENTS)), _ROLES
)
