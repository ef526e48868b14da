"""`append_attention`, against the oracle and against its two steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import caches, oracle
from tests.support.batches import (
    BF16,
    FURTHER,
    SLOW,
    Batch,
    bits,
    lengths_of,
    normal,
    offsets_of,
    packed,
    padded,
    random_trees,
    unpack,
)

COUNTS, LENGTHS, TABLE = [1, 0, 21, 3], np.array([40, 3, 21, 30]), np.arange(12).reshape(4, 3)[::-1]


def fused(lay_out, *, flat=False, counts=COUNTS, **options):
    batch = Batch.random(counts, counts, heads=(6, 2), **options)
    parts = [lay_out(x)[0] for x in (batch.q, batch.k, batch.v)]
    qkv = np.concatenate([x.reshape(*x.shape[:-2], -1) for x in parts] if flat else parts, axis=-1 if flat else -2)
    tokens = {"q_lens": lengths_of(batch.q)} if lay_out is padded else {"cu_seqlens": offsets_of(batch.q)}
    return batch, qkv, tokens


def filled_cache(kind, dims=(64, 64), **options):
    rng, cache = (
        np.random.default_rng(1),
        jattn.PagedKVCache.empty(12, 16, 2, dims[0], kind, v_head_dim=dims[1], **options),
    )
    return jattn.append_kv(cache, *(normal(rng, 4, 48, 2, dim) for dim in dims), TABLE, [48] * 4, backend="xla")


@pytest.mark.parametrize(
    ("kind", "lay_out", "flat", "rotary_dim", "out_dtype"),
    [
        ("int8", packed, True, 32, "int8"),
        FURTHER("bfloat16", padded, False, 0, None),
        FURTHER("int4", packed, False, 64, "float8_e4m3fn"),
        FURTHER("float8_e4m3fn", padded, True, 0, None),
        FURTHER("bfloat16", packed, False, 64, None),
    ],
)
def test_a_mixed_batch(backend, kind, lay_out, flat, rotary_dim, out_dtype):
    (batch, qkv, tokens), tables = (
        fused(lay_out, flat=flat),
        jattn.rotary_tables(40, rotary_dim) if rotary_dim else None,
    )
    old = filled_cache(kind, **{} if kind == "bfloat16" else {"k_scale": "per_token", "v_scale": "per_token"})
    options = {"softcap": 5.0, "window": (25, None)} if flat else {}
    rotary = {"cos": tables[0], "sin": tables[1], "interleaved": flat} if tables else {}
    output = {"out_dtype": out_dtype, "out_scale": 0.05, "out_smooth": np.full((6, 64), 1.5)} if out_dtype else {}
    out, lse, cache = jattn.append_attention(
        qkv, old, TABLE, LENGTHS, **tokens, **rotary, **options, **output, return_lse=True, backend=backend
    )
    places, new = lay_out(batch.q)[1], np.zeros((12 * 16), bool)
    for b, got in enumerate(zip(unpack(out, places, 0), unpack(lse, places, -np.inf), strict=True)):
        positions = np.arange(LENGTHS[b] - COUNTS[b], LENGTHS[b])
        q, k = (oracle.rotary(x[b], *tables, positions, flat) if tables else x[b] for x in (batch.q, batch.k))
        new[TABLE[b, positions // 16] * 16 + positions % 16] = True
        for name, rows in (("k", k), ("v", batch.v[b])):
            stored, scale, _ = caches.read(cache, name, TABLE[b], LENGTHS[b])
            if kind == "bfloat16":
                np.testing.assert_allclose(stored[positions], oracle.wide(rows), rtol=2**-8, atol=1e-6)
            else:
                oracle.check_quantised(stored[positions], oracle.wide(rows) / scale[positions], kind, 1e-4)
        keys = [caches.values(cache, name, TABLE[b], LENGTHS[b]) for name in "kv"]
        exact, naive = (oracle.attention(q, *keys, dtype=dtype, causal=True, **options) for dtype in (None, BF16))
        if out_dtype:
            slack = 2 * abs(naive[0] - exact[0]).max(initial=0) * 30
            oracle.check_quantised(
                got[0], np.maximum(exact[0] * 30, -127 if out_dtype == "int8" else -448), out_dtype, slack
            )
        else:
            oracle.check(got[0], exact[0], naive[0])
        oracle.check_lse(got[1], exact[1], naive[1])
    for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(cache), strict=True):
        np.testing.assert_array_equal(*(bits(x).reshape(len(new), -1)[~new] for x in (before, after)))


def in_steps(qkv, cache, cos, sin, *, q_lens, tree_mask=None, backend, **options):
    dims, tokens = (
        (cache.k.shape[-1], cache.v.shape[-1]),
        {"q_lens": q_lens, "tree_mask": tree_mask, "backend": backend},
    )
    q, k, v = jnp.split(qkv, [6 * dims[0], 8 * dims[0]], axis=-1)
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x, heads in ((q, 6), (k, 2), (v, 2)))
    q, cache = jattn.rotary_append_kv(cache, q, k, v, cos, sin, TABLE, LENGTHS, **tokens)
    return jattn.paged_attention(q, cache, TABLE, LENGTHS, **tokens, **options), cache


def at_once(qkv, cache, cos, sin, **options):
    return jattn.append_attention(qkv, cache, TABLE, LENGTHS, cos=cos, sin=sin, **options)


def assert_same(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(oracle.wide(a), oracle.wide(b))


@pytest.mark.compiled
@pytest.mark.parametrize("dims", [SLOW((64, 64)), (64, 32)])
def test_trees_and_values_of_another_width(backend, dims):
    _, qkv, tokens = fused(padded, flat=True, dims=dims)
    operands = qkv, filled_cache("bfloat16", dims, layout="HND"), *jattn.rotary_tables(40, 32)
    options = tokens | {"tree_mask": random_trees(COUNTS), "sinks": np.ones(6), "split_size": 64, "backend": backend}
    assert_same(at_once(*operands, **options), in_steps(*operands, **options))


@pytest.mark.compiled
@pytest.mark.slow
def test_transformations_give_what_they_give_for_its_steps(backend):
    _, qkv, tokens = fused(padded, flat=True)
    rest, options = (filled_cache("bfloat16"), *jattn.rotary_tables(40, 32)), tokens | {"backend": backend}

    def gradients(function):
        results, back = jax.vjp(lambda *x: function(*x, *rest[1:], **options, deterministic=True), qkv, rest[0])
        return results, back(results)

    want = jax.jit(gradients, static_argnums=0)(in_steps)
    assert_same(jax.jit(gradients, static_argnums=0)(at_once), want)
    mapped = jax.vmap(lambda qkv: at_once(qkv, *rest, **options))(np.stack([qkv * 0, qkv]))
    assert_same(jax.tree.map(lambda x: x[1], mapped), want[0])
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        jax.jvp(lambda qkv: at_once(qkv, *rest, **options), (jnp.asarray(qkv),), (jnp.asarray(qkv),))


def test_no_tokens_leave_the_cache_as_it_is():
    cache = filled_cache("bfloat16")
    out, new = jattn.append_attention(np.zeros((0, 640), BF16), cache, TABLE, LENGTHS, cu_seqlens=[0] * 5)
    assert out.shape == (0, 6, 64)
    assert_same(new, cache)


def test_bad_input_is_named():
    call = functools.partial(jattn.append_attention, cache=filled_cache("bfloat16"), page_table=TABLE, kv_lens=LENGTHS)
    qkv, table = np.zeros((4, 1, 10, 64), BF16), np.zeros((40, 8), np.float32)
    for message, arguments in {
        "qkv must hold a positive multiple of 2 query heads": {"qkv": qkv[:, :, :7]},
        r"qkv must have shape \[batch, length, heads, 64\] or \[batch, length, channels\]": {"qkv": qkv[..., :32]},
        "qkv must have the dtype of the cache": {"qkv": qkv.astype(np.float16)},
        "cos and sin go together": {"qkv": qkv, "cos": table},
        "positions and interleaved need them": {"qkv": qkv, "interleaved": True},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call(**arguments)
    with pytest.raises(ValueError, match="must be below the 30 rows of cos and sin"), jattn.checking():
        call(qkv, cos=table[:30], sin=table[:30])
