"""Every op as a call on a mesh whose axis "b" takes the batch and "h" the heads, and the test that each must pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from tests.support.batches import FP8, FP32, normal, random_trees
from tests.support.meshes import collectives, exchanges, placed, spec_of

SUMS = frozenset({"all-reduce"})
TOKENS = "b-h"


@dataclass
class Call:
    function: Callable
    inputs: dict  # each a value and its letters
    results: tuple  # their letters
    learned: tuple = ()
    held: tuple = ()
    exchanges: frozenset = frozenset()  # in the forward pass
    back: frozenset = frozenset()  # and in the backward pass
    plain: Callable | None = None  # its equal on one device

    @property
    def values(self):
        return {name: value for name, (value, _) in self.inputs.items()}

    @property
    def letters(self):
        return {name: letters for name, (_, letters) in self.inputs.items()}

    def program(self, backend, mesh=None, axes=frozenset(), **options):
        """A function of all inputs, inside a `shard_map` if there is a mesh."""

        def run(inputs):
            return self.function(**inputs, backend=backend)

        if mesh is None:
            return run

        def spec(letters):
            return spec_of("".join(x if x in axes or not axes else "-" for x in letters) if axes else letters)

        in_specs, out_specs = jax.tree.map(spec, (self.letters, self.results))
        return jax.shard_map(run, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, axis_names=axes, **options)

    def with_gradients(self, program):
        """Each finite result is its own cotangent."""

        def both(inputs):
            results, back = jax.vjp(lambda own: program(inputs | own), {name: inputs[name] for name in self.learned})
            return results, back(jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)), results))[0]

        return both if self.learned else program

    def expected(self, backend):
        program = functools.partial(self.plain or self.function, backend=backend)
        return jax.jit(self.with_gradients(lambda inputs: program(**inputs)))(self.values)

    def check(self, mesh, program, want):
        inputs = placed(mesh, self.values, self.letters)
        compiled = jax.jit(self.with_gradients(program)).lower(inputs).compile()
        if mesh.size > 1:
            assert collectives(compiled) == self.exchanges | self.back, exchanges(compiled)
        jax.tree.map(assert_shards_close, got := compiled(inputs), want)
        return got


def assert_shards_close(got, want):
    """Within two roundings of bfloat16, since shares of a sum are rounded too. Narrow values may take the next step."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    want = np.asarray(want, FP32)
    largest = abs(want[np.isfinite(want)]).max()
    assert largest > 0
    step = {jnp.dtype(jnp.int8): 1, jnp.dtype(FP8): largest / 8}.get(got.dtype, largest / 128)
    for shard in got.addressable_shards:
        np.testing.assert_allclose(np.asarray(shard.data, FP32), want[shard.index], rtol=0, atol=step)


_rng = np.random.default_rng(0)


def tokens(*shape, letters=TOKENS):
    return normal(_rng, *shape), letters


def floats(*shape, letters=""):
    return _rng.uniform(0.1, 0.5, shape).astype(FP32), letters


def integers(values, letters=""):
    return np.array(values, np.int32), letters


def qkv(heads=(8, 4), rows=(4, 24), letters=(TOKENS, TOKENS), dim=32):
    (q, kv), (q_letters, kv_letters) = heads, letters
    return {"q": tokens(*rows, q, dim, letters=q_letters)} | {
        x: tokens(*rows, kv, dim, letters=kv_letters) for x in "kv"
    }


def cache(heads=4, letters="--h", dim=32, pages=12):
    k, v = normal(_rng, 2, pages, 16, heads, dim)
    return jattn.PagedKVCache(k, v), letters


def requests(letters=""):
    table = _rng.permutation(12).reshape(4, 3)
    return {"page_table": integers(table, letters), "kv_lens": integers([40, 9, 33, 48], letters)}


def angles(pairs):
    return {name: (x, "") for name, x in zip(("cos", "sin"), jattn.rotary_tables(48, 2 * pairs), strict=True)}


def dense(**inputs):
    return jattn.attention(**inputs, causal=True, return_lse=True)


def dropping(**inputs):
    return (jattn.attention(**inputs, dropout_rate=0.5, dropout_key=jax.random.key(0)),)


def in_fp8(q, k, v, **inputs):
    return (jattn.attention(*(x.astype(FP8) for x in (q, k, v)), **inputs),)


def packed(cu_seqlens, **inputs):
    return (jattn.varlen_attention(**inputs, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, causal=True),)


def reading(**inputs):
    return (jattn.paged_attention(**inputs),)


