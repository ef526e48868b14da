"""`vmap` folds its axis into the batch. Each mapped call gives what it would alone, in both passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support.batches import BF16, FP32, normal, random_trees

pytestmark = pytest.mark.compiled

CALLS, DIM = 3, 16
KEY = np.array([1, 2], np.uint32)
GOOD_OFFSETS = np.array([[0, 5, 5, 20], [2, 3, 11, 17], [0, 9, 0, 0]])  # full, with both gaps, and padded with zeros
BAD_OFFSETS = np.array([[0, 5, 3, 20], [2, 3, 11, 17], [-1, 9, 12, 21]])
LENGTHS = np.array([[12, 7], [0, 12], [1, 5]])


def draw(seed, *shape, dtype=BF16):
    return normal(np.random.default_rng(seed), *shape, dtype=dtype)


def qkv(*rows, keys=None):
    keys = keys or rows
    return {"q": draw(0, *rows, 4, DIM), "k": draw(1, *keys, 2, DIM), "v": draw(2, *keys, 2, DIM)}


def only(arrays, *names):
    """Returns the named arrays as they are, and the first call's of the others."""
    return {name: arrays[name] for name in names}, {name: x[0] for name, x in arrays.items() if name not in names}


def varlen(q, k, v, offsets, **options):
    return jattn.varlen_attention(q, k, v, offsets, offsets, **options)


def paged(q, pages, **options):
    return jattn.paged_attention(q, jattn.PagedKVCache(pages, pages), **options)


def latent(q, pages, **options):
    return jattn.mla_attention(q, q, jattn.LatentCache(pages), scale=0.1, **options)


def merge_listed(a, b, lses, **options):
    return jattn.merge_states([a, b], list(lses), **options)


DENSE, PACKED = qkv(CALLS, 2, 12), qkv(CALLS, 20)
PAIRS = {"causal": True, "return_lse": True, "window": (6, None), "dropout_rate": 0.25, "dropout_key": KEY}
PER_HEAD = {"sinks": draw(3, 4, dtype=FP32), "alibi_slopes": np.abs(draw(4, 4, dtype=FP32))}
PAGES = {"pages": draw(5, 9, 8, 2, DIM)}
TABLES = {
    "page_table": np.random.default_rng(0).integers(0, 9, (CALLS, 3, 4)),
    "kv_lens": np.full((CALLS, 3), [20, 31, 17]),
}
ANGLES = dict(zip(("cos", "sin"), map(np.asarray, jattn.rotary_tables(40, 8)), strict=True))
STATES = draw(6, CALLS, 3, 2, DIM, DIM, dtype=FP32)
DECAY = {"decay": np.array([0.1, 0.3], FP32)}
POOL = {"pool": STATES[0], "decay": 0.1}
PARTS = {"outs": draw(7, CALLS, 2, 5, 4, DIM), "lses": draw(8, CALLS, 2, 5, 4, dtype=FP32)}
WITH_LENGTHS = DENSE | {"q_lens": LENGTHS, "kv_lens": LENGTHS}

