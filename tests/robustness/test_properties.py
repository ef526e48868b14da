"""Seeded random lengths and page tables. Within a test the shapes stay fixed, so it compiles once."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.batches import BF16, FP16, FURTHER, Batch, packed, padded, random_trees
from tests.support.caches import Quantised
from tests.support.gradients import check_gradients
from tests.support.recurrences import Sequences

SEEDS = st.integers(0, 2**16)


def three(most):
    edges = st.sampled_from([n for n in (0, 1, 2, 8, 9, 63, 64, 65, 127, 128, 129, 257) if n <= most])
    return st.lists(edges | st.integers(0, most), min_size=3, max_size=3)


def examples(request):
    return settings(max_examples=4 if request.node.callspec.params["backend"] == "interpreter" else 40)


@pytest.mark.slow("interpreter")
def test_packed_attention(backend, request):
    @examples(request)
    @given(three(130), three(160), st.integers(0, 200), st.integers(0, 200), three(100), SEEDS)
    def check(q_lens, kv_lens, left, right, starts, seed):
        batch = Batch.random(q_lens, kv_lens, dims=(32, 32), seed=seed)
        for b, start in enumerate(starts):
            batch.hide(b, slice(start))
        batch.check("packed", backend, rows=480, window=(left, right), kv_starts=starts)

    check()


@pytest.mark.slow("interpreter")
def test_paged_attention(backend, request):
    @examples(request)
    @given(three(70), three(640), st.integers(0, 700), SEEDS)
    def check(q_lens, kv_lens, left, seed):
        batch = Batch.random(q_lens, kv_lens, dims=(32, 32), seed=seed)
        for b, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
            batch.hide(b, slice(max(0, kv_len - q_len - left)))
        pages = {"page_size": 32, "entries": 20, "seed": seed}
        batch.check("paged-packed", backend, rows=210, pages=pages, causal=True, window=(left, None))

    check()


@pytest.mark.slow("interpreter")
def test_linear_attention(backend, request):
    @examples(request)
    @given(three(130), st.permutations(range(-1, 5)), three(1), SEEDS)
    def check(lengths, slots, has_state, seed):
        sequences = Sequences.random(lengths, heads=(2, 1), dims=(32, 32), seed=seed)
        sequences.check_pool(packed, backend, slots[:3], np.array(has_state, bool), rows=390)

    check()


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("form", "dim", "deterministic"),
    [
        ("packed", 64, False),
        *(FURTHER(*x) for x in [("packed", 128, False), ("packed", 128, True)]),
        FURTHER("paged-packed", 64, False),
    ],
)
@pytest.mark.slow
def test_attention_gradients(backend, form, dim, deterministic):
    @settings(max_examples=40)
    @given(three(260), three(260), st.integers(0, 300), st.integers(0, 300), three(140), SEEDS)
    def check(q_lens, kv_lens, left, right, starts, seed):
        batch = Batch.random(q_lens, kv_lens, dims=(dim, dim), seed=seed)
        for b, start in enumerate(starts):
            batch.hide(b, slice(start))
        options = {"window": (left, right), "kv_starts": starts, "deterministic": deterministic}
        check_gradients(batch, form, backend, rows=780, pages={"entries": 17}, **options)

    check()


@pytest.mark.compiled
@pytest.mark.slow
def test_linear_gradients(backend):
    @settings(max_examples=30)
    @given(three(400), st.permutations(range(-1, 5)), three(1), SEEDS)
    def check(lengths, slots, has_state, seed):
        sequences = Sequences.random(lengths, heads=(2, 1), dims=(32, 32), seed=seed)
        sequences.check_gradients(packed, backend, slots=slots[:3], has_state=np.array(has_state, bool), rows=1200)

    check()


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(32))
def test_any_mix_of_the_options_for_serving(backend, seed):
    """Each case compiles its own kernels, so they are separate tests, which run side by side."""
    draw = random.Random(seed)
    kind = draw.choice(["float8_e4m3fn", "int8", "int4", None])
    q_lens = [draw.choice([1, 1, 2, 4, 8, 0, 9, 33]) for _ in range(draw.randint(1, 9))] + [1]
    shared = draw.choice([0, draw.randint(100, 600)])
    kv_lens = [n + shared + draw.choice([0, draw.randint(0, 130), draw.randint(0, 1500)]) for n in q_lens]
    kv_heads, group, dims = draw.choice([1, 2]), draw.choice([1, 3, 4, 8, 20]), draw.choices([32, 64, 96, 128], k=2)
    shapes = {"heads": (kv_heads * group, kv_heads), "dims": dims, "dtype": draw.choice([BF16, FP16])}
    pages, heads = (
        {"page_size": draw.choice([1, 6, 16, 64, 128]), "layout": draw.choice(["NHD", "HND"])},
        kv_heads * group,
    )
    options = {
        "tree_mask": random_trees(q_lens, seed, shuffled=True),
        "window": (draw.choice([0, 5, 200, 900]), None),
        "kv_starts": [draw.choice([0, 0, 70]) for _ in q_lens],
        "split_size": draw.choice([64, 300]),
        "softcap": 2.0,
        "alibi_slopes": np.linspace(0, 0.02, heads),
    }
    options = {name: x for name, x in options.items() if draw.random() < (0.5 if name == "tree_mask" else 0.25)}
    options |= {"shared_prefix_len": shared} if shared else {}
    if kind is None:
        batch = Batch.random(q_lens, kv_lens, **shapes)
        for sequences in (batch.k, batch.v):
            for sequence in sequences:
                sequence[:shared] = sequences[0][:shared]
        pages["shared"] = shared
        batch.check(draw.choice(["paged", "paged-packed"]), backend, causal=True, pages=pages, **options)
    else:
        zeros = [""] if "float" in kind else ["", "+zero"]
        specs = " ".join(draw.choice(["tensor", "head", "channel", "token"]) + draw.choice(zeros) for _ in "kv")
        data = Quantised.random(kind, specs, q_lens, kv_lens, pages=pages, shared=shared, **shapes)
        data.check(draw.choice([packed, padded]), backend, **options)
