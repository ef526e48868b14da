"""Bad index values: harmless to other requests by default, and named in checking mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn

from batches import BF16, FP32, THOROUGH, Batch, assert_same_bits, packed, padded, paged
from gradients import pull_back
from recurrences import Sequences

BAD = [-(2**31), -5, 10**6, 2**31 - 1]


@pytest.mark.thorough
def test_bad_lengths_and_pages_harm_only_their_request(backend):
    batch = Batch.random([12, 1, 1, 12], [40, 300, 300, 40], dims=(16, 16))
    q, (cache, table) = padded(batch.q)[0], paged(batch.k, batch.v, 64)
    cache = jax.tree.map(lambda x: x.at[table[1:3, :5]].set(1), cache)
    for bad in BAD:
        table[1, 1] = table[2, 0] = bad
        options = {"q_lens": [12, 1, bad, 12], "kv_starts": [0, 0, bad, 0], "return_lse": True, "backend": backend}
        out, lse = jattn.paged_attention(q, cache, table, [40, bad, 300, 40], **options)
        Batch(batch.q[::3], batch.k[::3], batch.v[::3]).compare(out[::3], lse[::3], causal=True)
        assert (out[1, 0] >= 0).all() and (out[1, 0] <= 1).all()  # its own values, or zeros


@pytest.mark.parametrize("bad", [*map(THOROUGH, BAD[:-1]), BAD[-1], THOROUGH(7)])
def test_sequences_from_a_bad_offset_on_are_padding(backend, bad):
    batch = Batch.random([20, 30, 40], [20, 30, 40], dims=(16, 16))
    inputs, first = [packed(x)[0] for x in (batch.q, batch.k, batch.v)], Batch(batch.q[:1], batch.k[:1], batch.v[:1])
    for offsets in ([0, 20, bad, 90], [0, 20, bad, bad]):
        out, lse = jattn.varlen_attention(*inputs, offsets, offsets, return_lse=True, backend=backend)
        first.compare([out[:20]], [lse[:20]])
        assert not out[20:].any() and (lse[20:] == -np.inf).all()
        out, states = jattn.linear_attention(
            *inputs, Sequences(**vars(first)).decay, cu_seqlens=offsets, backend=backend
        )
        Sequences(**vars(first)).compare(0, np.asarray(out[:20]), states[0], None)
        assert not out[20:].any() and not states[1:].any()


@pytest.mark.compiled
@pytest.mark.parametrize("op", ["softmax", "linear"])
def test_sequences_from_a_bad_offset_on_have_no_gradient(backend, op):
    def call(q, k, v, offsets):
        if op == "linear":
            return jattn.linear_attention(q, k, v, 0.1, cu_seqlens=offsets, backend=backend)[0]
        return jattn.varlen_attention(q, k, v, offsets, offsets, backend=backend)

    inputs = {name: packed(x, 800)[0] for name, x in vars(Batch.random([20], [20], dims=(16, 16))).items()}
    want = pull_back(call, inputs | {"offsets": [0, 20, 20, 20]}, inputs, inputs["q"])[1]
    assert all(x[:20].any() and not x[20:].any() for x in want.values())
    for bad in [*BAD, 7]:
        got = pull_back(call, inputs | {"offsets": [0, 20, bad, 790]}, inputs, inputs["q"])[1]
        jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.compiled
def test_a_bad_page_or_length_sends_no_gradient_to_other_pages(backend):
    q, pages = np.ones((2, 4, 1, 8), BF16), np.ones((4, 8, 1, 8), BF16)
    for bad in BAD:
        inputs = {"q": q, "cache": jattn.PagedKVCache(pages, pages), "page_table": [[1, bad], [2, bad]]}
        options = {"kv_lens": [8, bad], "causal": False, "backend": backend}
        d_values = pull_back(jattn.paged_attention, inputs | options, ["cache"], q)[1]["cache"].v
        assert (d_values[1] == 0.5).all() and not d_values[[0, 3]].any()


@pytest.mark.compiled
def test_a_bad_offset_far_into_a_large_batch(backend):
    x, offsets = np.ones((300, 1, 8), BF16), np.arange(301)
    offsets[271] = 3
    out = jattn.varlen_attention(x, x, x, offsets, np.arange(301), backend=backend)
    assert (out[:270] == 1).all() and not out[270:].any()


def test_append_with_bad_values_writes_only_its_own_pages(backend):
    cache, new = (
        jattn.PagedKVCache.empty(4, 8, 1, 8, BF16),
        np.ones((9, 1, 8), BF16) * np.repeat([1, 2, 3], 3).astype(BF16)[:, None, None],
    )
    for bad in BAD:
        for offsets, lengths in (([0, 3, 6, 9], [3, bad, 3]), ([0, 3, 6, bad], [3, 3, 3])):
            after = jattn.append_kv(cache, new, new, [[0], [1], [2]], lengths, cu_seqlens=offsets, backend=backend)
            assert all(set(np.unique(after.v[page]).tolist()) <= {0, value} for page, value in enumerate([1, 2, 3, 0]))
            assert (after.v[0, :3] == 1).all()


def test_a_slot_out_of_range_is_padding(backend):
    Sequences.random([3, 1, 3, 1, 3], dims=(16, 16)).check_pool(packed, backend, slots=[7, 2**32 + 1, -9, 10**6, 1])


X, POOL = np.ones((2, 4, 1, 8), BF16), np.zeros((3, 1, 8, 8), FP32)
FLAT, CACHE = X.reshape(8, 1, 8), jattn.PagedKVCache.empty(4, 4, 1, 8, BF16)
PAGES = {"page_table": [[0, 1], [2, -1]], "kv_lens": [8, 4]}


def tree(last_row=(1, 0, 1, 1)):
    return np.array([np.tri(4), [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], last_row]], bool)


CALLS = {
    "dense": (functools.partial(jattn.attention, X, X, X), {"q_lens": [4, 0], "kv_lens": [0, 4], "kv_starts": [0, 9]}),
    "pairs": (
        functools.partial(jattn.attention, X, X, X, dropout_key=jax.random.key(0)),
        {"mask": [1.0, 0, 1, 1], "dropout_rate": 0.5},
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


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dense", {"q_lens": [4, 5]}, r"q_lens\[1\] is 5"),
        ("dense", {"kv_lens": [-1, 4]}, r"kv_lens\[0\] is -1"),
        ("dense", {"kv_starts": [0, -2]}, r"kv_starts\[1\] is -2"),
        ("dense", {"window": [3, -1]}, r"window\[1\].*must be >= 0"),
        ("pairs", {"mask": [0.0, 0, 0, -np.inf]}, "mask.*0 .* 1"),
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
    ],
)
def test_checking_names_the_value(name, change, message, jitted):
    function, good = CALLS[name]
    function = jax.jit(function) if jitted else function
    with jattn.checking():
        function(**good)
    with pytest.raises(ValueError, match=message), jattn.checking():
        function(**good | change)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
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
def test_checking_names_a_bad_tree_path_or_position(name, change, message):
    function, good = jax.jit(CALLS[name][0]), CALLS[name][1]
    with jattn.checking():
        function(**good)
    with pytest.raises(ValueError, match=message), jattn.checking():
        function(**good | change)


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
