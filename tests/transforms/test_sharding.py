"""Every op on a mesh gives the result and gradient of one device, and exchanges nothing that it need not."""

import functools
import itertools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jattn
from tests.support.batches import BF16, FP32, SLOW
from tests.support.meshes import collectives, mesh_of, placed, spec_of
from tests.support.sharded_calls import ALONG_AN_AXIS, CALLS, EVERY, TOKENS, UNDER_JIT, assert_shards_close, qkv, tokens

pytestmark = pytest.mark.compiled


@functools.cache
def expected(name, backend):
    return EVERY[name].expected(backend)


# Both kinds of axes follow the same layouts, so by default a family of ops takes one.
QUICK = {("dense", "Auto"), ("pool", "Auto"), ("merge", "Auto"), ("dropout", "Auto")}
QUICK |= {("linear", "Explicit"), ("latent", "Explicit"), ("drafts", "Explicit"), ("rotary", "Explicit")}
QUICK |= {("gated pool on one key head", "Auto"), ("convolution", "Explicit")}


@pytest.mark.parametrize(
    ("name", "kind"),
    [x if x in QUICK else SLOW(*x) for x in itertools.product(CALLS | UNDER_JIT, ["Auto", "Explicit"])],
)
def test_under_jit(backend, name, kind):
    call, mesh = EVERY[name], mesh_of(kind, b=2, h=4)
    call.check(mesh, call.program(backend), expected(name, backend))


@pytest.mark.parametrize("name", [x if x == "serving one KV head" else SLOW(x) for x in CALLS | ALONG_AN_AXIS])
def test_under_shard_map(backend, name):
    call, mesh = EVERY[name], mesh_of("Explicit", b=2, h=4)
    call.check(mesh, call.program(backend, mesh), expected(name, backend))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["one KV head", "dense", "linear", *ALONG_AN_AXIS])
@pytest.mark.slow
def test_under_shard_map_over_some_axes(name, kind):
    """In float32: in such a map, XLA's CPU backend aborts on any psum of bfloat16."""
    call, mesh = EVERY[name], on_cpus(kind)
    wide = jax.tree.map(lambda x: x.astype(FP32) if x.dtype == BF16 else x, call.values)
    call = replace(call, inputs={name: (wide[name], letters) for name, letters in call.letters.items()})
    want = call.expected("xla")
    with jax.set_mesh(mesh):
        call.check(mesh, call.program("xla", mesh, {"b"}), want)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one KV head", "latent", "spread", "ring linear"])
def test_under_shard_map_without_its_check(name):
    call, mesh = EVERY[name], on_cpus("Explicit")
    call = replace(call, back=call.back | {"reduce-scatter"}) if name == "spread" else call
    call.check(mesh, call.program("xla", mesh, check_vma=False), expected(name, "xla"))


@pytest.mark.slow
def test_vmap_along_the_only_explicit_axis(backend):
    call, mesh = replace(CALLS["vmap"], inputs=qkv(letters=("b", "b"))), mesh_of("Explicit", b=4)
    out, _ = call.check(mesh, call.program(backend), call.expected(backend))
    assert out[0].sharding.spec == jax.P("b", None, None, None)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", [SLOW("serving"), "pool"])
def test_a_cache_or_pool_stays_where_it_is_through_a_loop(backend, name, kind):
    call, mesh = CALLS[name], mesh_of(kind, b=2, h=4)
    (held,), inputs = call.held, placed(mesh, call.values, call.letters)

    def steps(state, inputs):
        return lax.fori_loop(0, 2, lambda _, state: call.program(backend)(inputs | {held: state})[1], state)

    def places(state):
        return [
            (x.device, x.index, x.data.unsafe_buffer_pointer())
            for leaf in jax.tree.leaves(state)
            for x in leaf.addressable_shards
        ]

    state = jax.tree.map(jnp.copy, inputs.pop(held))
    before = places(state)
    assert places(jax.jit(steps, donate_argnums=0)(state, inputs)) == before


def on_cpus(kind):
    return mesh_of(kind, jax.devices("cpu"), b=2, h=4)