# A function, its mapped arguments, those that all calls share, and the names of those that get gradients.
FOLDED = {
    "dense": (jattn.attention, WITH_LENGTHS, PAIRS | PER_HEAD, "q k v sinks alibi_slopes"),
    "dense with shared lengths": (jattn.attention, *only(WITH_LENGTHS, "q", "k", "v"), "q k v"),
    "shared keys": (jattn.attention, *only(WITH_LENGTHS, "q", "kv_lens"), "q"),
    "shared keys with gradients": (jattn.attention, *only(DENSE, "q"), "q k v"),
    "shared keys of a decode": (jattn.attention, *only(qkv(CALLS, 2, 1, keys=(CALLS, 2, 700)), "q"), ""),
    "a shared bias": (jattn.attention, qkv(CALLS, 1, 12), {"bias": draw(9, 4, 12, 12)}, "q bias"),
    "mapped mask and offset": (
        jattn.attention,
        DENSE | {"mask": draw(9, CALLS, 12, 12) > 0, "q_offset": np.array([0, -3, 2])},
        {"causal": True},
        "q k v",
    ),
    "fp8": (jattn.attention, DENSE | {"k_descale": np.array([0.5, 1, 2], FP32)}, {"round_to_fp8": True}, "q k v"),
    "jax.nn's signature": (
        lambda q, k, v, backend: jattn.dot_product_attention(q, k, v, is_causal=True, implementation=backend),
        qkv(CALLS, 12),
        {},
        "q k v",
    ),
    "packed": (varlen, PACKED | {"offsets": GOOD_OFFSETS}, PAIRS | PER_HEAD, "q k v sinks alibi_slopes"),
    "packed with shared offsets": (
        varlen,
        PACKED,
        {"offsets": GOOD_OFFSETS[1], "kv_starts": np.array([0, 2, 1])},
        "q k v",
    ),
    "packed with bad offsets": (varlen, PACKED | {"offsets": BAD_OFFSETS}, {"return_lse": True}, ""),
    "paged": (paged, {"q": draw(0, CALLS, 3, 2, 4, DIM)} | TABLES, PAGES, "q"),
    "paged trees": (
        paged,
        {"q": draw(0, CALLS, 3, 5, 4, DIM)} | TABLES,
        PAGES | {"tree_mask": random_trees([5] * 3)},
        "",
    ),
    "paged and packed": (paged, {"q": PACKED["q"], "cu_seqlens_q": GOOD_OFFSETS} | TABLES, PAGES, "q"),
    "paged with bad offsets": (paged, {"q": PACKED["q"], "cu_seqlens_q": BAD_OFFSETS} | TABLES, PAGES, ""),
    "latent": (
        latent,
        {"q": draw(0, CALLS, 20, 2, 64), "cu_seqlens_q": GOOD_OFFSETS} | TABLES,
        {"pages": draw(5, 9, 8, 128)},
        "q",
    ),
    "linear": (
        jattn.linear_attention,
        DENSE | {"q_lens": LENGTHS, "initial_state": STATES[:, :2]},
        DECAY,
        "q k v decay initial_state",
    ),
    "linear and packed": (
        jattn.linear_attention,
        PACKED | {"cu_seqlens": GOOD_OFFSETS},
        DECAY | {"initial_state": STATES[0]},
        "q k v decay initial_state",
    ),
    "linear with bad offsets": (jattn.linear_attention, PACKED | {"cu_seqlens": BAD_OFFSETS}, DECAY, ""),
    "drafts on a shared pool": (
        jattn.verify_linear_attention,
        DENSE | {"slots": np.array([[0, 1], [2, -1], [1, 2]])},
        POOL,
        "",
    ),
    "rotary": (jattn.apply_rotary, {"x": DENSE["q"], "q_offset": np.array([0, 7, 20])}, ANGLES, "x"),
    "rotary at mapped positions": (
        jattn.apply_rotary,
        {"x": DENSE["q"], "positions": np.arange(36).reshape(3, 12)},
        ANGLES,
        "x",
    ),
    "rotary and packed": (
        jattn.apply_rotary,
        {"x": PACKED["q"], "cu_seqlens": GOOD_OFFSETS},
        ANGLES | {"positions": np.arange(20)[::-1]},
        "x",
    ),
    "stacked merge": (jattn.merge_states, PARTS, {}, "outs lses"),
    "listed merge": (
        merge_listed,
        {"a": PARTS["outs"][:, 0], "lses": PARTS["lses"]},
        {"b": PARTS["outs"][0, 1]},
        "a b lses",
    ),
}
LOOPED = {
    "mapped scale": (jattn.attention, DENSE | {"scale": np.array([0.1, 0.2, 0.3], FP32)}, {}, "q scale"),
    "mapped dropout keys": (
        jattn.attention,
        DENSE | {"dropout_key": np.arange(6, dtype=np.uint32).reshape(3, 2)},
        {"dropout_rate": 0.25},
        "q",
    ),
    "the gradient of a cache": (paged, {"q": draw(0, CALLS, 3, 2, 4, DIM)} | TABLES, PAGES, "pages"),
    "the gradient of a bias for several requests": (jattn.attention, DENSE, {"bias": draw(9, 4, 12, 12)}, "bias"),
}


