"""Keys are cut into parts where whole requests would leave the chip idle. No result shows where."""

import numpy as np
import pytest

import jattn
from tests.support.batches import FP16, FURTHER, SLOW_TO_INTERPRET, Batch, packed, paged, random_trees
from tests.support.caches import Quantised, check_output, smoothing
from tests.support.gradients import check_gradients
from tests.support.latents import Latents

SINKS = {"sinks": [9.0, -1.0]}


@pytest.mark.parametrize(
    ("form", "q_lens", "kv_lens", "options"),
    [
        ("dense", [20], [2100], SINKS),
        SLOW_TO_INTERPRET("paged-packed", [1, 20, 0], [70, 2100, 9], SINKS),
        FURTHER("paged", [20, 3, 130], [9000, 5000, 130], SINKS | {"window": (2000, None)}),
        FURTHER("packed", [130, 0, 9], [5000, 3, 100], {"kv_starts": [4000, 0, 0], "alibi_slopes": [1e-3, 0]}),
        FURTHER("paged-packed", [90, 4], [4100, 3000], {"tree_mask": random_trees([90, 4]), "softcap": 3.0}),
    ],
)
def test_few_queries_on_many_keys(backend, form, q_lens, kv_lens, options):
    Batch.random(q_lens, kv_lens, dims=(32, 32)).check(form, backend, causal=True, **options)


@pytest.mark.compiled
@pytest.mark.slow
def test_few_queries_on_many_keys_in_narrow_types_and_in_training(backend):
    Quantised.random("int8", "head token", [40, 1], [5000, 3000]).check(packed, backend)
    batch, options = Batch.random([40], [5000]), smoothing(2, 64)
    check_gradients(batch, "dense", backend)
    call, inputs, *_ = batch.lay_out("dense")
    narrow = call(**inputs, out_dtype="int8", backend=backend, **options | {"out_scale": 0.002})
    check_output(narrow, call(**inputs, out_dtype="float32", backend=backend), **options | {"out_scale": 0.002})


@pytest.mark.parametrize(
    ("count", "tokens", "longest"), [(3, 2, 100), *(FURTHER(*x) for x in [(1, 8, 490), (600, 1, 2000), (1, 1, 70000)])]
)
def test_decodes_of_equal_size(backend, count, tokens, longest):
    """Short rows of the page table are not cut at all, and one long row into hundreds of parts."""
    lengths = [longest, *np.random.default_rng(0).integers(0, 100, count - 1)]
    batch = Batch.random([tokens] * count, lengths, dims=(16, 16), dtype=FP16)
    options = {"return_lse": True, "backend": backend} | SINKS
    results = jattn.paged_attention(np.stack(batch.q), *paged(batch.k, batch.v, 16), lengths, **options)
    batch.compare(*map(np.asarray, results), causal=True, **SINKS)


@pytest.mark.parametrize("count", [FURTHER(33), *map(FURTHER, [32, 128, 129, 256, 257, 700])])
def test_each_size_of_plan(backend, count):
    rng = np.random.default_rng(count)
    q_lens, kv_lens = (
        rng.choice([0, 1, 1, 3], count),
        np.where(rng.random(count) < 0.05, 2000, rng.integers(0, 99, count)),
    )
    q_lens[-1], kv_lens[-1] = 2, 2000
    Batch.random(q_lens, kv_lens, dims=(16, 16)).check("paged-packed", backend, causal=True)
    Latents.random(q_lens, kv_lens).check(packed, backend)
