"""The forward and the backward pass of softmax attention, on checked and flattened arguments."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn import _autodiff, _backend
from jattn._backend import BackendName
from jattn._traits import Traits
from pallas_kernels.backward import Backward, Gradients
from pallas_kernels.keys import PagedKeys
from pallas_kernels.problem import Attention, Results
from pallas_kernels.segments import Segments, with_trusted_offsets

_REQUESTS_AT_ONCE = 16


def attend(problem: Attention, deterministic: bool, backend: BackendName | None) -> tuple[Array, Array | None]:
    dims = problem.q.shape[-1], problem.value_dim
    run = functools.partial(
        _backend.run, backend=backend, traits=Traits(problem.q.dtype, dims, isinstance(problem.keys, PagedKeys))
    )

    def forward(problem: Attention) -> Results:
        return run("attention", (problem,), problem.result_types())

    def save(problem: Attention) -> tuple[Any, tuple[Attention, Results]]:
        kept = replace(problem, return_lse=True, return_remainder=problem.scores.bias is not None)
        out, *lse = forward(kept)
        results = Results(_autodiff.name_output(out), *_autodiff.name_lse(lse))
        return (results.out, results.lse if problem.return_lse else None), (kept, results)

    def pull_back(saved: tuple[Attention, Results], cotangents: Any, wanted: Any) -> Attention:
        (kept, results), (d_out, d_lse) = saved, cotangents
        d_out = jnp.zeros_like(results.out, kept.q.dtype) if d_out is None else d_out.astype(kept.q.dtype)
        backward = Backward(kept, results, d_out, d_lse, _names(kept, wanted), deterministic)
        gradients = run("attention_gradients", (backward,), backward.gradient_types(backward.wanted))
        return _as_problem(gradients, kept, _autodiff.no_gradients(wanted))

    return _autodiff.differentiable(problem, lambda problem: forward(problem)[:2], pull_back, save)


def _names(problem: Attention, wanted: Any) -> frozenset[str]:
    scores, bias = wanted.scores, problem.scores.bias
    if scores.dropout is not None and scores.dropout.rate is True:
        raise NotImplementedError("dropout_rate has no gradient: pass it through jax.lax.stop_gradient")
    flags = {"q": wanted.q, "k": wanted.keys.k, "v": wanted.keys.v}
    flags |= {name: getattr(scores, name) for name in ("scale", "softcap", "slopes", "sinks")}
    flags["row_bias" if bias is not None and bias.shape[3] == 1 else "bias"] = scores.bias
    return frozenset(name for name, flag in flags.items() if flag is True)


def _as_problem(gradients: Gradients, problem: Attention, empty: Attention) -> Attention:
    """Sums the rows' shares, and puts each gradient in the place of its operand."""
    scores = problem.scores
    summed: dict[str, Any] = {}
    for name, gradient in gradients.items():
        if name in ("scale", "softcap"):
            summed[name] = gradient.sum().reshape(1)
        elif name in ("slopes", "sinks"):
            by_request = getattr(scores, name).ndim == 2
            summed[name] = _sum_by_request(gradient, problem.queries) if by_request else gradient.sum(axis=0)
        elif name == "bias":
            summed[name] = gradient
        elif name == "row_bias" and scores.bias is not None:
            shares = gradient.reshape(problem.queries.count, -1, problem.heads, 1).swapaxes(1, 2)
            axes = [axis for axis, size in enumerate(scores.bias.shape) if size == 1]
            summed["bias"] = shares.sum(axes, keepdims=True).astype(scores.bias.dtype)
    keys = replace(empty.keys, k=gradients.get("k"), v=gradients.get("v"))
    return replace(empty, q=gradients.get("q"), keys=keys, scores=replace(empty.scores, **summed))


def _sum_by_request(shares: Array, queries: Segments) -> Array:
    """A scatter would be shorter, but its bits do not repeat on a GPU."""
    if not queries.is_packed:
        return shares.reshape(queries.count, -1, shares.shape[-1]).sum(axis=1)
    owner = with_trusted_offsets(queries).owner(jnp.arange(queries.rows))[:, None]
    requests = jnp.arange(queries.count)
    return lax.map(lambda b: jnp.where(owner == b, shares, 0.0).sum(axis=0), requests, batch_size=_REQUESTS_AT_ONCE)
