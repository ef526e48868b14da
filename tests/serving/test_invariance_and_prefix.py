"""What a request has to do with the others in its batch: nothing with `split_size`, or a prefix in common."""

import jax
import numpy as np
import pytest

import jattn
from tests.support.batches import (
    BF16,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    assert_same_bits,
    filled,
    lengths_of,
    offsets_of,
    packed,
    padded,
    paged,
    random_trees,
)
from tests.support.caches import Quantised


@pytest.mark.parametrize(
    ("size", "options"), [SLOW_TO_INTERPRET(100, {}), FURTHER(1, {"window": (300, None), "sinks": [1.0, 2]})]
)
def test_fixed_splits_give_the_unsplit_value(backend, size, options):
    batch = Batch.random([1, 8, 0, 20], [700, 130, 5, 300])
    batch.check("paged-packed", backend, causal=True, split_size=size, **options)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int4", "float8_e4m3fn"])
def test_blocks_take_several_parts_in_turn(backend, kind):
    lengths = [1, 5] * 12, np.random.default_rng(0).integers(3000, 7000, 24)
    Quantised.random(kind, "head token", *lengths, heads=(16, 4), dims=(32, 32)).check(packed, backend, split_size=128)
    Batch.random(*lengths, heads=(8, 8), dims=(32, 32)).check("paged", backend, causal=True, split_size=64)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("kind", "tokens"), [FURTHER(None, 1), FURTHER(None, 40), FURTHER("int8", 1), FURTHER("int4", 3)]
)
def test_with_split_size_the_bits_do_not_depend_on_the_batch(backend, kind, tokens):
    lengths = [1, 9, tokens, *[1] * 29], [50, 300, 8192, *range(10, 2910, 100)]
    if kind is None:
        batch = Batch.random(*lengths, heads=(4, 1))
        cache, table = paged(batch.k, batch.v, 64, entries=140)
    else:
        batch, cache, table = vars(Quantised.random(kind, "head token", *lengths, heads=(4, 1))).values()
    options, kv_lens = {"split_size": 512, "return_lse": True, "out_dtype": "float32", "backend": backend}, lengths[1]
    alone = jattn.paged_attention(batch.q[2][None], cache, table[2:3, : 8192 // cache.page_size], [8192], **options)
    for lay_out, given in ((packed, {"cu_seqlens_q": offsets_of(batch.q)}), (padded, {"q_lens": lengths[0]})):
        q, places = lay_out(batch.q)
        for among, want in zip(jattn.paged_attention(q, cache, table, kv_lens, **given, **options), alone, strict=True):
            assert_same_bits(among[places[2]], want[0])


def sharing(q_lens, kv_lens, shared, **options):
    """Only the table's first row has the shared pages."""
    batch = Batch.random(q_lens, kv_lens, **options)
    for sequences in (batch.k, batch.v):
        for sequence in sequences:
            sequence[:shared] = sequences[0][: min(shared, len(sequence))]
    cache, table = paged(batch.k, batch.v, 16)
    table[1:, : shared // 16] = -1
    return batch, cache, table


@pytest.mark.parametrize(
    ("lay_out", "heads", "options"),
    [
        (packed, (4, 2), {"sinks": [1.0, 2, 3, 4]}),
        FURTHER(padded, (3, 1), {"window": (650, None), "kv_starts": [0, 0, 0, 5, 0, 0], "softcap": 2.0}),
        FURTHER(padded, (2, 1), {"tree_mask": random_trees([1, 3, 0, 8, 20, 2])}),
        FURTHER(packed, (2, 1), {"alibi_slopes": [0.01, 0.1]}),
        FURTHER(packed, (72, 1), {"causal": False}),
    ],
    ids=["plain", "window", "tree", "alibi", "large group"],
)
@pytest.mark.slow("interpreter")
def test_a_shared_prefix(backend, lay_out, heads, options):
    """One request has no key of its own, one is a prompt, and the last ends within the prefix."""
    q_lens, options = [1, 3, 0, 8, 20, 2], {"causal": True} | options
    batch, cache, table = sharing(q_lens, [700, 640, 700, 660, 680, 100], 645, heads=heads)
    (q, places), tokens = (
        lay_out(batch.q),
        {"q_lens": q_lens} if lay_out is padded else {"cu_seqlens_q": offsets_of(batch.q)},
    )
    results = jattn.paged_attention(
        q,
        cache,
        table,
        lengths_of(batch.k),
        **tokens,
        **options,
        shared_prefix_len=645,
        return_lse=True,
        backend=backend,
    )
    batch.compare(*([np.asarray(x)[place] for place in places] for x in results), **options)


@pytest.mark.parametrize(
    ("kind", "specs"), [SLOW_TO_INTERPRET("int4", "channel+zero token+zero"), FURTHER("float8_e4m3fn", "head head")]
)
def test_a_shared_prefix_in_a_quantised_cache(backend, kind, specs):
    data = Quantised.random(kind, specs, [1] * 6 + [150, 2], np.arange(8) * 20 + 600, heads=(4, 1), shared=600)
    for shared in (600, 0):
        data.check(packed, backend, shared_prefix_len=shared)


@pytest.mark.compiled
@pytest.mark.slow
def test_gradients_reach_the_shared_pages(backend):
    batch, cache, table = sharing([1, 1, 1], [100, 90, 120], 80)

    def gradients(table, **options):
        def loss(q, cache):
            return (
                jattn.paged_attention(q, cache, table, [100, 90, 120], **options, backend=backend)
                .astype("float32")
                .sum()
            )

        return jax.tree.leaves(jax.grad(loss, (0, 1))(np.stack(batch.q), cache))

    spelled = np.where(np.arange(table.shape[1]) < 5, table[0], table)
    for got, want in zip(gradients(table, shared_prefix_len=80), gradients(spelled, split_size=64), strict=True):
        np.testing.assert_allclose(
            *(np.float32(x) for x in (got, want)), atol=2**-6 * float(abs(want).max()), equal_nan=False
        )


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("row", "lengths"),
    [([-1, -1], [0, 4]), ([2, 2], [0, 4]), ([-1, -1], [4, 4])],
    ids=["negative pages", "stale pages", "no query"],
)
def test_an_idle_first_row_does_not_erase_the_shared_prefix(backend, row, lengths):
    values = filled([1, 2, 3, 4, 50, 50]).reshape(3, 2, 1, 16)
    cache, q = jattn.PagedKVCache(0 * values, values), np.zeros((2, 1, 1, 16), BF16)
    options = {"q_lens": [int(not lengths[0]), 1], "shared_prefix_len": 2, "backend": backend}
    out = jattn.paged_attention(q, cache, [row, [0, 1]], lengths, **options)
    assert out[:, 0, 0, 0].tolist() == [0, 2.5]
