"""Masks as functions, blocks, segment ids and arrays, against the dense masks that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn._softmax.options import Options
from pallas_kernels.portable.order_tiles import order_tiles
from pallas_kernels.problems import tile_lists
from pallas_kernels.problems.tile_kinds import TileShape
from tests.support import oracle, rules
from tests.support.batches import (
    COMPILED,
    FURTHER,
    SLOW_TO_INTERPRET,
    Batch,
    lengths_of,
    normal,
    offsets_of,
    random_trees,
)
from tests.support.gradients import check_gradients

NAMES = list(rules.rules(np, 1, 1, 8))
WIDE_NAMES = list(rules.wide_rules(np.asarray, 1, 8))
EVERYDAY = "packed", "window by head", "table by distance", "block diffusion"


def shape_of(batch):
    return len(batch.q), batch.q[0].shape[1], max(lengths_of(batch.q)), max(lengths_of(batch.k))


def rule_and_mask(name, shape):
    sizes = *shape[:2], max(shape[2:])
    return rules.rules(jnp, *sizes)[name], rules.dense(rules.rules(np, *sizes)[name], shape)


def check_rule(batch, backend, name, *, built=False, **options):
    rule, mask = rule_and_mask(name, shape_of(batch))
    given = jattn.block_mask(rule, mask.shape) if built else rule
    check_gradients(batch, "dense", backend, mask=given, means={"mask": mask}, **options)


@pytest.mark.parametrize("name", [COMPILED(name) if name in EVERYDAY else FURTHER(name) for name in NAMES])
def test_a_rule_gives_what_its_dense_mask_does(backend, name):
    check_rule(Batch.random([530, 333], [601, 333], heads=(4, 2), dims=(128, 128)), backend, name)


@pytest.mark.parametrize(
    "name", [COMPILED(name) if name in ("hashes", "seconds") else FURTHER(name) for name in WIDE_NAMES]
)
def test_a_rule_computes_with_all_64_bits(backend, name):
    batch = Batch.random([530, 333], [601, 333], heads=(4, 2), dims=(128, 128))
    means = {"mask": rules.dense(rules.wide_rules(np.asarray, 2, 601)[name], shape_of(batch))}
    with jax.enable_x64(True):
        check_gradients(batch, "dense", backend, mask=rules.wide_rules(jnp.asarray, 2, 601)[name], means=means)


@pytest.mark.parametrize(("name", "blocks"), [("hashes", 0.4), ("nanoseconds", 0.2), ("seconds", 0.2)])
def test_64_bits_skip_no_less(name, blocks):
    with jax.enable_x64(True):
        mask = jattn.block_mask(rules.wide_rules(jnp.asarray, 2, 4096)[name], (2, 1, 4096, 4096))
    assert np.mean(np.asarray(mask.kinds) != 0) < blocks


@pytest.mark.parametrize(("name", "deterministic"), [("packed", False), SLOW_TO_INTERPRET("window by head", True)])
def test_a_short_call_with_lists(backend, name, deterministic):
    check_rule(Batch.random([270], [270], dims=(32, 32)), backend, name, deterministic=deterministic)


@pytest.mark.parametrize(
    ("form", "deterministic"), [COMPILED("dense", False), FURTHER("dense", True), FURTHER("packed", False)]
)
def test_nan_before_and_after_the_live_keys_reaches_no_listed_tile(backend, form, deterministic):
    batch = Batch.random([300, 140], [1000, 700], heads=(4, 2), dims=(128, 128))
    batch.hide(0, slice(700 - 333))
    batch.hide(1, slice(300))
    options = {"window": (333, 5), "kv_starts": [0, 300], "deterministic": deterministic}
    starts = [(0, 0), (300, 1000) if form == "packed" else (0, 0)]
    rule, whole = rule_and_mask("stripes by head", (2, 4, 2000, 2000))
    means = {"mask": np.stack([mask[:, i : i + 300, j : j + 1000] for mask, (i, j) in zip(whole, starts, strict=True)])}
    check_gradients(batch, form, backend, mask=rule, means=means, **options)


@pytest.mark.parametrize(
    ("name", "dims", "heads", "deterministic"),
    [
        FURTHER("images", (64, 64), (8, 1), False),
        FURTHER("images", (64, 64), (3, 3), True),
        FURTHER("stripes by head", (128, 128), (6, 2), True),
        FURTHER("stripes by head", (64, 64), (4, 1), False),
        FURTHER("chunks", (192, 128), (2, 2), False),
        FURTHER("packed", (256, 256), (4, 2), False),
        FURTHER("prefix", (20, 36), (16, 1), True),
    ],
    ids=str,
)
def test_every_head_dim_in_both_backward_passes(backend, name, dims, heads, deterministic):
    batch = Batch.random([515, 130], [515, 400], heads=heads, dims=dims)
    check_rule(batch, backend, name, built=True, deterministic=deterministic)


@pytest.mark.parametrize(
    ("q_lens", "kv_lens"),
    [COMPILED([1, 2], [900, 5]), FURTHER([100], [4100]), FURTHER([700, 0], [90, 90]), FURTHER([60, 7], [60, 7])],
    ids=str,
)
def test_decodes_few_queries_and_few_keys(backend, q_lens, kv_lens):
    check_rule(Batch.random(q_lens, kv_lens, heads=(4, 2)), backend, "global tokens")


@pytest.mark.compiled
def test_a_key_is_visible_only_if_every_option_allows_it(backend):
    batch, rng = Batch.random([520, 300], [520, 450], heads=(4, 2)), np.random.default_rng(0)
    rule, mask = rule_and_mask("holes", shape_of(batch))
    ids = rules.runs(rng, 2, 520, [7, -3, 7])
    options = {"mask": rule, "segment_ids": ids, "window": (300, None), "kv_starts": [20, 0], "causal": True}
    options |= {"bias": normal(rng, 4, 1, 520), "sinks": rng.random(4), "alibi_slopes": rng.random(4) / 50}
    means = {"mask": mask & (ids[:, None, :, None] == ids[:, None, None])}
    check_gradients(batch, "dense", backend, ["q", "k", "v", "bias", "sinks"], means=means, **options)


@pytest.mark.parametrize("name", [COMPILED("packed"), FURTHER("window by head")])
def test_neighbours_share_a_list_in_a_long_call(kernels, name, monkeypatch):
    monkeypatch.setattr(tile_lists, "_LEAST_BUDGET", 1024 if name == "window by head" else 200)
    monkeypatch.setattr(tile_lists, "_SHARE_OF_Q", 2**20)
    check_rule(Batch.random([1100], [1100], heads=(4, 2), dims=(128, 128)), kernels, name, causal=True)


@pytest.mark.parametrize("heads", [COMPILED((2, 1)), FURTHER((4, 2))], ids=str)
def test_scattered_blocks_beside_a_request_whose_blocks_are_not(kernels, heads):
    batch, rng = Batch.random([2100] * 2, [2100] * 2, heads=heads), np.random.default_rng(0)
    kinds = 2 * np.stack([rng.random((17, 17)) < 0.25, np.tri(17, dtype=bool)])[:, None]
    means = {"mask": kinds.repeat(128, axis=2).repeat(128, axis=3) > 0}
    check_gradients(batch, "dense", kernels, mask=jattn.BlockMask(kinds), means=means)


@pytest.mark.parametrize("tiles", [16, SLOW_TO_INTERPRET(70)])
def test_scattered_tiles_are_ranked_by_their_lists_and_others_are_not(kernels, tiles):
    rng = np.random.default_rng(0)
    seen = np.stack([rng.random((tiles, tiles)) < 0.25, np.tri(tiles, dtype=bool)])
    lists = np.full((1, 2 * tiles, 1 + tiles), -77, np.int32)
    for row, flags in zip(lists[0], seen.reshape(-1, tiles), strict=True):
        row[: 1 + flags.sum()] = flags.sum(), *4 * np.flatnonzero(flags)[::-1]
    x = np.zeros((2, 128 * tiles, 1, 8), jnp.bfloat16)
    listing = tile_lists.Listing(TileShape(128, 128), by_key=True, heads=1, members=1)
    order = order_tiles(Options().dense(x, x, x), tile_lists.TileLists(lists, listing))
    np.testing.assert_array_equal(order, [np.argsort(-seen[0].sum(axis=1), kind="stable"), [-1] * tiles])


@pytest.mark.parametrize(
    ("ids", "causal"),
    [COMPILED([0, 1, 2, 3], True), FURTHER([5, -1, 2**31 - 1, 5, -(2**31)], False), FURTHER(range(90), True)],
    ids=["sorted", "any", "many"],
)
def test_segment_ids(backend, ids, causal):
    batch, ids = Batch.random([650] * 2, [650] * 2, heads=(8, 2)), rules.runs(np.random.default_rng(1), 2, 650, ids)
    means = {"mask": ids[:, None, :, None] == ids[:, None, None]}
    check_gradients(batch, "dense", backend, segment_ids=ids, causal=causal, means=means)


@pytest.mark.compiled
def test_queries_and_keys_have_ids_of_their_own(backend):
    batch, rng = Batch.random([200] * 2, [531] * 2), np.random.default_rng(1)
    of_queries, of_keys = rules.runs(rng, 2, 200, [0, 9, 2]), rng.integers(0, 3, (2, 531))
    means = {"mask": of_queries[:, None, :, None] == of_keys[:, None, None]}
    check_gradients(batch, "dense", backend, segment_ids=(of_queries, of_keys), means=means)


@pytest.mark.parametrize("has_rule", [COMPILED(True), FURTHER(False)])
def test_the_kinds_of_a_block_mask_decide_before_its_rule(backend, has_rule):
    batch = Batch.random([400] * 2, [600] * 2, heads=(4, 2))
    kinds = np.random.default_rng(2).integers(0, 3, (2, 4 if has_rule else 1, 4, 5))
    kinds[0, :, 1] = 0
    rule, allowed = rule_and_mask("dilated", shape_of(batch)) if has_rule else (None, True)
    by_pair = kinds.repeat(128, axis=2).repeat(128, axis=3)[..., :400, :600]
    means = {"mask": (by_pair == 2) | ((by_pair == 1) & allowed)}
    check_gradients(batch, "dense", backend, mask=jattn.BlockMask(kinds, rule), means=means)


@pytest.mark.parametrize("form", [COMPILED("rule"), FURTHER("blocks"), COMPILED("array"), FURTHER("ids")])
def test_hidden_tiles_are_skipped(backend, form):
    """A tile that is read spreads its NaN, even under weights of zero."""
    batch, ids = Batch.random([640], [640], dims=(128, 128)), np.arange(640)[None] // 256
    rule = lambda b, h, i, j: i // 256 == j // 256  # noqa: E731
    masks = {"rule": rule, "blocks": jattn.block_mask(rule, (1, 1, 640, 640)), "array": ids == ids.T}
    options = {"segment_ids": ids} if form == "ids" else {"mask": masks[form]}

    def results(q, k, v):
        out, back = jax.vjp(lambda *x: jattn.attention(*x, backend=backend, deterministic=True, **options), q, k, v)
        return np.stack([oracle.wide(x)[0, :, 0] for x in (out, *back(out))])

    q, k, v = (x[0][None] for x in (batch.q, batch.k, batch.v))
    clean = results(q, k, v)
    for x in (q, k, v):
        x[:, 256:512] = np.nan
    np.testing.assert_array_equal(np.delete(results(q, k, v), np.s_[256:512], 1), np.delete(clean, np.s_[256:512], 1))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        COMPILED((2, 1, 400, 528), bool),
        FURTHER((4, 400, 531), np.int8),
        FURTHER((2, 1, 1, 530), np.int32),
        FURTHER((400, 1), bool),
    ],
    ids=str,
)
def test_an_array_with_empty_and_full_tiles(backend, shape, dtype):
    batch, rng = Batch.random([400, 300], [max(shape[-1], 528)] * 2, heads=(4, 2)), np.random.default_rng(0)
    i, j = np.ix_(*map(np.arange, shape[-2:]))
    mask = np.broadcast_to(abs(i - j) < 200, shape) ^ (rng.random(shape) < 2e-5)
    check_gradients(batch, "dense", backend, mask=mask.astype(dtype))


@pytest.mark.parametrize("name", [COMPILED("images"), FURTHER("window by head"), FURTHER("prefix"), FURTHER("holes")])
def test_on_packed_rows_i_and_j_are_those_rows(backend, name):
    batch = Batch.random([333, 0, 5, 420], [333, 9, 140, 500], heads=(4, 2))
    rule, whole = rule_and_mask(name, (4, 4, 1500, 1500))
    starts = zip(whole, offsets_of(batch.q), offsets_of(batch.k), strict=False)
    means = {"mask": np.stack([mask[:, i : i + 420, j : j + 500] for mask, i, j in starts])}
    check_gradients(batch, "packed", backend, mask=rule, means=means)


def by_position(batch, name):
    """Returns the rule, and its mask where the last query has the position of the last key."""
    rule, whole = rule_and_mask(name, (len(batch.q), batch.q[0].shape[1], 1200, 1200))
    rows = [len(k) - len(q) + np.arange(max(lengths_of(batch.q))) for q, k in zip(batch.q, batch.k, strict=True)]
    return rule, np.stack([mask[:, own] for mask, own in zip(whole, rows, strict=True)])


@pytest.mark.parametrize(
    ("form", "name", "causal"),
    [
        COMPILED("paged-packed", "images", False),
        FURTHER("paged", "chunks", True),
        FURTHER("paged-packed", "window by head", True),
    ],
)
def test_on_pages_i_and_j_are_positions(backend, form, name, causal):
    batch = Batch.random([300, 1, 4, 150], [300, 800, 333, 640], heads=(4, 2))
    rule, mask = by_position(batch, name)
    check_gradients(batch, form, backend, mask=rule, causal=causal, means={"mask": mask})


@pytest.mark.parametrize("option", [FURTHER("tree_mask"), FURTHER("shared_prefix_len"), FURTHER("split_size")])
def test_a_rule_beside_the_options_of_serving(backend, option):
    batch = Batch.random([4, 4, 4], [700, 800, 530], heads=(4, 2))
    for x in (*batch.k, *batch.v):
        x[:512] = batch.k[0][:512]
    options = {option: {"tree_mask": random_trees([4] * 3), "shared_prefix_len": 512, "split_size": 256}[option]}
    rule, mask = by_position(batch, "holes")
    results = batch.run("paged", backend, causal=True, mask=rule, pages={"shared": 512}, **options)
    batch.compare(*results, causal=True, mask=mask, **options)


@pytest.mark.parametrize("dtype", [FURTHER("int8"), FURTHER("float8_e4m3fn")])
def test_a_rule_on_a_quantised_cache(backend, dtype):
    """Small integers are exact in every type."""
    batch = Batch.random([1, 200, 3], [800, 500, 333], heads=(4, 2))
    batch.k, batch.v = ([np.round(2 * x) for x in own] for own in (batch.k, batch.v))
    table = np.arange(3 * 50).reshape(3, 50)
    pages = (np.stack([np.resize(x, (800, 2, 64)) for x in own]).reshape(150, 16, 2, 64) for own in (batch.k, batch.v))
    cache = jattn.PagedKVCache(
        *(x.astype(np.float32).astype(jnp.dtype(dtype)) for x in pages), k_scale=1.0, v_scale=1.0
    )
    rule, mask = by_position(batch, "chunks")
    options = {"cu_seqlens_q": offsets_of(batch.q), "return_lse": True, "backend": backend}
    results = jattn.paged_attention(np.concatenate(batch.q), cache, table, lengths_of(batch.k), mask=rule, **options)
    batch.compare(*(np.split(np.asarray(x), [1, 201]) for x in results), causal=True, mask=mask)
