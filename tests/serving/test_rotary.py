"""Rotary embedding, alone and fused with the append."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import caches, oracle
from tests.support.batches import (
    BF16,
    FP16,
    FP32,
    FURTHER,
    Batch,
    assert_same_bits,
    lengths_of,
    normal,
    offsets_of,
    on_device,
    packed,
    padded,
    random_trees,
    unpack,
)


def check(got, exact):
    """One rounding."""
    np.testing.assert_allclose(
        oracle.wide(got), exact, rtol=jnp.finfo(got.dtype).eps * 0.501, atol=1e-6, equal_nan=False
    )


@pytest.mark.parametrize(
    ("dim", "rotary_dim", "interleaved", "dtype"),
    [
        (64, 64, False, BF16),
        (80, 32, True, FP16),
        FURTHER(59, 10, True, FP32),
        FURTHER(24, 20, False, BF16),
        FURTHER(24, 20, True, BF16),
        FURTHER(6, 6, True, BF16),
        FURTHER(576, 512, False, FP32),
        FURTHER(576, 512, True, BF16),
    ],
)
def test_rotation_and_its_gradient(backend, dim, rotary_dim, interleaved, dtype):
    batch, tables = (
        Batch.random([9, 0, 20], [9, 0, 20], heads=(3, 3), dims=(dim, dim), dtype=dtype),
        jattn.rotary_tables(50, rotary_dim),
    )
    (x, places), starts = packed(batch.q), [41, 0, 7]
    options = {"cu_seqlens": offsets_of(batch.q), "q_offset": starts, "interleaved": interleaved, "backend": backend}
    out, back = jax.vjp(lambda x: jattn.apply_rotary(x, *tables, **options), x)
    for result, sequences, sign in ((out, batch.q, 1), (back(packed(batch.k)[0])[0], batch.k, -1)):
        for got, sequence, start in zip(unpack(result, places, 0), sequences, starts, strict=True):
            check(got, oracle.rotary(sequence, tables[0], sign * tables[1], start + np.arange(len(got)), interleaved))


@pytest.mark.compiled
def test_the_ways_to_give_positions(backend):
    x, tables, positions = (
        normal(np.random.default_rng(0), 2, 4, 2, 16),
        jattn.rotary_tables(9, 8),
        np.array([[8, 0, 3, 3], [1, 2, 5, 4]]),
    )
    for shape, options, want in (
        (x.shape, {}, [range(4)] * 2),
        (x.shape, {"positions": positions[0]}, [positions[0]] * 2),
        (x.shape, {"positions": positions}, positions),
        ((8, 2, 16), {"positions": positions.ravel()}, positions),
    ):
        got = jattn.apply_rotary(x.reshape(shape), *tables, **options, backend=backend)
        check(got.reshape(8, 2, 16), oracle.rotary(x.reshape(8, 2, 16), *tables, np.ravel(want)))
    got = jattn.apply_rotary(x, *tables, positions=on_device([-1, 9, 2**40, 0]), backend=backend)
    assert not got[:, 0].any() and jnp.isnan(got[:, 1:3]).all() and (got[:, 3] == x[:, 3]).all()


@pytest.mark.compiled
def test_a_rotation_is_rounded_once(backend):
    tables = (np.full((1, 1), f(0.786), FP32) for f in (np.cos, np.sin))
    out = jattn.apply_rotary(np.full((1, 1, 1, 2), 100, BF16), *tables, backend=backend)
    assert float(out[0, 0, 0, 0]) == pytest.approx(-0.0851, abs=3e-4)


def test_the_tables_hold_at_long_lengths():
    cos, sin = jattn.rotary_tables(2**20, 4, base=1e4 / 9, magnitude=2)
    np.testing.assert_allclose([cos[-1, 1], sin[-1, 1]], 2 * np.array([np.cos(31457.25), np.sin(31457.25)]), atol=2e-7)
    assert jattn.rotary_tables(3, 2, frequencies=[np.pi / 2])[1][:, 0].tolist() == pytest.approx([0, 1, 0])


def test_the_tables_have_gradients():
    rng, positions = np.random.default_rng(0), np.array([3, 0, 3, -1, 1, 3])
    x, d_out, cos, sin = (normal(rng, *shape, dtype=FP32) for shape in [(6, 2, 5)] * 2 + [(5, 2)] * 2)
    x[3] = np.nan
    got = jax.grad(lambda *t: (jattn.apply_rotary(x, *t, positions=positions, backend="xla") * d_out).sum(), (0, 1))(
        cos, sin
    )
    live, zero, units = positions >= 0, np.zeros((5, 2)), np.eye(10).reshape(10, 5, 2)

    def loss(*tables):
        return (oracle.rotary(x[live], *tables, positions[live]) * d_out[live])[..., :4].sum()

    np.testing.assert_allclose(
        np.reshape(got, (2, 10)), [[loss(u, zero) for u in units], [loss(zero, u) for u in units]], atol=1e-5
    )


@pytest.mark.parametrize(
    ("kind", "lay_out", "rotary_dim", "interleaved", "placed_by"),
    [
        ("int4", packed, 32, True, "lengths"),
        ("bfloat16", padded, 64, False, "tree"),
        FURTHER("float8_e4m3fn", padded, 20, False, "positions"),
        FURTHER("int8", packed, 10, True, "tree"),
    ],
)
def test_the_fused_append(backend, kind, lay_out, rotary_dim, interleaved, placed_by):
    counts, lengths, table = [2, 0, 9], np.array([6, 3, 20]), np.arange(15).reshape(3, 5)[:, ::-1]
    batch, tables, trees = (
        Batch.random(counts, counts, heads=(6, 2)),
        jattn.rotary_tables(40, rotary_dim),
        random_trees(counts),
    )
    depths = [trees[b, :n, :n].sum(axis=1) - 1 if placed_by == "tree" else np.arange(n) for b, n in enumerate(counts)]
    positions = [
        depth + (11 if placed_by == "positions" else end - len(depth))
        for depth, end in zip(depths, lengths, strict=True)
    ]
    options = {"tree": {"tree_mask": trees}, "positions": {"positions": np.arange(9) + 11}, "lengths": {}}[placed_by]
    tokens = {"q_lens": counts} if lay_out is padded else {"cu_seqlens": offsets_of(batch.q)}
    scales = {} if kind == "bfloat16" else {"k_scale": "per_token", "v_scale": [0.5, 0.25]}
    empty, (q, places), k, v = (
        jattn.PagedKVCache.empty(15, 4, 2, 64, kind, **scales),
        lay_out(batch.q),
        lay_out(batch.k)[0],
        lay_out(batch.v)[0],
    )
    q, cache = jattn.rotary_append_kv(
        empty, q, k, v, *tables, table, lengths, **tokens, **options, interleaved=interleaved, backend=backend
    )
    assert_same_bits(cache.v, jattn.append_kv(empty, k, v, table, lengths, **tokens, backend="xla").v)
    for b, got in enumerate(unpack(q, places, 0)):
        check(got, oracle.rotary(batch.q[b], *tables, positions[b], interleaved))
        exact, old = oracle.rotary(batch.k[b], *tables, positions[b], interleaved), lengths[b] - counts[b]
        stored, scale, _ = caches.read(cache, "k", table[b], lengths[b])
        assert not stored[:old].any()
        check(stored[old:].astype(BF16), exact) if kind == "bfloat16" else oracle.check_quantised(
            stored[old:], exact / scale[old:], kind, 1e-4
        )


@pytest.mark.compiled
def test_the_fused_append_has_the_gradients_of_its_steps(backend):
    batch, tables = Batch.random([5, 2], [5, 2], heads=(4, 2)), jattn.rotary_tables(20, 32)
    pages, options = ([[2, 0], [1, 3]], [9, 4]), {"q_lens": lengths_of(batch.q), "backend": backend}
    cache = jattn.PagedKVCache(*normal(np.random.default_rng(0), 2, 4, 8, 2, 64))

    def fused(cache, q, k, v, *tables):
        return jattn.rotary_append_kv(cache, q, k, v, *tables, *pages, **options)

    def steps(cache, q, k, v, *tables):
        q, k = (jattn.apply_rotary(x, *tables, q_offset=[4, 2], **options) for x in (q, k))
        return q, jattn.append_kv(cache, k, v, *pages, **options)

    operands = cache, *(padded(x)[0] for x in (batch.q, batch.k, batch.v)), *tables
    (results, back), (_, other) = (jax.vjp(function, *operands) for function in (fused, steps))
    for got, want in zip(*(jax.tree.leaves(f(results)) for f in (back, other)), strict=True):
        np.testing.assert_allclose(*map(oracle.wide, (got, want)), atol=1e-4, equal_nan=False)
