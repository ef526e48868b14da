"""What users have stored opens whole, and caches pass through the containers of JAX, Flax and torch.

stored/format_1 was written by release 0.1.0 and never changes. Each cache there holds one request of 7 tokens, and
results.npz has the inputs, what attention over each cache gave, a pool of states and what it gave.
"""

import io
import pickle

import jax
import numpy as np
import pytest

import jattn
from tests import ROOT
from tests.support.batches import BF16, assert_same_bits, filled

FORMAT_1 = ROOT / "tests" / "stored" / "format_1"
PLACES = [[2, 0]], [7]


@pytest.fixture(scope="module")
def recorded():
    return dict(np.load(FORMAT_1 / "results.npz"))


def attend(library, q, cache, **options):
    if isinstance(cache, library.LatentCache):
        return library.mla_attention(q, q, cache, *PLACES, scale=0.1, **options)
    return library.paged_attention(q, cache, *PLACES, **options)


def assert_as_recorded(got, want):
    """Two rounding steps of bfloat16, at the largest element."""
    np.testing.assert_allclose(np.float32(got), want, rtol=0, atol=2**-6 * abs(want).max())


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["bf16", "fp8", "int8, no scale", "int4", "latent"])
def test_a_pickled_cache_of_format_1(backend, recorded, name):
    cache = pickle.loads((FORMAT_1 / "caches.pickle").read_bytes())[name]
    assert_as_recorded(attend(jattn, recorded["q"].astype(BF16), cache, backend=backend), recorded[name])


@pytest.mark.compiled
def test_a_pool_of_format_1(backend, recorded):
    q, k, v = (recorded[name].astype(BF16) for name in "qkv")
    out, _ = jattn.segmented_linear_attention(q[..., :16], k[..., :16], v, 0.1, recorded["pool"], [1], backend=backend)
    assert_as_recorded(out, recorded["linear"])


@pytest.mark.parametrize("name", ["bf16", "latent"])
def test_a_torch_cache_of_format_1(recorded, name):
    torch, torch_bridge = map(pytest.importorskip, ("torch", "torch_bridge"))
    cache = torch.load(FORMAT_1 / "caches.pt")[name]
    assert_as_recorded(attend(torch_bridge, torch.tensor(recorded["q"]).bfloat16(), cache).float(), recorded[name])


def test_flax_restores_a_cache_with_its_own_layout_and_scales():
    serialization = pytest.importorskip("flax.serialization")
    new = filled([1, 2, 3])[None]
    paged = jattn.append_kv(jattn.PagedKVCache.empty(2, 4, 1, 16, "int8", layout="HND"), new, new, [[1]], [3])
    saved = [paged, jattn.LatentCache(np.ones((2, 4, 48), BF16), rope_dim=16)]
    targets = [jattn.PagedKVCache.empty(1, 1, 1, 16, BF16), jattn.LatentCache.empty(1, 1, BF16)]
    jax.tree.map(assert_same_bits, serialization.from_bytes(targets, serialization.to_bytes(saved)), saved)


@pytest.mark.parametrize("kind", ["paged", "latent"])
def test_torch_clones_saves_and_loads_a_cache(kind):
    torch, torch_bridge = map(pytest.importorskip, ("torch", "torch_bridge"))
    from torch.utils._pytree import tree_map

    paged = torch_bridge.PagedKVCache.empty(2, 4, 1, 16, torch.int8, layout="HND")
    cache = paged if kind == "paged" else torch_bridge.LatentCache.empty(2, 4, torch.bfloat16)
    torch.save(cache, file := io.BytesIO())
    copies = tree_map(torch.clone, cache), torch.load(io.BytesIO(file.getvalue()))
    for tensor in jax.tree.leaves(cache):
        tensor.fill_(7)
    for copy in copies:
        assert jax.tree.structure(copy) == jax.tree.structure(cache)
        assert not any((tensor == 7).any() for tensor in jax.tree.leaves(copy))
