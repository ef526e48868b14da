"""Linear attention, with states passed in and in a pool."""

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
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    assert_same_bits,
    packed,
    padded,
)
from tests.support.recurrences import Sequences


@pytest.mark.parametrize(("lay_out", "dtype"), [(padded, BF16), (packed, FP16)])
@pytest.mark.parametrize("initial", [SLOW_TO_INTERPRET(False), True])
def test_prompts_steps_and_empty_requests(backend, lay_out, dtype, initial):
    Sequences.random([200, 1, 0, 64, 2], dtype=dtype).check(lay_out, backend, initial=initial)


@pytest.mark.parametrize("lay_out", [SLOW_TO_INTERPRET(padded), packed])
def test_a_pool(backend, lay_out):
    sequences = Sequences.random([70, 1, 0, 5, 1, 9, 1, 0], heads=(2, 1))
    sequences.check_pool(lay_out, backend, slots=[3, 0, 7, 5, 6, -1, -1, 2], has_state=[1, 1, 1, 0, 0, 1, 1, 0])


@pytest.mark.slow("interpreter")
def test_float32(backend):
    Sequences.random([150, 1, 0], dtype=FP32, heads=(4, 2)).check(packed, backend, initial=True)


@pytest.mark.parametrize("decay", [1e-5, 0.001, 0.06])
def test_a_step_fades_by_the_nearest_float32(kernels, decay):
    """An error of one more bit would grow with every token that a slow head remembers."""
    x = np.zeros((1, 1, 1, 16), FP32)
    _, state = jattn.linear_attention(x, x, x, decay, initial_state=np.ones((1, 1, 16, 16), FP32), backend=kernels)
    np.testing.assert_allclose(oracle.wide(state), np.exp(-oracle.wide(FP32(decay))), rtol=0, atol=4e-8)


@pytest.mark.parametrize(
    ("heads", "dims"),
    [
        ((6, 2), (16, 16)),
        SLOW_TO_INTERPRET((1, 1), (128, 136)),
        ((2, 1), (20, 59)),
        *(
            FURTHER((4, 2), dims)
            for dims in [(256, 256), (192, 32), (24, 256), (128, 128), (72, 80), (3, 2), (200, 1), (1, 12)]
        ),
    ],
    ids=str,
)
def test_heads_and_dims(backend, heads, dims):
    Sequences.random([131, 1], heads=heads, dims=dims).check(packed, backend, initial=True, scale=0.3)


@pytest.mark.parametrize("lengths", [SLOW_TO_INTERPRET((2, 0)), (3, 1, 0, 0)], ids=str)
def test_lengths_are_not_inferred_from_their_mean(backend, lengths):
    Sequences.random(lengths, heads=(1, 1)).check_pool(packed, backend, slots=range(len(lengths)), rows=sum(lengths))


def test_a_batch_of_steps(backend):
    Sequences.random([1, 0, 1], heads=(4, 2)).check_pool(padded, backend, slots=[2, 1, -1])


def ones(tokens, dim, heads=1, dtype=BF16):
    return [np.ones((1, tokens, heads, dim), dtype)] * 3


def test_any_decay(backend):
    out, _ = jattn.linear_attention(*ones(256, 32, heads=5), [0, 0.84, 3, 100, np.inf], backend=backend)
    np.testing.assert_allclose(oracle.wide(out)[0, -1, :, 0], [1448.2, 9.954, 5.953, 5.657, 5.657], rtol=2**-7)


def test_a_state_too_large_for_float16(backend):
    q, k, v = (x * FP16(factor) for x, factor in zip(ones(200, 16, dtype=FP16), (2**-10, 32, 32), strict=True))
    out, state = jattn.linear_attention(q, k, v, 0, scale=1, backend=backend)
    assert (state == 200 * 1024).all()
    np.testing.assert_allclose(oracle.wide(out)[0, :, 0, 0], 16 * np.arange(1, 201), rtol=2**-10)


