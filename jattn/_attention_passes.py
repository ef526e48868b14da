"""The forward and the backward pass of softmax attention, on checked and flattened arguments."""

import functools
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from jattn import _autodiff, _backend, _cache, _fp8
from jattn._backend import BackendName
from jattn._indexing import sum_by_request
from jattn._traits import Traits
from pallas_kernels.backward import Backward, Gradients
from pallas_kernels.keys import PagedKeys
from pallas_kernels.problem import Attention, Results
from pallas_kernels.quantised import FP8


def attend(problem: Attention, deterministic: bool, backend: BackendName | None) -> tuple[Array, Array | None]:
    keys, dtype = problem.keys, problem.q.dtype if problem.descales is None else FP8
    traits = _cache.traits(keys, dtype) if isinstance(keys, PagedKeys) else Traits(dtype, keys.dims)
    run = functools.partial(_backend.run, backend=backend, traits=traits)

    def forward(problem: Attention) -> Results:
        problem = problem if problem.descales is None else _fp8.stored(run, problem)
        return run("attention", (problem,), problem.result_types())

    def save(problem: Attention) -> tuple[Any, tuple[Attention, Results]]:
        out, *lse = forward(kept := _keeping(problem))
        results = Results(_autodiff.name_output(out), *_autodiff.name_lse(lse))
        return (results.out, results.lse if problem.return_lse else None), (kept, results)

    def pull_back(saved: tuple[Attention, Results], cotangents: Any, wanted: Any) -> Attention:
        (kept, results), (d_out, d_lse) = saved, cotangents
        d_out = jnp.zeros_like(results.out, kept.q.dtype) if d_out is None else d_out.astype(kept.q.dtype)
        backward = Backward(kept, results, d_out, d_lse, _names(kept, wanted), deterministic)
        gradients = run("attention_gradients", (backward,), backward.gradient_types(backward.wanted))
        return _as_problem(gradients, kept, _autodiff.no_gradients(wanted))

    def pull_back_fp8(problem: Attention, cotangents: Any, wanted: Any) -> Attention:
        """Rounding the values moves the logits, so their forward pass is run for an output and an LSE that fit."""
        wide = _keeping(_fp8.values(run, problem))
        gradients = pull_back((wide, forward(wide)), cotangents, _fp8.needed(problem, wanted))
        return _fp8.pull_back(run, problem, gradients, wanted)

    def results(problem: Attention) -> tuple[Array, Array | None]:
        return forward(problem)[:2]

    for_serving = {
        "a quantised cache": keys.is_quantised,
        "a quantised output": problem.epilogue is not None,
        "tree_mask": problem.visibility.tree is not None,
    }
    for what in filter(for_serving.get, for_serving):
        return _autodiff.without_gradient(what, problem, results)
    if problem.descales is not None:
        return _autodiff.differentiable(problem, results, pull_back_fp8)
    return _autodiff.differentiable(problem, results, pull_back, save)


def _keeping(problem: Attention) -> Attention:
    return replace(problem, return_lse=True, return_remainder=problem.scores.bias is not None)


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
            summed[name] = sum_by_request(gradient, problem.queries) if by_request else gradient.sum(axis=0)
        elif name == "bias":
            summed[name] = gradient
        elif name == "row_bias" and scores.bias is not None:
            shares = gradient.reshape(problem.queries.count, -1, problem.heads, 1).swapaxes(1, 2)
            axes = [axis for axis, size in enumerate(scores.bias.shape) if size == 1]
            summed["bias"] = shares.sum(axes, keepdims=True).astype(scores.bias.dtype)
    keys = replace(empty.keys, k=gradients.get("k"), v=gradients.get("v"))
    return replace(empty, q=gradients.get("q"), keys=keys, scores=replace(empty.scores, **summed))
