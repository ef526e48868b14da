"""Each limit in docs/api.md, at its last value and just past it.

The tests marked `trust` take up to 52 GB each, so they have to run one at a time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jattn
from pallas_kernels.device.launch import block_index, launch
from tests.support.batches import BF16, Batch, filled, packed, padded, random_trees
from tests.support.caches import Quantised
from tests.support.gradients import check_gradients
from tests.support.latents import Latents
from tests.support.recurrences import Sequences

MOST = 2**29


def zeros(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.compiled
@pytest.mark.slow
def test_the_widest_heads(backend):
    check_gradients(Batch.random([70, 1], [70, 200], dims=(256, 256)), "packed", backend, causal=True)
    Sequences.random([70, 1], dims=(256, 256)).check(packed, backend)
    Latents.random((1, 9), (200, 70), dims=(512, 128)).check(packed, backend)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dim"), [("int8", 16), ("int8", 256), ("int4", 32), ("int4", 256)])
def test_the_narrowest_and_widest_quantised_heads(backend, kind, dim):
    Quantised.random(kind, "head token", [1, 20], [300, 70], dims=(dim, dim)).check(packed, backend)


@pytest.mark.parametrize(
    ("kind", "dim", "message"),
    [
        (BF16, 520, "up to 512"),
        (BF16, 12, "multiples of 8"),
        ("int8", 24, "multiples of 16"),
        ("int4", 48, "multiples of 32"),
    ],
)
def test_other_heads_are_refused_by_the_kernels(kind, dim, message):
    cache = jattn.PagedKVCache.empty(1, 16, 1, dim, kind)
    with pytest.raises(ValueError, match=message):
        jattn.paged_attention(np.zeros((1, 1, 1, dim), BF16), cache, [[0]], [1], backend="mosaic")


@pytest.mark.parametrize(
    ("latent", "rope", "name"), [(576, 64, "latent"), (96, 64, "latent"), (64, 192, "rope"), (64, 32, "rope")]
)
def test_other_latent_widths_are_refused_by_the_kernels(latent, rope, name):
    cache = jattn.LatentCache.empty(1, 16, BF16, latent_dim=latent, rope_dim=rope)
    q_latent, q_rope = (np.zeros((1, 1, 1, dim), BF16) for dim in (latent, rope))
    with pytest.raises(ValueError, match=f"whose {name}_dim is a multiple of 64"):
        jattn.mla_attention(q_latent, q_rope, cache, [[0]], [1], scale=1.0, backend="mosaic")


@pytest.mark.compiled
def test_128_nodes_and_steps(backend):
    batch = Batch.random([128], [200], dims=(16, 16))
    batch.check("paged", backend, causal=True, tree_mask=random_trees([128], shuffled=True))
    cache = jattn.PagedKVCache(*[filled(np.arange(128))[None]] * 2)
    moved = jattn.commit_kv(cache, [[0]], [128], 128, [list(range(127, -1, -1))], backend=backend)
    np.testing.assert_array_equal(moved.v, cache.v[:, ::-1])

    with pytest.raises(ValueError, match="1 to 128 nodes"):
        jattn.paged_attention(padded(batch.q)[0], cache, [[0]], [128], tree_mask=np.eye(129)[None], backend=backend)
    with pytest.raises(ValueError, match="128 steps"):
        jattn.commit_kv(cache, [[0]], [128], 128, [[0] * 129], backend=backend)


@pytest.mark.compiled
@pytest.mark.parametrize("sign", [1, -1])
def test_q_offset_is_clamped(backend, sign):
    """The window reaches just into four keys, whose values are their numbers, and all have the same weight."""
    q, k, v = (x[None] for x in (filled([0]), filled([0] * 4), filled(range(4))))
    window, means = ((MOST - 2, None), [2, 2.5, 2.5]) if sign > 0 else ((None, MOST + 1), [1, 0.5, 0.5])
    for offset, mean in zip((MOST - 1, MOST, MOST + 1), means, strict=True):
        assert (jattn.attention(q, k, v, window=window, q_offset=sign * offset, backend=backend) == mean).all()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (jattn.attention, [zeros(2, MOST // 2 + 1, 1, 8), *[zeros(2, 4, 1, 8)] * 2], r"q may have 2\*\*29 tokens"),
        (jattn.attention, [zeros(1, 4, 1, 8), *[zeros(1, MOST + 1, 1, 8)] * 2], r"k may have 2\*\*29 tokens"),
        (jattn.attention, [zeros(1, MOST, 4, 8), *[zeros(1, 4, 1, 8)] * 2], r"2\*\*31 - 1 tokens times heads"),
        (jattn.linear_attention, [*[zeros(1, MOST + 1, 1, 8)] * 3, zeros(1)], r"q may have 2\*\*29 tokens"),
        (jattn.merge_states, [zeros(2, 2**31 - 2**10 + 1, 1), zeros(2, 2**31 - 2**10 + 1)], "a part of outs may have"),
        (
            jattn.paged_attention,
            [
                zeros(1, 1, 1, 8),
                jattn.PagedKVCache(*[zeros(2, 1, 1, 8)] * 2),
                zeros(1, MOST + 1, dtype="int32"),
                zeros(1, dtype="int32"),
            ],
            r"page_table may hold 2\*\*29 tokens",
        ),
    ],
)
def test_one_more_is_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(function, *arguments)


def last_block(blocks):
    def body(_inputs, number, _scratch):
        @pl.when(block_index() == blocks - 1)
        def _():
            number[0] = block_index()

    return launch("last_block", body, (), zeros(1, dtype="int32"), blocks=blocks)


def test_one_more_block_is_refused():
    with pytest.raises(ValueError, match="thread blocks"):
        last_block(2**31)


@pytest.mark.trust
def test_the_most_blocks():
    assert last_block(2**31 - 1)[0] == 2**31 - 2


def marked(*shape, axis):
    """Ones, but for a last entry along the axis that is 3."""
    return jnp.where(jax.lax.broadcasted_iota(int, shape, axis) == shape[axis] - 1, 3, 1).astype(BF16)


def follows(out, axis, others, last):
    """Reads the output once, and makes no copy."""
    is_last = jax.lax.broadcasted_iota(int, out.shape, axis) == out.shape[axis] - 1
    return (out == jnp.where(is_last, last, others).astype(out.dtype)).all()


@pytest.mark.trust
def test_the_most_tokens():
    x = jax.jit(lambda: marked(1, MOST, 1, 8, axis=1))()
    assert jax.jit(lambda x: follows(jattn.attention(x, x, x, window=(0, 0), backend="mosaic"), 1, 1, 3))(x)
    # A decay this fast leaves each token its own q.k times v.
    scan = functools.partial(jattn.linear_attention, decay=200.0, scale=1.0, backend="mosaic")
    assert jax.jit(lambda x: follows(scan(x, x, x)[0], 1, 8, 216))(x)


@pytest.mark.trust
def test_the_most_tokens_times_heads():
    """Only the last query has a logit that picks the second key."""
    k, v = (filled(x, 8)[None] for x in ([0, 1], [5, 7]))
    q = jax.jit(lambda: 40 * (marked(1, MOST - 1, 4, 8, axis=1) - 2))()
    attend = functools.partial(jattn.attention, out_dtype=jnp.int8, out_scale=1.0, backend="mosaic")
    assert jax.jit(lambda q: follows(attend(q, k, v), 1, 5, 7))(q)


@pytest.mark.trust
def test_the_most_rows_of_a_merge():
    outs = jax.jit(lambda: marked(2, 2**31 - 2**10, 1, axis=1))()
    assert jax.jit(lambda x: follows(jattn.merge_states(x, x[..., 0], backend="mosaic")[0], 0, 1, 3))(outs)


@pytest.mark.trust
@pytest.mark.parametrize("tokens", [1, 20])
def test_the_longest_row_of_a_page_table(tokens):
    """All its entries but the last are one page. Only the newest key has a weight that counts."""
    size, new = 2**12, filled([3], 8)[None]
    table = np.zeros((1, MOST // size), np.int32)
    table[0, -1] = 1
    cache = jattn.append_kv(jattn.PagedKVCache.empty(2, size, 1, 8, BF16), new, new, table, [MOST], backend="mosaic")
    q = np.full((1, tokens, 1, 8), 2, BF16)
    out, lse = jattn.paged_attention(q, cache, table, [MOST], scale=1.0, return_lse=True, backend="mosaic")
    assert follows(out, 1, 0, 3)
    np.testing.assert_allclose(lse[0, :, 0], [*np.log(np.arange(MOST - tokens + 1, MOST)), 48], rtol=1e-5)
