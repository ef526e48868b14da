"""The convolution of a prompt, and of the tokens after it. Channels come before tokens here."""

import torch
from torch import Tensor

from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes
from torch_bridge.compat._documents import PackedRows, offsets_at, on_rows, starts_in

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolves x of [batch, dim, length] with a weight of [dim, width]. States are [batch, dim, width - 1].

    `seq_idx` [batch, length] numbers each token's sequence, and reading it waits for the device. A negative number
    marks padding, whose output is zero.
    """
    require_axes("x", x, "batch", "dim", "length")
    if final_states_out is not None and not return_final_states:
        raise ValueError("final_states_out needs return_final_states=True")
    batch, _, length = x.shape
    if seq_idx is not None and seq_idx.shape != (batch, length):
        raise ValueError(f"seq_idx must have shape [{batch}, {length}], got {list(seq_idx.shape)}")
    rows = None if seq_idx is None or not x.numel() else PackedRows(offsets_at(starts_in(seq_idx)), batch, length)
    initial = None if initial_states is None else initial_states.mT
    options = {"kernel": weight, "bias": bias, "activation": _activation(activation)}
    out, final = on_rows(FUNCTIONS["causal_conv"], rows, {"x": x.mT}, initial, **options)
    if seq_idx is not None:
        out = out.masked_fill(seq_idx[..., None] < 0, 0)
    if not return_final_states:
        return out.mT
    return out.mT, final.mT if final_states_out is None else final_states_out.copy_(final.mT)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves x of [batch, dim] or [batch, dim, length], and advances `conv_state` [batch, dim, kept] in place.

    With `cache_seqlens` the state is a ring. With `conv_state_indices` it is a pool, and a negative index is padding.
    """
    if x.ndim == 2:
        options = bias, activation, cache_seqlens, conv_state_indices
        return causal_conv1d_update(x[..., None], conv_state, weight, *options)[..., 0]
    if cache_seqlens is None:
        return advance(x, conv_state, weight, bias, _activation(activation), conv_state_indices)
    if conv_state_indices is not None:
        raise NotImplementedError("jattn takes cache_seqlens or conv_state_indices, and not both")

    kept = conv_state.shape[-1]

    def places(first: int, end: int) -> Tensor:
        steps = torch.arange(first, end, device=x.device)
        return ((cache_seqlens[:, None] + steps) % kept)[:, None].expand(-1, x.shape[1], -1)

    in_order = conv_state.gather(2, places(-kept, 0))
    out = advance(x, in_order, weight, bias, _activation(activation), None)
    conv_state.scatter_(2, places(x.shape[2] - kept, x.shape[2]), in_order)
    return out


def advance(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, slots: Tensor | None
) -> Tensor:
    """A state that keeps more inputs than the window needs is that of a wider kernel, whose first taps are zero."""
    require_axes("x", x, "batch", "dim", "length")
    require_axes("conv_state", state, "batch", "dim", "kept")
    spare = state.shape[-1] + 1 - weight.shape[-1]
    if spare < 0:
        raise ValueError(f"conv_state must keep at least {weight.shape[-1] - 1} inputs, got {list(state.shape)}")
    if slots is None and len(state) != len(x):
        raise ValueError(f"without conv_state_indices, conv_state must have {len(x)} states, got {len(state)}")
    kernel = torch.nn.functional.pad(weight, (spare, 0)) if spare else weight
    slots = torch.arange(len(x), dtype=torch.int32, device=x.device) if slots is None else slots
    out: Tensor = FUNCTIONS["segmented_causal_conv"](x.mT, kernel, state.mT, slots, bias=bias, activation=activation)[0]
    return out.mT


def _activation(name: str | None) -> str | None:
    if name not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation must be None, 'silu' or 'swish', got {name!r}")
    return name and "silu"
