"""The keywords of the softmax ops as types, so that an overload need spell out only the one that decides its result."""

from typing import TypedDict

from jax.typing import ArrayLike, DTypeLike

from jattn._backends.family import BackendName
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import SegmentIds
from jattn._masks.reading import Mask
from jattn._masks.tracing import Rule, Score
from jattn._softmax.options import Window


class _Common(TypedDict, total=False):
    causal: bool
    deterministic: bool
    out_dtype: DTypeLike | None
    backend: BackendName | None


class _Logits(_Common, total=False):
    scale: ArrayLike | None
    window: Window | None
    softcap: ArrayLike | None
    sinks: Values | None


class _Training(TypedDict, total=False):
    alibi_slopes: Values | None
    dropout_rate: ArrayLike
    dropout_key: Values | None


class _OnKeys(_Logits, total=False):
    kv_starts: Values | None
    out_scale: ArrayLike | None
    out_shift: Values | None
    out_smooth: Values | None


class _Contiguous(_OnKeys, _Training, total=False):
    score: Score | None
    kv_lens: Values | None
    q_offset: Values | None
    k_rope: Values | None
    q_descale: Values | None
    k_descale: Values | None
    v_descale: Values | None
    round_to_fp8: bool
    fp8_weights: bool


class Varlen(_Contiguous, total=False):
    mask: Rule | None


class Dense(_Contiguous, total=False):
    q_lens: Values | None
    bias: Values | None
    mask: Mask | None
    segment_ids: SegmentIds | None


class Spread(_OnKeys, total=False):
    q_lens: Values | None
    split_size: int | None


class _OnPages(Spread, total=False):
    tree_mask: Values | None
    shared_prefix_len: Values | None


class Paged(_OnPages, _Training, total=False):
    cu_seqlens_q: Values | None
    q_descale: Values | None
    q_offset: Values | None
    mask: Rule | None
    score: Score | None


class AppendAttention(_OnPages, total=False):
    cos: Values | None
    sin: Values | None
    positions: Values | None
    interleaved: bool
    cu_seqlens: Values | None
    alibi_slopes: Values | None


class Ring(_Logits, _Training, total=False):
    q_lens: Values | None
    cu_seqlens: Values | None
    segment_ids: Values | None


class Latent(_Common, total=False):
    indices: Values | None
    sinks: Values | None
    q_lens: Values | None
    cu_seqlens_q: Values | None
    split_size: int | None
    q_descale: Values | None
    out_scale: ArrayLike | None
