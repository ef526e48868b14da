"""The forward and the backward pass of softmax attention, on checked arguments."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.indexing import sum_by_request
from jattn._backends.xla.weights import signed_weights
from jattn._inputs import requests
from jattn._softmax import fp8
from jattn._transforms import autodiff, sharding
from pallas_kernels.core import primitive
from pallas_kernels.core.types import shaped_like
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.backward import Backward, Gradients
from pallas_kernels.problems.keys import ContiguousKeys, LatentKeys, PagedKeys
from pallas_kernels.problems.quantised import FP8, finished
from pallas_kernels.problems.segments import Segments


@functools.partial(jax.jit, static_argnames=("deterministic", "backend"))
def attend(problem: Attention, deterministic: bool, backend: BackendName | None) -> tuple[Any, ...]:
    """Returns the output and the LSE or None, and then each row's largest logit if the call asks for that."""
    shape = *problem.q.shape[:-1], problem.value_dim
    if 0 in (problem.queries.rows, problem.queries.count):
        out = finished(jnp.zeros(shape, jnp.float32), problem.out_dtype, problem.epilogue)
        nothing = jnp.full(shape[:-1], -jnp.inf, jnp.float32)
        return returned(problem, Results(out, nothing, max_logit=nothing))

    def on_device(problem: Attention) -> Results:
        results = _attend_flat(_flattened(problem), deterministic, backend)
        return shaped_like(results, problem.result_types())

    return returned(problem, sharding.across_devices("attention", on_device, (problem,), problem.result_types()))


def returned(problem: Attention, results: Results) -> tuple[Any, ...]:
    return (*results[:2], results.max_logit) if problem.return_max_logit else results[:2]


def gradients_from(problem: Attention, out: Array, lse: Array, d_out: Array, deterministic: bool) -> Gradients:
    """Returns the gradients of q and contiguous k and v, and each row's "delta". The LSE may cover more keys."""
    like = {"q": problem.q, "k": problem.keys.k, "v": problem.keys.v, "delta": lse}
    if 0 in (problem.queries.count, problem.q.size, problem.keys.k.size):
        return {name: jnp.zeros_like(x) for name, x in like.items()}
    problem = _flattened(_keeping(problem))
    out, d_out = map(requests.flatten_tokens, (out, d_out))
    results = Results(out, lse.reshape(out.shape[:-1]), None)
    backward = Backward(problem, results, d_out, None, frozenset(like), deterministic)
    types = backward.gradient_types(backward.wanted)
    made = dispatch.run("attention_gradients", (backward,), types, backend=None)
    return {name: made[name].reshape(x.shape) for name, x in like.items()}


@functools.partial(jax.jit, static_argnames=("wanted", "deterministic", "backend"))
def pull_back_part(
    problem: Attention, results: Any, cotangents: Any, wanted: Any, deterministic: bool, backend: BackendName | None
) -> Attention:
    """The share of the gradients that goes through these contiguous keys, given the output and LSE of more keys.

    `wanted` is the problem's pytree with booleans for leaves.
    """
    flat = _flattened(problem)
    run = functools.partial(dispatch.run, backend=backend)
    out, lse, d_out, d_lse = (
        None if x is None else x.reshape(flat.q.shape[0], *x.shape[problem.q.ndim - 2 :])
        for x in (*results, *cotangents)
    )
    made = _pull_back(run, deterministic, (flat, Results(out, lse, None)), Results(d_out, d_lse), wanted)
    q, k, v = shaped_like((made.q, made.keys.k, made.keys.v), (problem.q, problem.keys.k, problem.keys.v))
    return replace(made, q=q, keys=replace(made.keys, k=k, v=v))


def weights_of(problem: Attention, rows: int, columns: int, dtype: Any) -> Array:
    """See `signed_weights`. It always runs on XLA."""
    type_ = jax.ShapeDtypeStruct((problem.queries.count, problem.q.shape[-2], rows, columns), dtype)
    if 0 in (type_.size, problem.q.size):
        return jnp.zeros_like(type_)
    function = functools.partial(signed_weights, rows=rows, columns=columns, dtype=dtype)
    return primitive.call("signed_weights", function, _flattened(problem), type_)


def _op_of(problem: Attention) -> str:
    return "latent_attention" if isinstance(problem.keys, LatentKeys) else "attention"


