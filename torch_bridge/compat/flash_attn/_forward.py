"""The program behind flash_attn's forward functions, dense, packed and paged."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

import jattn
from jattn._backends import tables
from jattn._inputs import arguments
from jattn._inputs.requests import RowOffsets
from jattn._masks import reading
from jattn._masks.tracing import OnOneDevice, Rule
from jattn._softmax import fp8, passes
from jattn._softmax.options import Options
from pallas_kernels.problems.attention import MAX_ROWS, Attention
from pallas_kernels.problems.keys import ContiguousKeys
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.table import Table
from torch_bridge._schema import descriptions, roles
from torch_bridge._schema.descriptions import TensorAxes
from torch_bridge._schema.roles import Role
from torch_bridge._schema.slots import Slots
from torch_bridge._tensors.operands import output_type
from torch_bridge.compat._common import differences, program
from torch_bridge.compat.flash_attn import _lse

_NOT_OPTIONS = (
    "q k v cache_k cache_v k_scale v_scale page_table cu_seqlens_q cu_seqlens_k attention_chunk num_splits "
    "zero_tensors version height width"
)


def _forward(
    q: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    cache_k: Array | None = None,
    cache_v: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    kv_starts: Array | None = None,
    causal: bool = False,
    scale: Any = None,
    window: Any = None,
    softcap: Any = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    attention_chunk: int = 0,
    dropout_rate: Any = 0.0,
    dropout_key: Array | None = None,
    deterministic: bool = False,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    return_lse: bool = False,
    zero_tensors: bool = False,
    out_dtype: Any = None,
    version: int = 2,
    height: int = 0,
    width: int = 0,
) -> dict[str, Array]:
    """`height` and `width` are those of S_dmask."""
    options = Options.among(locals(), besides=_NOT_OPTIONS)
    usual = jnp.bfloat16 if q.dtype == FP8 else q.dtype
    dtype = usual if out_dtype is None else out_dtype
    descale = None
    options = replace(options, out_dtype=jnp.float32 if dtype == FP8 else dtype)
    if cu_seqlens_q is not None and q_lens is not None:
        cu_seqlens_q = RowOffsets(cu_seqlens_q, q_lens)
        options = replace(options, q_lens=None)
    if page_table is None:
        problem = contiguous(options, q, k, v, cu_seqlens_q, cu_seqlens_k)
    else:
        cache = jattn.PagedKVCache(cache_k, cache_v, k_scale=k_scale, v_scale=v_scale)
        if kv_lens is None:
            (kv_lens,) = tables.computed(differences(arguments.integers("cu_seqlens_k", cu_seqlens_k, ("batch + 1",))))
        options = replace(options, split_size=split_size(num_splits, cache, page_table))
        problem, descale = _paged(options, q, cache, page_table, kv_lens, cu_seqlens_q)
    if attention_chunk > 0:
        problem = reading.with_mask(problem, OnOneDevice(_in_one_chunk(problem, attention_chunk)))
    made = {"S_dmask": passes.weights_of(problem, height, width, usual)}
    results = options.run(problem)
    out = results[0] if return_lse else results
    if return_lse:
        made["softmax_lse"] = _lse.to_flash(results[1], version, problem.queries if zero_tensors else None)
    if descale is not None:
        out = fp8.rescaled(out, descale, problem.queries, options.out_dtype)
    if dtype == FP8:
        out, made["descale_o"] = fp8.fitted(out, problem.queries)
    return made | {"out": out}


def contiguous(options: Options, q: Any, k: Any, v: Any, offsets_q: Any, offsets_k: Any) -> Attention:
    return options.dense(q, k, v) if offsets_q is None else options.packed(q, k, v, offsets_q, offsets_k)


def _in_one_chunk(problem: Attention, chunk: int) -> Rule:
    """A query sees the keys of its own chunk of positions. The last query stands at the last key."""
    if not isinstance(problem.keys, ContiguousKeys):
        return lambda b, h, i, j: i // chunk == j // chunk
    count = problem.queries.count

    def first_key(keys: Segments, b: Array) -> Array:
        return keys.start(b) if keys.is_packed else b * 0

    def row_of_position_0(queries: Segments, keys: Segments, b: Array) -> Array:
        return first_key(queries, b) + queries.length(b) - keys.length(b)

    q_starts, k_starts = tables.computed(
        Table((count,), row_of_position_0, (problem.queries, problem.keys.segments)),
        Table((count,), first_key, (problem.keys.segments,)),
    )
    return lambda b, h, i, j: (i - q_starts[b]) // chunk == (j - k_starts[b]) // chunk


def split_size(num_splits: int, cache: jattn.PagedKVCache, table: Array) -> int | None:
    if num_splits == 1:
        return MAX_ROWS
    return None if num_splits < 1 else max(1, -(-table.shape[-1] * cache.page_size // num_splits))


def _paged(
    options: Options, q: Array, cache: jattn.PagedKVCache, table: Array, kv_lens: Any, offsets: Any
) -> tuple[Attention, Array | None]:
    """A cache has no scales by request. So q takes K's descale, and V's is returned, for the output."""
    given = {"descale_q": options.q_descale, "descale_k": options.k_descale, "descale_v": options.v_descale}
    if cache.k.dtype != FP8 and (names := [name for name, x in given.items() if x is not None]):
        raise ValueError(f"{names[0]} needs k and v in float8_e4m3fn, got {cache.k.dtype}")
    dtype = jnp.bfloat16 if q.dtype == FP8 else q.dtype
    options = replace(options, kv_lens=None, q_descale=None, k_descale=None, v_descale=None)
    problem = options.paged(q.astype(dtype), cache, table, kv_lens, ("cu_seqlens_q", offsets))
    tokens = problem.queries
    heads = (q.shape[-2], cache.num_kv_heads)
    for_q, for_k, for_v = (
        arguments.descale(name, x, tokens.count, *heads[name != "descale_q" :]) for name, x in given.items()
    )
    q = q if for_q is None else fp8.rescaled(q, for_q, tokens, jnp.float32)
    problem = replace(problem, q=fp8.rescaled(q, for_k, tokens, dtype))
    return problem if for_v is None else replace(problem, out_dtype=jnp.dtype(jnp.float32)), for_v


def lse_axes(axes: TensorAxes) -> str:
    *batch, rows, _, _ = axes.results["out"].split()
    return " ".join([*batch, "heads", rows])


def _axes(slots: Slots) -> TensorAxes:
    paged = "page_table" in slots.tensors
    axes = (
        descriptions.softmax(slots, descriptions.PAGES | {"cu_seqlens_k": "batch"}, {})
        if paged
        else descriptions.contiguous(slots)
    )
    results = {"out": axes.results["out"]} | ({"softmax_lse": lse_axes(axes)} if "lse" in axes.results else {})
    if slots.statics.get("out_dtype") == torch.float8_e4m3fn:
        results["descale_o"] = "batch heads"
    return axes._replace(results=results, extras={"lse": (axes.results | axes.extras)["lse"]})


def _weight_axes(slots: Slots) -> TensorAxes:
    """Nothing is padded."""
    q = slots.tensors["q"]
    offsets = slots.tensors.get("cu_seqlens_q")
    sizes = {"count": q.shape[0] if offsets is None else offsets.shape[0] - 1, "heads": q.shape[-2]}
    sizes |= {name: slots.statics.get(name, 0) for name in ("height", "width")}
    dtype = output_type(q.dtype)
    return TensorAxes({}, {"S_dmask": "count heads height width"}, {}, {}, {"S_dmask": dtype}, sizes)


_ROLES: dict[str, Role] = dict.fromkeys(("attention_chunk", "num_splits", "version", "height", "width"), roles.Size())
_ROLES |= dict.fromkeys(("k_scale", "v_scale"), roles.Floats())
_ROLES["zero_tensors"] = roles.Switch()

FORWARD = program(
    "flash_forward", _forward, _axes, ("out", "softmax_lse", "descale_o", "lse"), _ROLES, keeps=("out", "lse")
)
WEIGHTS = program("flash_weights", _forward, _weight_axes, ("S_dmask",), _ROLES)