def test_a_fresh_one_token_prompt_ignores_its_slot(backend):
    pool = np.full((1, 1, 128, 128), np.nan, FP32)
    out, pool = jattn.segmented_linear_attention(*ones(1, 128), 0.5, pool, [0], has_state=[False], backend=backend)
    assert (pool == 1).all()
    np.testing.assert_allclose(oracle.wide(out), 11.31, rtol=2**-8)


def test_slot_minus_one_is_padding(backend):
    inputs = [np.ones((2, 1, 1, 16), BF16)] * 3
    out, pool = jattn.segmented_linear_attention(*inputs, 0, np.full((4, 1, 16, 16), 9, FP32), [1, -1], backend=backend)
    assert (pool == np.reshape([9, 10, 9, 9], (4, 1, 1, 1))).all()
    assert (out[0] == 40).all() and not out[1].any()


def test_a_step_at_dim_192(backend):
    np.testing.assert_allclose(
        oracle.wide(jattn.linear_attention(*ones(1, 192), 0.1, backend=backend)[0]), 13.86, rtol=2**-8
    )


def test_no_tokens_and_no_requests(backend):
    state = np.full((1, 1, 16, 16), 3, FP32)
    out, final = jattn.linear_attention(*ones(0, 16), 1, initial_state=state, backend=backend)
    assert out.shape == (1, 0, 1, 16)
    assert_same_bits(final, state)
    assert_same_bits(
        jattn.segmented_linear_attention(*(x[:0] for x in ones(4, 16)), 1, state, [], backend=backend)[1], state
    )


@pytest.mark.compiled
@pytest.mark.slow
def test_many_steps_beside_long_prompts(backend):
    lengths = np.ones(150, int)
    lengths[[0, 40, 41, 149]] = 1500, 3, 300, 65
    Sequences.random(lengths, heads=(2, 2), dims=(128, 128)).check_pool(packed, backend, slots=range(149, -1, -1))


@pytest.mark.compiled
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_donated_pool_keeps_its_memory(backend, tokens):
    pool = jnp.zeros((4, 1, 64, 64))
    address = pool.unsafe_buffer_pointer()
    step = functools.partial(jattn.segmented_linear_attention, *ones(tokens, 64), 0, slots=[2], backend=backend)
    _, pool = jax.jit(step, donate_argnums=0)(pool)
    assert pool.unsafe_buffer_pointer() == address
    assert pool[:, 0, 0, 0].tolist() == [0, 0, tokens, 0]


@pytest.mark.gpu
def test_a_pool_past_2_to_the_32_elements():
    slots, inputs = 2**18 + 4, [jnp.ones((71, 1, 128), BF16)] * 3
    step = functools.partial(jattn.segmented_linear_attention, *inputs, 0, cu_seqlens=[0, 70, 71], backend="mosaic")
    _, pool = jax.jit(step, donate_argnums=0)(jnp.zeros((slots, 1, 128, 128)), jnp.array([slots - 2, slots - 1]))
    assert (pool[-2] == 70).all() and (pool[-1] == 1).all() and not pool[:8].any()


@pytest.mark.parametrize("length", [COMPILED(1), COMPILED(2), FURTHER(200)])
def test_float16_with_a_product_beyond_its_range(backend, length):
    """scale * q.k is 131,072, and each token adds 128 to the output."""
    q, v = (np.full((1, length, 1, 64), x, FP16) for x in (128, 2**-10))
    out, _ = jattn.linear_attention(q, q, v, 0, backend=backend)
    np.testing.assert_allclose(np.float32(out[0, :, 0, 0]), 128 * np.arange(1, length + 1), rtol=2**-10)


@pytest.mark.compiled
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_fresh_request_with_no_tokens_clears_its_slot(backend, rows):
    x, pool = np.ones((2, rows, 1, 16), BF16), np.ones((3, 1, 16, 16), np.float32)
    options = {"q_lens": [0, 0], "has_state": [False, True], "backend": backend}
    _, after = jattn.segmented_linear_attention(x, x, x, 0, pool, [0, 1], **options)
    assert after.sum(axis=(1, 2, 3)).tolist() == [0, 256, 256]
