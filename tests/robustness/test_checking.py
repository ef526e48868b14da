"""Bad values are named: always those on the host, and inside `checking()` those on the device too."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support.batches import BF16, FP32, assert_same_bits, on_device

X, POOL = np.ones((2, 4, 1, 8), BF16), np.zeros((3, 1, 8, 8), FP32)
FLAT, CACHE = X.reshape(8, 1, 8), jattn.PagedKVCache.empty(4, 4, 1, 8, BF16)
PAGES = {"page_table": [[0, 1], [2, -1]], "kv_lens": [8, 4]}


def tree(last_row=(1, 0, 1, 1)):
    return np.array([np.tri(4), [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], last_row]], bool)


CALLS = {
    "dense": (functools.partial(jattn.attention, X, X, X), {"q_lens": [4, 0], "kv_lens": [0, 4], "kv_starts": [0, 9]}),
    "pairs": (
        functools.partial(jattn.attention, X, X, X, dropout_key=jax.random.key(0)),
        {"mask": [1, 0, 1, 1], "dropout_rate": 0.5},
    ),
    "packed": (
        functools.partial(jattn.varlen_attention, FLAT, FLAT, FLAT),
        {"cu_seqlens_q": [0, 3, 8], "cu_seqlens_k": [0, 0, 7]},
    ),
    "paged": (functools.partial(jattn.paged_attention, X, CACHE), PAGES),
    "append": (functools.partial(jattn.append_kv, CACHE, X, X), PAGES),
    "tree": (
        functools.partial(jattn.paged_attention, X, CACHE, **PAGES),
        {"tree_mask": tree(), "shared_prefix_len": 3},
    ),
    "rotary": (functools.partial(jattn.apply_rotary, X, *jattn.rotary_tables(9, 2)), {"q_offset": [5, 0]}),
    "commit": (functools.partial(jattn.commit_kv, CACHE, **PAGES), {"tree_sizes": 4, "accepted": [[0, 3], [-1, 9]]}),
    "drafts": (
        functools.partial(
            jattn.verify_linear_attention, FLAT, FLAT, FLAT, 0, POOL, [1, 1], snapshots=np.stack([POOL] * 2)
        ),
        {"cu_seqlens": [0, 3, 5], "snapshot_rows": [1, 0]},
    ),
    "replay": (functools.partial(jattn.commit_linear_attention, X, X, 0, POOL, [0, 1]), {"accepted": [4, 0]}),
    "pool": (
        functools.partial(jattn.segmented_linear_attention, X, X, X, pool=POOL),
        {"decay": [0.5], "slots": [-1, -1]},
    ),
}


EACH_FAULT = pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dense", {"q_lens": [4, 5]}, r"q_lens\[1\] is 5"),
        ("dense", {"kv_lens": [-1, 4]}, r"kv_lens\[0\] is -1"),
        ("dense", {"kv_starts": [0, -2]}, r"kv_starts\[1\] is -2"),
        ("dense", {"window": [3, -2]}, r"window\[1\].*must be >= 0"),
        ("pairs", {"mask": [0, 0, 0, -9999]}, "mask.*0 .* 1"),
        ("pairs", {"dropout_rate": 1.0}, "dropout_rate.*must be at least 0 and below 1"),
        ("packed", {"cu_seqlens_q": [0, 5, 4]}, r"cu_seqlens_q\[2\] is 4, but must not be below"),
        ("packed", {"cu_seqlens_k": [0, 5, 9]}, r"cu_seqlens_k\[2\] is 9, but must be in \[0, 8\]"),
        ("paged", {"kv_lens": [9, 4]}, r"kv_lens\[0\] is 9.*capacity of 8"),
        ("paged", {"kv_lens": [8, 5]}, r"page_table\[1, 1\] is -1.*visible keys"),
        ("paged", {"page_table": [[0, 4], [2, 3]]}, r"page_table\[0, 1\] is 4.*4 pages"),
        ("append", {"kv_lens": [8, 3]}, r"kv_lens\[1\] is 3.*new tokens"),
        ("append", {"page_table": [[0, 2], [2, 3]]}, "two new tokens to one place"),
        ("pool", {"slots": [0, 3]}, r"slots\[1\] is 3.*3 slots"),
        ("pool", {"slots": [2, 2]}, r"slots\[1\] is 2.*two requests"),
        ("pool", {"decay": [-0.5]}, "decay.*must be >= 0"),
        ("append", {"kv_lens": [9, 4]}, r"kv_lens\[0\] is 9.*capacity of 8"),
        ("append", {"page_table": [[0, 4], [2, 3]]}, r"page_table\[0, 1\] is 4.*4 pages"),
        ("tree", {"tree_mask": tree((0, 0, 1, 1))}, r"tree_mask\[1, 3\].*not a tree"),
        ("tree", {"tree_mask": tree((1, 1, 1, 1))}, r"tree_mask\[1, 3\].*not a tree"),
        ("tree", {"tree_mask": tree((1, 0, 1, 0))}, r"tree_mask\[1, 3\].*not a tree"),
        ("tree", {"shared_prefix_len": 4}, r"page_table\[1, 0\] is 2.*first row's"),
        ("rotary", {"q_offset": [6, 0]}, r"position of token\[3\] is 9.*9 rows"),
        ("commit", {"accepted": [[0, 4], [0, 1]]}, r"accepted\[0, 1\] is 4.*node"),
        ("commit", {"accepted": [[0, 1], [2, 2]]}, r"accepted\[1, 1\] is 2.*twice"),
        ("drafts", {"cu_seqlens": [0, 1, 5]}, r"request\[1\] is 4, but snapshots has 3 steps"),
        ("drafts", {"snapshot_rows": [1, 1]}, r"snapshot_rows\[1\] is 1.*two requests"),
        ("replay", {"accepted": [5, 0]}, r"accepted\[0\] is 5"),
    ],
)


@EACH_FAULT
def test_a_value_on_the_host_is_named(name, change, message):
    function, good = CALLS[name]
    with pytest.raises(ValueError, match=message):
        function(**good | change)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: function(**good | change))


@EACH_FAULT
def test_checking_names_a_traced_value(name, change, message):
    function, good = jax.jit(CALLS[name][0]), CALLS[name][1]
    with jattn.checking():
        function(**good)
    with pytest.raises(ValueError, match=message), jattn.checking():
        function(**good | change)


def test_checking_raises_before_a_call_on_arrays_runs():
    ran = []
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 9"), jattn.checking():
        ran.append(jattn.append_kv(CACHE, X, X, on_device(PAGES["page_table"]), on_device([9, 4])))
    assert not ran


@pytest.mark.parametrize("padding", [0, -1, 5])
def test_the_ways_to_say_idle_are_no_faults(padding):
    offsets = [0, 4, 5, padding, padding]
    table = [[0], [1], [99], [-1]]
    with jattn.checking():
        cache = jattn.append_kv(CACHE, FLAT, FLAT, table, [4, 1, 0, 0], cu_seqlens=offsets)
        attended = jattn.paged_attention(FLAT, cache, table, [4, 1, 0, 0], cu_seqlens_q=offsets)
        scanned, _ = jattn.segmented_linear_attention(FLAT, FLAT, FLAT, 0, POOL, [0, 1, -1, -1], cu_seqlens=offsets)
        after = jattn.append_kv(cache, X, X, [[2], [2]], [0, 0])
    for out in (attended, scanned):
        assert (out[:5] > 0).all() and not out[5:].any()
    assert_same_bits(after.k, cache.k)


@pytest.mark.parametrize(("name", "value"), [("softcap", -1.0), ("scale", np.nan)])
def test_checking_names_a_value_that_is_being_differentiated(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}"), jattn.checking():
        jax.vjp(lambda value: jattn.attention(X, X, X, **{name: value}), value)


def test_checking_accepts_missing_pages_before_a_window():
    with jattn.checking():
        out = jattn.paged_attention(X[:1, :1], CACHE, [[-1, 1]], [8], window=(3, None))
    assert not out.any()


def test_checking_applies_to_a_function_compiled_without_it_and_keeps_a_donated_pool():
    step = jax.jit(lambda pool, slots: jattn.segmented_linear_attention(X, X, X, 0, pool, slots)[1], donate_argnums=0)
    slots = jnp.array([0, 7])
    pool = step(jnp.asarray(POOL), slots)
    with pytest.raises(ValueError, match=r"slots\[1\] is 7"), jattn.checking():
        pool = step(pool, slots)
    assert_same_bits(pool[:, 0, 0, 0], FP32([8, 0, 0]))
    assert "callback" not in step.lower(pool, slots).as_text()


def test_checking_blames_the_thread_that_made_the_call():
    attend = jax.jit(lambda table: jattn.paged_attention(X, CACHE, table, [8, 4]))
    both = threading.Barrier(2, timeout=100)

    def run(table):
        with jattn.checking():
            both.wait()
            attend(on_device(table)).block_until_ready()
            both.wait()

    with ThreadPoolExecutor(2) as threads:
        bad, good = (threads.submit(run, [[0, page], [2, 3]]) for page in (9, 1))
    assert "page_table[0, 1] is 9" in str(bad.exception()) and good.exception() is None


def test_checking_works_where_rank_promotion_raises():
    with jax.numpy_rank_promotion("raise"), jattn.checking():
        cache = jax.jit(jattn.append_kv)(CACHE, X, X, *map(on_device, PAGES.values()))
    assert cache.k.sum() == X.size


@pytest.mark.gpu
def test_no_value_is_read_back_by_default():
    x, decay, lengths = jnp.asarray(X), jnp.array([0.1]), on_device([4, 2])
    with jax.transfer_guard_device_to_host("disallow"):
        out, _ = jattn.linear_attention(x, x, x, decay, q_lens=lengths, backend="mosaic")
    assert not out[1, 2:].any()