def _flattened(problem: Attention) -> Attention:
    keys = problem.keys
    if isinstance(keys, ContiguousKeys):
        k_rope = None if keys.k_rope is None else keys.k_rope.reshape(keys.segments.rows, 1, keys.k_rope.shape[-1])
        keys = ContiguousKeys(requests.flatten_tokens(keys.k), requests.flatten_tokens(keys.v), keys.segments, k_rope)
    if 0 in (keys.capacity, keys.k.shape[0]):  # the backends need an array to address, even with no key in it
        k, v = (jnp.zeros((1, keys.heads, dim), problem.q.dtype) for dim in keys.dims)
        lengths = keys.lengths if isinstance(keys, PagedKeys) else keys.segments.lengths  # any but 0 is bad
        keys = ContiguousKeys(k, v, Segments(None, lengths, problem.queries.count, 0))
        visibility = replace(problem.visibility, masks=())
        problem = replace(problem, visibility=visibility, scores=replace(problem.scores, bias=None), split_size=None)
    q, q_rope = jax.tree.map(requests.flatten_tokens, (problem.q, problem.q_rope))
    chosen = None if problem.chosen is None else problem.chosen.reshape(q.shape[0], problem.chosen.shape[-1])
    return replace(problem, q=q, q_rope=q_rope, keys=keys, chosen=chosen)


def _attend_flat(problem: Attention, deterministic: bool, backend: BackendName | None) -> Results:
    keys = problem.keys
    latent = isinstance(problem.keys, LatentKeys)
    in_fp8 = problem.descales is not None and not latent
    problem = problem.joined() if in_fp8 else problem
    run = functools.partial(dispatch.run, backend=backend)
    pull_back = functools.partial(_pull_back, run, deterministic)

    def forward(problem: Attention) -> Results:
        problem = fp8.stored(run, problem) if in_fp8 and problem.descales is not None else problem
        return run(_op_of(problem), (problem,), problem.result_types())

    def save(problem: Attention) -> tuple[Any, tuple[Attention, Results]]:
        out, lse, remainder, max_logit = forward(kept := _keeping(problem))
        results = Results(autodiff.name_output(out), *autodiff.name_lse([lse, remainder]))
        return Results(results.out, results.lse if problem.return_lse else None, None, max_logit), (kept, results)

    def pull_back_fp8(problem: Attention, cotangents: Any, wanted: Any) -> Attention:
        """Rounding the values moves the logits, so their forward pass is run for an output and an LSE that fit."""
        dequantised = _keeping(fp8.values(run, problem))
        gradients = pull_back((dequantised, forward(dequantised)), cotangents, fp8.needed(problem, wanted))
        return fp8.pull_back(problem, gradients, wanted)

    for_serving = {
        "a quantised cache": keys.is_quantised,
        "mla_attention on fp8 queries": latent and problem.q.dtype == FP8,
        "a quantised output": problem.epilogue is not None,
        "tree_mask": problem.visibility.tree is not None,
    }
    for what in filter(for_serving.get, for_serving):
        return autodiff.without_gradient(what, problem, forward)
    if in_fp8:
        return autodiff.differentiable(problem, forward, pull_back_fp8)
    return autodiff.differentiable(problem, forward, pull_back, save)


def _pull_back(run: Any, deterministic: bool, saved: tuple[Attention, Results], cotangents: Any, wanted: Any) -> Any:
    kept, results = saved
    d_out, d_lse = cotangents[:2]
    results = results._replace(max_logit=None)
    d_out = jnp.zeros_like(results.out, kept.q.dtype) if d_out is None else d_out.astype(kept.q.dtype)
    problem = kept if kept.keys.k_rope is None else kept.joined()
    backward = Backward(problem, results, d_out, d_lse, _names(kept, wanted), deterministic)
    gradients = run(f"{_op_of(kept)}_gradients", (backward,), backward.gradient_types(backward.wanted))
    return _parted(_as_problem(gradients, kept, autodiff.no_gradients(wanted)), kept)


def _keeping(problem: Attention) -> Attention:
    return replace(problem, return_lse=True, return_remainder=problem.scores.bias is not None)


def _names(problem: Attention, wanted: Any) -> frozenset[str]:
    scores = wanted.scores
    bias = problem.scores.bias
    if scores.dropout is not None and scores.dropout.rate is True:
        raise NotImplementedError("dropout_rate has no gradient: pass it through jax.lax.stop_gradient")
    if any(jax.tree.leaves(scores.function)):
        raise NotImplementedError(
            "an array that score closes over has no gradient: pass what is learned as bias, or else pass the array "
            "through jax.lax.stop_gradient"
        )
    flags = {"q": wanted.q or wanted.q_rope, "k": wanted.keys.k or wanted.keys.k_rope, "v": wanted.keys.v}
    flags["q_rope"] = problem.q_rope is not None and flags["q"]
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
    scores = replace(empty.scores, **summed)
    return replace(empty, q=gradients.get("q"), q_rope=gradients.get("q_rope"), keys=keys, scores=scores)


def _parted(gradients: Attention, problem: Attention) -> Attention:
    """The transpose of `Attention.joined`, for a rotary key."""
    keys = gradients.keys
    if problem.keys.k_rope is not None and isinstance(keys, ContiguousKeys) and keys.k is not None:
        k, shares = jnp.split(keys.k, [problem.keys.k.shape[-1]], axis=-1)
        k_rope = shares.sum(axis=1, keepdims=True, dtype=jnp.float32).astype(k.dtype)
        return replace(gradients, keys=replace(keys, k=k, k_rope=k_rope))
    return gradients