def serving(cache, q, k, v, cos, sin, **inputs):
    q, cache = jattn.rotary_append_kv(cache, q, k, v, cos, sin, **inputs)
    return jattn.paged_attention(q, cache, **inputs), cache


def fused(qkv, **inputs):
    return jattn.append_attention(qkv, **inputs)


def narrow(cache, q, k, v, tree_mask, accepted, out_shift, **inputs):
    cache = jattn.append_kv(cache, k, v, **inputs)
    out = jattn.paged_attention(
        q, cache, **inputs, tree_mask=tree_mask, out_dtype=jnp.int8, out_scale=0.02, out_shift=out_shift
    )
    return out, jattn.commit_kv(cache, **inputs, tree_sizes=q.shape[1], accepted=accepted)


def latent(cache, q_latent, q_rope, latent, k_rope, cos, sin, **inputs):
    q_rope, k_rope, cache = jattn.mla_append(cache, q_rope, latent, k_rope, cos, sin, **inputs)
    return jattn.mla_attention(q_latent, q_rope, cache, **inputs, scale=0.1), k_rope, cache


def sparse(q, cache, index_q, index_k, weights, sinks, backend, **places):
    indices = jattn.select_keys(index_q, index_k, weights, 5, ends=8, backend=backend)
    return (jattn.mla_attention(q, None, cache, **places, scale=0.1, indices=indices, sinks=sinks, backend=backend),)


def rotary(**inputs):
    return (jattn.apply_rotary(**inputs),)


def drafts(q, k, v, decay, pool, slots, snapshots, accepted, backend):
    out, snapshots = jattn.verify_linear_attention(q, k, v, decay, pool, slots, snapshots=snapshots, backend=backend)
    pool = jattn.commit_snapshots(snapshots, pool, slots, accepted, backend=backend)
    return out, snapshots, jattn.commit_linear_attention(k, v, decay, pool, slots, accepted, backend=backend)


def verifying(**inputs):
    return (jattn.verify_linear_attention(**inputs),)


def mapped(q, k, v, backend):
    return (jax.vmap(lambda *x: jattn.dot_product_attention(*x, is_causal=True, implementation=backend))(q, k, v),)


def flax(q, k, v, mask, backend):
    return (jattn.flax_attention(q, k, v, mask=mask, dropout_rate=0.3, dropout_rng=jax.random.key(0), backend=backend),)


def ring(**inputs):
    return (jattn.ring_attention(**inputs, axis_name="b", causal=True),)


def spread(cache, q, k, v, page_table, **inputs):
    cache = jattn.append_kv(cache, k, v, jattn.local_page_table(cache, page_table, axis_name="b"), **inputs)
    return jattn.spread_paged_attention(q, cache, page_table, **inputs, axis_name="b"), cache


def not_spread(cache, q, k, v, **inputs):
    return jattn.paged_attention(q, cache := jattn.append_kv(cache, k, v, **inputs), **inputs), cache


QKV, BY_HEAD, STATES = ("q", "k", "v"), ("--h", "--h"), "-h"
LENGTHS, OFFSETS, SLOTS = integers([24, 7, 1, 20], "b"), integers([0, 9, 9, 40, 47]), integers([4, -1, 0, 2])
NEW = qkv(rows=(4, 3), letters=BY_HEAD)
NARROW = jattn.PagedKVCache(
    *_rng.integers(-99, 99, (2, 13, 4, 16, 32), np.int8), layout="HND", k_scale=floats(4, 32)[0] / 9,
    v_scale=floats(13, 4, 16)[0] / 9,
)  # fmt: skip
NARROW_LETTERS = jattn.PagedKVCache("-h", "-h", layout="HND", k_scale="h", v_scale="-h")
PERMUTES = frozenset({"collective-permute"})

