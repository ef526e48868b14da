"""Gated linear attention, with a gate for each channel of k."""

from typing import Any

from torch import Tensor

from torch_bridge.compat.fla._options import CHUNK_SIZE, Extras, decay_of, refuse
from torch_bridge.compat.fla._scan import Scan

__all__ = ["chunk_gla", "fused_recurrent_gla"]


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> Any:
    """Returns the output, the final state or None, and if asked the state before each chunk."""
    scan = Scan(q, k, v, -g, scale, initial_state, cu_seqlens, state_v_first)
    return scan.run(output_final_state, chunk_size=CHUNK_SIZE if return_intermediate_states else None)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, and the final state or None."""
    transposed = Extras(kwargs, "transpose_state_layout").transposed(state_v_first)
    refuse(gv=gv)
    scan = Scan(q, k, v, decay_of(gk), scale, initial_state, cu_seqlens, transposed)
    return scan.run(output_final_state, reverse=reverse, out=out)
