"""From the arguments of softmax attention to the value that describes the call."""

from dataclasses import dataclass, fields, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jattn import _cache
from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._cache import PagedKVCache
from jattn._inputs import arguments, checks, precision, requests
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import SegmentIds
from jattn._masks import reading
from jattn._masks.reading import Mask
from jattn._masks.tracing import Score
from jattn._softmax import fp8, passes
from pallas_kernels.problems.attention import MAX_ROWS, Attention, Visibility
from pallas_kernels.problems.keys import ContiguousKeys, Keys
from pallas_kernels.problems.quantised import FP8, Descales
from pallas_kernels.problems.scores import Scores
from pallas_kernels.problems.segments import Segments

type Window = tuple[ArrayLike | None, ArrayLike | None]

_INPUTS = *arguments.FLOATS, FP8
_OF_CONTIGUOUS_KEYS = "kv_lens", "k_rope", "k_descale", "v_descale", "round_to_fp8", "fp8_weights", "segment_ids"
_OF_PAGES = "tree_mask", "split_size", "shared_prefix_len"


@dataclass(frozen=True)
class Options:
    """The keyword options, as the caller gave them. A way of attending raises for one that it does not read."""

    causal: bool = False
    q_lens: Values | None = None
    kv_lens: Values | None = None
    k_rope: Values | None = None
    q_descale: Values | None = None
    k_descale: Values | None = None
    v_descale: Values | None = None
    round_to_fp8: bool = False
    fp8_weights: bool = False
    mask: Mask | None = None
    score: Score | None = None
    segment_ids: SegmentIds | None = None
    tree_mask: Values | None = None
    split_size: int | None = None
    shared_prefix_len: Values | None = None
    scale: ArrayLike | None = None
    window: Window | None = None
    softcap: ArrayLike | None = None
    alibi_slopes: Values | None = None
    sinks: Values | None = None
    kv_starts: Values | None = None
    q_offset: Values | None = None
    dropout_rate: ArrayLike = 0.0
    dropout_key: Values | None = None
    broadcast_dropout: bool = False
    deterministic: bool = False
    return_lse: bool = False
    return_max_logit: bool = False
    out_dtype: DTypeLike | None = None
    out_scale: ArrayLike | None = None
    out_shift: Values | None = None
    out_smooth: Values | None = None
    backend: BackendName | None = None

    @classmethod
    def among(cls, parameters: dict[str, Any], *, besides: str) -> "Options":
        """Takes a function's `locals()`. `besides` names those that it reads itself, so that none can go unread."""
        options = {name: value for name, value in parameters.items() if name not in besides.split()}
        if unread := options.keys() - {field.name for field in fields(cls)}:
            raise TypeError(f"nothing reads {sorted(unread)}: make each a field of Options, or name it in `besides`")
        return cls(**options)

    def dense(self, q: Values, k: Values, v: Values) -> Attention:
        self._require_unset(*_OF_PAGES)
        q, k, v, k_rope = _contiguous_inputs(q, k, v, self.k_rope, packed=False)
        queries = requests.segments(("q", q), ("", None), ("q_lens", self.q_lens))
        keys = ContiguousKeys(k, v, requests.segments(("k", k), ("", None), ("kv_lens", self.kv_lens)), k_rope)
        return reading.with_segment_ids(self._with_descales(self.apply(q, queries, keys)), self.segment_ids)

    @staticmethod
    def with_bias(problem: Attention, bias: Values | None) -> Attention:
        batch, length, heads, _ = problem.q.shape
        pairs = batch, heads, length, problem.keys.k.shape[1]
        return replace(problem, scores=replace(problem.scores, bias=arguments.bias(bias, pairs)))

    def packed(self, q: Values, k: Values, v: Values, cu_seqlens_q: Values, cu_seqlens_k: Values) -> Attention:
        self._require_unset("q_lens", "segment_ids", *_OF_PAGES)
        q, k, v, k_rope = _contiguous_inputs(q, k, v, self.k_rope, packed=True)
        for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
            if offsets is None:
                raise TypeError(f"{name} must be an array of shape [batch + 1], got None")
        queries = requests.segments(("q", q), ("cu_seqlens_q", cu_seqlens_q), ("", None))
        keys = requests.segments(("k", k), ("cu_seqlens_k", cu_seqlens_k), ("kv_lens", self.kv_lens), queries.count)
        return self._with_descales(self.apply(q, queries, ContiguousKeys(k, v, keys, k_rope)))

    def paged(
        self, q: Values, cache: PagedKVCache, table: Values, kv_lens: Values, offsets: tuple[str, Values | None]
    ) -> Attention:
        self._require_unset(*_OF_CONTIGUOUS_KEYS)
        cache = _cache.checked(cache)
        shape = *requests.token_axes(offsets[1] is not None), "heads", _cache.dims(cache)[0]
        q = arguments.activations("q", q, shape, None, _INPUTS)
        if q.dtype != FP8:
            arguments.activations("q", q, shape, _cache.like(cache))
            if self.q_descale is not None:
                raise ValueError(f"q_descale needs q in float8_e4m3fn, got {q.dtype}")
        arguments.require_heads(q, "the cache", cache.num_kv_heads, ())
        queries = requests.new_tokens(("q", q), offsets, self.q_lens)
        keys = _cache.paged_keys(cache, table, kv_lens, queries.count)
        keys = replace(keys, shared=arguments.optional_integers("shared_prefix_len", self.shared_prefix_len, ()))
        tree = requests.tree(self.tree_mask, queries, continues=True)
        problem = self.apply(q, queries, keys)
        if q.dtype == FP8:
            descale = arguments.descale("q_descale", self.q_descale, queries.count, q.shape[-2], keys.heads)
            dtype = jnp.bfloat16 if keys.is_quantised else keys.k.dtype
            problem = replace(problem, q=fp8.dequantised_queries(q, descale, queries, dtype))
        if tree is not None and (self.q_offset is not None or not problem.visibility.causal):
            raise ValueError(
                "tree_mask sets the queries' positions and replaces causality: leave out q_offset and causal"
            )
        split_size = None if self.split_size is None else min(arguments.size("split_size", self.split_size), MAX_ROWS)
        return replace(problem, visibility=replace(problem.visibility, tree=tree), split_size=split_size)

    def apply(self, q: Array, queries: Segments, keys: Keys) -> Attention:
        count = queries.count
        heads = q.shape[-2]
        slopes = self.alibi_slopes
        left, right = self._window_sides()
        visibility = Visibility(
            causal=arguments.switch("causal", self.causal),
            left=left,
            right=right,
            kv_starts=arguments.optional_integers("kv_starts", self.kv_starts, (count,)),
            q_offset=arguments.optional_integers("q_offset", self.q_offset, (), (count,)),
        )
        scores = Scores(
            scale=arguments.scale_for(self.scale, q.shape[-1]),
            softcap=arguments.softcap(self.softcap),
            slopes=None if slopes is None else arguments.floats("alibi_slopes", slopes, (heads,), (count, heads)),
            sinks=None if self.sinks is None else arguments.floats("sinks", self.sinks, (heads,)),
            dropout=arguments.dropout(self.dropout_rate, self.dropout_key, self.broadcast_dropout),
        )
        dtype = (jnp.bfloat16 if q.dtype == FP8 else q.dtype) if self.out_dtype is None else self.out_dtype
        dtype, epilogue = arguments.output(
            dtype, self.out_scale, self.out_shift, self.out_smooth, (heads, keys.dims[1])
        )
        return_lse = arguments.switch("return_lse", self.return_lse)
        problem = Attention(q, queries, keys, visibility, scores, dtype, return_lse, epilogue=epilogue)
        problem = replace(problem, allows_tf32=q.dtype == jnp.float32 and precision.allows_tf32())
        problem = replace(problem, return_max_logit=arguments.switch("return_max_logit", self.return_max_logit))
        return reading.with_score(reading.with_mask(problem, self.mask), self.score)

    def run(self, problem: Attention) -> Any:
        dispatch.require_known(self.backend)
        checks.attention(problem)
        return as_asked(
            problem, *passes.attend(problem, arguments.switch("deterministic", self.deterministic), self.backend)
        )

    def _require_unset(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not getattr(Options, name):
                raise TypeError(f"this form of attention does not read {name}")

    def _with_descales(self, problem: Attention) -> Attention:
        """Wide inputs that get descales are rounded to fp8."""
        names = ("q_descale", "k_descale", "v_descale")
        heads = problem.q.shape[-2]
        given = self.q_descale, self.k_descale, self.v_descale
        fp8_weights = arguments.switch("fp8_weights", self.fp8_weights)
        if not arguments.switch("round_to_fp8", self.round_to_fp8) and problem.q.dtype != FP8:
            unread = [name for name, value in zip(names, given, strict=True) if value is not None]
            for name in unread + ["fp8_weights"] * fp8_weights:
                raise ValueError(
                    f"{name} needs q, k and v in float8_e4m3fn, or round_to_fp8=True, got {problem.q.dtype}"
                )
            return problem
        count = problem.queries.count
        kv_heads = problem.keys.k.shape[-2]
        sizes = (heads, kv_heads), (kv_heads,), (kv_heads,)
        q, k, v = (arguments.descale(name, x, count, *own) for name, x, own in zip(names, given, sizes, strict=True))
        return replace(problem, descales=Descales(q, k, v, heads), allows_fp8_weights=fp8_weights)

    def _window_sides(self) -> list[Any]:
        window = (None, None) if self.window is None else self.window
        if not (len(window) == 2 if isinstance(window, tuple | list) else getattr(window, "shape", None) == (2,)):
            raise ValueError(f"window must be a pair (left, right), got {window!r}")
        return [arguments.window_side(f"window[{i}]", window[i]) for i in range(2)]


def as_asked(problem: Attention, out: Array, lse: Array | None, by_row: Array | None = None) -> Any:
    """Returns what a public function does. `by_row` has each row's largest logit."""
    results = [out, lse] if problem.return_lse else [out]
    if by_row is not None:
        rows = lax.stop_gradient(by_row)
        results.append(rows.max(axis=range(rows.ndim - 1), initial=None if rows.size else -jnp.inf))
    return out if len(results) == 1 else tuple(results)


def _contiguous_inputs(
    q: Values, k: Values, v: Values, k_rope: Values | None, *, packed: bool
) -> tuple[Array, Array, Array, Array | None]:
    q = arguments.activations("q", q, (*requests.token_axes(packed), "heads", "dim"), None, _INPUTS)
    axes = ("tokens",) if packed else (q.shape[0], "length")
    k = arguments.activations("k", k, (*axes, "heads", q.shape[-1] if k_rope is None else "dim"), ("q", q), _INPUTS)
    v = arguments.activations("v", v, (*k.shape[:-1], "dim"), ("q", q), _INPUTS)
    arguments.require_heads(q, "k", k.shape[-2], (k.shape[-1], v.shape[-1]))
    if k_rope is None:
        return q, k, v, None
    if k.shape[-1] >= q.shape[-1]:
        raise ValueError(f"beside k_rope, k must have fewer than q's {q.shape[-1]} channels, got {k.shape[-1]}")
    return (
        q,
        k,
        v,
        arguments.activations("k_rope", k_rope, (*k.shape[:-2], q.shape[-1] - k.shape[-1]), ("q", q), _INPUTS),
    )
