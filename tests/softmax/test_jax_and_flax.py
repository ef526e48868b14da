"""The functions with JAX's and Flax's signatures agree with theirs."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP32, FURTHER, SLOW, normal

pytestmark = pytest.mark.compiled

RNG = np.random.default_rng(0)


def with_gradients(function, *inputs):
    def both(*inputs):
        results, back = jax.vjp(function, *inputs)
        return jax.tree.leaves((results, back(jax.tree.map(jnp.cos, results))))

    return jax.jit(both)(*inputs)


def compare(ours, theirs, *inputs):
    """Their function in float32 is the reference, and in the inputs' type the naive computation."""
    with jax.default_matmul_precision("highest"):
        exact = with_gradients(theirs, *jax.tree.map(lambda x: x.astype(FP32), inputs))
    for got, want, naive in zip(with_gradients(ours, *inputs), exact, with_gradients(theirs, *inputs), strict=True):
        assert (got.shape, got.dtype) == (naive.shape, naive.dtype)
        oracle.check_gradient(got, oracle.wide(want), oracle.wide(naive), "")


def test_the_signature_is_that_of_jax():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(module.dot_product_attention).parameters.values()]
        for module in (jattn, jax.nn)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((2,), {"is_causal": True, "query_seq_lengths": np.int32([9, 4]), "key_value_seq_lengths": np.int32([6, 20])}),
        SLOW((), {"local_window_size": 3, "scale": 0.4, "return_residual": True}),
        FURTHER(
            (2,), {"local_window_size": (4, 1), "mask": (RNG.random((4, 9, 20)) < 0.7) | np.eye(9, 20, dtype=bool)}
        ),
        FURTHER((2,), {"key_value_seq_lengths": np.int32([6, 20]), "is_causal": True, "return_residual": True}),
    ],
)
def test_against_jax(backend, batch, options):
    inputs = normal(RNG, *batch, 9, 4, 32), *normal(RNG, 2, *batch, 20, 2, 32), normal(RNG, 9, 20)
    ours = functools.partial(jattn.dot_product_attention, **options, implementation=backend)
    compare(ours, functools.partial(jax.nn.dot_product_attention, **options), *inputs)


def test_a_row_without_keys_is_zero_and_cudnn_means_the_fastest():
    x = np.ones((2, 1, 8), BF16)
    out = jattn.dot_product_attention(x, x, x, mask=[[True], [False]], implementation="cudnn")
    assert out[:, 0, 0].tolist() == [1, 0]


def test_in_linen(backend):
    x, live = normal(RNG, 2, 3, 10, 16), np.arange(10) < np.array([10, 4, 7])[:, None]
    mask = linen.make_attention_mask(np.ones((3, 10)), live)  # float, and broadcast along the first batch axis
    layer = functools.partial(linen.MultiHeadAttention, 2, qkv_features=64, use_bias=False)
    ours, theirs = layer(attention_fn=functools.partial(jattn.flax_attention, backend=backend)), layer()
    weights = jax.tree.map(lambda x: x.astype(BF16), jax.jit(theirs.init)(jax.random.key(0), x))
    compare(*(functools.partial(module.apply, mask=mask) for module in (ours, theirs)), weights, x)


def test_in_nnx(backend):
    def applied(**options):
        layer = nnx.MultiHeadAttention(
            4, 16, 128, num_kv_heads=2, use_bias=False, decode=False, rngs=nnx.Rngs(0), **options
        )
        graph, weights = nnx.split(layer)
        return lambda weights, x, memory: nnx.merge(graph, weights)(x, memory, is_causal=True), weights

    (ours, weights), (theirs, _) = (
        applied(attention_fn=functools.partial(jattn.flax_attention, backend=backend)),
        applied(),
    )
    compare(
        ours, theirs, jax.tree.map(lambda x: x.astype(BF16), weights), normal(RNG, 2, 6, 16), normal(RNG, 2, 11, 16)
    )


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_as_flax_asks_for_it(backend, broadcast):
    q, v = np.zeros((2, 3, 64, 2, 8), FP32), np.broadcast_to(np.eye(64, dtype=FP32)[:, None], (2, 3, 64, 2, 64))
    call = functools.partial(
        jattn.flax_attention, q, q, v, None, None, broadcast, jax.random.key(0), 0.5, dtype=BF16, backend=backend
    )
    weights = np.asarray(call(), FP32).swapaxes(2, 3).reshape(12, -1) * 64
    assert set(weights.flat) == {0, 2} and abs(weights.mean() - 1) < 0.05
    assert len(np.unique(weights, axis=0)) == (1 if broadcast else 12)
    assert (call(deterministic=True) == 1 / 64).all()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jattn.dot_product_attention, {"implementation": "triton"}, "implementation must be one of"),
        (jattn.dot_product_attention, {"query_seq_lengths": [1, 2]}, r"query_seq_lengths must have shape \[1\]"),
        (jattn.dot_product_attention, {"local_window_size": (-1, 0)}, "local_window_size must be >= 0"),
        (jattn.flax_attention, {"dropout_rate": 0.1}, "dropout_rng must be given"),
        (jattn.flax_attention, {"mask": np.ones((3, 1, 2, 2))}, r"mask must broadcast to \[1, heads, queries, keys\]"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(*np.ones((3, 1, 2, 1, 8), BF16), **options)


def test_linen_cannot_ask_for_what_would_be_ignored():
    layer = functools.partial(linen.MultiHeadAttention, 1, attention_fn=jattn.flax_attention)
    einsums = dict.fromkeys(["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], lambda: jnp.einsum)
    for module, options in ((layer(), {"sow_weights": True}), (layer(**einsums), {})):
        with pytest.raises(ValueError, match="Flax's own attention_fn"):
            jax.eval_shape(functools.partial(module.init, **options), jax.random.key(0), np.ones((2, 8), FP32))
