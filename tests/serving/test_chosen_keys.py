"""Latent attention on the keys that each token has chosen, with sinks, and with no rotary part."""

import functools

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    lengths_of,
    on_device,
    packed,
    padded,
    unpack,
)
from tests.support.gradients import cotangents_for, pull_back
from tests.support.latents import SCALE, Latents

MIXED = (1, 0, 3, 1, 7), (300, 9, 2, 0, 130)  # the third request has more queries than keys
NOTHING = 2**30  # the indices of padding, which may hold anything


def draw_indices(case, count):
    """Some are repeated, some negative, and some past the token or past the request's keys."""
    rng = np.random.default_rng(3)
    ends = np.minimum(np.add(lengths_of(case.batch.k), 9), case.table.shape[1] * case.cache.page_size)
    return [rng.integers(-3, end, (len(q), count)) for q, end in zip(case.q, ends, strict=True)]


def laid_out(indices, lay_out):
    return np.nan_to_num(lay_out([x.astype(float) for x in indices])[0], nan=NOTHING).astype(np.int32)


def oracle_options(case, indices, b, causal=True, sinks=None):
    """A key that is chosen n times has n times the weight."""
    times = (indices[b][:, :, None] == np.arange(len(case.batch.k[b]))).sum(axis=1) if indices else np.ones(())
    return {"causal": causal, "scale": SCALE, "sinks": sinks, "mask": times > 0, "bias": np.log(np.maximum(times, 1))}


def check(case, lay_out, backend, count, *, causal=True, sinks=None, **options):
    indices = count and draw_indices(case, count)
    given = {"indices": laid_out(indices, lay_out)} if count else {}
    outs, lses = case.run(lay_out, backend, causal=causal, sinks=sinks, **given, **options)
    batch = case.batch
    for b, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        own = oracle_options(case, indices, b, causal, sinks)
        dtype = FP16 if case.q[0].dtype == FP16 else BF16
        exact, naive = (oracle.attention(batch.q[b], batch.k[b], batch.v[b], dtype=x, **own) for x in (None, dtype))
        oracle.check(out, exact[0], naive[0])
        oracle.check_lse(lse, exact[1])


def test_a_mixed_batch(backend):
    check(Latents.random((1, 0, 3), (200, 9, 2)), packed, backend, 150, sinks=np.array([-1.0, 0.0, 3.0]))


@pytest.mark.parametrize(
    ("dims", "heads", "count", "page_size", "dtype", "scale"),
    [
        SLOW_TO_INTERPRET((64, 0), 3, 5, 3, FP16, 0.02),
        FURTHER((512, 64), 128, 2048, 64, BF16, None),
        FURTHER((512, 64), 20, 2500, 1, FP16, None),
        FURTHER((512, 64), 65, 300, 16, BF16, 0.02),
        FURTHER((512, 0), 64, 640, 7, BF16, None),
        FURTHER((512, 0), 16, 1, 64, BF16, 0.02),
        FURTHER((448, 0), 5, 129, 64, BF16, None),
        FURTHER((512, 128), 8, 64, 200, BF16, None),
        FURTHER((512, 0), 8, None, 64, BF16, None),
        FURTHER((192, 0), 8, None, 4, BF16, 0.02),
        FURTHER((512, 64), 8, None, 64, BF16, None),
    ],
)
def test_widths_heads_and_types(backend, dims, heads, count, page_size, dtype, scale):
    case = Latents.random(*MIXED, heads, dims, dtype=dtype, page_size=page_size, scale=scale)
    check(case, padded, backend, count, sinks=np.linspace(-2, 6, heads))


@pytest.mark.compiled
@pytest.mark.parametrize("q_lens", [FURTHER((300, 0, 41)), (1,), FURTHER((1,) * 5)], ids=["prompts", "one", "decodes"])
@pytest.mark.parametrize("causal", [True, FURTHER(False)])
def test_prompts_are_whole_and_decodes_are_cut(backend, q_lens, causal):
    case = Latents.random(q_lens, [n + 900 for n in q_lens], 16, (512, 64), page_size=64)
    check(case, padded, backend, 700, causal=causal, sinks=np.full(16, 5.0))


@pytest.mark.compiled
@pytest.mark.slow
def test_fp8_queries_with_a_descale_for_each_request(backend):
    descales = np.random.default_rng(0).uniform(0.01, 0.05, (5, 4)).astype(FP32)
    check(Latents.random(*MIXED, 4, (128, 0), scale=0.02, q_descale=descales), packed, backend, 70)


@pytest.mark.compiled
@pytest.mark.slow
def test_with_a_split_size_a_token_has_the_same_bits_in_any_batch(backend):
    case = Latents.random((1, 200), (2000, 300), 2)
    indices = draw_indices(case, 1000)
    options = {"split_size": 128, "out_dtype": FP32}
    together, _ = case.run(packed, backend, indices=laid_out(indices, packed), **options)
    own = Batch(*(x[:1] for x in vars(case.batch).values()))
    alone, _ = Latents(own, own.q, case.cache, case.table[:1], None).run(
        padded, backend, indices=[indices[0]], **options
    )
    assert_same_bits(alone[0], together[0])