def with_gradients(function, shared, names, backend):
    """Returns a function of the mapped arguments, which gives the results and the gradients."""

    def both_passes(mapped):
        given = mapped | shared

        def run(chosen):
            return function(**given | chosen, backend=backend)

        if not names:
            return run({})
        results, back = jax.vjp(run, {name: given[name] for name in names.split()})
        return results, back(
            jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size)).reshape(x.shape).astype(x.dtype), results)
        )

    return both_passes


def one_by_one(function, mapped):
    calls = len(jax.tree.leaves(mapped)[0])
    results = [function(jax.tree.map(lambda x, i=i: x[i], mapped)) for i in range(calls)]
    return jax.tree.map(lambda *each: np.stack(each), *results)


def assert_within_rounding(got, want):
    """A larger batch may be tiled otherwise, which changes the order of its sums."""

    def compare(got, want):
        assert got.dtype == want.dtype and np.isfinite(want).any()
        step = float(jnp.finfo(BF16).eps) if want.dtype == BF16 else 1e-4
        want = want.astype(FP32)
        np.testing.assert_allclose(
            np.asarray(got, FP32), want, rtol=0, atol=step * np.abs(want[np.isfinite(want)]).max()
        )

    jax.tree.map(compare, got, want)


@pytest.mark.parametrize("case", [*FOLDED, *LOOPED])
def test_each_call_gives_what_it_would_alone(backend, folds, case):
    function, mapped, shared, names = (FOLDED | LOOPED)[case]
    both_passes = with_gradients(function, shared, names, backend)
    assert_within_rounding(jax.jit(jax.vmap(both_passes))(mapped), one_by_one(jax.jit(both_passes), mapped))
    assert folds and all(folds) == (case in FOLDED)


@pytest.mark.parametrize("case", ["dense", "shared keys", "packed", "linear", "stacked merge"])
def test_vmaps_nest(backend, folds, case):
    """The outer one also maps q, k and v where the inner one shares them."""
    function, mapped, shared, names = FOLDED[case]
    outer = {name: np.stack([x, -x]) for name, x in (mapped | shared).items() if name in ("q", "k", "v", "outs")}

    def inner(arrays, over=jax.vmap):
        own = {name: arrays.get(name, x) for name, x in shared.items()}
        return over(with_gradients(function, own, names, backend))(
            {name: arrays.get(name, x) for name, x in mapped.items()}
        )

    want = one_by_one(functools.partial(inner, over=lambda f: functools.partial(one_by_one, f)), outer)
    assert_within_rounding(jax.jit(jax.vmap(inner))(outer), want)
    assert folds and all(folds)


def test_a_bad_offset_spoils_only_its_own_call(backend):
    out = jax.vmap(functools.partial(varlen, backend=backend))(*PACKED.values(), BAD_OFFSETS)
    spoiled = np.isnan(np.asarray(out, FP32)).any(axis=(2, 3))
    np.testing.assert_array_equal(spoiled, [np.arange(20) >= 5, [False] * 20, [True] * 20])


@pytest.mark.parametrize("packed", [False, True])
def test_keys_that_all_calls_share_are_not_repeated(backend, packed):
    q, k = jax.ShapeDtypeStruct((512, 1, 1, 64), BF16), jax.ShapeDtypeStruct((2**17, 1, 64), BF16)

    def attend(q, k):
        if packed:
            return jattn.varlen_attention(q, k, k, [0, 1], [0, len(k)], backend=backend)
        return jattn.attention(q[None], k[None], k[None], backend=backend)

    memory = jax.jit(jax.vmap(attend, (0, None))).lower(q, k).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * k.size * 2


def test_no_calls(backend):
    x = jnp.zeros((0, 1, 8, 1, DIM), BF16)
    assert jax.vmap(lambda x: jattn.attention(x, x, x, backend=backend))(x).shape == x.shape
