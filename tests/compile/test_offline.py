"""Compiles the kernels to machine code for an H100, on any machine with a CUDA plugin."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from benchmarks.hybrid import Gated
from benchmarks.latent import Absorbed
from benchmarks.suite import FP8, HYBRID, MASKS, SPARSE, WORKLOADS
from benchmarks.workloads import Training, with_gradients
from jattn._backends import tables
from jattn._masks.tracing import OnOneDevice
from jattn._softmax import fp8
from jattn._transforms import rewrite
from pallas_kernels.core.views import View
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.table import Table
from tests.support import families, rules
from tests.support.batches import SLOW
from tests.support.offline import FLOATS, INTS, array, kernels_in, kernels_of, lower, mesh
from tests.support.offline_steps import linear_inputs, recur, serve, serving_inputs

pytestmark = pytest.mark.offline

# In float32 arrays of q's size: its gradient, with one KV head the parts of k's and v's, a wide V, a prefix's parts.
TEMPORARIES = {"F1b": 1, "F2b": 1, "F3b": 1, "F4b": 1, "F5b": 2, "F1/fp8": 1 / 8, "F2/fp8": 1 / 2, "P7": 8}
TEMPORARIES |= {"F1b/det": 1, "F2b/det": 1, "F4b/det": 1, "F2/fp8/weights": 1 / 4}
# The backward pass with gates has two states for each chunk, and for packed input those of the chunks that may be cut.
TEMPORARIES |= {"D1b": 4, "D1b/packed": 5, "D2b": 4, "K1b": 4, "S1b": 8}
# In bytes. These backward kernels use every register, and keep some on the stack.
SPILLS = {"key_gradients": 96, "query_gradient": 96, "delta_reverse": 8, "delta_states": 8, "chunk_gradients": 240}
LATENT_PARTS = 70e6  # bytes, which latent attention sets aside at most
# Between them they launch every kernel of the benchmark.
CORE = {"F2", "F1b", "F4b/det", "F5b", "P1/16", "P2", "P5/8", "G1", "L1b", "L2", "L3"}
CORE |= {"F2/fp8", "P1/int4/token", "P7", "L4/replay", "L4/tree", "M2", "M3", "D2", "D3", "K1", "S1", "C1"}
CORE |= {"F1/fp8/weights", "D1b", "K1b", "S1b", "C1b"}


@pytest.fixture
def build(capfd, monkeypatch):
    """Returns the compiled program, and what ptxas said about the kernels that this process had not built yet."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def run(function, *args, **options):
        compiled = lower(function, *args, **options).compile()
        return compiled, "".join(capfd.readouterr())

    return run


def assert_lean(report, spills=SPILLS):
    kernels = re.findall(r"properties for (\w+)_mosaic.*?(\d+) bytes spill stores", report, re.DOTALL)
    assert kernels, report
    for name, spilled in kernels:
        assert int(spilled) <= spills.get(name, 0), report
    assert "serialized" not in report, report


