"""Every op gives the plain result under JAX's transformations and settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jattn
from tests.support.batches import BF16, FP32, FURTHER, SLOW, assert_same_bits, normal, random_trees

pytestmark = pytest.mark.compiled


def ops(backend):
    """Functions of one [2, 20, 2, 16] array."""
    on, table, lengths = {"backend": backend}, np.arange(4).reshape(2, 2), [20, 27]

    def paged(x):
        cache = jattn.append_kv(
            jattn.PagedKVCache.empty(4, 16, 2, 16, BF16), x, x, table, lengths, q_lens=[20, 1], **on
        )
        return jattn.paged_attention(x, cache, table, lengths, q_lens=[20, 1], **on), cache

    def merge(x):
        return jattn.merge_states(*jattn.attention(x, x, x, causal=True, return_lse=True, **on), **on)

    def pool(x):
        return jattn.segmented_linear_attention(
            x, x, x, 0.1, np.ones((3, 2, 16, 16), FP32), [2, 0], q_lens=[1, 20], **on
        )

    def drafts(x):
        x, trees, path, pool = jnp.tile(x, 2), random_trees([20, 20]), [[0, 3], [2, -1]], np.ones((3, 2, 32, 32), FP32)
        cache = jattn.PagedKVCache.empty(4, 16, 2, 32, "int4", k_scale=0.5, v_scale="per_token")
        q, cache = jattn.rotary_append_kv(
            cache, x, x, x, *jattn.rotary_tables(27, 8), table, lengths, tree_mask=trees, **on
        )
        cache = jattn.commit_kv(cache, table, lengths, 20, path, **on)
        return (
            jattn.paged_attention(q, cache, table, lengths, tree_mask=trees, **on),
            jattn.verify_linear_attention(x, x, x, 0.1, pool, [2, 0], tree_mask=trees, **on),
            jattn.commit_linear_attention(x, x, 0.1, pool, [2, 0], path, **on),
        )

    return {"paged": paged, "merge": merge, "pool": pool, "drafts": drafts}


def sharded(function):
    def run(xs):
        mesh = jax.make_mesh((min(2, jax.device_count()),), ("x",))
        with jax.set_mesh(mesh):
            return jax.shard_map(jax.vmap(function), out_specs=jax.P("x"))(jax.device_put(xs, jax.P("x")))

    return run


TRANSFORMATIONS = {
    "vmap": jax.vmap,
    "vmap on a later axis": lambda f: lambda xs: jax.vmap(f, 2)(jnp.moveaxis(xs, 0, 2)),
    "scan of checkpoint": lambda f: functools.partial(lax.map, jax.checkpoint(f)),
    "shard_map": lambda f: sharded(jax.jit(f)),
    "64-bit mode": lambda f: jax.enable_x64(True)(jax.vmap(f)),
    "strict promotion": lambda f: jax.numpy_dtype_promotion("strict")(jax.numpy_rank_promotion("raise")(jax.vmap(f))),
}


@pytest.mark.parametrize(
    ("name", "op"),
    [
        (pytest.param if op != "drafts" else SLOW if name == "shard_map" else FURTHER)(name, op)
        for name in TRANSFORMATIONS
        for op in ops(None)
    ],
)
def test_the_plain_result(backend, op, name):
    function, xs = ops(backend)[op], normal(np.random.default_rng(0), 2, 2, 20, 2, 16)
    want = jax.tree.map(lambda *parts: np.stack(parts), *map(function, xs))

    def same(got, want):
        assert got.dtype == want.dtype
        step = float(jnp.finfo(want.dtype).eps) * float(abs(want[np.isfinite(want)]).max())
        np.testing.assert_allclose(np.asarray(got, FP32), want.astype(FP32), rtol=0, atol=step)

    jax.tree.map(same, TRANSFORMATIONS[name](function)(xs), want)


@pytest.mark.slow
def test_a_scan_over_layers_with_more_tiles_than_the_chip_takes_at_once(backend):
    xs = jnp.asarray(normal(np.random.default_rng(0), 3, 2, 1024, 16, 64))
    layer = jax.jit(lambda x: jattn.attention(x, x, x, causal=True, backend=backend))
    assert_same_bits(lax.map(layer, xs), np.stack([layer(x) for x in xs]))


def test_without_jit(backend):
    x = normal(np.random.default_rng(0), 1, 9, 1, 16)
    want = jattn.attention(x, x, x, backend=backend)
    with jax.disable_jit():
        assert_same_bits(jattn.attention(x, x, x, backend=backend), want)


def test_new_lengths_and_windows_do_not_recompile(backend, caplog):
    x, rng = jnp.ones((4096, 1, 16), BF16), np.random.default_rng(0)
    with jax.log_compiles():
        for i in range(100):
            offsets = np.sort(rng.integers(0, 4097, 9))
            jattn.varlen_attention(x, x, x, offsets, offsets.tolist(), window=(i, 3), q_offset=i, backend=backend)
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1


def test_inputs_as_people_hold_them(backend):
    x = normal(np.random.default_rng(0), 2, 9, 1, 16)
    call = functools.partial(jattn.segmented_linear_attention, x, x, x, pool=np.ones((2, 1, 16, 16)), backend=backend)
    want = call(jnp.array([2.0]), slots=jnp.array([1, 0]), q_lens=jnp.array([9, 1]), has_state=jnp.array([True, False]))
    for convert in (list, tuple, np.int64, np.uint8, np.uint64):
        got = call(2, slots=convert([1, 0]), q_lens=convert([9, 1]), has_state=convert([1, 0]))
        jax.tree.map(assert_same_bits, got, want)


@pytest.mark.parametrize("case", ["eager", "jit", "linear", "infinity"])
def test_the_debugging_flags_raise_their_own_error(backend, case):
    ones = jnp.ones((1, 8, 1, 64), BF16)
    q = ones.at[0, 0, 0, :2].set(jnp.array([jnp.inf, -jnp.inf], BF16))  # so the first NaN arises inside the op
    attend = functools.partial(jattn.attention, backend=backend)
    call = {
        "eager": lambda: attend(q, ones, ones),
        "jit": lambda: jax.jit(attend)(q, ones, ones),
        "linear": lambda: jattn.linear_attention(q, ones, ones, 0.1, backend=backend),
        "infinity": lambda: attend(ones, ones, ones, q_lens=[5], return_lse=True),
    }[case]
    with (jax.debug_infs if case == "infinity" else jax.debug_nans)(True), pytest.raises(FloatingPointError):
        call()
