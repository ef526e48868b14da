"""The way to and from fp8 around softmax attention. Its backward pass is that of the values, in bfloat16."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends import dispatch
from jattn._backends.indexing import sum_by_request
from jattn._inputs.requests import flatten_tokens
from jattn._transforms import autodiff, sharding
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.conversion import Conversion
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.problems.segments import Segments

type Run = Callable[..., Any]

_run_anywhere = functools.partial(dispatch.run, backend=None)


def rescaled(x: Array, descale: Array | None, tokens: Segments, dtype: Any, *, divides: bool = False) -> Array:
    """Returns x times its [1 or requests, a divisor of heads] descale, or over it."""
    if not x.size or not tokens.count:
        return jnp.zeros(x.shape, dtype)
    if descale is None and x.dtype == dtype:
        return x
    conversion = Conversion(flatten_tokens(x), jnp.dtype(dtype), descale, None if descale is None else tokens, divides)
    return _convert(_run_anywhere, conversion).reshape(x.shape)


def dequantised_queries(q: Array, descale: Array | None, tokens: Segments, dtype: Any) -> Array:
    """Returns fp8 queries in the type in which the paged kernels multiply."""
    if not q.size or not tokens.count:
        return jnp.zeros(q.shape, dtype)

    def convert(conversion: Conversion) -> Array:
        assert conversion.tokens is not None
        return rescaled(conversion.x, conversion.descale, conversion.tokens, dtype)

    def on_device(conversion: Conversion) -> Array:
        return autodiff.without_gradient("paged attention on fp8 queries", conversion, convert)

    conversion = Conversion(q, jnp.dtype(dtype), descale, tokens)
    return sharding.across_devices("convert", on_device, (conversion,), conversion.result_type())


def fitted(x: Array, tokens: Segments) -> tuple[Array, Array]:
    """Returns x in fp8, and the finest descales for each request and head."""
    descale = jnp.ones((tokens.count, x.shape[-2]), jnp.float32)
    if x.size and tokens.count:
        type_ = jax.ShapeDtypeStruct(descale.shape, descale.dtype)
        descale = _run_anywhere("fit_descales", (flatten_tokens(x), tokens), type_)
    return rescaled(x, descale, tokens, FP8, divides=True), descale


def stored(run: Run, problem: Attention) -> Attention:
    """Returns the call with q, k and v in fp8."""
    if problem.q.dtype == FP8:
        return problem
    return _holding(problem, [_convert(run, replace(x, dtype=FP8, divides=True)) for x in _conversions(problem)])


def values(run: Run, problem: Attention) -> Attention:
    """The same call in bfloat16, with no descales."""
    return replace(_holding(problem, [_convert(run, x) for x in _conversions(stored(run, problem))]), descales=None)


def needed(problem: Attention, wanted: Any) -> Any:
    """Returns the gradients to compute. That of a descale needs that of its values."""
    if problem.q.dtype != FP8:
        return wanted
    if any(_inputs(wanted)):
        raise NotImplementedError(
            "jattn has no gradient for q, k or v in float8_e4m3fn, since that type would round most of it to 0: pass "
            "them in bfloat16 with round_to_fp8=True"
        )
    return _holding(wanted, list(map(bool, _descales(wanted))))


def pull_back(problem: Attention, gradients: Attention, wanted: Any) -> Attention:
    """Takes the values' gradients straight through a rounding to fp8, or else to the descales of fp8 inputs."""
    if problem.q.dtype != FP8:
        return _holding(gradients, [None if x is None else x.astype(problem.q.dtype) for x in _inputs(gradients)])
    d_descales = {
        name: None if d_values is None else _d_descale(conversion, d_values)
        for name, conversion, d_values in zip("qkv", _conversions(problem), _inputs(gradients), strict=True)
    }
    return replace(_holding(gradients, [None] * 3), descales=replace(wanted.descales, **d_descales))


def _d_descale(conversion: Any, d_values: Array) -> Array:
    shares = jnp.where(d_values == 0, 0.0, d_values.astype(jnp.float32) * conversion.x.astype(jnp.float32)).sum(axis=-1)
    requests, heads = conversion.descale.shape
    shares = shares.reshape(shares.shape[0], heads, -1).sum(axis=-1)
    return sum_by_request(shares, conversion.tokens) if requests > 1 else shares.sum(axis=0, keepdims=True)


def _inputs(problem: Attention) -> tuple[Any, Any, Any]:
    return problem.q, problem.keys.k, problem.keys.v


def _descales(problem: Any) -> tuple[Any, Any, Any]:
    return problem.descales.q, problem.descales.k, problem.descales.v


def _holding(problem: Attention, inputs: list[Any]) -> Attention:
    return replace(problem, q=inputs[0], keys=replace(problem.keys, k=inputs[1], v=inputs[2]))


def _conversions(problem: Any) -> list[Conversion]:
    tokens = problem.queries, problem.keys.segments, problem.keys.segments
    return [
        Conversion(x, jnp.dtype(jnp.bfloat16), descale, None if descale is None else own)
        for x, descale, own in zip(_inputs(problem), _descales(problem), tokens, strict=True)
    ]


def _convert(run: Run, conversion: Conversion) -> Array:
    return run("convert", (conversion,), conversion.result_type())