def test_shardings_that_only_the_compiler_sees():
    """They come from a model's weights, in a program whose types have no mesh."""
    mesh, (x, _), (weights, _) = on_cpus("Auto"), tokens(4, 24, 16), tokens(3, 16, 8, 32)

    def loss(weights, x):
        q, k, v = jnp.einsum("bsd,ndhe->nbshe", x, weights / 4)
        return jnp.square(jattn.attention(q, k[:, :, ::2], v[:, :, ::2], causal=True, backend="xla")).mean()

    shardings = [jax.NamedSharding(mesh, spec_of(letters)) for letters in ("--h", "b")]
    compiled = jax.jit(jax.grad(loss), in_shardings=shardings).lower(weights, x).compile()
    assert collectives(compiled) == {"all-reduce"}
    assert_shards_close(compiled(weights, x), jax.grad(loss)(weights, x))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.slow
def test_without_jit_in_64_bits_and_with_checks(kind):
    call = CALLS["reading"]
    inputs = placed(on_cpus(kind), call.values, call.letters)
    with jax.enable_x64(True), jattn.checking():
        assert_shards_close(call.program("xla")(inputs)[0], expected("reading", "xla")[0][0])
        with pytest.raises(ValueError, match=r"kv_lens\[3\] is 49"):
            call.program("xla")(inputs | {"kv_lens": inputs["kv_lens"] + 1})


REFUSED = [
    ("dense", dict.fromkeys("qkv", "-h"), r"cannot split q\[4, 24, 8, 32\] 4 ways along its axis 1.*ring_attention"),
    ("dense", {"v": "---h"}, r"cannot split v\[4, 24, 4, 32\] 4 ways along its axis 3"),
    ("dense", {"k": "h-b"}, "needs k sharded over the same devices"),
    ("packed", dict.fromkeys("qkv", "b"), "cannot split q.* the batch unless it is packed"),
    (
        "reading",
        {"cache": ""},
        r"would copy the cache's k\[12, 16, 4, 32\], which must be sharded 4 ways along its axis 2",
    ),
    ("reading", {"cache": "b-h"}, "cannot split the cache's k.*spread_paged_attention"),
    ("serving", dict.fromkeys("qkv", TOKENS), "cannot split k.*give each device its own cache"),
    ("fused", {"qkv": "--h"}, "cannot split qkv.*its own heads of all three"),
    ("latent", {"cache": "--h"}, "cannot split the cache's k.*replicate the cache"),
    ("linear", dict.fromkeys("qkv", "-h"), "cannot split q.*ring_linear_attention"),
    ("pool", {"pool": ""}, "would copy pool.*alike over a divisor of the KV heads"),
    ("drafts", {"snapshots": "b-h"}, "cannot split snapshots"),
    ("merge", {"outs": "----h"}, "cannot split outs.*any axes but the last"),
    ("rotary", {"x": "-h"}, "cannot split x.*give each shard its positions"),
]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize(("name", "letters", "message"), REFUSED)
def test_a_sharding_that_cannot_work_says_which_do(name, letters, message, kind):
    call = EVERY[name]
    inputs = placed(on_cpus(kind), call.values, call.letters | letters)
    with pytest.raises(ValueError if kind == "Explicit" else jax.errors.JaxRuntimeError, match=message) as refusal:
        jax.jit(call.program("xla"), donate_argnums=0)(inputs)
    assert re.search(message, str(refusal.value)).start() < 500  # no traceback buries it
    assert not any(x.is_deleted() for x in jax.tree.leaves(inputs))


def test_two_calls_never_look_alike_to_a_compilation_cache():
    """One can be told to ignore the address that stands for the partitioner's callback."""
    x = placed(on_cpus("Auto"), *tokens(4, 24, 4, 32))

    def text(**options):
        lowered = jax.jit(lambda x: jattn.attention(x, x, x, **options)).lower(x)
        return re.sub(r'backend_config = "\d+"', "", lowered.as_text())

    texts = [text(), text(causal=True), text(scale=0.5), text(backend="xla")]
    jax.clear_caches()
    assert len(set(texts)) == 4 and text() == texts[0]


def test_exporting():
    def exported(kind):
        x = placed(on_cpus(kind), *tokens(4, 24, 4, 32))
        return jax.export.export(jax.jit(lambda x: jattn.attention(x, x, x)), platforms=["cpu"])(x)

    assert exported("Explicit").nr_devices == 8
    with pytest.raises(NotImplementedError, match="use Explicit axes or"):
        exported("Auto")
