"""fp8 inputs with their descales, and outputs in int8 and fp8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    COMPILED,
    FP8,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    filled,
    normal,
    packed,
    padded,
    unpack,
)
from tests.support.caches import check_output, in_fp8, smoothing


@pytest.mark.parametrize(
    ("form", "dtype", "dim"),
    [SLOW_TO_INTERPRET("paged-packed", jnp.int8, 64), FURTHER("dense", FP8, 59), FURTHER("paged", FP8, 128)],
)
def test_attention_quantises_its_output(backend, form, dtype, dim):
    call, inputs, *_ = Batch.random([40, 1, 0], [40, 600, 3], heads=(4, 2), dims=(64, dim)).lay_out(form)
    call, options = functools.partial(call, **inputs, causal=True, return_lse=True, backend=backend), smoothing(4, dim)
    (out, lse), (wide, same_lse) = call(out_dtype=dtype, **options), call(out_dtype=FP32)
    assert out.dtype == dtype
    check_output(out, wide, **options)
    np.testing.assert_allclose(lse, same_lse, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "dim"), [(jnp.int8, 24), FURTHER(FP8, 7)])
def test_the_merge_quantises_its_output(backend, dtype, dim):
    rng, options = np.random.default_rng(0), smoothing(3, dim)
    parts = normal(rng, 2, 2, 9, 3, dim), normal(rng, 2, 2, 9, 3, dtype=FP32)
    out, _ = jattn.merge_states(*parts, out_dtype=dtype, **options | {"out_scale": jnp.float32(0.004)}, backend=backend)
    check_output(out, oracle.merge(*parts)[0], **options)


@pytest.mark.compiled
def test_an_int8_output_is_symmetric_and_an_fp8_one_keeps_fractions(backend):
    outs, lses = filled([-1000, 1000, 2.5, 0.375])[None], np.zeros((1, 4, 1))
    for dtype, want in ((jnp.int8, [-127, 127, 2, 0]), (FP8, [-448, 448, 2.5, 0.375])):
        out, _ = jattn.merge_states(outs, lses, out_dtype=dtype, out_scale=1, backend=backend)
        assert out[:, 0, 0].tolist() == want


@pytest.mark.parametrize(
    ("form", "dims", "q_heads", "options"),
    [
        ("packed", (128, 128), 4, {"causal": True}),
        FURTHER("dense", (72, 40), 2, {"softcap": 3.0, "window": (50, 9)}),
        FURTHER("dense", (64, 64), 2, {"sinks": [1.0, 2, 3, 4]}),
        FURTHER("packed", (192, 128), 4, {"causal": True, "alibi_slopes": [0.1] * 4}),
        FURTHER("packed", (256, 256), 4, {}),
        FURTHER("dense", (59, 7), 4, {}),
    ],
    ids=str,
)
def test_fp8_inputs(backend, form, dims, q_heads, options):
    """The tolerance is that of bfloat16."""
    stored, descales, values = in_fp8(Batch.random([70, 0, 3], [150, 5, 2], heads=(4, 2), dims=dims), q_heads)
    call, inputs, places, _ = stored.lay_out(form)
    out, lse = call(**inputs, **descales, **options, return_lse=True, backend=backend)
    assert out.dtype == BF16
    for b, got in enumerate(zip(unpack(out, places, 0), unpack(lse, places, -np.inf), strict=True)):
        exact, naive = (values.expected(b, dtype, **options) for dtype in (None, BF16))
        oracle.check(got[0], exact[0], naive[0])
        oracle.check_lse(got[1], exact[1], naive[1])


@pytest.mark.compiled
def test_a_descale_of_zero_gives_equal_weights(backend):
    q, v = filled([3, 5], dtype=FP8)[None], filled([1, 3], dtype=FP8)[None]
    out = jattn.attention(q, q, v, causal=True, k_descale=0, v_descale=2, backend=backend)
    assert out[0, :, 0, 0].tolist() == [2, 4]


@pytest.mark.parametrize(("form", "rounds"), [SLOW_TO_INTERPRET("packed", False), COMPILED("dense", True)])
def test_fp8_gradients(backend, form, rounds):
    """Wide inputs get the gradients of the values. With fp8 ones, only the descales have gradients."""
    stored, descales, values = in_fp8(Batch.random([70, 3], [90, 20], heads=(4, 2)), 4)
    given = Batch(*([x.astype(BF16) for x in xs] for xs in vars(values).values())) if rounds else stored
    call, inputs, places, key_places = given.lay_out(form)
    call = functools.partial(call, causal=True, backend=backend)
    d_outs = [64 * normal(np.random.default_rng(b), len(q), 4, 64) for b, q in enumerate(given.q)]
    wanted = inputs if rounds else {}
    out, back = jax.vjp(lambda *xs: call(**inputs | xs[0], **xs[1], round_to_fp8=rounds), wanted, descales)
    assert_same_bits(out, call(**stored.lay_out(form).inputs, **descales))
    got, d_descales = back((packed if form == "packed" else padded)(d_outs)[0].astype(BF16))
    sums, sizes = ({name: np.zeros((2, n)) for name, n in zip("qkv", (4, 2, 2), strict=True)} for _ in range(2))
    for b, d_out in enumerate(d_outs):
        operands = values.q[b], values.k[b], values.v[b], d_out, np.zeros((1, 1))
        exact, naive = (oracle.attention_gradients(*operands, causal=True, dtype=x) for x in (None, BF16))
        for name in "qkv":
            shares = exact[name] * oracle.wide(getattr(stored, name)[b])
            sums[name][b], sizes[name][b] = shares.sum(axis=(0, 2)), np.sqrt((shares**2).sum(axis=(0, 2)))
            if rounds:
                gradient = unpack(got[name], places if name == "q" else key_places, 0)[b]
                oracle.check_gradient(gradient, exact[name], naive[name], name)
    for name in "qkv":
        want, size = (x[name].sum(axis=0) if name == "v" else x[name] for x in (sums, sizes))
        assert (abs(d_descales[f"{name}_descale"] - want * (not rounds)) <= 2**-4 * size * (not rounds)).all()


@pytest.mark.parametrize("name", "qkv")
def test_an_input_that_is_already_fp8_has_no_gradient(name):
    inputs = dict.fromkeys("qkv", filled([1, 2], dtype=FP8)[None])
    with pytest.raises(NotImplementedError, match="round_to_fp8"):
        jax.eval_shape(jax.grad(lambda x: jattn.attention(**inputs | {name: x}).astype(FP32).sum()), inputs[name])
