"""Bad shapes, types and options raise before anything runs, and name the argument."""

import jax
import numpy as np
import pytest

import jattn
from tests.support.batches import BF16, FP8, FP16, FP32


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


Q, KV, CACHE = zeros(2, 5, 4, 16), zeros(2, 5, 2, 16), jattn.PagedKVCache.empty(4, 8, 2, 16, BF16)
DENSE, PAGES = {"q": Q, "k": KV, "v": KV}, {"cache": CACHE, "page_table": [[0], [1]], "kv_lens": [5, 5]}
TREE, TABLES = np.ones((2, 5, 5), bool), dict.fromkeys(("cos", "sin"), zeros(9, 4, dtype=FP32))
POOL, SNAPSHOTS = {"pool": zeros(3, 2, 16, 16, dtype=FP32), "slots": [0, 1]}, zeros(2, 5, 2, 16, 16, dtype=FP32)
INT8 = dict.fromkeys("kv", zeros(4, 8, 2, 16, dtype="int8")) | {"k_scale": 1, "v_scale": 1}
TWO_HEADS = {"q": KV}  # as many as requests
X, GATE = zeros(2, 5, 6), zeros(2, 5, 2)
GOOD = {
    jattn.apply_rotary: {"x": Q} | TABLES,
    jattn.rotary_tables: {"length": 4, "rotary_dim": 4},
    jattn.rotary_append_kv: DENSE | TABLES | PAGES,
    jattn.commit_kv: PAGES | {"tree_sizes": 5, "accepted": [[0], [1]]},
    jattn.calibrate_kv: {"k": KV, "v": KV, "dtype": "int8"},
    jattn.verify_linear_attention: DENSE | POOL | {"decay": 0.1},
    jattn.commit_linear_attention: POOL | {"k": KV, "v": KV, "decay": 0.1, "accepted": [1, 2]},
    jattn.commit_snapshots: POOL | {"snapshots": SNAPSHOTS, "accepted": [1, 2]},
    jattn.attention: DENSE,
    jattn.varlen_attention: {"q": Q[0], "k": KV[0], "v": KV[0], "cu_seqlens_q": [0, 5], "cu_seqlens_k": [0, 5]},
    jattn.paged_attention: {"q": Q} | PAGES,
    jattn.append_kv: {"k": KV, "v": KV} | PAGES,
    jattn.merge_states: {"outs": Q, "lses": zeros(2, 5, 4, dtype=FP32)},
    jattn.linear_attention: DENSE | {"decay": 0.1},
    jattn.segmented_linear_attention: DENSE | POOL | {"decay": 0.1},
    jattn.causal_conv: {"x": X, "kernel": zeros(6, 4)},
    jattn.segmented_causal_conv: {"x": X, "kernel": zeros(6, 4), "pool": zeros(3, 3, 6), "slots": [0, 1]},
    jattn.PagedKVCache: {"k": KV, "v": KV},
    jattn.PagedKVCache.empty: {"num_pages": 1, "page_size": 1, "num_kv_heads": 1, "head_dim": 8, "dtype": BF16},
}
BAD = {
    jattn.apply_rotary: [
        (dict.fromkeys(TABLES, zeros(9, 9)), "cos and sin must have .* 1 to 8 columns"),
        (dict.fromkeys(TABLES, zeros(4, 8)), "a row for each of x's 5 positions, got 4"),
        ({"sin": zeros(9, 3)}, r"sin must have shape \[9, 4\]"),
        ({"x": Q[0]}, r"x must have shape \[batch, length, heads, dim\]"),
        ({"positions": [0, 1]}, r"positions must have shape \[2, 5\] or \[5\]"),
        ({"positions": [0] * 5, "q_offset": 1}, "positions or q_offset"),
    ],
    jattn.rotary_tables: [
        ({"rotary_dim": 3}, "rotary_dim must be even"),
        ({"base": 0}, "base must be finite and positive"),
        ({"frequencies": [1]}, r"frequencies must have shape \[2\]"),
    ],
    jattn.rotary_append_kv: [
        ({"q": Q[:, :4]}, "q must have shape"),
        ({"positions": [0] * 5, "tree_mask": TREE}, "positions or tree_mask"),
    ],
    jattn.commit_kv: [
        ({"accepted": [0, 1]}, r"accepted must have shape \[2, steps\]"),
        ({"accepted": [[0] * 129] * 2}, "accepted may have 128 steps"),
    ],
    jattn.calibrate_kv: [
        ({"dtype": BF16}, "dtype must be float8_e4m3fn, int8 or int4"),
        ({"per": "token"}, "per must be"),
        ({"dtype": FP8, "zero_points": True}, "zero_points needs int8 or int4"),
    ],
    jattn.verify_linear_attention: [
        ({"tree_mask": np.ones((2, 6, 6))}, "a node for each of a request's 5 tokens, got 6"),
        ({"tree_mask": TREE, "snapshots": SNAPSHOTS}, "snapshots are for chains"),
        ({"snapshots": SNAPSHOTS[:, :4]}, "a step for each of q's 5 tokens"),
        ({"snapshots": SNAPSHOTS[:1]}, "a row for each of the 2 requests"),
        ({"snapshot_rows": [0, 1]}, "snapshot_rows needs snapshots"),
    ],
    jattn.commit_linear_attention: [({"v": KV.astype(FP16)}, "v must have the dtype of k")],
    jattn.commit_snapshots: [({"snapshots": SNAPSHOTS.astype(BF16)}, "snapshots must be float32")],
    jattn.attention: [
        ({"k_descale": 2}, "k_descale needs q, k and v in float8_e4m3fn"),
        ({"k_descale": [1] * 4, "round_to_fp8": True}, r"k_descale must have shape .*\[2, 2\], got \[4\]"),
        ({"q_descale": -1, "round_to_fp8": True}, "q_descale must be >= 0"),
        ({"out_scale": 2}, "out_scale needs an out_dtype of int8 or float8_e4m3fn"),
        ({"out_dtype": "int8", "out_shift": zeros(16)}, r"out_shift must have shape \[4, 16\]"),
        ({"q": Q[0]}, r"q must have shape \[batch, length, heads, dim\], got \[5, 4, 16\]"),
        ({"q": None}, "q must be an array"),
        ({"q": Q.astype(np.int32)}, "q must be bfloat16, float16, float32 or float8_e4m3fn, got int32"),
        ({"q": Q[:, :, :3]}, "q must have a positive multiple of the 2 heads of k, got 3"),
        ({"k": KV[..., :8]}, r"k must have shape \[2, length, heads, 16\]"),
        ({"k": KV.astype(FP16)}, "k must have the dtype of q, bfloat16, got float16"),
        ({"v": KV[:, :4]}, r"v must have shape \[2, 5, 2, dim\]"),
        ({"v": KV[..., :0]}, "head dims of q, k and v must be positive"),
        ({"q_lens": [5]}, r"q_lens must have shape \[2\], got \[1\]"),
        ({"kv_lens": [5.0, 5.0]}, "kv_lens must hold integers"),
        ({"kv_lens": [5, 3], "causal": True}, "kv_lens needs q_lens or q_offset"),
        ({"kv_lens": [5, 3], "window": (1, None)}, "kv_lens needs q_lens or q_offset"),
        ({"kv_lens": [5, 3], "alibi_slopes": [1] * 4}, "kv_lens needs q_lens or q_offset"),
        ({"q_lens": [5, 3], "causal": True}, "q_lens needs kv_lens or q_offset"),
        ({"q_lens": [5, 3], "window": (1, 1)}, "q_lens needs kv_lens or q_offset"),
        ({"causal": "yes"}, "causal must be True or False"),
        ({"window": 4}, "window must be a pair"),
        ({"window": (-2, 0)}, r"window\[0\] must be >= 0, or -1 or None for no bound, got -2"),
        ({"window": (0, 1.5)}, r"window\[1\] must hold integers"),
        ({"scale": np.nan}, "scale must be finite"),
        ({"scale": [1, 2]}, "scale must have shape"),
        ({"softcap": -1}, "softcap must be finite and positive"),
        ({"alibi_slopes": [1, 2]}, r"alibi_slopes must have shape \[4\] or \[2, 4\]"),
        ({"sinks": [1]}, r"sinks must have shape \[4\]"),
        ({"q_offset": [1, 2, 3]}, "q_offset must have shape"),
        ({"bias": zeros(2, 5, 5)}, r"bias must broadcast to .* \[2, 4, 5, 5\], got \[2, 5, 5\]"),
        ({"bias": np.ones((5, 5), bool)}, "bias must hold real numbers, got bool: pass booleans as mask"),
        ({"mask": np.ones((1, 2, 4, 5, 5))}, "mask must broadcast to"),
        ({"mask": [0, 0, 0, -np.inf, -np.inf]}, "got float64: pass an additive mask as bias"),
        ({"mask": jax.numpy.tri(5)}, "got float32: pass an additive mask as bias, and one of zeros and ones as"),
        ({"mask": [0, 0, 0, -9999, -9999]}, "mask must hold booleans or 0 and 1, got -9999: pass an additive"),
        (TWO_HEADS | {"mask": TREE}, r"could be \[batch, queries, keys\] or \[heads, queries, keys\]"),
        (TWO_HEADS | {"bias": zeros(2, 1, 5)}, r"pass bias\[:, None\] for the first, or bias\[None\]"),
        ({"out_dtype": "int8"}, "int8 needs out_scale"),
        ({"dropout_rate": 0.1}, "dropout_key must be given"),
        ({"dropout_rate": 1, "dropout_key": jax.random.key(0)}, "dropout_rate must be at least 0 and below 1, got 1"),
        ({"dropout_rate": -0.1, "dropout_key": jax.random.key(0)}, "dropout_rate must be at least 0"),
        ({"dropout_rate": 0.1, "dropout_key": 7}, "dropout_key must be one key from jax.random, got int64"),
        ({"dropout_key": jax.random.split(jax.random.key(0))}, r"dropout_key must be one key .*\[2\]"),
        ({"deterministic": "yes"}, "deterministic must be True or False"),
        ({"out_dtype": np.int32}, "out_dtype must be bfloat16, float16, float32, int8 or float8_e4m3fn"),
        ({"backend": "triton"}, "backend must be None or one of 'mosaic', 'mosaic_mma', 'xla', got 'triton'"),
        ({"backend": "mosaic"} | dict.fromkeys("qkv", Q.astype(FP32)), "backend='mosaic' needs .* got float32"),
        ({"backend": "mosaic", "v": zeros(2, 5, 2, 520)}, "head dims up to 512, got 520"),
    ],
    jattn.varlen_attention: [
        ({"cu_seqlens_k": [0, 2, 5]}, r"cu_seqlens_k must have shape \[2\]"),
        ({"cu_seqlens_q": []}, "cu_seqlens_q must have shape"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q must be an array"),
    ],
    jattn.paged_attention: [
        ({"tree_mask": np.ones((2, 129, 129))}, "tree_mask may have 1 to 128 nodes, got 129"),
        ({"tree_mask": TREE[:, :4]}, r"tree_mask must have shape \[2, 5, 5\]"),
        ({"tree_mask": TREE[:, :4, :4]}, "a node for each of a request's 5 tokens"),
        ({"tree_mask": TREE * 2}, "tree_mask must hold booleans or 0 and 1"),
        ({"tree_mask": np.where(TREE, 0, -np.inf)}, "pass an additive mask as `tree_mask == 0`"),
        ({"tree_mask": TREE, "q_offset": 0}, "tree_mask sets the queries' positions"),
        ({"split_size": 0}, "split_size must be an integer >= 1"),
        ({"shared_prefix_len": [1, 1]}, "shared_prefix_len must have shape"),
        ({"cache": jattn.PagedKVCache.empty(4, 8, 2, 16, "int4"), "q": Q[..., :8]}, r"q must have shape .*16\]"),
        (
            {"cache": jattn.PagedKVCache(**INT8), "backend": "mosaic", "q": Q.astype(FP32)},
            "needs q, k and v in bfloat16",
        ),
        ({"cache": jattn.PagedKVCache.empty(4, 8, 2, 16, "int4"), "backend": "mosaic"}, "multiples of 32, got 16"),
        ({"cache": (KV, KV)}, "cache must be a PagedKVCache"),
        ({"q": Q.astype(FP16)}, "q must have the dtype of the cache"),
        ({"q": Q[0]}, "q must have shape"),
        ({"page_table": [0, 1]}, "page_table must have shape"),
        ({"page_table": [[0], [1, 2]]}, "page_table must be an array or a list of equally long lists"),
        ({"q": Q[0], "cu_seqlens_q": [0, 2, 5], "q_lens": [2, 3]}, "q_lens .* or cu_seqlens_q .*, got both"),
        (
            {"q": Q[..., :12], "cache": jattn.PagedKVCache.empty(4, 8, 2, 12, BF16), "backend": "mosaic"},
            "multiples of 8, got 12",
        ),
    ],
    jattn.append_kv: [
        ({"k": Q}, r"k must have shape \[batch, length, 2, 16\]"),
        ({"v": KV.astype(FP32)}, "v must have the dtype of the cache"),
        ({"kv_lens": 5}, r"kv_lens must have shape \[2\]"),
    ],
    jattn.merge_states: [
        ({"lses": zeros(2, 4, 5)}, r"lses must have shape \[2, 5, 4\]"),
        ({"outs": [], "lses": []}, "outs and lses must hold the same number of parts"),
        ({"outs": [Q, KV], "lses": [Q[..., 0]] * 2}, r"outs\[1\] must have shape"),
    ],
    jattn.linear_attention: [
        ({"decay": [0.1, -0.1]}, "decay must be >= 0"),
        ({"decay": np.float32(-1)}, "decay must be >= 0"),
        ({"decay": np.nan}, "decay must be >= 0"),
        ({"decay": [0.1] * 4}, r"decay must have shape \[\] \(a number\) or \[2\]"),
        ({"k": KV[:, :4]}, "k must have shape"),
        ({"v": Q}, "q or v may have more heads than the 2 of k, but not both"),
        ({"q": KV, "v": Q[:, :, :3]}, "v must have a positive multiple of the 2 heads of k, got 3"),
        ({"q": KV, "v": Q, "decay": [0.1] * 2}, r"decay must have shape .* or \[4\] or \[2, 5, 4\] or \[2, 5, 4, 16\]"),
        ({"decay": zeros(2, 16)}, r"decay must have shape .*, got \[2, 16\]"),
        ({"decay": GATE[..., None]}, r"decay must have shape .*, got \[2, 5, 2, 1\]"),
        ({"beta": GATE, "weight": GATE}, "pass beta for the delta rule, or weight for plain writes, got both"),
        ({"beta": [0.5, 0.5]}, r"beta must have shape .* \[2, 5, 2\], got \[2\]"),
        ({"beta": -0.5}, r"beta\[0, 0, 0\] is -0.5, but must be >= 0"),
        ({"normalize": "l2"}, "normalize must be True or False"),
        ({"initial_state": zeros(2, 4, 16, 16, dtype=FP32)}, r"initial_state must have shape \[2, 2, 16, 16\]"),
    ],
    jattn.segmented_linear_attention: [
        ({"pool": zeros(3, 2, 16, 16)}, "pool must be float32, got bfloat16"),
        ({"slots": [0]}, "slots must have shape"),
        ({"has_state": [True]}, "has_state must have shape"),
        ({"v": KV[..., :8], "pool": zeros(3, 2, 8, 16, dtype=FP32)}, r"\[value dim, dim\], pass transposed=True"),
        ({"v": KV[..., :8], "pool": zeros(3, 2, 16, 8, dtype=FP32), "transposed": True}, "pass transposed=False"),
        ({"checkpoint_at": [[0], [0]]}, "checkpoint_at needs checkpoint_slots"),
        ({"checkpoint_at": [[0], [0]], "checkpoint_slots": [2, -1]}, r"checkpoint_slots must have shape \[2, 1\]"),
        (
            {"checkpoint_at": [0, 0], "checkpoint_slots": [1, -1]},
            "must not be a request's slot or another checkpoint's",
        ),
        ({"checkpoint_at": [0, 0], "checkpoint_slots": [2, 2]}, "must not be a request's slot or another checkpoint's"),
    ],
    jattn.causal_conv: [
        ({"kernel": zeros(4, 6)}, r"kernel must have shape \[6, width\], got \[4, 6\]: pass kernel.T"),
        ({"kernel": zeros(4, 1, 6)}, r"got \[4, 1, 6\]: pass kernel.T"),  # as Flax holds it
        ({"x": X.mT}, "x must have the kernel's 6 channels last"),
        ({"kernel": zeros(6, 0)}, "kernel must have a width of at least 1"),
        ({"bias": zeros(5)}, r"bias must have shape \[6\]"),
        ({"activation": "relu"}, "activation must be None or 'silu', got 'relu'"),
        ({"initial_state": zeros(2, 3, 6, dtype=FP16)}, "initial_state must be float32 or have the dtype of x"),
        ({"kernel": zeros(6, 9), "backend": "mosaic"}, "needs a kernel of width up to 8, got 9"),
    ],
    jattn.segmented_causal_conv: [
        ({"pool": zeros(3, 6, 4)}, r"for states with the channels first, pass pool\[..., -3:\].mT"),
        ({"tree_mask": np.tril(TREE)}, "tree_mask needs accepted"),
        ({"tree_mask": np.tril(TREE), "accepted": [2, 1]}, "with a tree_mask it must be 0, or each tree's path"),
        ({"accepted": 0, "checkpoint_at": [0, 0], "checkpoint_slots": [2, -1]}, "accepted .* or checkpoint_at"),
        ({"slots": [1, 1]}, "must not be used by two requests"),
        ({"slots": [1, 1], "accepted": 2}, "must not be used by two requests"),
    ],
    jattn.PagedKVCache: [
        ({"layout": "nhd"}, "layout must be 'NHD' or 'HND'"),
        ({"v": Q}, "the cache's v must have shape"),
        ({"k_scale": 2}, "k_scale needs a cache of float8_e4m3fn, int8 or int4, got bfloat16"),
        (INT8 | {"v_scale": [1] * 3}, r"v_scale must have shape .* or \[2\] or \[2, 16\] or \[4, 8, 2\], got \[3\]"),
        (INT8 | {"v_scale": None}, "pages of int8 need v_scale"),
        (INT8 | {"k_scale": [1, 0]}, "k_scale must be finite and positive, got 0"),
        (INT8 | {"k_zero": zeros(4, 8, 2)}, "k_scale and k_zero must both be per token"),
        (dict.fromkeys("kv", zeros(1, 1, 1, 3, dtype="int4")), "the last dim of the cache's k must be even for int4"),
    ],
    jattn.PagedKVCache.empty: [
        ({"page_size": 0}, "page_size must be an integer >= 1"),
        ({"dtype": "int32"}, "dtype must be"),
        ({"dtype": "int4", "v_head_dim": 7}, "v_head_dim must be even for int4"),
        ({"dtype": FP8, "k_zero": 1}, "k_zero needs a cache of int8 or int4"),
        ({"dtype": FP8, "k_scale": "token"}, "k_scale must be a number, an array or 'per_token'"),
    ],
}


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        pytest.param(function, *case, id=f"{function.__name__}-{i}")
        for function, cases in BAD.items()
        for i, case in enumerate(cases)
    ],
)
def test_refused_by_name(function, change, message):
    jax.eval_shape(lambda: function(**GOOD[function]))
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: function(**GOOD[function] | change))


