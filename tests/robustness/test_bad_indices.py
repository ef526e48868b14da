"""A bad value on the device makes its request's results NaN, leaves the others right, and writes nothing stray."""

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
    on_device,
    packed,
    padded,
    paged,
)
from tests.support.gradients import pull_back
from tests.support.recurrences import Sequences

BAD = [-(2**31), -5, 10**6, 2**31 - 1]
ZEROS = filled([0] * 4, 32)[None]
RAMP = filled([1, 2, 3, 4], 32)[None]


def all_nan(*arrays):
    return all(np.isnan(oracle.wide(x)).all() for x in arrays)


@pytest.mark.parametrize(
    ("tokens", "keys", "options"),
    [
        SLOW_TO_INTERPRET(1, 300, {}),
        COMPILED(12, 300, {}),
        FURTHER(200, 300, {}),
        FURTHER(1, 9000, {}),
        FURTHER(3, 900, {"split_size": 128}),
        FURTHER(3, 900, {"shared_prefix_len": 0}),
    ],
    ids=str,
)
def test_a_bad_length_or_page_spoils_only_its_request(backend, tokens, keys, options):
    batch = Batch.random([tokens] * 7, [keys] * 7, dims=(16, 16))
    q, (cache, table) = padded(batch.q)[0], paged(batch.k, batch.v, 64)
    for bad in BAD:
        table[1, 0] = table[2, (keys - 1) // 64] = bad
        indices = {
            "page_table": table,
            "kv_lens": [keys, keys, keys, bad, keys, keys, keys],
            "q_lens": [tokens] * 4 + [bad, tokens, tokens],
            "kv_starts": [0] * 5 + [-abs(bad), 0],
        }
        indices = {name: on_device(x) for name, x in indices.items()}
        out, lse = jattn.paged_attention(q, cache, **indices, **options, return_lse=True, backend=backend)
        Batch(batch.q[::6], batch.k[::6], batch.v[::6]).compare(out[::6], lse[::6], causal=True)
        assert all_nan(out[1:6], lse[1:6])


@pytest.mark.parametrize("dtype", [FURTHER("int8"), FURTHER("int4"), FURTHER(FP8)])
def test_a_missing_page_of_a_quantised_cache(backend, dtype):
    cache = jattn.append_kv(jattn.PagedKVCache.empty(2, 2, 1, 32, dtype), ZEROS, RAMP, [[0, 1]], [4], backend=backend)
    q = np.zeros((2, 1, 1, 32), BF16)
    out = jattn.paged_attention(q, cache, on_device([[0, -1], [0, 1]]), [4, 4], backend=backend)
    assert all_nan(out[0])
    np.testing.assert_allclose(oracle.wide(out[1]), 2.5, rtol=2**-7)


@pytest.mark.compiled
def test_a_page_that_holds_no_visible_key_may_be_anything(backend):
    cache, table = jattn.PagedKVCache(*(x.reshape(2, 2, 1, 32) for x in (ZEROS, RAMP))), on_device([[-7, 1, 10**6]])
    for hiding in ({"window": (1, None)}, {"kv_starts": [2]}):
        assert (jattn.paged_attention(ZEROS[:, :1], cache, table, [4], **hiding, backend=backend) == 3.5).all()


@pytest.mark.parametrize("bad", [*map(SLOW_TO_INTERPRET, BAD[:-1]), BAD[-1], SLOW_TO_INTERPRET(7)])
def test_the_requests_from_a_bad_offset_on_are_nan(backend, bad):
    batch = Batch.random([20, 30, 40], [20, 30, 40], dims=(16, 16))
    inputs, first = [packed(x)[0] for x in (batch.q, batch.k, batch.v)], Batch(batch.q[:1], batch.k[:1], batch.v[:1])
    offsets, sequences = on_device([0, 20, bad, 90]), Sequences(**vars(first))
    out, lse = jattn.varlen_attention(*inputs, offsets, offsets, return_lse=True, backend=backend)
    first.compare([out[:20]], [lse[:20]])
    assert all_nan(out[20:], lse[20:])
    out, states = jattn.linear_attention(*inputs, sequences.decay, cu_seqlens=offsets, backend=backend)
    sequences.compare(0, np.asarray(out[:20]), states[0], None)
    assert all_nan(out[20:], states[1:])


@pytest.mark.compiled
@pytest.mark.parametrize("padding", [0, -1, 20])
def test_offsets_that_are_padded_at_their_end_are_idle(backend, padding):
    x, offsets = np.ones((50, 1, 16), BF16), on_device([0, 20, padding, padding])
    out, lse = jattn.varlen_attention(x, x, x, offsets, offsets, return_lse=True, backend=backend)
    assert (out[:20] == 1).all() and not out[20:].any() and (lse[20:] == -np.inf).all()
    out, states = jattn.linear_attention(x, x, x, 0, cu_seqlens=offsets, backend=backend)
    assert (states[0] == 20).all() and not states[1:].any() and not out[20:].any()


@pytest.mark.compiled
@pytest.mark.parametrize("op", ["softmax", "linear"])
def test_the_requests_before_a_bad_offset_keep_their_gradients(backend, op):
    def call(q, k, v, offsets):
        if op == "linear":
            return jattn.linear_attention(q, k, v, 0.1, cu_seqlens=offsets, backend=backend)[0]
        return jattn.varlen_attention(q, k, v, offsets, offsets, backend=backend)

    inputs = {name: packed(x, 800)[0] for name, x in vars(Batch.random([20], [20], dims=(16, 16))).items()}
    want = pull_back(call, inputs | {"offsets": on_device([0, 20, 20, 20])}, inputs, inputs["q"])[1]
    assert all(x[:20].any() and not x[20:].any() for x in want.values())
    for bad in [*BAD, 7]:
        got = pull_back(call, inputs | {"offsets": on_device([0, 20, bad, 790])}, inputs, inputs["q"])[1]
        for name in want:
            assert_same_bits(got[name][:20], want[name][:20])


@pytest.mark.compiled
def test_a_bad_page_or_length_sends_no_gradient_to_other_pages(backend):
    q, pages = np.ones((2, 4, 1, 8), BF16), np.ones((4, 8, 1, 8), BF16)
    for bad in BAD:
        inputs = {"q": q, "cache": jattn.PagedKVCache(pages, pages), "page_table": on_device([[1, bad], [2, bad]])}
        options = {"kv_lens": on_device([8, bad]), "causal": False, "backend": backend}
        d_values = pull_back(jattn.paged_attention, inputs | options, ["cache"], q)[1]["cache"].v
        assert (d_values[1] == 0.5).all() and not d_values[[0, 3]].any()


@pytest.mark.compiled
def test_a_bad_offset_far_into_a_large_batch(backend):
    x, offsets = np.ones((300, 1, 8), BF16), np.arange(301)
    offsets[271] = 3
    for pair in ((offsets, np.arange(301)), (np.arange(301), offsets)):
        out = jattn.varlen_attention(x, x, x, *map(on_device, pair), backend=backend)
        assert (out[:270] == 1).all() and all_nan(out[270:])


def test_append_with_bad_values_writes_only_its_own_pages(backend):
    cache, new = jattn.PagedKVCache.empty(4, 8, 1, 8, BF16), filled(np.repeat([1, 2, 3], 3), 8)
    for bad in BAD:
        for offsets, lengths in (([0, 3, 6, 9], [3, bad, 3]), ([0, 3, 6, bad], [3, 3, 3])):
            places = {"page_table": [[0], [1], [2]], "kv_lens": on_device(lengths), "cu_seqlens": on_device(offsets)}
            after = jattn.append_kv(cache, new, new, **places, backend=backend)
            assert all(set(np.unique(after.v[page]).tolist()) <= {0, value} for page, value in enumerate([1, 2, 3, 0]))
            assert (after.v[0, :3] == 1).all()


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("table", "length"), [([1], 4), ([0, 4], 4), ([0, 1], 2)], ids=["past the table", "no such page", "no q_lens"]
)
def test_attention_after_an_append_that_lost_tokens_is_nan(backend, table, length):
    places = on_device([table]), on_device([length])
    cache = jattn.append_kv(jattn.PagedKVCache.empty(4, 2, 1, 32, BF16), ZEROS, RAMP, *places, backend=backend)
    assert all_nan(jattn.paged_attention(ZEROS[:, :1], cache, *places, backend=backend))


