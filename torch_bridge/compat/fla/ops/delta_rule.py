"""DeltaNet: the delta rule with no gate."""

from typing import Any

from torch import Tensor

from torch_bridge.compat.fla._options import Extras, beta_of
from torch_bridge.compat.fla._scan import Scan

__all__ = ["chunk_delta_rule", "fused_recurrent_delta_rule"]


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the output, and the final state or None."""
    Extras(kwargs, "chunk_size")
    options = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    return fused_recurrent_delta_rule(q, k, v, beta, *options)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Returns the output, and the final state or None."""
    strength = beta_of(beta, needs_sigmoid=False, allow_neg_eigval=False)
    scan = Scan(q, k, v, 0.0, scale, initial_state, cu_seqlens, beta=strength, normalize=use_qk_l2norm_in_kernel)
    return scan.run(output_final_state)
