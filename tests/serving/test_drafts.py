"""Speculative decoding: verifying chains and trees, and committing what is accepted."""

import jax
import numpy as np
import pytest

import jattn
from tests.support import caches, oracle
from tests.support.batches import (
    BF16,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    offsets_of,
    on_device,
    packed,
    padded,
    paged,
    random_trees,
    unpack,
)
from tests.support.recurrences import Sequences


@pytest.mark.parametrize(
    ("form", "sizes", "options"),
    [
        ("paged", [20, 3], {}),
        SLOW_TO_INTERPRET("paged-packed", [70, 8, 0, 1], {"window": (2, None), "alibi_slopes": [0.5, 0.1]}),
        FURTHER("paged-packed", [128, 5], {"softcap": 3.0, "sinks": [1.0, 2.0]}),
        FURTHER("paged", [128, 100], {"window": (140, 0), "kv_starts": [3, 70]}),
        FURTHER("paged", [64, 9], {"split_size": 128, "alibi_slopes": [0.5, 0.1]}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_node_sees_its_ancestors_and_all_earlier_keys(backend, form, sizes, options):
    batch = Batch.random(sizes, np.add(sizes, [310, 0, 5, 64][: len(sizes)]))
    batch.check(form, backend, causal=True, tree_mask=random_trees(sizes, shuffled=True), **options)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("form", ["paged", "paged-packed"])
def test_a_tree_may_end_anywhere_in_a_tile(backend, form):
    sizes = [8] + [3] * 20
    Batch.random(sizes, [8, *range(60, 80)]).check(form, backend, causal=True, tree_mask=random_trees(sizes))


@pytest.mark.compiled
@pytest.mark.slow
def test_the_queries_may_be_the_last_nodes_or_end_in_a_tree(backend):
    trees = random_trees([12])
    for count, tokens in ((5, {}), (30, {"cu_seqlens_q": [0, 30]})):
        batch = Batch.random([count], [100])
        q, options = batch.q[0] if tokens else batch.q[0][None], {"window": (40, None), "causal": True}
        out = jattn.paged_attention(
            q, *paged(batch.k, batch.v, 16), [100], tree_mask=trees, **tokens, **options, backend=backend
        )
        expected = (batch.expected(0, dtype, tree=trees[0], **options)[0] for dtype in (None, BF16))
        oracle.check(np.asarray(out).reshape(batch.q[0].shape), *expected)


def deepest_paths(trees, sizes, steps=None):
    paths = np.full((len(sizes), steps or max(sizes)), -1)
    for b, size in enumerate(sizes):
        if size:
            path = oracle.path_to(tree := trees[b, :size, :size], tree.sum(axis=1).argmax())
            paths[b, : len(path)] = path
    return paths


@pytest.mark.parametrize(
    ("kind", "specs", "sizes"),
    [("int4", "token+zero token", [9, 0, 4]), FURTHER("float8_e4m3fn", "head token", [128, 1, 70])],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_commit_moves_the_path_and_nothing_else(backend, kind, specs, sizes):
    lengths, trees = np.add(sizes, [14, 5, 0]), random_trees(sizes, shuffled=True)
    data, paths = (
        caches.Quantised.random(kind, specs, [0] * 3, lengths, heads=(2, 2), dims=(96, 32)),
        deepest_paths(trees, sizes),
    )
    after = jattn.commit_kv(data.cache, data.table, lengths, sizes, paths, backend=backend)
    for old, new in zip(*map(jax.tree.leaves, (data.cache, after)), strict=True):
        want = np.array(old)
        for table, root, path in zip(data.table, lengths - sizes, paths, strict=True):
            source, destination = (
                (table[keys // 16], keys % 16) for keys in (root + path[path >= 0], root + np.flatnonzero(path >= 0))
            )
            if old.ndim > 2:
                want[destination] = np.asarray(old)[source]
        assert_same_bits(new, want)


@pytest.mark.compiled
@pytest.mark.slow
def test_commit_takes_any_dims(backend):
    k, v = (np.arange(3 * dim, dtype=FP32).reshape(1, 3, 1, dim) for dim in (16, 7))
    cache = jattn.commit_kv(jattn.PagedKVCache(k, v), [[0]], [3], 3, [[2, 0]], backend=backend)
    assert (cache.k == k[:, [2, 0, 2]]).all() and (cache.v == v[:, [2, 0, 2]]).all()


@pytest.mark.compiled
@pytest.mark.parametrize("kind", ["bfloat16", FURTHER("int8")])
def test_verify_and_commit_equal_decoding_one_at_a_time(backend, kind):
    batch, tables, table = (
        Batch.random([50] * 2, [50] * 2, heads=(4, 2)),
        jattn.rotary_tables(64, 64),
        np.arange(8).reshape(2, 4),
    )
    scales = {} if kind == "bfloat16" else dict.fromkeys(("k_scale", "v_scale"), "per_token")
    inputs, trees = [np.stack(x) for x in vars(batch).values()], random_trees([20, 20])

    def step(cache, tokens, lengths, **options):
        q, k, v = (np.take_along_axis(x, tokens[..., None, None], axis=1) for x in inputs)
        q, cache = jattn.rotary_append_kv(cache, q, k, v, *tables, table, lengths, **options, backend=backend)
        return oracle.wide(jattn.paged_attention(q, cache, table, lengths, **options, backend=backend)), cache

    _, cache = step(jattn.PagedKVCache.empty(8, 16, 2, 64, kind, **scales), np.tile(np.arange(30), (2, 1)), [30, 30])
    verified, drafted = step(cache, np.tile(np.arange(30, 50), (2, 1)), [50, 50], tree_mask=trees)
    paths = deepest_paths(trees, [20, 20])[:, :4]
    drafted = jattn.commit_kv(drafted, table, [50, 50], 20, paths, backend=backend)
    for i, nodes in enumerate(paths.T):
        out, cache = step(cache, 30 + nodes[:, None], [31 + i] * 2)
        np.testing.assert_allclose(verified[[0, 1], nodes], out[:, 0], atol=2**-6 * abs(out).max())
    for name, pages in zip("kkvv", [*table] * 2, strict=True):
        np.testing.assert_array_equal(*(caches.values(x, name, pages, 34) for x in (drafted, cache)))


class Drafts:
    """Request 1 has no state, and the last is padding. Slots that none should read hold NaN."""

    def __init__(self, sizes, lay_out, backend, **options):
        self.data, self.slots = Sequences.random(sizes, **options), [*range(len(sizes), 1, -1), -1]
        self.pool, self.has_state = self.data.states(len(sizes) + 1), np.arange(len(sizes)) != 1
        self.pool[[0, 1, self.slots[1]]] = np.nan
        (self.q, self.places), self.k, self.v = lay_out(self.data.q), lay_out(self.data.k)[0], lay_out(self.data.v)[0]
        tokens = {"q_lens": sizes} if lay_out is padded else {"cu_seqlens": offsets_of(self.data.q)}
        self.options = tokens | {"has_state": self.has_state, "backend": backend}
        self.operands = self.k, self.v, self.data.decay, self.pool, self.slots

    def own(self, b, nodes=slice(None)):
        data = self.data
        return (
            data.q[b][nodes],
            data.k[b][nodes],
            data.v[b][nodes],
            data.decay,
            self.pool[self.slots[b]] if b != 1 else None,
        )

    def check_outputs(self, out, trees=None):
        for b, got in enumerate(unpack(out, self.places[:-1], 0)):
            if trees is None:
                expected = (oracle.recurrence(*self.own(b), dtype=x)[0] for x in (None, got.dtype.type))
            else:
                tree = trees[b, : len(got), : len(got)]
                expected = (oracle.tree_recurrence(*self.own(b), tree, dtype=x) for x in (None, got.dtype.type))
            oracle.check(got, *expected)

    def check_pool(self, after, paths):
        untouched = np.ones(len(self.pool), bool)
        for b, path in enumerate(paths[:-1]):
            if len(path):
                oracle.check_state(np.asarray(after[self.slots[b]]), oracle.recurrence(*self.own(b, path))[1])
                untouched[self.slots[b]] = False
        assert_same_bits(np.asarray(after)[untouched], self.pool[untouched])


@pytest.mark.parametrize(
    ("sizes", "lay_out", "options"),
    [
        ([4, 2, 0, 3], padded, {"heads": (6, 2), "dims": (32, 40)}),
        SLOW_TO_INTERPRET([70, 9, 8, 0, 5], packed, {"heads": (1, 1)}),
        FURTHER([3, 1, 20, 2], padded, {"dims": (256, 256), "dtype": FP16}),
        FURTHER([3, 1, 4, 2], padded, {"dims": (128, 128)}),
        FURTHER([3, 1, 4, 2], packed, {"dims": (59, 7)}),
        SLOW_TO_INTERPRET([3, 1, 4, 2], packed, {"dims": (96, 80)}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_chain_is_verified_and_replayed(backend, sizes, lay_out, options):
    drafts = Drafts(sizes, lay_out, backend, **options)
    drafts.check_outputs(jattn.verify_linear_attention(drafts.q, *drafts.operands, **drafts.options))
    accepted = [sizes[0] - 1, *sizes[1:]]
    drafts.check_pool(
        jattn.commit_linear_attention(*drafts.operands, accepted, **drafts.options), [np.arange(n) for n in accepted]
    )


@pytest.mark.parametrize(
    ("lay_out", "rows", "options"),
    [
        (packed, [2, 4, 0, -1, 1], {"heads": (2, 1)}),
        FURTHER(padded, None, {"dims": (128, 128)}),
        FURTHER(padded, None, {"dims": (59, 7)}),
    ],
)
def test_snapshots_hold_each_state_and_commit_one(backend, lay_out, rows, options):
    sizes, drafts = [3, 2, 0, 4, 2], Drafts([3, 2, 0, 4, 2], lay_out, backend, **options)
    before = np.full((5, 4, *drafts.pool.shape[1:]), 9, FP32)
    out, snapshots = jattn.verify_linear_attention(
        drafts.q, *drafts.operands, snapshots=before, snapshot_rows=rows, **drafts.options
    )
    drafts.check_outputs(out)
    want = oracle.wide(before)
    for b, row in enumerate((rows or range(5))[:-1]):
        for step in range(sizes[b] * (row >= 0)):
            want[row, step] = oracle.recurrence(*drafts.own(b, slice(step + 1)))[1]
    oracle.check_state(np.asarray(snapshots), want)
    after = jattn.commit_snapshots(
        snapshots, drafts.pool, drafts.slots, [2, 2, 0, 4, 1], snapshot_rows=rows, backend=backend
    )
    drafts.check_pool(after, [np.arange(n) for n in (2, 2, 0, 0 if rows else 4, 0)])


@pytest.mark.parametrize(
    ("sizes", "lay_out", "options"),
    [
        ([20, 5, 0, 3], packed, {"heads": (2, 1), "dims": (64, 72)}),
        FURTHER([128, 65, 2], padded, {"heads": (1, 1), "dims": (32, 32), "dtype": FP16}),
        FURTHER([70, 9, 2], packed, {"heads": (1, 1), "dims": (256, 59)}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_tree_is_verified_and_its_path_replayed(backend, sizes, lay_out, options):
    drafts, trees = Drafts(sizes, lay_out, backend, **options), random_trees(sizes, shuffled=True)
    drafts.check_outputs(
        jattn.verify_linear_attention(drafts.q, *drafts.operands, tree_mask=trees, **drafts.options), trees
    )
    paths = deepest_paths(trees, sizes)
    drafts.check_pool(
        jattn.commit_linear_attention(*drafts.operands, paths, **drafts.options), [x[x >= 0] for x in paths]
    )


@pytest.mark.compiled
def test_a_deep_tree_with_a_strong_decay(backend):
    x, pool = np.ones((1, 64, 1, 32), BF16), np.zeros((1, 1, 32, 32), FP32)
    out = jattn.verify_linear_attention(
        x, x, x, 1.4, pool, [0], tree_mask=np.tri(64, dtype=bool)[None], backend=backend
    )
    oracle.check(
        np.asarray(out[0]), *(oracle.recurrence(x[0], x[0], x[0], 1.4, dtype=dtype)[0] for dtype in (None, BF16))
    )


@pytest.mark.compiled
def test_linear_verify_and_commit_equal_steps(backend):
    data, trees, slots = Sequences.random([9, 9]), random_trees([9, 9]), [2, 0]
    (q, k, v), pool, paths = (
        map(np.stack, (data.q, data.k, data.v)),
        data.states(3),
        deepest_paths(trees, [9, 9])[:, :3],
    )
    verified = oracle.wide(
        jattn.verify_linear_attention(q, k, v, data.decay, pool, slots, tree_mask=trees, backend=backend)
    )
    committed = jattn.commit_linear_attention(k, v, data.decay, pool, slots, paths, backend=backend)
    for nodes in paths.T:
        out, pool = jattn.segmented_linear_attention(
            *(x[[0, 1], nodes, None] for x in (q, k, v)), data.decay, pool, slots, backend=backend
        )
        np.testing.assert_allclose(verified[[0, 1], nodes], oracle.wide(out[:, 0]), atol=2**-6 * abs(verified).max())
    np.testing.assert_allclose(committed, pool, atol=1e-5)


@pytest.mark.compiled
def test_a_path_ends_at_its_first_negative_entry(backend):
    pages, table = np.arange(16).astype(BF16).reshape(4, 4, 1, 1) * np.ones(8, BF16), [[0], [1], [2], [-1]]
    paths = on_device([[2, -5, 3], [1, -1, 1], [-(2**31), 1, 1], [2, 1, 0]])
    cache = jattn.commit_kv(jattn.PagedKVCache(pages, pages), table, [4] * 4, 3, paths, backend=backend)
    assert cache.v[:, :, 0, 0].tolist() == [[0, 3, 2, 3], [4, 6, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]]
    x, pool, slots = pages[:, 1:], np.zeros((4, 1, 8, 8), FP32), on_device([0, 1, 2, 4])
    after = jattn.commit_linear_attention(np.ones_like(x), x, 0, pool, slots, paths, backend=backend)
    assert after[:, 0, 0, 0].tolist() == [3, 6, 0, 0]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=["no requests", "no tokens"])
def test_empty_calls_change_nothing(shape):
    x, pool, ones = np.ones((*shape, 1, 8), BF16), np.ones((2, 1, 8, 8), FP32), np.ones(shape[0], int)
    cache, pages = jattn.PagedKVCache.empty(2, 4, 1, 8, "int8"), (ones[:, None], ones)
    tables, snapshots, path = jattn.rotary_tables(4, 4), np.stack([2 * pool] * 2), np.zeros(shape, int)
    (q, appended), (out, taken) = (
        jattn.rotary_append_kv(cache, x, x, x, *tables, *pages),
        jattn.verify_linear_attention(x, x, x, 0, pool, ones, snapshots=snapshots),
    )
    trees, narrow = np.ones((shape[0], 3, 3), bool), {"out_dtype": "int8", "out_scale": 1, "out_shift": np.ones((1, 8))}
    others = jattn.apply_rotary(x, *tables), jattn.paged_attention(x, cache, *pages, tree_mask=trees, **narrow)
    assert {y.shape for y in (q, out, *others)} == {x.shape}
    pools = (
        jattn.commit_linear_attention(x, x, 0, pool, ones, path),
        jattn.commit_snapshots(snapshots, pool, ones, 0 * ones),
    )
    got = appended, jattn.commit_kv(cache, *pages, 1, path), taken, *pools
    jax.tree.map(assert_same_bits, got, (cache, cache, snapshots, pool, pool))