@pytest.mark.parametrize("tokens", [1, COMPILED(3), FURTHER(100)])
def test_a_slot_past_the_pool_is_nan_and_a_negative_one_idle(backend, tokens):
    x, pool = np.ones((4, tokens, 1, 16), BF16), np.zeros((3, 1, 16, 16), FP32)
    out, after = jattn.segmented_linear_attention(x, x, x, 0, pool, on_device([3, 2**32 + 1, -9, 1]), backend=backend)
    assert all_nan(out[:2]) and not out[2].any() and (out[3, -1] == 4 * tokens).all()
    assert after[:, 0, 0, 0].tolist() == [0, tokens, 0]


@pytest.mark.compiled
@pytest.mark.parametrize("limit", ["tree_mask", "snapshots"])
def test_a_packed_draft_that_is_too_long_is_nan(backend, limit):
    x, pool = np.ones((7, 1, 16), BF16), np.zeros((2, 1, 16, 16), FP32)
    room = {"tree_mask": np.stack([np.tri(3, dtype=bool)] * 2), "snapshots": np.zeros((2, 3, 1, 16, 16), FP32)}
    made = jattn.verify_linear_attention(
        x, x, x, 0, pool, [0, 1], cu_seqlens=on_device([0, 4, 7]), **{limit: room[limit]}, backend=backend
    )
    out = jax.tree.leaves(made)[0]
    assert all_nan(out[:4]) and out[4:, 0, 0].tolist() == [4, 8, 12]


