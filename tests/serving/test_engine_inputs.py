"""Inputs as serving engines hold them: a slot for each new token, and queries in fp8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support.batches import BF16, FP16, assert_same_bits, normal, on_device, paged

FP8 = jnp.float8_e4m3fn
TABLE, KV_LENS, OFFSETS = [[4, 1], [2, -1]], [14, 3], [0, 5, 8]
SLOTS = [57, 58, 59, 12, 13, 24, 25, 26]  # of the same tokens, in pages of 12


def new_tokens():
    rng = np.random.default_rng(0)
    return normal(rng, 8, 2, 32), normal(rng, 8, 2, 32)


def empty(dtype=BF16, layout="NHD"):
    return jattn.PagedKVCache.empty(5, 12, 2, 32, dtype, layout=layout)


def assert_same_cache(got, want):
    jax.tree.map(assert_same_bits, got, want)


@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "NHD"), (FP8, "HND"), ("int4", "NHD")])
def test_slots_write_what_a_page_table_does(backend, dtype, layout):
    k, v = new_tokens()
    want = jattn.append_kv(empty(dtype, layout), k, v, TABLE, KV_LENS, cu_seqlens=OFFSETS, backend="xla")
    assert_same_cache(jattn.append_kv(empty(dtype, layout), k, v, slot_mapping=SLOTS, backend=backend), want)


def test_a_slot_outside_the_cache_writes_nothing(backend):
    k, v = (x.reshape(2, 4, 2, 32) for x in new_tokens())
    slots = on_device(np.array([[-1, 59, 60, -(2**31)], [2**31 - 1, -12, 0, -1]], np.int32))
    cache = jattn.append_kv(empty(), k, v, slot_mapping=slots, backend=backend)
    want = np.zeros((60, 2, 32), BF16)
    want[59], want[0] = v[0, 1], v[1, 2]
    assert_same_bits(cache.v.reshape(want.shape), want)


def test_the_gradient_through_slots(backend):
    k, v = new_tokens()
    weights = normal(np.random.default_rng(1), 5, 12, 2, 32)

    def total(v):
        pages = jattn.append_kv(empty(), k, v, slot_mapping=[-1, *range(7)], backend=backend).v
        return (pages * weights).astype(jnp.float32).sum()

    gradient = jax.grad(total)(v)
    assert_same_bits(gradient[1:], weights[0, :7])
    assert not gradient[0].any()


def test_slots_under_vmap():
    def pages(slots):
        return jattn.append_kv(empty(), *new_tokens(), slot_mapping=slots).v

    slots = jnp.array([SLOTS, [-1, *range(7)]])
    assert_same_bits(jax.vmap(pages)(slots), jnp.stack([pages(own) for own in slots]))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "needs page_table and kv_lens, or else slot_mapping"),
        ({"slot_mapping": SLOTS, "kv_lens": KV_LENS}, "leave out kv_lens"),
        ({"slot_mapping": SLOTS[1:]}, r"slot_mapping must have shape \[8\]"),
        ({"slot_mapping": [60, *SLOTS[1:]]}, "below the 60 rows"),
        ({"slot_mapping": [58, *SLOTS[1:]]}, "two new tokens to one place"),
    ],
)
def test_mistakes_with_slots(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jattn.append_kv(empty(), *new_tokens(), **keywords)


@pytest.mark.parametrize(("dtype", "shape"), [(BF16, (2, 4)), (FP16, (2,)), (FP8, ())])
def test_fp8_queries_stand_for_their_values(backend, dtype, shape):
    rng = np.random.default_rng(0)
    keys, values = ([normal(rng, length, 2, 64) for length in (70, 9)] for _ in "kv")
    cache, table = paged(keys, values, 16, fill=0)[:2]
    cache = jattn.PagedKVCache(cache.k.astype(dtype), cache.v.astype(dtype))
    q = normal(rng, 3, 4, 64).astype(FP8)
    descale = 2.0 ** rng.integers(-3, 0, shape)
    by_row = np.broadcast_to(np.repeat(descale, 2) if shape == (2,) else descale, (2, 4))[[0, 1, 1], :, None]
    wide = (np.asarray(q, np.float32) * by_row).astype(BF16 if dtype == FP8 else dtype)
    attend = functools.partial(jattn.paged_attention, cu_seqlens_q=[0, 1, 3], backend=backend)
    got = attend(q, cache, table, [70, 9], q_descale=descale)
    assert got.dtype == BF16
    assert_same_bits(got, attend(wide, cache, table, [70, 9], out_dtype=BF16))


def test_mistakes_with_fp8_queries():
    q = jnp.ones((2, 1, 4, 32), BF16)
    with pytest.raises(ValueError, match="q_descale needs q in float8_e4m3fn, got bfloat16"):
        jattn.paged_attention(q, empty(), TABLE, KV_LENS, q_descale=0.5)

    def total(descale):
        return jattn.paged_attention(q.astype(FP8), empty(), TABLE, KV_LENS, q_descale=descale).sum()

    with pytest.raises(NotImplementedError, match="fp8 queries"):
        jax.grad(total)(0.5)
