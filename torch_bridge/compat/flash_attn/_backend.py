"""The five functions of flash_attn's compiled module, which take their arguments by position and record no gradient."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge._tensors.operands import FLOATS, require_dtype
from torch_bridge.compat._common import result_type
from torch_bridge.compat.flash_attn import _conventions as conventions
from torch_bridge.compat.flash_attn._backward import BACKWARD, GRADIENTS
from torch_bridge.compat.flash_attn._conventions import Keywords
from torch_bridge.compat.flash_attn._forward import FORWARD

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]

type Four = tuple[Tensor, Tensor, Tensor, Tensor]
type Optional = Tensor | None

_DESCALES = "q_descale", "k_descale", "v_descale", "descale_o", "descale_do"
_TYPES = {name: f"{name}_dtype" for name in ("out", *GRADIENTS)}
_shared: dict[Any, tuple[Tensor, Tensor]] = {}


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Optional,
    alibi_slopes: Optional,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    gen: torch.Generator | None,
    descale_q: Optional = None,
    descale_k: Optional = None,
    descale_v: Optional = None,
    descale_o: Optional = None,
) -> Four:
    """Returns (out, softmax_lse, S_dmask, rng_state)."""
    keywords = conventions.scores(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    keywords["k"] = k
    keywords["v"] = v
    if dropout_p:
        conventions.draw_dropout(keywords, dropout_p, q, gen)
    return _forward(q, keywords, out, (descale_q, descale_k, descale_v), descale_o, return_softmax, None)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Optional,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Optional,
    leftpad_k: Optional,
    block_table: Optional,
    alibi_slopes: Optional,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    gen: torch.Generator | None,
    descale_q: Optional | int = None,
    descale_k: Optional = None,
    descale_v: Optional = None,
    descale_o: Optional = None,
) -> Four:
    """`fwd` on packed tokens. An int in place of `descale_q` is `num_splits`, which releases after 2.8.3 pass there."""
    keywords = conventions.scores(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    keywords |= conventions.packed(k, v, cu_seqlens_q, cu_seqlens_k, block_table)
    keywords["kv_lens"] = seqused_k
    keywords["kv_starts"] = leftpad_k
    keywords["zero_tensors"] = zero_tensors
    if dropout_p:
        conventions.draw_dropout(keywords, dropout_p, q, gen)
    if isinstance(descale_q, int):
        keywords["num_splits"] = 0 if block_table is None else max(descale_q, 0)
        descale_q = None
    descales = (descale_q, descale_k, descale_v)
    longest = (max_seqlen_q, max_seqlen_k)
    return _forward(q, keywords, out, descales, descale_o, return_softmax, longest)


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Optional,
    dk: Optional,
    dv: Optional,
    alibi_slopes: Optional,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    gen: torch.Generator | None,
    rng_state: Optional,
    descale_q: Optional = None,
    descale_k: Optional = None,
    descale_v: Optional = None,
    descale_o: Optional = None,
    descale_do: Optional = None,
    descale_dq: Optional = None,
    descale_dk: Optional = None,
    descale_dv: Optional = None,
) -> Four:
    """Returns (dq, dk, dv, delta). delta is each row's sum of out * dout, in the shape of the LSE."""
    keywords = conventions.scores(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    keywords |= _replayed(dropout_p, rng_state) | {"deterministic": bool(deterministic)}
    _add_descales(keywords, (descale_q, descale_k, descale_v, descale_o, descale_do))
    return _backward((q, k, v, out, softmax_lse, dout), keywords, (dq, dk, dv), (descale_dq, descale_dk, descale_dv))


def varlen_bwd(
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
    alibi_slopes: Optional,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    gen: torch.Generator | None,
    rng_state: Optional,
    descale_q: Optional = None,
    descale_k: Optional = None,
    descale_v: Optional = None,
    descale_o: Optional = None,
    descale_do: Optional = None,
    descale_dq: Optional = None,
    descale_dk: Optional = None,
    descale_dv: Optional = None,
) -> Four:
    """`bwd` on packed tokens. Rows outside the sequences get zeros, as `zero_tensors` asks, with or without it."""
    keywords = conventions.scores(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    keywords |= _replayed(dropout_p, rng_state) | {"deterministic": bool(deterministic)}
    keywords |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _add_descales(keywords, (descale_q, descale_k, descale_v, descale_o, descale_do))
    return _backward((q, k, v, out, softmax_lse, dout), keywords, (dq, dk, dv), (descale_dq, descale_dk, descale_dv))


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Optional,
    v: Optional,
    cache_seqlens: Optional | int,
    rotary_cos: Optional,
    rotary_sin: Optional,
    cache_batch_idx: Optional,
    cache_leftpad: Optional,
    block_table: Optional,
    alibi_slopes: Optional,
    out: Optional,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """Returns (out, softmax_lse)."""
    keywords = conventions.scores(softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    keywords["return_lse"] = True
    into = {}
    if out is not None:
        require_dtype("out", out, FLOATS)
        keywords["out_dtype"] = out.dtype
        into["out"] = out
    rotary = (rotary_cos, rotary_sin, rotary_interleaved)
    places = (cache_batch_idx, cache_leftpad, block_table)
    made = conventions.with_kvcache(
        q, (k_cache, v_cache), (k, v), rotary, cache_seqlens, places, num_splits, keywords, into
    )
    return made["out"], made["softmax_lse"]


def _forward(
    q: Tensor, keywords: Keywords, out: Optional, descales: Any, descale_o: Optional, probabilities: bool, longest: Any
) -> Four:
    if descales[0] is not None or descales[1] is not None or descales[2] is not None:
        _add_descales(keywords, descales)
    into: dict[str, Tensor] = {}
    _add_result(keywords, into, "out", out, "descale_o", descale_o)
    keywords["return_lse"] = True
    made = FORWARD((q,), keywords, into)
    weights, state = _without_dropout(q)
    _settle_descale(made, "descale_o", descale_o)
    if "dropout_key" in keywords:
        state = keywords["dropout_key"].view(torch.int64)
        weights = conventions.s_dmask(q, keywords, longest) if probabilities else weights
    return made["out"], made["softmax_lse"], weights, state


def _backward(arguments: tuple[Tensor, ...], keywords: Keywords, buffers: Any, descales: Any) -> Four:
    into: dict[str, Tensor] = {}
    for name, buffer, descale in zip(GRADIENTS, buffers, descales, strict=True):
        _add_result(keywords, into, name, buffer, f"descale_{name}", descale)
    made = BACKWARD(arguments, keywords, into)
    for name, descale in zip(GRADIENTS, descales, strict=True):
        _settle_descale(made, f"descale_{name}", descale)
    return made["dq"], made["dk"], made["dv"], made["delta"]


def _add_descales(keywords: Keywords, descales: tuple[Optional, ...]) -> None:
    for name, descale in zip(_DESCALES, descales, strict=False):
        if descale is not None:
            keywords[name] = descale


def _add_result(
    keywords: Keywords, into: dict[str, Tensor], name: str, buffer: Optional, descale_name: str, descale: Optional
) -> None:
    if buffer is None:
        return
    keywords[_TYPES[name]] = dtype = result_type(name, buffer)
    into[name] = buffer
    if dtype is torch.float8_e4m3fn:
        if descale is None:
            raise ValueError(f"{name} in float8_e4m3fn needs {descale_name}, float32 [batch, heads], to write to")
        into[descale_name] = descale


def _settle_descale(made: dict[str, Tensor], name: str, descale: Optional) -> None:
    """A result that is not in fp8 stands for itself."""
    if descale is not None and name not in made:
        descale.fill_(1)


def _replayed(rate: float, rng_state: Optional) -> Keywords:
    if rate == 0:
        return {}
    if not isinstance(rng_state, Tensor) or rng_state.dtype != torch.int64 or rng_state.shape != (2,):
        raise ValueError(f"with dropout, rng_state must be the int64 [2] that the forward pass gave, got {rng_state!r}")
    return {"dropout_rate": float(rate), "dropout_key": rng_state.contiguous().view(torch.int32)}


def _without_dropout(q: Tensor) -> tuple[Tensor, Tensor]:
    """An empty S_dmask, and an rng_state that nothing reads. Calls share them: new ones would cost a launch."""
    if type(q) is not Tensor or torch.compiler.is_compiling():
        return q.new_empty(0), q.new_zeros(2, dtype=torch.int64)
    if (key := (q.device, q.dtype)) not in _shared:
        with torch.inference_mode(False):
            _shared[key] = q.new_empty(0), q.new_zeros(2, dtype=torch.int64)
    return _shared[key]
