"""Absorbed attention over a latent cache, and unabsorbed attention with one rotary key for all heads."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    FP8,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    normal,
    offsets_of,
    on_device,
    packed,
    padded,
    unpack,
)
from tests.support.gradients import cotangents_for, pull_back
from tests.support.latents import SCALE, Latents

MIXED = (1, 0, 3, 1, 30), (700, 9, 2, 0, 130)  # the third request has more queries than keys


@pytest.mark.slow("interpreter")
def test_a_mixed_batch(backend):
    Latents.random(*MIXED).check(packed, backend)


def test_deepseeks_widths_on_split_keys(backend):
    Latents.random((1,), (330,), 16, (512, 64), page_size=64).check(padded, backend)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 2, 5, 16, 40, 64, 65, 96, 127, 128])
def test_any_head_count(backend, heads):
    Latents.random((1, 4, 0, 2, 37), (3000, 4, 50, 65, 200), heads, (512, 64), page_size=64).check(packed, backend)


@pytest.mark.compiled
@pytest.mark.parametrize("heads", [16, FURTHER(80)])
def test_many_short_decodes_are_not_cut(backend, heads):
    kv_lens = np.random.default_rng(0).integers(0, 200, 270)
    Latents.random((1,) * 270, (0, *kv_lens[1:]), heads, (128, 64)).check(padded, backend)


@pytest.mark.parametrize(
    ("dims", "page_size", "dtype", "scale"),
    [
        SLOW_TO_INTERPRET((192, 128), 3, FP16, 0.02),
        FURTHER((512, 64), 1, BF16, None),
        FURTHER((512, 64), 16, FP16, None),
        FURTHER((512, 64), 32, BF16, None),
        FURTHER((512, 64), 200, BF16, None),
        FURTHER((512, 128), 128, BF16, None),
        FURTHER((448, 64), 64, BF16, None),
        FURTHER((256, 64), 24, BF16, None),
        FURTHER((512, 64), 64, BF16, 0.02),
        FURTHER((512, 64), 2, FP16, 0.02),
        FURTHER((512, 64), 7, BF16, 3.0),
        FURTHER((512, 128), 16, BF16, 0.02),
        FURTHER((448, 64), 16, BF16, 0.02),
        FURTHER((64, 64), 64, BF16, 0.02),
    ],
)
def test_widths_pages_and_types(backend, dims, page_size, dtype, scale):
    Latents.random(*MIXED, 6, dims, dtype=dtype, page_size=page_size, scale=scale).check(padded, backend)


def test_float32_and_any_widths_on_xla():
    Latents.random(*MIXED, 3, (20, 6), dtype=FP32).check(packed, "xla")


@pytest.mark.slow("interpreter")
def test_without_causality_and_with_a_float32_output(backend):
    case = Latents.random((5, 2), (400, 3))
    assert (
        case.check(padded, backend, causal=False, out_dtype=FP32)[0]
        != case.batch.expected(0, causal=True, scale=SCALE)[0]
    ).any()


@pytest.mark.compiled
def test_a_scale_that_is_data_and_negative(backend):
    case = Latents.random((2, 1), (300, 70))
    for b, out in enumerate(case.run(padded, backend, scale=jnp.float32(-0.2))[0]):
        oracle.check(out, *(case.batch.expected(b, x, causal=True, scale=-0.2)[0] for x in (None, BF16)))


@pytest.mark.parametrize(("scale", "dims"), [(0.013, (64, 64)), FURTHER(0.013, (512, 64)), FURTHER(None, (512, 64))])
def test_fp8_queries(backend, scale, dims):
    descales = np.random.default_rng(0).uniform(0.01, 0.05, (2, 3)).astype(FP32)
    Latents.random((2, 1), (300, 20), 3, dims, scale=scale, q_descale=descales).check(packed, backend)


@pytest.mark.parametrize(
    ("kind", "dims"),
    [FURTHER("float8_e4m3fn", (64, 64)), FURTHER("float8_e4m3fn", (512, 64)), FURTHER("int8", (512, 64))],
)
@pytest.mark.slow
def test_a_quantised_output_saturates(backend, kind, dims):
    case = Latents.random((1, 2), (900, 3), 3, dims, scale=0.02)
    wide = case.check(padded, backend, out_dtype=FP32)
    for got, want in zip(case.run(padded, backend, out_dtype=kind, out_scale=0.004)[0], wide, strict=True):
        limit = oracle.LIMITS[kind][1]
        oracle.check_quantised(got, np.clip(oracle.wide(want) / np.float32(0.004), -limit, limit), kind)
    assert got.dtype == kind and oracle.wide(got).max() == limit


@pytest.mark.slow("interpreter")
@pytest.mark.parametrize(("keys", "others"), [(500, 0), FURTHER(5000, 40)])
def test_with_a_split_size_a_request_has_the_same_bits_in_any_batch(backend, keys, others):
    case = Latents.random((1, 9, 3, *[1] * others), (keys, 200, 257, *[70] * others))
    options = {"split_size": 128, "out_dtype": FP32}
    together = case.check(packed, backend, **options)
    for b in (0, 2):
        own = Batch(*([x[b]] for x in vars(case.batch).values()))
        alone = Latents(own, own.q, case.cache, case.table[b : b + 1], None)
        assert_same_bits(alone.run(padded, backend, **options)[0][0], together[b])


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(("scale", "split_size"), [(None, None), (None, 64), (0.02, 64)])
def test_more_tasks_than_blocks_or_multiprocessors(backend, scale, split_size):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 3, 300), rng.integers(0, 1600, 300)
    Latents.random(
        *lengths, 2, (512, 64) if scale is None and split_size else (64, 64), page_size=64, scale=scale
    ).check(packed, backend, split_size=split_size)


@pytest.mark.compiled
@pytest.mark.slow
def test_a_long_context_a_long_prompt_and_rising_logits(backend):
    Latents.random((1,), (70000,), 4, (512, 64), page_size=64).check(padded, backend)
    case = Latents.random((600, 1), (900, 5000), 8, (512, 64), page_size=64)
    for q in case.q:
        q *= 16
    case.check(packed, backend)


@pytest.mark.parametrize("scale", [0.02, FURTHER(None)])
def test_a_largest_logit_that_rises_by_any_amount(backend, scale):
    """A small rise leaves the row maximum as it is, so weights pass 1, and on an fp8 cache near the top of float16."""
    case = Latents.random((1,), (320,), 64, page_size=64, scale=scale)
    q = case.q[0]
    q[...] = 0
    q[0, :, 0] = np.geomspace(4, 400, 64) * np.tile([1, -1], 32)
    case.check(padded, backend, split_size=512)


@pytest.mark.gpu
def test_a_cache_past_2_to_the_32_elements(kernels):
    cache, ones = jattn.LatentCache.empty(2**32 // (64 * 576) + 2, 64, FP8), np.ones((1, 1, 2, 576), BF16)
    places, tables = ([[cache.num_pages - 1]], [1]), jattn.rotary_tables(1, 64)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache):
        q, _, cache = jattn.mla_append(
            cache, ones[..., :64], 3 * ones[:, 0, :1, :512], ones[:, 0, :1, :64], *tables, *places, backend=kernels
        )
        return jattn.mla_attention(ones[..., :512], q, cache, *places, scale=1, backend=kernels), cache

    out, cache = step(cache)
    assert (out == 3).all() and not np.asarray(cache.kv[:4], FP32).any()


@pytest.mark.compiled
def test_bad_indices_harm_only_their_own_requests(backend):
    case = Latents.random((1, 2, 1, 1), (40, 40, 40, 40))
    arguments, _ = case.arguments(packed)
    want = case.check(packed, backend)
    case.table[1, 1] = 10**6
    bad = {"page_table": case.table, "kv_lens": [40, 40, 2**31 - 1, 40], "cu_seqlens_q": [0, 1, 3, 4, 2]}
    out, lse = jattn.mla_attention(**arguments | {name: on_device(x) for name, x in bad.items()}, backend=backend)
    assert_same_bits(out[:1], want[0])
    assert np.isnan(oracle.wide(out[1:])).all() and np.isnan(lse[1:]).all()


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize(("scale", "split_size"), [(None, None), (None, 64), (0.02, 64)])
def test_a_missing_page_in_any_part_spoils_every_column(backend, scale, split_size):
    """Two warpgroups share the columns, and with a `split_size` a block serves good and bad parts in turn."""
    case = Latents.random((1,) * 40, (4000,) * 40, 2, (512, 64), page_size=64, scale=scale)
    want = np.stack(case.run(padded, backend, split_size=split_size)[0])
    is_bad = np.arange(40) % 3 == 0
    case.table[is_bad, np.arange(40)[is_bad] * 3 // 2] = -1
    out, lse = map(np.stack, case.run(padded, backend, page_table=on_device(case.table), split_size=split_size))
    assert_same_bits(out[~is_bad], want[~is_bad])
    assert np.isnan(oracle.wide(out[is_bad])).all() and np.isnan(lse[is_bad]).all()


@pytest.mark.parametrize(("pages", "entries", "count"), [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_nothing_to_attend_to(pages, entries, count):
    q, cache = np.ones((count, 1, 2, 64), BF16), jattn.LatentCache.empty(pages, 4, BF16, latent_dim=64)
    table = np.zeros((count, entries), int)
    out, lse = jattn.mla_attention(q, q, cache, table, [0] * count, scale=1, return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == -np.inf).all()
    assert np.isnan(oracle.wide(jattn.mla_attention(q, q, cache, table, on_device([1] * count), scale=1))).all()


@pytest.mark.compiled
@pytest.mark.parametrize(("dims", "deterministic"), [((64, 64), False), FURTHER((512, 64), True)])
def test_the_gradients(backend, dims, deterministic):
    case = Latents.random((3, 0, 20), (300, 4, 20), 3, dims)
    (arguments, places), batch = case.arguments(packed), case.batch
    arguments |= {"scale": np.float32(SCALE), "backend": backend, "deterministic": deterministic}
    cotangents = cotangents_for(batch)
    _, got = pull_back(
        jattn.mla_attention,
        arguments,
        ["q_latent", "q_rope", "cache", "scale"],
        tuple(packed(x)[0] for x in cotangents),
    )
    rows = [
        (table[np.arange(len(k)) // 16], np.arange(len(k)) % 16) for table, k in zip(case.table, batch.k, strict=True)
    ]
    d_q, d_rows = (
        unpack(np.concatenate([got["q_latent"], got["q_rope"]], -1), places, 0),
        unpack(got["cache"].kv, rows, 0),
    )

    def expected(dtype):
        own = zip(batch.q, batch.k, batch.v, *cotangents, strict=True)
        made = [oracle.attention_gradients(*x, causal=True, scale=SCALE, dtype=dtype) for x in own]
        d_k = [(x["k"] + np.pad(x["v"], [(0, 0), (0, 0), (0, dims[1])]))[:, 0] for x in made]
        return np.concatenate([x["q"] for x in made]), np.concatenate(d_k), np.array(sum(x["scale"] for x in made))

    for gradients in zip(
        (np.concatenate(d_q), np.concatenate(d_rows), got["scale"]), expected(None), expected(BF16), strict=True
    ):
        oracle.check_gradient(*gradients)


@pytest.mark.usefixtures("optimised")
def test_no_temporary_of_the_xla_backend_grows_with_the_cache():
    def temporaries(pages):
        q, cache = (
            np.zeros((2, 1, 4, 64), FP32),
            jax.eval_shape(lambda: jattn.LatentCache.empty(pages, 64, FP32, latent_dim=64)),
        )
        attend = jax.jit(functools.partial(jattn.mla_attention, scale=1, backend="xla"))
        return (
            attend.lower(q, q, cache, np.zeros((2, pages), int), [1, 1]).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporaries(4096) <= temporaries(64)


@pytest.mark.compiled
def test_under_vmap_and_shard_map_over_heads(backend):
    arguments, _ = Latents.random((2, 2), (30, 90), 4).arguments(padded)
    q = [arguments.pop(name) for name in ("q_latent", "q_rope")]
    attend = functools.partial(jattn.mla_attention, **arguments | {"return_lse": False}, backend=backend)
    want, heads = attend(*q), jax.P(None, None, "heads")
    assert_same_bits(jax.vmap(attend)(*(np.stack([-x, x]) for x in q))[1], want)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("heads",))
    sharded = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=(heads, heads), out_specs=heads))(*q)
    np.testing.assert_allclose(oracle.wide(sharded), oracle.wide(want), rtol=2**-7, atol=1e-6)


def with_shared_rope(q_lens, kv_lens, dims, **options):
    batch = Batch.random(q_lens, kv_lens, heads=(4, 2), dims=(dims[0] + dims[1], dims[2]), **options)
    for k in batch.k:
        k[:, 1:, dims[0] :] = k[:, :1, dims[0] :]
    return batch


def parted(call, dim):
    return lambda q, k, v, **options: call(q, k[..., :dim], v, k_rope=k[..., 0, dim:], **options)


@pytest.mark.parametrize(
    ("form", "q_lens", "dims"),
    [
        ("packed", (70, 0, 9), (128, 64, 128)),
        FURTHER("dense", (20, 0, 9), (24, 6, 16)),
        FURTHER("dense", (1, 0, 2), (128, 64, 128)),
        FURTHER("dense", (300, 0, 9), (64, 40, 64)),
    ],
)
def test_a_rotary_key_for_all_heads(backend, form, q_lens, dims):
    batch = with_shared_rope(q_lens, (q_lens[0] + 300, 5, 9), dims)
    call, inputs, places, _ = batch.lay_out(form)
    out, lse = parted(call, dims[0])(**inputs, causal=True, return_lse=True, backend=backend)
    batch.compare(unpack(out, places, 0), unpack(lse, places, -np.inf), causal=True)


@pytest.mark.compiled
@pytest.mark.parametrize("options", [{}, FURTHER({"round_to_fp8": True})])
def test_the_shared_key_gets_the_gradients_of_all_heads(backend, options):
    batch = with_shared_rope((40, 9), (60, 9), (128, 64, 128))
    (q, k, v), offsets = (np.concatenate(x) for x in vars(batch).values()), (offsets_of(batch.q), offsets_of(batch.k))
    d_out = normal(np.random.default_rng(2), 49, 4, 128)

    def attend(**arguments):
        return jattn.varlen_attention(
            cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], q=q, v=v, **arguments, **options, backend=backend
        )

    whole, wanted = pull_back(attend, {"k": k}, "k", d_out)[1]["k"], ["k_rope"] if options else ["k", "k_rope"]
    got = pull_back(attend, {"k": k[..., :128], "k_rope": k[:, 0, 128:]}, wanted, d_out)[1]
    want = {"k": whole[..., :128], "k_rope": whole[..., 128:].astype(FP32).sum(axis=1).astype(BF16)}
    for name in wanted:
        assert_same_bits(got[name], want[name])
