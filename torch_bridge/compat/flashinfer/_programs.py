"""The programs behind FlashInfer's entry points: one for packed queries, and one for an even batch on pages."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

import jattn
from jattn._backends import tables
from jattn._inputs import arguments
from jattn._softmax import fp8
from jattn._softmax.options import Options
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.table import Table
from torch_bridge._schema import descriptions, roles
from torch_bridge._schema.descriptions import TensorAxes
from torch_bridge._schema.roles import Role
from torch_bridge._schema.slots import Slots
from torch_bridge.compat._common import Lengths, differences, program, vector
from torch_bridge.compat.flashinfer import _layouts
from torch_bridge.compat.flashinfer._conventions import OFFSETS
from torch_bridge.compat.flashinfer._layouts import Starts

_SCALES = "scale", "v_scale", "q_scale", "k_scale"


def _packed(
    q: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    cache_k: Array | None = None,
    cache_v: Array | None = None,
    page_table: Array | None = None,
    q_lens: Any = None,
    kv_lens: Any = None,
    steps: int | None = None,
    batch_offsets_q: Array | None = None,
    batch_offsets_o: Array | None = None,
    batch_offsets_k: Array | None = None,
    batch_offsets_v: Array | None = None,
    batch_offsets_stats: Array | None = None,
    in_tokens: bool = False,
    q_stride: int | None = None,
    k_stride: int | None = None,
    v_stride: int | None = None,
    causal: bool = False,
    scale: Any = None,
    window: Any = None,
    sinks: Array | None = None,
    q_scale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    out_dtype: Any = None,
    return_lse: bool = False,
    natural: bool = False,
    rows: int | None = None,
) -> dict[str, Array]:
    """A decode has `steps` queries to a request. `rows` are the LSE's: each request's, or all with offsets for it.

    Offsets count `in_tokens`, or else in elements, with the given stride if their tensor is not contiguous.
    """
    given = dict(locals())
    q_lens, kv_lens = _lengths(q_lens, kv_lens)
    count = kv_lens.shape[0] if steps else given["batch_offsets_q"].shape[0] - 1 if q_lens is None else q_lens.shape[0]
    if kv_lens is not None:
        arguments.require_shape("actual_seq_lens_kv", kv_lens, (count,))
    keys, values = (given[name if k is not None else f"cache_{name}"] for name in "kv")
    arguments.require_shape("q", q, ("tokens", "heads", "dim"))
    axes = ("pages", "heads", "page_size", "dim") if k is None else ("tokens", "heads", "dim")
    for name, x in (("k_cache", keys), ("v_cache", values)):
        arguments.require_shape(f"{'with' if k is None else 'without'} block_tables, {name}", x, axes)
    shapes = {"q": q.shape, "o": (*q.shape[:2], values.shape[-1]), "k": keys.shape, "v": values.shape}

    def given_starts(name: str, shape: tuple[int, ...]) -> Starts | None:
        stride = 1 if in_tokens else given.get(f"{name}_stride") or math.prod(shape[1:])
        offsets = given.get(argument := f"batch_offsets_{name}")
        return None if offsets is None else _layouts.starts(argument, offsets, stride, count, shape[0])

    if k is None and batch_offsets_k is not None:
        kv_lens = differences(arguments.integers("batch_offsets_k", given.pop("batch_offsets_k"), (count + 1,)))
    starts: dict[str, Any] = {name: given_starts(name, x) for name, x in (shapes | {"stats": q.shape[:2]}).items()}
    if starts["q"] is None:
        starts["q"] = Starts(Table((count + 1,), lambda i: i * steps)) if steps else _layouts.without_gaps(q_lens)
    if starts["k"] is None and kv_lens is None:
        raise ValueError(
            "actual_seq_lens_kv must be given, unless batch_offsets_k is, in tokens if there are block_tables"
        )
    if starts["k"] is None and k is not None:
        starts["k"] = _layouts.without_gaps(kv_lens)
    if steps:
        q_lens = Table((count,), lambda _: jnp.int32(steps))
    elif q_lens is None and starts["o"] is not None:
        q_lens = _layouts.lengths_between(starts["q"])
    is_quantised = keys.dtype == FP8
    scale, v_scale, *factors = (_number(given, name) for name in _SCALES)
    product = _product(factors, 1.0 if is_quantised else q.shape[-1] ** -0.5 if scale is None else scale)
    starts, q_lens, kv_lens, product = tables.computed(starts, q_lens, kv_lens, product)

    product = None if product is None else product.reshape(())
    dtype = jnp.bfloat16 if q.dtype == FP8 else q.dtype
    options = Options(causal=causal, window=window, sinks=sinks, return_lse=return_lse, out_dtype=out_dtype)
    options = replace(options, scale=scale if is_quantised or product is None else product)
    if v_scale is not None and not is_quantised:
        options = replace(options, out_dtype=jnp.float32)
    queries = _layouts.spans(starts["o"] or starts["q"], q_lens, starts["o"] and starts["q"])
    if k is None:
        cache = jattn.PagedKVCache(
            keys, values, layout="HND", **{"k_scale": product, "v_scale": v_scale} if is_quantised else {}
        )
        problem = options.paged(q.astype(dtype), cache, given["page_table"], kv_lens, ("batch_offsets_q", queries))
        problem = replace(problem, q=fp8.rescaled(q, None, problem.queries, dtype))
    else:
        options = replace(options, k_descale=product, v_descale=v_scale) if is_quantised else options
        problem = options.packed(q, keys, values, queries, _layouts.spans(starts["k"], kv_lens, starts["v"]))
    results = options.run(problem)
    out, lse = results if return_lse else (results, None)
    if v_scale is not None and not is_quantised:
        out = fp8.rescaled(out, v_scale.reshape(1, 1), problem.queries, dtype if out_dtype is None else out_dtype)
    if lse is None:
        return {"out": out}
    if starts["stats"] is None and rows is not None:
        table = _layouts.padded_lse(lse, problem.queries, rows, natural)
    else:
        size = q.shape[0] if rows is None else rows
        table = _layouts.lse_at(starts["stats"] or starts["q"], lse, problem.queries, size, natural)
    return {"out": out, "lse": tables.computed(table)[0]}


def _even(
    q: Array,
    *,
    cache_k: Array | None = None,
    cache_v: Array | None = None,
    page_table: Array | None = None,
    kv_lens: Array | None = None,
    scale: Any = None,
    window: Any = None,
    sinks: Array | None = None,
    out_dtype: Any = None,
    return_lse: bool = False,
) -> dict[str, Array]:
    """q is [batch, steps, heads, dim], or without its steps."""
    options: Any = {"scale": _number(locals(), "scale"), "window": window, "sinks": sinks, "out_dtype": out_dtype}
    cache = jattn.PagedKVCache(cache_k, cache_v, layout="HND")
    steps = q.shape[1:-2] or (1,)
    operands = q.reshape(q.shape[0], *steps, *q.shape[-2:]), cache, page_table, _lengths(None, kv_lens)[1]
    results: Any = jattn.paged_attention(*operands, return_lse=return_lse, **options)  # type: ignore[arg-type]
    out = results[0] if return_lse else results
    made = {"out": out.reshape(*q.shape[:-1], out.shape[-1])}
    if return_lse:
        lse = results[1].reshape(q.shape[:-1])
        table = Table(lse.shape, lambda lse, *index: lse[index] * _layouts.factor(False), (lse,), jnp.float32)
        (made["lse"],) = tables.computed(table)
    return made


def _lengths(q_lens: Any, kv_lens: Any) -> list[Any]:
    named = {"actual_seq_lens_q": q_lens, "actual_seq_lens_kv": kv_lens}
    return [arguments.optional_integers(name, vector(name, x), ("batch",)) for name, x in named.items()]


def _number(given: dict[str, Any], name: str) -> Any:
    if (value := given[name]) is None or isinstance(value, float):
        return value
    if value.size != 1:
        raise ValueError(f"{name} must be one number, got shape {list(value.shape)}")
    return value.reshape(()).astype(jnp.float32)


def _product(factors: list[Any], first: Any) -> Table | None:
    """None if there are no factors."""
    arrays = [x.reshape(1) for x in factors if x is not None]
    if not arrays:
        return None
    constant, arrays = (first, arrays) if isinstance(first, float) else (1.0, [first.reshape(1), *arrays])
    return Table(
        (1,), lambda xs, i: functools.reduce(operator.mul, (x[i] for x in xs), constant), (arrays,), jnp.float32
    )


def _packed_axes(slots: Slots) -> TensorAxes:
    inputs = descriptions.PAGES | {"q": "queries heads _", "k": "keys _ _", "v": "keys _ value_dim"}
    inputs |= descriptions.by_request(slots, "q_lens", "kv_lens", *OFFSETS)
    results = {"out": "queries heads value_dim"}
    rows = slots.statics.get("rows")
    if slots.statics.get("return_lse"):
        by_request = "" if "batch_offsets_stats" in slots.tensors else "batch "
        results["lse"] = "queries heads" if rows is None else f"{by_request}rows heads"
    counted = {"q": "queries", "o": "queries", "k": "keys", "v": "keys"}
    counts = {slot: axis for name, axis in counted.items() if (slot := f"batch_offsets_{name}") in slots.tensors}
    counts = {slot: axis for slot, axis in counts.items() if axis == "queries" or "k" in slots.tensors}
    units = {slot: _unit(slots, slot[-1]) for slot in counts}
    return TensorAxes(inputs, results, {}, counts, sizes={} if rows is None else {"rows": rows}, units=units)


def _unit(slots: Slots, name: str) -> int:
    """Returns the steps of a batch offset to a token."""
    tensors = slots.tensors
    if slots.statics.get("in_tokens"):
        return 1
    if name == "o":
        return math.prod(tensors["q"].shape[1:2]) * tensors["v" if "v" in tensors else "cache_v"].shape[-1]
    return slots.statics.get(f"{name}_stride") or math.prod(tensors[name].shape[1:])


def _even_axes(slots: Slots) -> TensorAxes:
    rows = "batch heads" if slots.tensors["q"].ndim == 3 else "batch steps heads"
    results = {"out": f"{rows} value_dim"} | ({"lse": rows} if slots.statics.get("return_lse") else {})
    return TensorAxes(
        descriptions.PAGES | {"q": f"{rows} _"} | descriptions.by_request(slots, "kv_lens"), results, {}, {}
    )


class _Scale(roles.Reshaped, roles.Scalar):
    pass


class _Factor(roles.Reshaped, roles.Floats):
    pass


_ROLES: dict[str, Role] = dict.fromkeys(OFFSETS, Lengths(padding=-1, extra=1))
_ROLES |= dict.fromkeys(("steps", "rows", "q_stride", "k_stride", "v_stride"), roles.Size())
_ROLES |= {f"{name}_scale": _Factor() for name in "qkv"} | {"scale": _Scale(), "natural": roles.Switch()}
_ROLES["in_tokens"] = roles.Switch()

PACKED = program("flashinfer_packed", _packed, _packed_axes, ("out", "lse"), _ROLES)
EVEN = program("flashinfer_even", _even, _even_axes, ("out", "lse"), _ROLES)
