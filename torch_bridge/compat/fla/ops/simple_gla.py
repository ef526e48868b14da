"""Linear attention with a gate `g` for each token and head, or `g_gamma` for each head."""

from typing import Any

from torch import Tensor

from torch_bridge.compat.fla._options import Extras, decay_of
from torch_bridge.compat.fla._scan import Scan

__all__ = ["chunk_simple_gla", "fused_recurrent_simple_gla"]


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, and the final state or None."""
    Extras(kwargs, "chunk_size")
    return Scan(q, k, v, decay_of(g_gamma, g), scale, initial_state, cu_seqlens, state_v_first).run(output_final_state)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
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
    scan = Scan(q, k, v, decay_of(g_gamma, g), scale, initial_state, cu_seqlens, transposed)
    return scan.run(output_final_state, reverse=reverse, out=out)
