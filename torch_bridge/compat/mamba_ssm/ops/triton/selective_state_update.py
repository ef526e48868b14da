"""One token of Mamba or Mamba-2."""

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes
from torch_bridge.compat.mamba_ssm import _layer

__all__ = ["selective_state_update"]


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Returns the output for x of [batch, heads, dim], and advances `state` [batch, heads, dim, state dim] in place.

    Mamba's tensors have no axis of heads or groups. With `state_batch_indices` the state is a pool, and a negative
    index is padding, whose output is zero.
    """
    if state.ndim != 3:
        return advance(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, state_batch_indices)
    state, x, dt, B, C = (tensor[:, None] for tensor in (state, x, dt, B, C))
    z = None if z is None else z[:, None]
    D, dt_bias = (None if tensor is None else tensor[None] for tensor in (D, dt_bias))
    return advance(state, x, dt, A[None], B, C, D, z, dt_bias, dt_softplus, state_batch_indices)[:, 0]


def advance(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    slots: Tensor | None,
) -> Tensor:
    """Mamba-2 expands dt, its bias and A from one number for each head. Otherwise each channel of x is a head here."""
    require_axes("state", state, "batch", "heads", "dim", "state dim")
    require_axes("x", x, "batch", "heads", "dim")
    require_axes("A", A, "heads", "dim", "state dim")
    if slots is None and len(state) != len(x):
        raise ValueError(f"without state_batch_indices, state must have {len(x)} states, got {len(state)}")
    if A.stride()[1:] == (0, 0) and not dt.stride(-1) and (dt_bias is None or not dt_bias.stride(-1)):
        steps = _layer.time_steps(dt[..., 0], None if dt_bias is None else dt_bias[..., 0], dt_softplus)
        inputs = _layer.by_token(x, steps, steps * -A[:, 0, 0], B, C)
    else:
        steps = _layer.time_steps(dt, dt_bias, dt_softplus).flatten(1)
        inputs = _layer.by_token(x.reshape(len(x), -1, 1), steps, steps[..., None] * -A.flatten(0, 1), B, C)
        state = state.view(len(state), -1, 1, state.shape[-1])

    given = torch.arange(len(x), dtype=torch.int32, device=x.device) if slots is None else slots
    tokens = {name: tensor[:, None] for name, tensor in inputs.items()}
    out, _ = FUNCTIONS["segmented_linear_attention"](
        **tokens, pool=state, slots=given, round_states=True, **_layer.OPTIONS
    )
    out = _layer.finished(out.view(x.shape), x, D, z)
    return out if slots is None else out.masked_fill(slots[:, None, None] < 0, 0)
