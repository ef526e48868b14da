"""Attention over a cache whose pages lie along a mesh axis."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support.batches import BF16, FP8, FP32, FURTHER, Batch, assert_same_bits, lengths_of, normal, paged
from tests.support.gradients import check_gradients
from tests.support.meshes import along_axis, mesh_of, placed

pytestmark = pytest.mark.compiled

DEVICES = 8


@dataclass
class Spread(Batch):
    def lay_out(self, form, rows=None, pages=None):
        layout, (cache, table) = super().lay_out(form, rows, pages), paged(self.k, self.v, **pages)
        lengths = {"kv_lens": lengths_of(self.k), "q_lens": lengths_of(self.q), "page_table": table}

        def call(**inputs):
            arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}

            def spread(k, v, **arrays):
                own = jattn.PagedKVCache(k, v, layout=cache.layout)
                return jattn.spread_paged_attention(cache=own, **lengths | options | arrays, axis_name="s")

            options = {name: inputs[name] for name in inputs.keys() - arrays}
            return along_axis(spread, DEVICES, {"k": 0, "v": 0}, [None, None])(**arrays)

        return layout._replace(call=call)


SINKS = np.array([0.5, -1, 2, 0], FP32)


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "page_size", "options"),
    [
        ([1, 1, 0, 1], [61, 1, 9, 16], 4, {"causal": True, "kv_starts": [5, 0, 0, 16], "sinks": SINKS}),
        ([7, 2, 7, 1], [61, 2, 9, 30], 4, {"causal": True, "window": (13, None), "softcap": 2.0}),
        FURTHER([1] * 4, [1000, 1, 64, 517], 64, {"causal": True, "split_size": 128}),
        FURTHER([4, 1, 3, 4], [250, 1, 66, 17], 16, {"causal": True, "window": (40, None), "sinks": SINKS}),
        FURTHER([2, 2], [15, 4], 1, {"window": (2, 0), "deterministic": True}),
        FURTHER([150, 20], [400, 33], 32, {"causal": True, "out_dtype": FP32}),
        FURTHER([5, 3], [100, 7], 8, {"window": (None, 1), "kv_starts": [19, 2]}),
        FURTHER([5, 3], [100, 7], 8, {}),
    ],
)
def test_against_the_oracle(backend, q_lens, kv_lens, page_size, options):
    batch = Spread(*vars(Batch.random(q_lens, kv_lens, heads=(4, 2), dims=(32, 32))).values())
    for b, (left, start) in enumerate(
        np.broadcast(options.get("window", [None])[0] or 9999, options.get("kv_starts", [0] * len(q_lens)))
    ):
        batch.hide(b, slice(max(start, kv_lens[b] - q_lens[b] - left, 0)))
    pages = {"page_size": page_size, "entries": 16, "layout": "HND" if page_size == 16 else "NHD"}
    check_gradients(batch, "paged", backend, ["q", "k", "v", *{"sinks"} & set(options)], pages=pages, **options)


@pytest.mark.parametrize(("dtype", "tokens"), [("int8", 3), FURTHER(FP8, 1), FURTHER("int4", 4), FURTHER(FP8, 40)])
def test_appending_to_a_quantised_cache_and_reading_it(backend, dtype, tokens):
    rng = np.random.default_rng(0)
    cache = jattn.PagedKVCache.empty(16, 16, 2, 32, dtype, k_scale="per_token", v_scale="per_token")
    (k, v), q = normal(rng, 2, 2, 100, 2, 32), normal(rng, 2, tokens, 4, 32)
    table, lengths, on = rng.permutation(16).reshape(2, 8), [100, 49], {"backend": backend}

    def step(cache, k, v, attend, own_table):
        cache = jattn.append_kv(cache, k, v, own_table, lengths, q_lens=lengths, **on)
        return attend(q, cache, table, lengths, out_dtype=FP32, **on), *jax.tree.leaves(cache)

    def spread(cache, k, v):
        attend = functools.partial(jattn.spread_paged_attention, axis_name="s")
        return step(cache, k, v, attend, jattn.local_page_table(cache, table, axis_name="s"))

    want = step(cache, k, v, jattn.paged_attention, table)
    got = along_axis(spread, DEVICES, {"cache": 0}, [None, 0, 0, 0, 0])(cache=cache, k=k, v=v)
    np.testing.assert_allclose(got[0], want[0], rtol=0, atol=float(jnp.finfo(BF16).eps * abs(want[0]).max()))
    jax.tree.map(assert_same_bits, got[1:], want[1:])


def test_a_page_is_bad_only_past_those_of_all_devices(backend):
    def spread(cache, table):
        q = jnp.ones((2, 1, 1, 8), BF16)
        return (jattn.spread_paged_attention(q, cache, table, [5, 5], axis_name="s", backend=backend),)

    run = along_axis(spread, DEVICES, {"cache": 0}, [None])
    arrays = {"cache": jattn.PagedKVCache.empty(16, 4, 1, 8, BF16), "table": np.array([[15, 16], [15, 0]])}
    (out,) = run(**arrays)
    assert jnp.isnan(out[0]).all() and not out[1].any()
    message = r"^page_table\[0, 1\] is 16, but must be below the cache's 16 pages$"
    with pytest.raises(ValueError, match=message), jattn.checking():
        run(**arrays)


@pytest.mark.parametrize("dtype", [BF16, "int8"])
def test_a_commit_moves_keys_between_devices(dtype):
    table, lengths, paths = np.array([[9, 2, 14], [5, 4, 0]]), [11, 9], [[0, 3, 6], [1, 5, -1]]
    new = normal(np.random.default_rng(0), 2, 12, 2, 16)
    cache = jax.device_get(jattn.append_kv(jattn.PagedKVCache.empty(16, 4, 2, 16, dtype), new, -new, table, [12, 12]))

    def commit(cache):
        return jattn.commit_kv(cache, jattn.local_page_table(cache, table, axis_name="s"), lengths, 7, paths)

    want = jattn.commit_kv(cache, table, lengths, 7, paths)
    mesh = mesh_of("Auto", jax.devices("cpu"), s=DEVICES)
    got = jax.jit(jax.shard_map(commit, mesh=mesh, in_specs=jax.P("s"), out_specs=jax.P("s")))(placed(mesh, cache, "s"))
    assert (want.k != cache.k).any()
    jax.tree.map(assert_same_bits, got, want)