CALLS = {
    "dense": Call(
        dense,
        qkv()
        | {"q_lens": LENGTHS, "kv_lens": LENGTHS, "bias": floats(1, 8, 24, 24, letters="-h")}
        | {"alibi_slopes": floats(4, 8, letters="bh"), "sinks": floats(8, letters="h"), "scale": floats()},
        (TOKENS, TOKENS),
        (*QKV, "bias", "alibi_slopes", "sinks", "scale"),
        back=SUMS,
    ),
    "one KV head": Call(dense, qkv((8, 1), letters=(TOKENS, "b")), (TOKENS, TOKENS), QKV, back=SUMS),
    "shared key, rounded": Call(
        functools.partial(dense, round_to_fp8=True),
        qkv() | {"q": tokens(4, 24, 8, 48), "k_rope": tokens(4, 24, 16, letters="b")},
        (TOKENS, TOKENS),
        ("q", "k_rope"),
        back=SUMS,
    ),
    "fp8": Call(
        in_fp8,
        qkv() | {"q_descale": floats(4, 8, letters="bh"), "k_descale": floats(4, letters="h")},
        (TOKENS,),
        ("q_descale", "k_descale"),
        back=SUMS,
    ),
    "packed": Call(packed, qkv(rows=(48,), letters=("-h", "-h")) | {"cu_seqlens": OFFSETS}, ("-h",), QKV),
    "reading": Call(
        reading, {"q": tokens(4, 2, 8, 32), "cache": cache()} | requests("b"), (TOKENS,), ("q", "cache"), back=SUMS
    ),
    "serving": Call(serving, NEW | {"cache": cache()} | angles(8) | requests(), BY_HEAD, (*QKV, "cache"), ("cache",)),
    "serving one KV head": Call(
        serving,
        qkv((8, 1), (4, 3), ("--h", "")) | {"cache": cache(1, "")} | angles(8) | requests(),
        ("--h", ""),
        (*QKV, "cache", "cos"),
        ("cache",),
        back=SUMS,
    ),
    "narrow": Call(
        narrow,
        NEW
        | {"cache": (NARROW, NARROW_LETTERS), "tree_mask": (random_trees([3] * 4), "")}
        | {"accepted": integers([[0, 2], [1, -1]] * 2), "out_shift": floats(8, 32, letters="h")}
        | requests(),
        ("--h", NARROW_LETTERS),
        held=("cache",),
    ),
    "latent": Call(
        latent,
        {name: tokens(4, 2, 8, 64, letters="--h") for name in ("q_latent", "q_rope")}
        | {name: tokens(4, 2, 64, letters="") for name in ("latent", "k_rope")}
        | {"cache": (jattn.LatentCache(normal(_rng, 12, 16, 128)), "")}
        | angles(32)
        | requests(),
        ("--h", "", ""),
        ("q_latent", "q_rope", "latent", "k_rope", "cache", "sin"),
        ("cache",),
        back=SUMS,
    ),
    "sparse": Call(
        sparse,
        {"q": tokens(4, 2, 8, 64), "index_q": tokens(4, 2, 3, 16, letters="b"), "sinks": floats(8, letters="h")}
        | {"index_k": tokens(4, 8, 16, letters="b"), "weights": floats(4, 2, 3, letters="b")}
        | {"cache": (jattn.LatentCache(normal(_rng, 12, 16, 64), rope_dim=0), "")}
        | requests("b"),
        (TOKENS,),
        ("q", "cache", "sinks"),
        back=SUMS,
    ),
    "rotary": Call(
        rotary,
        {"x": tokens(4, 24, 4, 32), "positions": integers(_rng.integers(0, 48, (4, 24)), "b")} | angles(8),
        (TOKENS,),
        ("x", "cos"),
        back=SUMS,
    ),
    "merge": Call(
        jattn.merge_states,
        {"outs": tokens(3, 4, 5, 8, 32, letters="-b-h"), "lses": floats(3, 4, 5, 8, letters="-b-h")},
        (TOKENS, TOKENS),
        ("outs", "lses"),
    ),
    "linear": Call(
        jattn.linear_attention,
        qkv()
        | {"decay": floats(4, letters="h"), "q_lens": LENGTHS, "initial_state": floats(4, 4, 32, 32, letters="bh")},
        (TOKENS, "bh"),
        (*QKV, "decay", "initial_state"),
        back=SUMS,
    ),
    "pool": Call(
        jattn.segmented_linear_attention,
        NEW | {"decay": floats(4, letters="h"), "pool": floats(5, 4, 32, 32, letters=STATES), "slots": SLOTS},
        ("--h", STATES),
        (*QKV, "decay", "pool"),
        ("pool",),
    ),
    "gated": Call(
        functools.partial(jattn.linear_attention, normalize=True),
        qkv((4, 4))
        | {
            "v": tokens(4, 24, 8, 16),
            "decay": floats(4, 24, 8, 32, letters=TOKENS),
            "beta": floats(4, 24, 8, letters=TOKENS),
        },
        (TOKENS, "bh"),
        (*QKV, "decay", "beta"),
    ),
    "gated pool on one key head": Call(
        functools.partial(jattn.segmented_linear_attention, transposed=True),
        qkv((1, 1), (4, 3), ("", ""))
        | {"v": tokens(4, 3, 8, 16, letters="--h"), "pool": floats(5, 8, 16, 32, letters=STATES), "slots": SLOTS}
        | {"decay": floats(4, 3, 8, letters="--h"), "weight": floats(4, 3, 8, letters="--h")},
        ("--h", STATES),
        (*QKV, "decay", "weight", "pool"),
        ("pool",),
        back=SUMS,
    ),
    "convolution": Call(
        functools.partial(jattn.causal_conv, activation="silu"),
        {
            "x": tokens(4, 24, 64),
            "kernel": floats(64, 4, letters="h"),
            "bias": floats(64, letters="h"),
            "q_lens": LENGTHS,
        },
        (TOKENS, TOKENS),
        ("x", "kernel", "bias"),
        back=SUMS,
    ),
    "convolution pool": Call(
        jattn.segmented_causal_conv,
        {"x": tokens(4, 2, 64, letters="--h"), "kernel": floats(64, 4, letters="h"), "slots": SLOTS}
        | {"pool": tokens(5, 3, 64, letters="--h")},
        ("--h", "--h"),
        ("x", "kernel", "pool"),
        ("pool",),
    ),
    "drafts": Call(
        drafts,
        NEW
        | {"decay": floats(4, letters="h"), "pool": floats(5, 4, 32, 32, letters=STATES), "slots": SLOTS}
        | {"snapshots": floats(4, 3, 4, 32, 32, letters="--h"), "accepted": integers([1, 2, 3, 0])},
        ("--h", "--h", STATES),
        held=("pool", "snapshots"),
    ),
    "verifying": Call(
        verifying,
        qkv(rows=(4, 5))
        | {"decay": floats(), "pool": floats(5, 4, 32, 32, letters=STATES), "slots": (SLOTS[0], "b")}
        | {"tree_mask": (random_trees([5] * 4), "b")},
        (TOKENS,),
    ),
    "vmap": Call(mapped, qkv(), (TOKENS,), QKV),
    "flax": Call(flax, qkv() | {"mask": (np.tri(24, dtype=FP32), "")}, (TOKENS,), QKV),
}

