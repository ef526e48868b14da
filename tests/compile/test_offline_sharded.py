"""Compiles the sharded programs, with the real kernels, for 8 H100s."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jattn
from tests.support import offline
from tests.support.batches import SLOW
from tests.support.meshes import collectives, mesh_of, spec_of
from tests.support.sharded_calls import ALONG_AN_AXIS, CALLS, EVERY, UNDER_JIT

pytestmark = pytest.mark.offline

CASES = [(name, kind) for name in CALLS | UNDER_JIT for kind in ("Auto", "Explicit")]
CASES += [(name, "shard_map") for name in CALLS | ALONG_AN_AXIS]
CASES += [(name, "some axes") for name in ALONG_AN_AXIS]
CORE = {("serving", "Auto")}


def h100s(kind, **sizes):
    return mesh_of(kind, offline.mesh(count=8).devices, **sizes)


def on(mesh, x, letters):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec_of(letters)))


@pytest.mark.parametrize(("name", "kind"), [case if case in CORE else SLOW(*case) for case in CASES])
def test_only_the_expected_collectives_and_no_copy_of_a_cache_or_pool(name, kind):
    call, mesh = EVERY[name], h100s("Auto" if kind in ("Auto", "some axes") else "Explicit", b=2, h=4)
    inputs = jax.tree.map(lambda own, part: jax.tree.map(lambda x: on(mesh, x, own), part), call.letters, call.values)
    program = call.program("mosaic", *{"shard_map": [mesh], "some axes": [mesh, {"b"}]}.get(kind, []))
    compiled = jax.jit(call.with_gradients(program)).lower(inputs).compile()
    assert "mosaic_gpu" in compiled.as_text() and collectives(compiled) == call.exchanges | call.back
    if held := {name: inputs.pop(name) for name in call.held}:
        compiled = jax.jit(lambda held, rest: program(held | rest), donate_argnums=0).lower(held, inputs).compile()
        shards = [x.update(shape=x.sharding.shard_shape(x.shape), sharding=None) for x in jax.tree.leaves(held)]
        assert compiled.memory_analysis().alias_size_in_bytes == sum(x.size * x.dtype.itemsize for x in shards)
        for shape in (",".join(map(str, x.shape)) for x in shards if x.ndim > 2):
            assert not re.search(rf"\[{shape}\]\S* (copy|fusion)\(", compiled.as_text())


@functools.cache
def training(devices):
    """Causal, with 32 heads on 8 and 8192 tokens on each device."""
    mesh = h100s("Explicit", s=devices)
    q, k = (on(mesh, jax.ShapeDtypeStruct((1, devices * 8192, heads, 128), jnp.bfloat16), "-s") for heads in (32, 8))
    ring = functools.partial(jattn.ring_attention, axis_name="s", causal=True, backend="mosaic")
    mapped = jax.shard_map(ring, mesh=mesh, out_specs=spec_of("-s"))
    return jax.jit(lambda q, k, v, d_out: jax.vjp(mapped, q, k, v)[1](d_out)).lower(q, k, k, q).compile()


def test_a_ring_sends_keys_while_it_computes():
    compiled = training(8)
    assert collectives(compiled) == {"collective-permute"}
    bodies = [x for x in compiled.as_text().split("\n\n") if "collective-permute-start(" in x and "ENTRY" not in x]
    for body, words in zip(bodies, (2, 6), strict=True):  # for each channel of a token's KV head
        steps = re.findall(r" (collective-permute-start|collective-permute-done|conditional)\(", body)
        assert steps == ["collective-permute-start", *["conditional"] * 3, "collective-permute-done"]
        assert f"u16[1,4096,8,{2 * words * 128}]" in body


def test_a_rings_memory_follows_one_devices_share():
    assert training(8).memory_analysis().temp_size_in_bytes < 12 * 8192 * 32 * 128 * 2


@pytest.mark.slow
def test_a_rings_memory_does_not_grow_with_its_devices():
    assert len({training(devices).memory_analysis().temp_size_in_bytes for devices in (4, 8)}) == 1
