"""Takes the gradients of softmax attention on a `Batch`, and compares them with the oracle's."""

import jax
import numpy as np

from tests.support import oracle
from tests.support.batches import FP32, normal, packed, padded, unpack


def pull_back(function, inputs, wanted, cotangents):
    """Returns the results of function(**inputs), and the gradients of the inputs that are named in `wanted`."""
    results, back = jax.vjp(lambda chosen: function(**inputs | chosen), {name: inputs[name] for name in wanted})
    return results, jax.tree.map(np.asarray, back(cotangents)[0])


def cotangents_for(batch):
    rng, (heads, _), dim = np.random.default_rng(1), batch.q[0].shape[1:], batch.v[0].shape[-1]
    return [normal(rng, len(q), heads, dim, dtype=q.dtype) for q in batch.q], [
        normal(rng, len(q), heads, dtype=FP32) for q in batch.q
    ]


def gradients(batch, form, backend, wanted="qkv", *, rows=None, pages=None, causal=False, **options):
    """Returns the outputs, the LSEs and the gradients. Those of q, k and v are lists, and zero in the padding."""
    call, inputs, places, key_places = batch.lay_out(form, rows, pages)
    inputs |= options | {
        name: np.asarray(options[name], getattr(options[name], "dtype", FP32)) for name in wanted if name in options
    }
    d_out, d_lse = ((packed if form.endswith("packed") else padded)(x, rows)[0] for x in cotangents_for(batch))
    inputs |= {"causal": causal, "backend": backend, "return_lse": True}
    (out, lse), got = pull_back(call, inputs, wanted, (d_out.astype(options.get("out_dtype", d_out.dtype)), d_lse))
    got |= {name: unpack(got[name], places if name == "q" else key_places, 0) for name in set("qkv") & set(got)}
    return unpack(out, places, 0), unpack(lse, places, -np.inf), got


def expected(name, shape, by_sequence):
    """Sums the oracle's gradients of an option into its shape."""
    if name == "bias":
        sizes = np.max([x.shape for x in by_sequence], axis=0)
        by_sequence = [np.pad(x, [(0, missing) for missing in sizes - x.shape]) for x in by_sequence]
    stacked = np.stack(by_sequence)
    sizes = (1,) * (stacked.ndim - len(shape)) + shape
    return stacked.sum(axis=tuple(axis for axis, size in enumerate(sizes) if size == 1)).reshape(shape)


def check_gradients(batch, form, backend, wanted="qkv", *, means=None, **options):
    """`means` has the oracle's options in place of those that it does not take, such as a dense mask for a rule."""
    outs, lses, got = gradients(batch, form, backend, wanted, **options)
    options |= means or {}
    batch.compare(outs, lses, **options)
    sequences = list(zip(batch.q, batch.k, batch.v, *cotangents_for(batch), strict=True))
    exact, naive = (
        [
            oracle.attention_gradients(*one, dtype=dtype, **batch.own_options(b, **options))
            for b, one in enumerate(sequences)
        ]
        for dtype in (None, batch.q[0].dtype)
    )
    for name, gradient in got.items():
        references = [[one[name] for one in results] for results in (exact, naive)]
        if isinstance(gradient, list):
            oracle.check_gradient(*map(np.concatenate, (gradient, *references)), name)
        else:
            oracle.check_gradient(gradient, *(expected(name, gradient.shape, x) for x in references), name)
    return got