def paths_of(steps, *rows):
    return on_device([[*row, *[-1] * (steps - len(row))] for row in rows])


@pytest.mark.parametrize(("dtype", "steps"), [(BF16, 3), FURTHER("int8", 128), FURTHER(FP8, 20)])
def test_attention_after_a_commit_of_a_bad_path_is_nan(backend, dtype, steps):
    """The paths are a good one, then too far, padded with zeros, in too large a tree, and those of idle requests."""
    table = np.arange(6)[:, None]
    new = [np.repeat(x, 6, axis=0) for x in (ZEROS, RAMP)]
    cache = jattn.append_kv(jattn.PagedKVCache.empty(6, 4, 1, 32, dtype), *new, table, [4] * 6, backend="xla")
    paths = paths_of(steps, [0, 2], [0, 3], [0, 2, 0], [0, 2], [7], [7])
    cache = jattn.commit_kv(cache, table, [4, 4, 4, 4, 0, 4], on_device([3, 3, 3, 5, 3, 0]), paths, backend=backend)
    for reader in {"xla", backend}:
        out = jattn.paged_attention(new[0][:, :1], cache, table, [3] * 6, backend=reader)
        np.testing.assert_allclose(oracle.wide(out[:, 0, 0, 0]), [7 / 3, *[np.nan] * 3, 2, 2], rtol=2**-7)