@pytest.mark.parametrize(
    ("dims", "heads", "count", "lengths", "options"),
    [
        ((64, 64), 3, 70, ((2, 0), (90, 9)), {}),
        FURTHER((512, 64), 128, 300, MIXED, {}),
        FURTHER((512, 0), 20, 130, MIXED, {}),
        FURTHER((448, 128), 65, 64, MIXED, {}),
        FURTHER((512, 64), 16, 100, MIXED, {"deterministic": True}),
        FURTHER((512, 128), 4, 100, MIXED, {}),
        FURTHER((512, 64), 128, None, ((70, 1), (200, 500)), {}),
        FURTHER((512, 0), 6, None, MIXED, {}),
        FURTHER((512, 64), 16, None, ((1, 1), (700, 64)), {}),
    ],
)
def test_the_gradients(backend, dims, heads, count, lengths, options):
    case = Latents.random(*lengths, heads, dims)
    batch = case.batch
    lay_out = padded if max(lengths[0]) == 1 else packed
    arguments, places = case.arguments(lay_out)
    indices = count and draw_indices(case, count)
    sinks = np.linspace(-1, 3, heads, dtype=FP32)
    arguments |= {"scale": np.float32(SCALE), "sinks": sinks, "backend": backend, **options}
    arguments |= {"indices": laid_out(indices, lay_out)} if count else {}
    cotangents = cotangents_for(batch)
    wanted = ["q_latent", "q_rope", "cache", "scale", "sinks"]
    _, got = pull_back(jattn.mla_attention, arguments, wanted, tuple(lay_out(x)[0] for x in cotangents))
    keys = [np.arange(len(k)) for k in batch.k]
    d_q = unpack(np.concatenate([got["q_latent"], got["q_rope"]], -1), places, 0)
    d_rows = unpack(got["cache"].kv, [(table[j // 16], j % 16) for table, j in zip(case.table, keys, strict=True)], 0)

    def expected(dtype):
        made = [
            oracle.attention_gradients(*own, dtype=dtype, **oracle_options(case, indices, b, sinks=sinks))
            for b, own in enumerate(zip(batch.q, batch.k, batch.v, *cotangents, strict=True))
        ]
        d_k = [(x["k"] + np.pad(x["v"], [(0, 0), (0, 0), (0, dims[1])]))[:, 0] for x in made]
        sums = (np.array(sum(x[name] for x in made)) for name in ("scale", "sinks"))
        return np.concatenate([x["q"] for x in made]), np.concatenate(d_k), *sums

    gradients = np.concatenate(d_q), np.concatenate(d_rows), got["scale"], got["sinks"]
    for own in zip(gradients, expected(None), expected(BF16), ("q", "cache", "scale", "sinks"), strict=True):
        oracle.check_gradient(*own)


@pytest.mark.compiled
def test_a_bad_index_spoils_its_own_token(backend):
    case = Latents.random((2, 1, 1, 1), (40, 40, 40, 40))
    arguments, _ = case.arguments(packed)
    indices = np.tile([0, 5, 33], (8, 1))
    want, _ = jattn.mla_attention(**arguments, indices=indices, backend=backend)
    indices[1, 1] = case.table.shape[1] * 16
    case.table[1, 1] = -1  # none of its keys is chosen
    case.table[2, 2] = -1
    bad = {"indices": indices, "page_table": case.table, "kv_lens": [40, 40, 40, 10**6]}
    out, lse = jattn.mla_attention(**arguments | {name: on_device(x) for name, x in bad.items()}, backend=backend)
    is_bad = np.isin(np.arange(8), [1, 3, 4])
    assert_same_bits(out[~is_bad], want[~is_bad])
    assert np.isnan(oracle.wide(out[is_bad])).all() and np.isnan(lse[is_bad]).all()


def test_mistakes_are_named():
    case = Latents.random((2,), (40,))
    attend = functools.partial(jattn.mla_attention, **case.arguments(padded)[0], backend="xla")
    with pytest.raises(ValueError, match=r"indices\[0, 1, 0\] is 64, but must be below the page table's capacity"):
        attend(indices=[[[1], [64]]])
    with pytest.raises(ValueError, match=r"indices\[0, 1, 0\] is 64"), jattn.checking():
        attend(indices=on_device([[[1], [64]]]))
    with pytest.raises(ValueError, match=r"page_table\[0, 1\] is -1, but must be >= 0 for a page with chosen keys"):
        attend(indices=[[[1], [17]]], page_table=[[0, -1, -1]])
    with pytest.raises(ValueError, match=r"indices must have shape \[1, 2, count\], got \[2, 1\]"):
        attend(indices=[[1], [2]])
    with pytest.raises(TypeError, match="indices must hold integers, got bool"):
        attend(indices=np.ones((1, 2, 40), bool))
    with pytest.raises(TypeError, match="q_rope must be an array, since the cache has rope_dim=64"):
        attend(q_rope=None)
    out, lse = attend(indices=np.zeros((1, 2, 0), int))
    assert not out.any() and (lse == -np.inf).all()


@pytest.mark.compiled
@pytest.mark.parametrize("lay_out", [padded, FURTHER(packed)])
def test_under_vmap_each_call_has_its_own_indices(backend, lay_out):
    case = Latents.random((2, 3), (30, 90), 4, (64, 0))
    arguments = case.arguments(lay_out)[0] | {"q_rope": None, "return_lse": False, "backend": backend}
    indices = laid_out(draw_indices(case, 9), lay_out)
    stacked = np.stack([indices // 2, indices])
    mapped = jax.vmap(lambda own: jattn.mla_attention(**arguments, indices=own))(stacked)
    for got, own in zip(mapped, stacked, strict=True):
        assert_same_bits(got, jattn.mla_attention(**arguments, indices=own))
