"""Mamba-2's scan over a prompt."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes
from torch_bridge.compat._documents import starts_in
from torch_bridge.compat.mamba_ssm import _layer

__all__ = ["mamba_chunk_scan_combined"]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """Scans x of [batch, length, heads, dim], with B and C of [batch, length, groups, state dim].

    States are [batch, heads, dim, state dim]. The state restarts wherever `seq_idx` changes. `return_varlen_states`
    also gives the state at the end of each sequence in `cu_seqlens`. `chunk_size` changes no result.
    """
    require_axes("x", x, "batch", "length", "heads", "dim")
    require_axes("A", A, "heads")
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, got {chunk_size}")
    dt = _layer.time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    decay = dt * -A
    if seq_idx is not None:
        decay = decay.masked_fill(starts_in(seq_idx)[..., None], math.inf)
    inputs = _layer.by_token(x, dt, decay, B, C)
    initial = None if initial_states is None else initial_states.float()
    skip = D if D is None or D.ndim > 1 else D[:, None]

    if not return_varlen_states:
        if cu_seqlens is not None and seq_idx is None:
            raise ValueError("cu_seqlens only says which states to return: pass seq_idx to keep the sequences apart")
        out, final = FUNCTIONS["linear_attention"](**inputs, initial_state=initial, **_layer.OPTIONS)
        out = _layer.finished(out, x, skip, z)
        return (out, final) if return_final_states else out

    if cu_seqlens is None or seq_idx is None or len(x) != 1:
        raise ValueError("return_varlen_states needs cu_seqlens, seq_idx and a batch of 1")
    if initial is not None:
        initial = torch.cat([initial, initial.new_zeros(len(cu_seqlens) - 2, *initial.shape[1:])])
    rows = {name: tensor[0] for name, tensor in inputs.items()}
    out, states = FUNCTIONS["linear_attention"](**rows, cu_seqlens=cu_seqlens, initial_state=initial, **_layer.OPTIONS)
    out = _layer.finished(out[None], x, skip, z)
    return out, *[states[-1:]] * return_final_states, states.to(state_dtype or C.dtype)