@pytest.mark.parametrize("steps", [None, COMPILED(3), COMPILED(128)])
def test_a_replay_of_a_bad_path_or_length_spoils_its_slot(backend, steps):
    """The last two requests are idle, by their slot and by their length."""
    x = np.ones((6, 3, 1, 16), BF16)
    accepted = on_device([2, 4, -1, 2, 9, 9])
    if steps is not None:
        accepted = paths_of(steps, [0, 2], [0, 2**31], [0, 2, 0], [0, 2], [9], [9])
    options = {"q_lens": on_device([3, 3, 3, 4, 3, 0]), "backend": backend}
    pool = jattn.commit_linear_attention(
        x, x, 0, np.ones((6, 1, 16, 16), FP32), [0, 1, 2, 3, -1, 5], accepted, **options
    )
    assert (pool[0] == 3).all() and all_nan(pool[1:4]) and (pool[4:] == 1).all()


@pytest.mark.compiled
def test_a_repeat_at_the_end_of_the_longest_path(backend):
    x = np.ones((2, 128, 1, 16), BF16)
    paths = on_device([list(range(128)), [*range(127), 126]])
    pool = jattn.commit_linear_attention(x, x, 0, np.zeros((2, 1, 16, 16), FP32), [0, 1], paths, backend=backend)
    assert (pool[0] == 128).all() and all_nan(pool[1])


def test_a_row_or_a_step_past_the_snapshots(backend):
    x = np.ones((5, 3, 1, 16), BF16)
    pool = np.ones((5, 1, 16, 16), FP32)
    options = {"snapshot_rows": on_device([0, 3, 1, 2, -1]), "backend": backend}
    snapshots = np.zeros((3, 3, 1, 16, 16), FP32)
    out, snapshots = jattn.verify_linear_attention(x, x, x, 0, pool, np.arange(5), snapshots=snapshots, **options)
    np.testing.assert_array_equal(oracle.wide(out[:, -1, 0, 0]), [16, np.nan, 16, 16, 16])
    pool = jattn.commit_snapshots(snapshots, pool, np.arange(5), on_device([2, 2, 4, -1, 2]), **options)
    assert (pool[0] == 3).all() and all_nan(pool[1:4]) and (pool[4] == 1).all()


@pytest.mark.compiled
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_negative_decay_spoils_its_head(backend, tokens):
    x = np.ones((1, tokens, 2, 16), BF16)
    out, state = jax.jit(lambda decay: jattn.linear_attention(x, x, x, decay, backend=backend))(jnp.array([-0.5, 0]))
    assert all_nan(out[:, :, 0], state[:, 0]) and (state[:, 1] == tokens).all()


@pytest.mark.compiled
@pytest.mark.parametrize("queries", [1, FURTHER(200)])
def test_a_cache_whose_scales_were_reset_to_zero(backend, queries):
    cache = jax.tree.map(jnp.zeros_like, jattn.PagedKVCache.empty(2, 2, 1, 32, "int8", k_scale=0.05, v_scale=0.05))

    @jax.jit
    def serve(cache):
        cache = jattn.append_kv(cache, ZEROS, RAMP, [[0, 1]], [4], backend=backend)
        q = np.zeros((1, queries, 1, 32), BF16)
        return jattn.paged_attention(q, cache, [[0, 1]], [4], causal=False, backend=backend)

    assert all_nan(serve(cache))


@pytest.mark.compiled
@pytest.mark.parametrize(
    "option", [{"window": (-2, 0)}, {"softcap": -1.0}, {"dropout_rate": 1.0, "dropout_key": np.zeros(2, np.uint32)}]
)
def test_a_traced_option_out_of_range(backend, option):
    assert all_nan(jax.jit(lambda option: jattn.attention(ZEROS, ZEROS, RAMP, **option, backend=backend))(option))


@pytest.mark.compiled
def test_an_int8_output_has_minus_128_for_nan(backend):
    narrow = {"out_dtype": "int8", "out_scale": 0.5, "backend": backend}
    for length, want in ((4, 5), (5, -128)):
        assert (jattn.attention(ZEROS, ZEROS, RAMP, kv_lens=on_device([length]), **narrow) == want).all()
