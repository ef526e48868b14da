"""Masks and score functions under jit, vmap, scan, checkpoint and sharding, and segment ids in a ring."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn._transforms import sharding
from tests.support import rules
from tests.support.batches import FP32, SLOW, normal
from tests.support.meshes import along_axis, collectives, exchanges, mesh_of, placed, spec_of
from tests.support.sharded_calls import assert_shards_close

pytestmark = pytest.mark.compiled

RNG = np.random.default_rng(0)
BATCH, LENGTH, HEADS = 4, 400, 8
INPUTS = {
    "q": normal(RNG, BATCH, LENGTH, HEADS, 16),
    "k": normal(RNG, BATCH, LENGTH, 4, 16),
    "ids": rules.runs(RNG, BATCH, LENGTH, [0, 1, 2]),
    "widths": RNG.integers(1, LENGTH, HEADS).astype(np.int32),
}
LETTERS = {"q": "b-h", "k": "b-h", "ids": "b", "widths": "h"}


def rule_of(ids, widths):
    return lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (abs(i - j) < widths[h]) | (j == b + h)


def by_ids(q, k, ids, widths, backend):
    return jattn.attention(q, k, k, segment_ids=ids, causal=True, return_max_logit=True, backend=backend)


def by_rule(q, k, ids, widths, backend):
    return (jattn.attention(q, k, k, mask=rule_of(ids, widths), backend=backend),)


def by_blocks(q, k, ids, widths, backend):
    mask = jattn.block_mask(rule_of(ids, widths), (len(q), q.shape[2], LENGTH, LENGTH))
    return (jattn.attention(q, k, k, mask=mask, backend=backend),)


def by_score(q, k, ids, widths, backend):
    def score(logit, b, h, i, j):
        return logit * (1 + b / 4) - abs(i - j) / widths[h] + (ids[b, i] == ids[b, j])

    return (jattn.attention(q, k, k, score=score, backend=backend),)


def on_pages(q, k, ids, widths, backend):
    """Each request has one page, and a length that follows from its ids."""
    table = jnp.arange(len(q))[:, None]
    cache = jattn.PagedKVCache(*[sharding.replicated(k)[:, :, :1]] * 2)
    lengths = 200 + (ids == 0).sum(axis=1) // 2
    return (jattn.paged_attention(q[:, :100], cache, table, lengths, mask=rule_of(ids, widths), backend=backend),)


def by_table(q, k, ids, widths, backend):
    return (jattn.attention(q, k, k, mask=lambda b, h, i, j: ids[b, abs(i - j)] != 1, backend=backend),)


def hybrid(q, k, ids, widths, backend):
    """One array of ids packs all three kinds of layer."""
    x, _ = jattn.causal_conv(k.reshape(*k.shape[:2], -1), jnp.ones((64, 4)) / 4, segment_ids=ids, backend=backend)
    x = x.reshape(k.shape)
    x, _ = jattn.linear_attention(x, x, x, 0.05, segment_ids=ids, normalize=True, backend=backend)
    return (jattn.attention(q, x, x, segment_ids=ids, causal=True, backend=backend),)


def trained(function, backend):
    def both(q, k, ids, widths):
        results, back = jax.vjp(lambda q, k: function(q, k, ids, widths, backend), q, k)
        return *results, *back(results)

    return both


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (hybrid, "Auto"),
        (by_blocks, "Explicit"),
        *(SLOW(function, "Auto") for function in (by_ids, by_rule, by_blocks, by_score)),
        *(SLOW(function, "Explicit") for function in (by_ids, by_rule, by_score, hybrid, on_pages)),
    ],
)
def test_a_sharded_call_has_the_whole_calls_b_and_h_and_gathers_no_tokens(backend, function, kind):
    mesh, both = mesh_of(kind, b=2, h=4), trained(function, backend)
    inputs = placed(mesh, INPUTS, LETTERS)
    compiled = jax.jit(both).lower(**inputs).compile()
    jax.tree.map(assert_shards_close, compiled(**inputs), jax.jit(both)(**INPUTS))
    if function in (hybrid, by_ids):
        assert collectives(compiled) <= ({"all-reduce"} if function is by_ids else set()), exchanges(compiled)


@pytest.mark.parametrize("function", [by_blocks, SLOW(by_score), SLOW(by_table)])
def test_in_shard_map_the_indices_are_each_devices_own(backend, function):
    mesh, both = mesh_of("Explicit", b=2), trained(function, backend)
    letters = dict.fromkeys(INPUTS, "b") | {"widths": ""}
    specs = jax.tree.map(spec_of, letters)
    got = jax.jit(jax.shard_map(lambda x: both(**x), mesh=mesh, in_specs=(specs,), out_specs=jax.P("b")))(
        placed(mesh, INPUTS, letters)
    )
    shares = (INPUTS | {x: np.split(INPUTS[x], mesh.size)[i] for x in ("q", "k", "ids")} for i in range(mesh.size))
    want = jax.tree.map(lambda *x: np.concatenate(x), *(jax.jit(both)(**share) for share in shares))
    jax.tree.map(assert_shards_close, got, want)


def on_packed_rows(q, k, ids, widths, backend):
    offsets = jnp.stack([0, ids.sum() % 300, 390])
    rule = lambda b, h, i, j: (ids[0, i] == ids[0, j]) & (j < i + widths[b])  # noqa: E731
    return (jattn.varlen_attention(q[0], k[0], k[0], offsets, offsets, mask=rule, backend=backend),)


@pytest.mark.parametrize(
    ("function", "is_folded"),
    [(by_blocks, True), *(SLOW(x, True) for x in (by_ids, by_score, on_packed_rows)), SLOW(by_table, False)],
)
def test_each_mapped_call_gives_what_it_would_alone(backend, function, is_folded, folds):
    both = trained(function, backend)
    q, k, ids = (INPUTS[name].reshape(2, 2, *INPUTS[name].shape[1:]) for name in ("q", "k", "ids"))
    widths = np.stack([INPUTS["widths"], INPUTS["widths"][::-1]])
    got = jax.jit(jax.vmap(both))(q, k, ids, widths)
    want = jax.tree.map(lambda *x: np.stack(x), *map(jax.jit(both), q, k, ids, widths))
    jax.tree.map(assert_shards_close, got, want)
    assert set(folds) == {is_folded}


def test_a_block_mask_passes_through_jit_scan_and_checkpoint(backend):
    q, k, ids, widths = map(jnp.asarray, INPUTS.values())
    shape = BATCH, HEADS, LENGTH, LENGTH

    @jax.jit
    def gradient(q, mask):
        @jax.checkpoint
        def layer(x, _):
            return jattn.attention(x, k, k, mask=mask, backend=backend), None

        return jax.grad(lambda q: jax.lax.scan(layer, q, length=2)[0].astype(FP32).sum())(q)

    built = jax.jit(lambda ids: jattn.block_mask(rule_of(ids, widths), shape))(ids)
    assert_shards_close(gradient(q, built), gradient(q, rules.dense_by_jax(rule_of(ids, widths), shape)))


def test_a_new_closure_of_the_same_form_compiles_nothing_and_has_its_own_result(backend):
    x = jnp.asarray(INPUTS["k"])
    compilations = []

    def listen(event, _seconds, **_):
        compilations.extend([event] * ("backend_compile" in event))

    def keys_seen(offsets, first):
        def rule(b, h, i, j):
            return (jnp.searchsorted(offsets, i) == jnp.searchsorted(offsets, j)) & (j >= first)

        mask = jattn.block_mask(rule, (1, 1, LENGTH, LENGTH))
        return [
            np.rint(np.exp(np.asarray(jattn.attention(x, x, x, mask=own, **options)[1])[0, 0, 0]))
            for own in (rule, mask)
        ]

    options = {"scale": 0.0, "return_lse": True, "backend": backend}
    first, second = ((jnp.array([end, 300]), jnp.array(start)) for end, start in ((9, 0), (199, 50)))
    assert keys_seen(*first) == [10, 10]
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert keys_seen(*second) == [150, 150]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compilations


def test_closures_that_differ_in_a_number_are_different_programs_to_a_cache():
    mesh = mesh_of("Auto", jax.devices("cpu"), b=2, h=4)
    x = placed(mesh, INPUTS["k"], "b-h")

    def identity(width):
        mask = jattn.block_mask(lambda b, h, i, j: i - j < width, (1, 1, LENGTH, LENGTH))
        program = jax.make_jaxpr(lambda x: jattn.attention(x, x, x, mask=mask))(x)
        return [
            step.params["layout"].identity for step in program.eqns[-1].params["jaxpr"].eqns if "layout" in step.params
        ]

    assert identity(3) == identity(3) != identity(4)


@pytest.mark.parametrize(("causal", "devices"), [(True, 4), SLOW(False, 5), SLOW(True, 1)])
def test_segment_ids_in_a_ring(backend, causal, devices):
    q, k, ids = INPUTS["q"], INPUTS["k"], INPUTS["ids"] % 2
    options = {"causal": causal, "return_lse": True, "backend": backend}
    ring = along_axis(
        functools.partial(jattn.ring_attention, axis_name="s", **options),
        devices,
        dict.fromkeys(("q", "k", "v", "segment_ids"), 1),
        [1, 1],
    )

    def both(function):
        results, back = jax.vjp(lambda q, k: function(q=q, k=k, v=k, segment_ids=ids), q, k)
        return *results, *back(results)

    jax.tree.map(assert_shards_close, both(ring), both(functools.partial(jattn.attention, **options)))