def test_a_negative_decay_is_refused_while_it_is_differentiated():
    with pytest.raises(ValueError, match="decay must be >= 0"):
        jax.vjp(lambda decay: jattn.linear_attention(**DENSE, decay=decay), -0.1)


def test_the_kernels_are_refused_on_a_cpu():
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(ValueError, match=r"needs a GPU of compute capability 8.0.*compiled for cpu"),
    ):
        jattn.attention(**DENSE, backend="mosaic")


def test_a_refused_call_does_not_consume_a_donated_cache():
    cache = jattn.PagedKVCache.empty(4, 8, 2, 16, BF16)
    with pytest.raises(ValueError, match="page_table"):
        jax.jit(lambda cache: jattn.append_kv(cache, KV, KV, [0], [5, 5]), donate_argnums=0)(cache)
    assert not cache.k.is_deleted()


@pytest.mark.parametrize(
    ("function", "change", "what"),
    [
        (jattn.paged_attention, {"cache": jattn.PagedKVCache(**INT8)}, "a quantised cache"),
        (jattn.paged_attention, {"tree_mask": np.tril(TREE)}, "tree_mask"),
        (jattn.attention, {"out_dtype": FP8}, "a quantised output"),
        (jattn.verify_linear_attention, {}, "verify_linear_attention"),
        (jattn.segmented_linear_attention, {"checkpoint_at": [0, 0], "checkpoint_slots": [2, -1]}, "checkpoint_at"),
    ],
)
def test_what_is_for_serving_refuses_a_gradient(function, change, what):
    with pytest.raises(NotImplementedError, match=f"no gradient through {what}"):
        jax.eval_shape(
            jax.grad(lambda q: jax.tree.leaves(function(**GOOD[function] | change | {"q": q}))[0].astype(FP32).sum()), Q
        )
