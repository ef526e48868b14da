"""The four passes of `flash_attn_interface`, on which ring attention and diffusers build their own gradients.

Callers read their parameters' names and defaults. Like the backend's functions, they record no gradient.
"""

from torch import Tensor

from torch_bridge.compat.flash_attn import _backend
from torch_bridge.compat.flash_attn._backend import Four, Optional


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Optional,
    return_softmax: bool,
) -> Four:
    """Returns (out, softmax_lse, S_dmask, rng_state)."""
    scores = softmax_scale, causal, window_size_left, window_size_right, softcap
    return _backend.fwd(q, k, v, None, alibi_slopes, dropout_p, *scores, return_softmax, None)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Optional = None,
    return_softmax: bool = False,
    block_table: Optional = None,
    leftpad_k: Optional = None,
    seqused_k: Optional = None,
    zero_tensors: bool = False,
) -> Four:
    """Returns (out, softmax_lse, S_dmask, rng_state)."""
    tensors = q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes
    scores = softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap
    return _backend.varlen_fwd(*tensors, max_seqlen_q, max_seqlen_k, dropout_p, *scores, return_softmax, None)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Optional,
    dk: Optional,
    dv: Optional,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Optional,
    deterministic: bool,
    rng_state: Optional = None,
) -> Tensor:
    """Writes dq, dk and dv, and returns each row's sum of out * dout."""
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    scores = softmax_scale, causal, window_size_left, window_size_right, softcap
    *_, delta = _backend.bwd(*tensors, alibi_slopes, dropout_p, *scores, deterministic, None, rng_state)
    return delta


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Optional,
    dk: Optional,
    dv: Optional,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Optional,
    deterministic: bool,
    rng_state: Optional = None,
    zero_tensors: bool = False,
) -> Tensor:
    """Writes dq, dk and dv, and returns each row's sum of out * dout."""
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes
    scores = softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap
    *_, delta = _backend.varlen_bwd(
        *tensors, max_seqlen_q, max_seqlen_k, dropout_p, *scores, deterministic, None, rng_state
    )
    return delta
