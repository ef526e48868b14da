"""Score functions with their gradients, and the largest logit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle, rules
from tests.support.batches import BF16, COMPILED, FP8, FURTHER, Batch, lengths_of, normal, offsets_of
from tests.support.gradients import check_gradients

NAMES = list(rules.scores(np, 1, 1))


def score_and_meaning(name, batch, form="dense"):
    """Returns the function for JAX, and for each sequence the oracle's function of all its logits."""
    heads = batch.q[0].shape[1]
    on_host = rules.scores(np, heads, 1200)[name]

    def of_sequence(b, logits):
        h, i, j = rules.indices(logits.shape)
        if form == "packed":
            return on_host(logits, b, h, i + offsets_of(batch.q)[b], j + offsets_of(batch.k)[b])
        return on_host(logits, b, h, i if form == "dense" else i + len(batch.k[b]) - len(batch.q[b]), j)

    means = {"score": [functools.partial(of_sequence, b) for b in range(len(batch.q))]}
    return {"score": rules.scores(jnp, heads, 1200)[name], "means": means}


@pytest.mark.parametrize(
    "name", [COMPILED(name) if name in ("table", "NaN ahead") else FURTHER(name) for name in NAMES]
)
def test_a_score_in_both_passes(backend, name):
    batch = Batch.random([333, 70], [333, 70], heads=(4, 2), dims=(128, 128))
    check_gradients(batch, "dense", backend, causal=True, **score_and_meaning(name, batch))


@pytest.mark.slow("interpreter")
def test_a_short_call(backend):
    batch = Batch.random([70], [90], dims=(32, 32))
    check_gradients(batch, "dense", backend, **score_and_meaning("waves", batch))


@pytest.mark.parametrize(
    ("form", "name", "dim", "deterministic"),
    [
        FURTHER("dense", "waves", 64, False),
        FURTHER("dense", "temperature", 256, True),
        COMPILED("packed", "forgetting", 64, True),
        FURTHER("paged-packed", "table", 128, False),
        FURTHER("paged", "forgetting", 64, False),
    ],
)
def test_every_form_and_head_dim(backend, form, name, dim, deterministic):
    batch = Batch.random([200, 1, 70], [300, 600, 70], heads=(4, 2), dims=(dim, dim))
    check_gradients(batch, form, backend, deterministic=deterministic, **score_and_meaning(name, batch, form))


@pytest.mark.compiled
def test_it_follows_the_scale_the_cap_the_bias_and_alibi_in_their_gradients_too(backend):
    batch, rng = Batch.random([140, 70], [300, 70], heads=(4, 2)), np.random.default_rng(0)
    options = {"scale": 0.2, "softcap": 4.0, "bias": normal(rng, 4, 140, 300), "alibi_slopes": rng.random(4) / 99}
    options |= {"sinks": rng.random(4)}
    functions = score_and_meaning("waves", batch)
    functions["means"]["mask"] = rules.dense(rule := lambda b, h, i, j: j < i + 100, (2, 4, 140, 300))
    check_gradients(batch, "dense", backend, ["q", "k", "v", *options], mask=rule, **functions, **options)


@pytest.mark.compiled
def test_a_score_that_adds_a_table_gives_what_the_bias_does(backend):
    batch = Batch.random([150], [150], heads=(4, 2))
    bias = rules.scores(np, 4, 150)["table"](0.0, *rules.indices((1, 4, 150, 150)))
    results = batch.run("dense", backend, score=rules.scores(jnp, 4, 150)["table"])
    batch.compare(*results, bias=bias)


def test_its_own_derivative_counts():
    q, k, v = (x[0][None].astype(np.float32) for x in vars(Batch.random([9], [9])).values())

    def gradient(score):
        return jax.grad(lambda q: jattn.attention(q, k, v, score=score, backend="xla")[0, 0].sum())(q)

    assert not gradient(lambda s, *_: jax.lax.stop_gradient(s)).any()
    straight_through = gradient(lambda s, *_: s + jax.lax.stop_gradient(0 * s))
    np.testing.assert_allclose(straight_through, gradient(None), atol=1e-6)


def test_an_array_that_it_closes_over_has_no_gradient():
    x = jnp.ones((1, 4, 2, 8))

    def loss(table, change):
        return jattn.attention(x * table[0], x, x, score=lambda s, b, h, i, j: s + change(table)[i - j]).sum()

    with pytest.raises(NotImplementedError, match="pass what is learned as bias"):
        jax.grad(loss)(jnp.ones(8), lambda table: table)
    assert np.isfinite(jax.grad(loss)(jnp.ones(8), jax.lax.stop_gradient)).all()


@pytest.mark.parametrize(
    ("form", "q_lens", "options"),
    [
        pytest.param("dense", [70, 0, 9], {"causal": True}, marks=pytest.mark.slow("interpreter")),
        COMPILED("packed", [200, 0, 9], {"softcap": 2.0, "sinks": [50.0] * 4, "window": (20, 0)}),
        FURTHER("paged", [1, 1, 1], {"scale": -0.3, "causal": True}),
        FURTHER("dense", [100, 100, 9], {"mask": np.arange(4)[:, None, None] > 0}),
    ],
)
def test_the_largest_logit_of_each_head(backend, form, q_lens, options):
    batch = Batch.random(q_lens, [2100 if "mask" in options else 200, 100, 9], heads=(4, 2))
    call, inputs, _, _ = batch.lay_out(form)
    out, lse, got = call(**inputs, return_lse=True, return_max_logit=True, backend=backend, **options)
    sequences = enumerate(zip(batch.q, batch.k, batch.v, strict=True))
    want = np.max([oracle.max_logit(*one, **batch.own_options(b, **options)) for b, one in sequences], axis=0)
    assert got.dtype == np.float32 and lse.shape == out.shape[:-1]
    np.testing.assert_allclose(got, want, rtol=1e-3 if "softcap" in options else 1e-5)


@pytest.mark.parametrize("dtype", [COMPILED(BF16), FURTHER(FP8)])
def test_the_largest_logit_comes_out_of_a_training_step(backend, dtype):
    batch = Batch.random([300], [300], heads=(4, 2), dtype=dtype)
    q, k, v = (x[0][None].astype(BF16) for x in vars(batch).values())
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), 1.0) | {"round_to_fp8": True}
    options = {"q_lens": lengths_of(batch.q), "backend": backend, "deterministic": True} | (
        descales if dtype == FP8 else {}
    )

    def loss(q):
        out, largest = jattn.attention(q, k, v, return_max_logit=True, **options)
        return out.astype(jnp.float32).sum() + largest.sum(), largest

    gradient, largest = jax.grad(loss, has_aux=True)(q)
    np.testing.assert_allclose(largest, oracle.max_logit(q[0], k[0], v[0]), rtol=1e-3 if dtype == FP8 else 1e-5)
    plain = jax.grad(lambda q: jattn.attention(q, k, v, **options).astype(jnp.float32).sum())(q)
    np.testing.assert_allclose(oracle.wide(gradient), oracle.wide(plain), atol=2**-6)