def assert_only_kernels(compiled, zeroes_marks=False):
    instructions = set(re.findall(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", compiled.as_text(), re.MULTILINE))
    glue = {"parameter", "bitcast", "tuple", "get-tuple-element", "constant", "call"}
    assert instructions - glue <= {"custom-call", "fusion", "broadcast", "copy"}
    for line in re.findall(r"= (\S+) (?:fusion|broadcast|copy)\(", compiled.as_text()):
        assert re.match(r"s32\[\d+\]" if zeroes_marks else r"s32\[1\]", line), line  # the work counter starts at zero


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_families_launch_every_kernel():
    """It comes first, since the other workers would wait minutes for it at the end."""
    programs = (families.program(family, seed) for family, seed in families.COVER)
    launched = (kernels_of(lower(x.jitted("mosaic"), x.values, x.indices)) for x in programs)
    assert set().union(*launched) == kernels_in("portable", "tiled", "hopper")


@pytest.mark.parametrize("name", [name if name in CORE else SLOW(name) for name in WORKLOADS | FP8 | HYBRID])
def test_the_benchmark_is_lean_and_has_no_copies_or_large_temporaries(build, name):
    workload = (WORKLOADS | FP8 | HYBRID)[name]
    inputs = jax.eval_shape(workload.inputs)
    compiled, report = build(workload.call, *inputs, donate_argnums=workload.donated)
    assert_lean(report, SPILLS | {"prefill": 48 * name.endswith("/weights")})  # three consumers have 160 each
    assert_only_kernels(compiled, zeroes_marks=name.endswith("/det"))
    memory = compiled.memory_analysis()
    allowed = TEMPORARIES.get(name, 0) * inputs[0].size * 4 + 0.1 * workload.bytes
    assert memory.temp_size_in_bytes < (LATENT_PARTS if isinstance(workload, Absorbed) else allowed)
    assert memory.alias_size_in_bytes == sum(inputs[i].size * inputs[i].dtype.itemsize for i in workload.donated)


@pytest.mark.slow
def test_the_parts_of_few_keys_keep_memory_linear_in_length():
    def d_v(q, k):
        return jax.vjp(lambda v: jattn.attention(q, k, v, backend="mosaic"), k)[1](q)

    programs = (lower(d_v, array(1, length, 8, 64), array(1, length, 1, 64)).compile() for length in (128, 1280))
    short, long = (program.memory_analysis().temp_size_in_bytes for program in programs)
    assert long <= 11 * short


@pytest.mark.parametrize("name", ["D2b", SLOW("D1b/packed"), SLOW("K1b"), SLOW("S1b"), SLOW("C1b")])
def test_the_gradients_of_recurrent_layers_keep_memory_linear_in_length(name):
    def peak(length):
        workload = Training(replace(HYBRID[name].forward, length=length))
        memory = lower(workload.call, *jax.eval_shape(workload.inputs)).compile().memory_analysis()
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes

    assert peak(10_240) <= 11 * peak(1024)


@pytest.mark.slow
@pytest.mark.parametrize("length", [6144, 8192, 16384])
def test_cutting_a_packed_sequence_takes_little_memory(build, length):
    workload = Gated("gated_delta", 1, length, key_heads=2, heads=4, packed=True)
    compiled, _ = build(workload.call, *jax.eval_shape(workload.inputs))
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * workload.bytes


@pytest.mark.parametrize("name", [name if name in ("T1b", "T2", "H1b") else SLOW(name) for name in SPARSE])
def test_the_sparse_and_wide_workloads_are_lean(build, name):
    compiled, report = build(SPARSE[name].call, *jax.eval_shape(SPARSE[name].inputs))
    assert_lean(report, {"prefill": 16, "wide_gradients": 16, "latent_attention": 40 * ("fp8" in name)})
    assert ("wide_gradients" in report) == name.endswith("b")
    assert compiled.memory_analysis().temp_size_in_bytes <= 2**27


@pytest.mark.parametrize("op", ["select_keys", SLOW("chosen latents"), SLOW("all latents"), SLOW("wide heads")])
def test_on_xla_sparse_attention_and_wide_heads_keep_memory_linear_in_length(op):
    def select(q, k, weights, ends):
        return jattn.select_keys(q, k, weights, 512, ends=ends, backend="xla")

    def on_latents(q, rows, page_table, kv_lens, indices=None):
        cache = jattn.LatentCache(rows, rope_dim=0)
        return jattn.mla_attention(q, None, cache, page_table, kv_lens, scale=0.04, indices=indices, backend="xla")

    def gradients_of(attend, *arguments):
        return jax.grad(lambda *inputs: attend(*inputs).sum(), arguments)

    def temporaries(length):
        indexer = array(length, 32, 128), array(length, 128), array(length, 32), INTS(length)
        latents = array(1, length, 16, 512), array(length // 64, 64, 512), INTS(1, length // 64), INTS(1)
        qkv = [array(1, length, heads, 512) for heads in (8, 2, 2)]
        program = {
            "select_keys": (select, *indexer),
            "chosen latents": (gradients_of(on_latents, 0, 1), *latents, INTS(1, length, 512)),
            "all latents": (gradients_of(on_latents, 0, 1), *latents),
            "wide heads": (gradients_of(functools.partial(jattn.attention, causal=True, backend="xla"), 0, 1, 2), *qkv),
        }[op]
        return lower(*program).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(2**16) <= 2 * temporaries(2**15)


@pytest.mark.parametrize("name", [name if name in ("X1b", "X2") else SLOW(name) for name in MASKS])
def test_the_workloads_with_masks_are_lean(build, name):
    compiled, report = build(MASKS[name].call, *jax.eval_shape(MASKS[name].inputs))
    assert_lean(report, SPILLS | {"prefill": 16 * ("varlen" not in name)})  # a mask keeps a few words on the stack
    if name.startswith(("X1", "X4")):  # a rule's operands are computed by XLA
        assert_only_kernels(compiled)


@pytest.mark.parametrize(
    "name", [name if name == "nanoseconds" else SLOW(name) for name in rules.wide_rules(np.asarray, 1, 8)]
)
def test_a_rule_of_64_bits_compiles_to_kernels_alone(build, name):
    with jax.enable_x64(True):
        rule = OnOneDevice(rules.wide_rules(jnp.asarray, 2, 2048)[name])
        attend = functools.partial(jattn.attention, mask=rule, backend="mosaic")
        inputs = [array(2, 2048, heads, 128) for heads in (8, 2, 2, 8)]
        compiled, _ = build(functools.partial(with_gradients, attend, (0, 1, 2)), *inputs)
    assert_only_kernels(compiled)


@pytest.mark.parametrize("name", ["window by head", SLOW("packed chunks"), SLOW("stripes by head")])
@pytest.mark.parametrize("backend_name", ["mosaic", SLOW("xla")])
def test_a_rule_takes_under_64_mib_at_131072_tokens(name, backend_name):
    length = 2**17

    def temporaries(**options):
        attend = functools.partial(jattn.attention, **options, deterministic=True, backend=backend_name)
        inputs = [array(1, length, heads, 128) for heads in (32, 8, 8, 32)]
        both = functools.partial(with_gradients, attend, (0, 1, 2))
        return lower(both, *inputs).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(mask=rules.rules(jnp, 1, 32, length)[name]) - temporaries(causal=True) < 64 << 20


@pytest.mark.parametrize(
    ("function", "inputs"), [(serve, serving_inputs), (recur, linear_inputs)], ids=["cache", "pool"]
)
def test_what_is_donated_is_not_copied(build, function, inputs):
    compiled, _ = build(function, *inputs(), donate_argnums=0)
    memory, size = compiled.memory_analysis(), sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(inputs()[0]))
    assert "mosaic_gpu" in compiled.as_text()
    assert memory.alias_size_in_bytes == size and memory.temp_size_in_bytes < size / 10


def kernels_for_gradients(function, inputs, wanted):
    def gradients(inputs):
        out, back = jax.vjp(lambda chosen: function(**inputs | chosen), {name: inputs[name] for name in wanted})
        return back(out)

    lowered = lower(gradients, inputs)
    return lowered, kernels_of(lowered)


@pytest.mark.parametrize(
    ("wanted", "kernels"),
    [("q", {"query_gradient"}), ("v", {"key_gradients"}), ("sinks", set()), ("bias", {"bias_gradient"})],
)
def test_a_gradient_that_is_not_wanted_launches_nothing(wanted, kernels):
    inputs = dict.fromkeys("qkv", array(1, 64, 1, 16)) | {"sinks": FLOATS(1), "bias": FLOATS(64, 64)}
    assert kernels_for_gradients(jattn.attention, inputs, [wanted])[1] == {"prefill", "row_terms", *kernels}


def test_training_with_every_option_copies_no_mask_and_no_bias():
    inputs = dict.fromkeys("qkv", array(2, 8191, 2, 256)) | {"mask": array(8191, 8191, dtype=bool)}
    inputs |= {"bias": array(1, 2, 1, 8191), "sinks": FLOATS(2), "alibi_slopes": FLOATS(2), "softcap": FLOATS()}
    inputs |= {"dropout_rate": FLOATS(), "dropout_key": array(2, dtype=jnp.uint32)}
    lowered, kernels = kernels_for_gradients(jattn.attention, inputs, [*"qkv", "bias", "sinks", "alibi_slopes"])
    listing = {"tile_extremes", "list_tiles", "order_tiles"}
    assert listing <= kernels and len(kernels - listing) == 5
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 8191**2 / 2


def test_the_other_gradients_are_kernels_too():
    def hybrid(cache, pool, x, decay, table, lengths, offsets):
        (out, lse), _ = serve(cache, x, x, table, lengths, offsets, return_lse=True)
        out, _ = jattn.merge_states([out, x], [lse, lse])
        return jattn.segmented_linear_attention(out, x, x, decay, pool, lengths, cu_seqlens=offsets)

    cache, _, x, table, lengths, offsets = serving_inputs(dim=64)
    inputs = {"cache": cache, "pool": linear_inputs()[0], "x": x, "decay": FLOATS(2)}
    indices = {"table": table, "lengths": lengths, "offsets": offsets}
    lowered, kernels = kernels_for_gradients(hybrid, inputs | indices, inputs)
    assert kernels >= {"extract", "key_gradients", "query_gradient", "merge_gradients", "decay_gradient", "move_states"}
    assert "mosaic_gpu" in lowered.compile().as_text()


@pytest.mark.parametrize("dtype", [SLOW("float8_e4m3fn"), SLOW("int8"), "int4"])
def test_speculation_on_a_quantised_cache_and_a_pool_copies_neither(build, dtype):
    def step(cache, pool, q, k, tables, table, lengths, offsets, trees):
        places, tokens = (table, lengths), {"tree_mask": trees, "cu_seqlens": offsets}
        q, cache = jattn.rotary_append_kv(cache, q, k, k, *tables, *places, **tokens, interleaved=True)
        out = jattn.paged_attention(q, cache, *places, tree_mask=trees, cu_seqlens_q=offsets, shared_prefix_len=64)
        out = jattn.verify_linear_attention(
            jattn.apply_rotary(out, *tables, cu_seqlens=offsets), k, k, 0.1, pool, lengths, **tokens
        )
        path = out[:5, 0, :4].astype(int)
        pool = jattn.commit_linear_attention(k, k, 0.1, pool, lengths, path, cu_seqlens=offsets)
        return jattn.commit_kv(cache, *places, 9, path), pool

    codings = {"k_scale": jnp.ones((2, 64)), "v_scale": "per_token"}
    cache = jax.eval_shape(lambda: jattn.PagedKVCache.empty(2**15, 16, 2, 64, dtype, **codings))
    (_, q, k, *indices), pool = serving_inputs(dim=64), linear_inputs()[0]
    inputs = cache, pool, q, k, (FLOATS(99, 32),) * 2, *indices, array(5, 9, 9, dtype=bool)
    memory = build(step, *inputs, donate_argnums=(0, 1))[0].memory_analysis()
    assert (
        memory.alias_size_in_bytes >= 2 * cache.k.size + 4 * pool.size and memory.temp_size_in_bytes < cache.k.size / 4
    )


def serve_latents(cache, q, q_rope, table, lengths, offsets, tables):
    places = {"page_table": table, "kv_lens": lengths}
    q_rope, _, cache = jattn.mla_append(cache, q_rope, q[:, 0], q_rope[:, 0], *tables, **places, cu_seqlens=offsets)
    return jattn.mla_attention(q, q_rope, cache, **places, scale=0.1, cu_seqlens_q=offsets), cache


def latent_inputs(pages, dtype):
    cache, q = jattn.LatentCache(array(pages, 16, 128, dtype=dtype)), array(100, 6, 64)
    return cache, q, q, INTS(5, pages // 8), INTS(5), INTS(6), (FLOATS(99, 32),) * 2


@pytest.mark.slow
def test_a_latent_cache_is_not_copied_and_no_temporary_grows_with_it(build):
    small, large = (
        build(serve_latents, *latent_inputs(pages, jnp.float8_e4m3fn), donate_argnums=0)[0].memory_analysis()
        for pages in (64, 2**18)
    )
    assert large.alias_size_in_bytes == 2**18 * 16 * 128 and large.temp_size_in_bytes == small.temp_size_in_bytes


@pytest.mark.parametrize("dtype", ["bfloat16", SLOW("float8_e4m3fn")])
def test_latent_weights_do_not_overwrite_the_queries(build, monkeypatch, dtype):
    """ptxas has given one set of registers to two left operands, of which one had to last for the whole loop."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_SASS", "1")
    workload = Absorbed((640,) * 3, 16, dtype=dtype)
    products = re.findall(
        r"HGMMA\S+ R\d+, (R\d+), gdesc\S+?\](\.tnspB)?", build(workload.call, *jax.eval_shape(workload.inputs))[1]
    )
    queries, weights = ({left for left, on_values in products if bool(on_values) == wanted} for wanted in (False, True))
    assert (len(queries), len(weights)) == (32, 4) and not queries & weights


@pytest.mark.slow
def test_a_short_prompt_among_many_decodes_has_few_parts(build):
    def step(cache, q, table, lengths, offsets):
        return jattn.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets)

    cache = jattn.PagedKVCache(*[array(64, 64, 8, 128)] * 2)
    compiled, _ = build(step, cache, array(270, 32, 128), INTS(256, 1024), INTS(256), INTS(257))
    assert compiled.memory_analysis().temp_size_in_bytes < 32e6


def test_the_gradient_of_a_latent_append_is_a_kernel():
    cache, x, _, table, lengths, offsets, (cos, sin) = latent_inputs(64, jnp.bfloat16)
    inputs = {"cache": cache, "q_rope": x, "latent": array(100, 64), "k_rope": array(100, 64), "cos": cos, "sin": sin}
    inputs |= {"page_table": table, "kv_lens": lengths, "cu_seqlens": offsets}
    lowered, kernels = kernels_for_gradients(jattn.mla_append, inputs, ["q_rope", "latent", "k_rope"])
    assert kernels == {"latent_append", "latent_extract"} and "mosaic_gpu" in lowered.compile().as_text()


@pytest.mark.slow
def test_every_option_at_the_largest_dims(build):
    options = {"window": (9, 9), "softcap": 3.0, "alibi_slopes": [1] * 6, "sinks": [1] * 6, "return_lse": True}
    for function, inputs in (
        (functools.partial(serve, **options), serving_inputs(3, 256, jnp.float16, "HND")),
        (recur, linear_inputs(256, jnp.float16)),
    ):
        assert "Compiling entry function" in build(function, *inputs)[1]


@pytest.mark.parametrize(
    ("function", "inputs"), [SLOW(serve, serving_inputs), (recur, linear_inputs)], ids=["cache", "pool"]
)
def test_in_a_loop_no_slice_is_fused_into_a_kernel_that_works_in_place(build, function, inputs):
    """XLA would send the result to the slice, while the kernel writes to its operand."""
    layers = jax.tree.map(lambda x: array(3, *x.shape, dtype=x.dtype), inputs())
    text = build(lambda layers: jax.lax.map(lambda one: function(*one), layers), layers)[0].as_text()
    fused = set(re.findall(r"kind=kCustom, calls=(%[\w.-]+)", text))
    in_place = [
        part.split()[0] for part in text.split("\n\n") if re.search("mosaic_gpu.*output_to_operand_aliasing", part)
    ]
    assert in_place and not fused.intersection(in_place)


def test_under_shard_map_a_pool_stays_in_place():
    gpus, specs = mesh(count=2), (jax.P(None, "gpu"), jax.P(None, "gpu"), jax.P(), jax.P())
    inputs = [x.update(sharding=jax.NamedSharding(gpus, spec)) for x, spec in zip(linear_inputs(), specs, strict=True)]
    mapped = jax.shard_map(recur, mesh=gpus, in_specs=specs, out_specs=specs[:2])
    compiled = jax.jit(mapped, donate_argnums=0).lower(*inputs).compile()
    assert "mosaic_gpu" in compiled.as_text() and "all-gather" not in compiled.as_text()
    assert compiled.memory_analysis().alias_size_in_bytes == inputs[0].size * 4 // 2


def test_views_cost_no_copy_and_no_register(build):
    """q is a slice of a fused projection, and k and v are [batch, heads, length, dim]."""
    fused, transposed = (4, 2048, 32, 128), (4, 2048, 8, 128)
    views = [View.of(fused, (2048 * 6144, 6144, 128, 1), 0, 2**26)]
    views += [View.of(transposed, (2048 * 1024, 128, 2048 * 128, 1), 0, 2**23)] * 2
    train = functools.partial(with_gradients, functools.partial(jattn.attention, causal=True), (0, 1, 2))
    program = jax.make_jaxpr(train)(array(*fused), array(*transposed), array(*transposed), array(*fused))
    function = rewrite.on_views(program, [*views, None], {}, single_op=True)
    compiled, report = build(function, *(array(*view.base) for view in views), array(*fused))
    assert_lean(report)
    assert_only_kernels(compiled)


@pytest.mark.slow
def test_training_through_a_donated_pool_does_not_copy_it(build):
    def train(pool, x, slots, offsets):
        (out, pool), back = jax.vjp(lambda x: recur(pool, x, slots, offsets), x)
        return pool, back((out, pool))

    compiled, _ = build(train, *linear_inputs(), donate_argnums=0)
    assert compiled.memory_analysis().temp_size_in_bytes < linear_inputs()[0].size * 4 / 10


def test_a_serving_step_copies_neither_the_cache_nor_the_fused_projection(build):
    def step(cache, qkv, table, lengths, offsets, cos):
        return jattn.append_attention(qkv, cache, table, lengths, cu_seqlens=offsets, cos=cos, sin=cos)

    cache, _, _, *indices = serving_inputs(dim=64)
    compiled, report = build(step, cache, array(100, 10 * 64), *indices, FLOATS(2048, 32), donate_argnums=0)
    assert_lean(report)
    assert_only_kernels(compiled)
    assert compiled.memory_analysis().alias_size_in_bytes == 2 * cache.k.size * 2


def test_tables_and_descales_are_kernels(build):
    def function(x, offsets):
        doubled = Table(offsets.shape, lambda offsets, i: 2 * offsets[i], (offsets,))
        return fp8.fitted(x, Segments(tables.computed(doubled)[0], None, 3, len(x)))

    compiled, report = build(function, array(100, 2, 72), INTS(4))
    assert_lean(report)
    assert_only_kernels(compiled)
