"""Kimi Delta Attention: the delta rule, with a gate for each channel of k."""

from typing import Any

from torch import Tensor

from torch_bridge.compat.fla._options import Extras, activated, beta_of, refuse
from torch_bridge.compat.fla._scan import Scan

__all__ = ["chunk_kda", "fused_recurrent_kda"]


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, the final state or None, and if asked the state before each chunk. Any gate is safe."""
    extras = Extras(kwargs, "chunk_size", "transpose_state_layout", "A_log", "dt_bias")
    refuse(cp_context=cp_context)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("safe_gate=True with use_gate_in_kernel=True needs lower_bound")
    decay = activated(g, extras.get("A_log"), extras.get("dt_bias"), lower_bound) if use_gate_in_kernel else -g
    strength = beta_of(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    transposed = extras.transposed(state_v_first)
    scan = Scan(q, k, v, decay, scale, initial_state, cu_seqlens, transposed, strength, use_qk_l2norm_in_kernel)
    return scan.run(output_final_state, chunk_size=extras.chunk_size if return_intermediate_states else None)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, and the final state or None."""
    transposed = Extras(kwargs, "transpose_state_layout").transposed(state_v_first)
    decay = activated(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else -g
    strength = beta_of(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    scan = Scan(q, k, v, decay, scale, initial_state, cu_seqlens, transposed, strength, use_qk_l2norm_in_kernel)
    return scan.run(output_final_state)
