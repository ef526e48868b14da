"""A large packed batch has its offsets summarised once. That changes where kernels look, never what they find."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn._backends import dispatch
from pallas_kernels.core import primitive
from pallas_kernels.portable.summary import summarised
from pallas_kernels.problems.mapped_offsets import MappedOffsets
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed
from tests.support import families
from tests.support.batches import FP32, Batch, on_device, packed
from tests.support.gradients import check_gradients
from tests.support.recurrences import Sequences

COUNT, ROWS = 60, 300


def random_offsets(seed):
    """Mostly single tokens, with empty and long requests, gaps, padding and faults in turn."""
    rng = np.random.default_rng(seed)
    lengths = np.ones(COUNT, int)
    places = rng.integers(0, COUNT, rng.choice([0, 1, 5, 40]))
    lengths[places] = rng.choice([0, 0, 0, 2, 8, 9, 33], len(places))
    offsets = np.cumsum([rng.choice([0, 0, 21]), *lengths * (seed % 17 > 0)])
    if seed % 3 == 1:
        offsets[rng.integers(COUNT + 1) :] = rng.choice([0, -1])
    if seed % 5 == 2:
        offsets[rng.integers(COUNT + 1)] = rng.choice([-(2**31), -1, 0, 7, ROWS + 1, 2**31 - 1])
    return on_device(offsets)


def plain_summary(tokens):
    return jnp.stack(tokens.summary_terms(jnp.arange(tokens.count + 1))).min(axis=1, keepdims=True)


def tasks_of(schedule):
    """Returns each task's work, or -2 unless it exists and is among the numbers that the shortcut keeps."""
    tasks = jnp.arange(schedule.tasks)
    work = jax.vmap(schedule.locate)(tasks)
    shortcut = schedule.shortcut()
    is_kept = True if shortcut is None else jnp.isin(tasks, shortcut.task(tasks))
    return jnp.where(work.exists & is_kept, jnp.stack(work[:3]), -2).T


@pytest.mark.parametrize(("tile", "skip"), [(1, 0), (4, 0), (32, 0), (16, 3), (16, 8)])
def test_rows_and_tasks_have_the_same_owners_with_a_summary(tile, skip):
    @jax.jit
    def findings(offsets):
        plain = Segments(offsets, None, COUNT, ROWS)
        return [
            (x.trusted, x.first_bad, x.owner(jnp.arange(ROWS)), tasks_of(TileSchedule(x, tile, 2, 1, skip)))
            for x in surveyed([plain, replace(plain, summary=plain_summary(plain))])
        ]

    for seed in range(300):
        without, with_summary = findings(random_offsets(seed))
        jax.tree.map(np.testing.assert_array_equal, with_summary, without)


@pytest.mark.parametrize(("tile", "skip"), [(1, 0), (4, 0), (32, 0), (16, 3), (8, 8)])
def test_each_tile_of_each_span_has_one_task(tile, skip):
    @jax.jit
    def spans_and_tasks(offsets):
        tokens = surveyed(Segments(offsets, None, COUNT, ROWS))
        return tokens.span(jnp.arange(-1, COUNT + 1)), tasks_of(TileSchedule(tokens, tile, skip=skip))

    for seed in range(300):
        spans, tasks = jax.device_get(spans_and_tasks(random_offsets(seed)))
        served = [(i, span) for i, span in enumerate(spans, -1) if span > skip or i in (-1, COUNT)]
        want = [[i, 0, first] for i, span in served for first in range(0, span, tile)]
        assert sorted(tasks[tasks[:, 0] > -2].tolist()) == want


@pytest.mark.parametrize("count", [257, 1024, pytest.param(300_000, marks=pytest.mark.compiled)])
def test_the_kernel_finds_the_summary(kernels, count):
    offsets = np.cumsum([3, *np.random.default_rng(0).choice([0, 1, 2, 9], count, p=[0.1, 0.88, 0.01, 0.01])])
    offsets[-9:] = -1
    tokens = Segments(on_device(offsets), None, count, 2 * count)
    want = plain_summary(tokens)
    assert want[0, 0] == count - 8
    got = primitive.call("summarise", lambda _, tokens: summarised(tokens).summary, tokens, want)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("leading", [(), (2,)])
def test_the_kernel_joins_the_offsets_of_mapped_calls_as_xla_does(kernels, leading):
    offsets = jnp.stack([random_offsets(seed) for seed in range(8)]).reshape(*leading, -1, COUNT + 1)
    mapped = [MappedOffsets(offsets, lengths, ROWS) for lengths in (None, jnp.ones_like(offsets[..., 1:]))]
    types = [batch.result_types() for batch in mapped]
    got, want = (dispatch.run("join_offsets", (mapped,), types, backend=name) for name in (kernels, "xla"))
    jax.tree.map(np.testing.assert_array_equal, got, want)


def mixed_lengths(count):
    lengths = np.ones(count, int)
    lengths[[7, count // 2, count // 2 + 9, count - 4]] = 0, 70, 9, 3
    return lengths.tolist()


@pytest.mark.slow("interpreter")
@pytest.mark.parametrize(("form", "keys"), [("packed", 0), ("paged-packed", 20), ("paged-packed", 600)])
def test_softmax_attention_on_many_requests(backend, form, keys):
    q_lens = mixed_lengths(260)
    kv_lens = [n + (keys if i % 50 == 0 else i % 3) for i, n in enumerate(q_lens)]
    Batch.random(q_lens, kv_lens, dims=(16, 16)).check(form, backend, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dim"), [((2, 1), 64), ((4, 2), 128), ((1, 1), 256)], ids=str)
def test_both_passes_on_many_short_prompts(kernels, heads, dim):
    """Prompts end in each consumer's rows and on their edges. Most are so short that the second one sits out."""
    q_lens = [length for n in range(1, 131) for length in (n, 1, 2, 1)]
    kv_lens = [n + 300 * (i % 9 == 0) for i, n in enumerate(q_lens)]
    batch = Batch.random(q_lens, kv_lens, heads=heads, dims=(dim, dim))
    check_gradients(batch, "packed", kernels, causal=True, deterministic=True)


@pytest.mark.slow("interpreter")
def test_linear_attention_on_many_requests(backend):
    Sequences.random(mixed_lengths(260), dims=(16, 16)).check(packed, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", families.SEEDS)
@pytest.mark.parametrize("fault", [None, "padding", "mistake"])
def test_a_serving_step_on_many_requests_is_that_of_xla(kernels, seed, fault):
    program = families.program("crowd", seed)
    indices = program.indices | {"offsets": program.indices["offsets"].copy()}
    if fault is not None:
        indices["offsets"][-30 : None if fault == "padding" else -29] = -1
    got, want = (program.jitted(name)(program.values, indices) for name in (kernels, "xla"))
    assert np.isnan(np.asarray(want["out"], FP32)).any() == (fault == "mistake")
    for name in ("out", "cache", "linear", "pool", "packed", *(("d_q", "d_k", "d_v") if fault != "mistake" else ())):
        for a, b in zip(jax.tree.leaves(got[name]), jax.tree.leaves(want[name]), strict=True):
            a, b = np.asarray(a, FP32), np.asarray(b, FP32)
            np.testing.assert_allclose(a, b, rtol=0, atol=2**-6 * np.nanmax(np.abs(b)), err_msg=name)