UNDER_JIT = {
    "dropout": Call(dropping, qkv(), (TOKENS,), QKV),
    "fewer KV heads than devices": Call(dense, qkv((8, 2), letters=(TOKENS, "b")), (TOKENS, TOKENS), ("q",)),
    "two axes on the heads": Call(dropping, qkv(letters=("--(hb)", "--h")), ("--(hb)",), QKV, back=SUMS),
    "fused": Call(
        fused,
        {"qkv": tokens(4, 3, 16, 32, letters=""), "cache": cache()} | angles(8) | requests(),
        BY_HEAD,
        held=("cache",),
    ),
}

ALONG_AN_AXIS = {
    "ring": Call(
        ring,
        qkv(rows=(48,), letters=("bh", "bh")) | {"cu_seqlens": OFFSETS},
        ("bh",),
        QKV,
        exchanges=PERMUTES,
        plain=packed,
    ),
    "ring linear": Call(
        functools.partial(jattn.ring_linear_attention, axis_name="b"),
        qkv(rows=(48,), letters=("bh", "bh")) | {"decay": floats(4, letters="h"), "cu_seqlens": OFFSETS},
        ("bh", STATES),
        (*QKV, "decay"),
        exchanges=PERMUTES | SUMS,
        plain=jattn.linear_attention,
    ),
    "ring delta": Call(
        functools.partial(jattn.ring_linear_attention, axis_name="b", normalize=True),
        qkv((4, 4), (48,), ("bh", "bh"))
        | {"decay": floats(48, 4, letters="bh"), "beta": floats(48, 4, letters="bh"), "cu_seqlens": OFFSETS},
        ("bh", STATES),
        (*QKV, "decay", "beta"),
        exchanges=PERMUTES | SUMS,
        plain=functools.partial(jattn.linear_attention, normalize=True),
    ),
    "ring convolution": Call(
        functools.partial(jattn.ring_causal_conv, axis_name="b"),
        {"x": tokens(48, 64, letters="bh"), "kernel": floats(64, 4, letters="h"), "cu_seqlens": OFFSETS},
        ("bh", "--h"),
        ("x", "kernel"),
        exchanges=PERMUTES | SUMS,
        plain=jattn.causal_conv,
    ),
    "spread": Call(
        spread,
        NEW | {"cache": cache(letters="b-h")} | requests(),
        ("--h", "b-h"),
        (*QKV, "cache"),
        ("cache",),
        exchanges=frozenset({"all-gather"}),
        back=SUMS,
        plain=not_spread,
    ),
}

EVERY = CALLS | UNDER_JIT | ALONG_AN_AXIS
