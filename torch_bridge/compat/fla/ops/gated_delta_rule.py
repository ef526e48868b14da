"""Gated DeltaNet: the delta rule, with a gate for each token and head."""

from typing import Any

from torch import Tensor

from torch_bridge.compat.fla._options import Extras, activated, beta_of, decay_of, refuse
from torch_bridge.compat.fla._scan import Scan

__all__ = ["chunk_gated_delta_rule", "chunk_gdn", "fused_recurrent_gated_delta_rule", "fused_recurrent_gdn"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, the final state or None, and if asked the state before each chunk."""
    extras = Extras(kwargs, "chunk_size", "transpose_state_layout", "use_gate_in_kernel", "A_log", "dt_bias")
    refuse(cp_context=cp_context)
    decay = _decay(g, extras.get("use_gate_in_kernel"), extras.get("A_log"), extras.get("dt_bias"))
    strength = beta_of(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    transposed = extras.transposed(state_v_first)
    scan = Scan(q, k, v, decay, scale, initial_state, cu_seqlens, transposed, strength, use_qk_l2norm_in_kernel)
    return scan.run(output_final_state, chunk_size=extras.chunk_size if return_intermediate_states else None)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, and the final state or None. `gk` is a further gate, for each channel of k."""
    transposed = Extras(kwargs, "transpose_state_layout").transposed(state_v_first)
    refuse(gv=gv)
    decay = _decay(g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        decay = (decay[..., None] if isinstance(decay, Tensor) else decay) - gk.float()
    strength = beta_of(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    scan = Scan(q, k, v, decay, scale, initial_state, cu_seqlens, transposed, strength, use_qk_l2norm_in_kernel)
    return scan.run(output_final_state)


def _decay(g: Tensor | None, is_raw: bool | None, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor | float:
    if not is_raw:
        return decay_of(g)
    if g is None or a_log is None:
        raise ValueError("use_gate_in_kernel=True needs g and A_log")
    return activated(g, a_log, dt_bias)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
