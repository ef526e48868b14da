"""jattn's versions of the functions that transformers' recurrent layers call, by the names that they have there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._documents import on_rows
from torch_bridge.compat.causal_conv1d import causal_conv1d_interface
from torch_bridge.compat.mamba_ssm import _layer as mamba
from torch_bridge.compat.mamba_ssm.ops.triton import selective_state_update
from torch_bridge.transformers._packing import rows_for

CONVOLUTION = "convolution"
DELTA_RULE = "delta rule"
MAMBA2 = "Mamba-2"
LIGHTNING = "lightning attention"


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **given: Any,
) -> Tensor:
    """Takes [batch, channels, tokens]. With a cache, the layer has put its earlier inputs in front."""
    if dilation > 1:
        weight = torch.nn.functional.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    rows = rows_for(CONVOLUTION, given)
    rows = rows and rows.after(hidden_states.shape[-1] - rows.length)
    options = {"kernel": weight, "bias": bias, "activation": _fused(activation)}
    out, _ = on_rows(FUNCTIONS["causal_conv"], rows, {"x": hidden_states.mT}, None, **options)
    return _activated(out.mT, activation)


def convolve_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    out = causal_conv1d_interface.advance(hidden_states, conv_state, weight, bias, _fused(activation), None)
    return _activated(out, activation)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """Serves Gated DeltaNet and KDA, on prompts and on single tokens."""
    inputs = {"q": query.to(value.dtype), "k": key.to(value.dtype), "v": value, "decay": -g, "beta": beta}
    out, state = _scan(DELTA_RULE, given, inputs, initial_state, normalize=use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **given: Any,
) -> Any:
    dt = mamba.time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    out, state = _scan(MAMBA2, given, mamba.by_token(hidden_states, dt, dt * -A, B, C), initial_states, **mamba.OPTIONS)
    out = mamba.finished(out, hidden_states, None if D is None else D[:, None], z)
    return (out, state) if return_final_states else out


def mamba2_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    return selective_state_update.advance(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus, None)


def decline(*_: Any, **__: Any) -> None:
    """Stands in for a function that runs a whole layer, which then takes its steps one by one."""


def lightning_forward(
    self: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    past_key_values: Any = None,
    **given: Any,
) -> tuple[Tensor, Tensor]:
    """Runs a lightning layer of MiniMax, which calls no function that could be replaced. Its state stays in float32."""
    cache = past_key_values if cache is None else cache
    mixed = self.act_fn(self.qkv_proj(hidden_states))
    if attention_mask is not None:
        mixed = mixed * attention_mask[:, :, None].to(mixed.dtype)
    inputs = dict(zip("qkv", mixed.unflatten(-1, (self.num_attention_heads, 3, -1)).unbind(-2), strict=True))
    earlier = None if cache is None else cache.get_linear_cache(self.layer_idx)
    earlier = earlier if isinstance(earlier, Tensor) else None
    out, state = _scan(LIGHTNING, given, inputs, earlier, decay=self.slope_rate.flatten(), scale=1.0)
    if cache is not None:
        from torch_bridge.transformers._minimax_cache import keep_state  # it imports transformers

        keep_state(cache, self.layer_idx, state)
    return self.out_proj(self.output_gate(hidden_states).sigmoid() * self.norm(out.flatten(2))), state


def _scan(
    kind: str, given: dict[str, Any], inputs: dict[str, Tensor], initial: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    rows = rows_for(kind, given)
    if rows is not None and rows.length != inputs["v"].shape[1]:
        raise NotImplementedError("jattn takes no packed documents with a cache that records its past states")
    initial = None if initial is None else initial.float()
    return on_rows(FUNCTIONS["linear_attention"], rows, inputs, initial, **options)


def _fused(activation: str | None) -> str | None:
    return "silu" if activation in ("silu", "swish") else None


def _activated(out: Tensor, activation: str | None) -> Tensor:
    """Applies an activation that the kernel lacks."""
    if activation is None or _fused(activation):
        return out
    from transformers.activations import ACT2FN

    return ACT2FN[activation](out)


class Replacement(NamedTuple):
    function: Callable[..., Any]
    kind: str | None


REPLACEMENTS = {
    "causal_conv1d_fn": Replacement(convolve, CONVOLUTION),
    "causal_conv1d_update": Replacement(convolve_step, CONVOLUTION),
    "torch_chunk_gated_delta_rule": Replacement(delta_rule, DELTA_RULE),
    "torch_recurrent_gated_delta_rule": Replacement(delta_rule, DELTA_RULE),
    "chunk_kimi_delta_attention": Replacement(delta_rule, DELTA_RULE),
    "recurrent_kimi_delta_attention": Replacement(delta_rule, DELTA_RULE),
    "mamba2_chunk_scan": Replacement(mamba2_scan, MAMBA2),
    "mamba2_selective_state_update": Replacement(mamba2_step, MAMBA2),
    "mamba2_split_conv1d_scan_combined": Replacement(decline, None),
}
