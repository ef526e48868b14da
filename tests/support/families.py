"""Seeded programs on ragged shapes, which launch every kernel between them.

Index arrays are arguments, so one compiled program takes good and hostile values alike.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from jattn._backends.tables import computed
from jattn._softmax import fp8
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.table import Table
from tests.support.batches import FP8, FP32, random_trees
from tests.support.programs import Draw, Program


def offsets(lengths):
    return np.cumsum([0, *lengths])


def with_gradients(function, values, names):
    """The cotangent of each result is a bounded function of it."""
    results, back = jax.vjp(lambda chosen: function(values | chosen), {name: values[name] for name in names})
    (gradients,) = back(jax.tree.map(lambda x: jnp.nan_to_num(jnp.tanh(x)), results))
    return results | {f"d_{name}": x for name, x in gradients.items()}


def _qkv(draw, q_rows, k_rows, heads, kv_heads, dims):
    """Logits are large enough that a few keys decide each row, so a missed one shows."""
    q, k = draw.normal(*q_rows, heads, dims[0]), draw.normal(*k_rows, kv_heads, dims[0])
    return {"q": q * q.dtype.type(2), "k": k, "v": draw.normal(*k_rows, kv_heads, dims[1])}


def dense(draw):
    count, sq, sk, kv_heads = draw.randint(2, 4), draw.randint(130, 400), draw.randint(130, 700), draw.choice([1, 2])
    heads, dims = kv_heads * draw.choice([1, 3, 4]), draw.rotating((72, 40), (128, 128), (256, 192))
    values = _qkv(draw, (count, sq), (count, sk), heads, kv_heads, dims) | {"sinks": draw.normal(heads, dtype=FP32)}
    values |= draw.rotating({"bias": draw.normal(count, 1, sq, sk)}, {}, {})
    indices = {
        "q_lens": draw.lengths(count, sq),
        "kv_lens": draw.lengths(count, sk),
        "left": np.array(draw.randint(0, sk)),
    }
    indices |= draw.some(kv_starts=draw.lengths(count, 70), q_offset=draw.lengths(count, 99))
    options = draw.some(causal=True, softcap=5.0, alibi_slopes=np.full(heads, 0.01)) | {
        "deterministic": draw.turn % 3 != 1
    }

    def run(backend, values, indices):
        left = (indices := dict(indices)).pop("left")
        attend = functools.partial(jattn.attention, **indices, **options, window=(left, None), backend=backend)
        return with_gradients(lambda x: {"out": attend(**x)}, values, values)

    return Program(run, values, indices, () if options["deterministic"] else ("d_q",))


def packed(draw):
    """The first seed has enough long rows of narrow heads for four readers."""
    count, longest, heads, kv_heads, dim = draw.rotating((4, 700, 64, 8, 64), (9, 500, 4, 1, 128), (40, 90, 5, 5, 24))
    q_lens = draw.lengths(count, longest, least=longest // 5)
    kv_lens = q_lens + draw.lengths(count, 70)
    values = _qkv(draw, (q_lens.sum() + 5,), (kv_lens.sum() + 3,), heads, kv_heads, (dim, dim))
    indices, causal = {"cu_seqlens_q": offsets(q_lens), "cu_seqlens_k": offsets(kv_lens)}, draw.turn % 2 == 0
    in_order = dim == 128  # then blocks wait for each other, which no offsets may turn into a hang

    def run(backend, values, indices):
        options = {"causal": causal, "deterministic": in_order, "return_lse": True, "backend": backend}
        attend = functools.partial(jattn.varlen_attention, **indices, **options)
        return with_gradients(lambda x: dict(zip(("out", "lse"), attend(**x), strict=True)), values, "qkv")

    return Program(run, values, indices, () if in_order else ("d_q",))


def _pages(draw, pages, page_size, kv_heads, dim, kind=None):
    if kind is None:
        return jattn.PagedKVCache(*(draw.normal(pages, page_size, kv_heads, dim) for _ in "kv"))
    shape, scales = (pages, page_size, kv_heads, dim), draw.rng.uniform(0.1, 0.3, (2, pages, page_size, kv_heads))
    if kind == "int4":
        stored = draw.rng.integers(0, 256, (2, *shape[:-1], dim // 2), np.uint8)
    else:
        stored = (4 * draw.normal(2, *shape, dtype=FP32)).astype(kind)
    return jattn.PagedKVCache(*stored, k_scale=scales[0].astype(FP32), v_scale=scales[1].astype(FP32))


def masks(draw):
    """Any ids and table entries are valid. Which gradients a bad offset spoils follows the tiles, except for v's."""
    length, heads, dim = draw.rotating(2100, 450, 700), draw.rotating(4, 2, 8), draw.rotating(128, 64, 40)
    values = _qkv(draw, (2, length), (2, length), heads, 2, (dim, dim))
    ids = np.cumsum(draw.rng.random((2, length)) < 0.01, axis=1)
    indices = {"ids": ids, "widths": draw.lengths(heads, length), "offsets": offsets(draw.lengths(4, length // 2))}

    def run(backend, values, indices):
        ids, widths, edges = (indices[name] for name in ("ids", "widths", "offsets"))

        def rule(b, h, i, j):
            return (ids[b, i] == ids[b, j]) & (abs(i - j) < widths[h * (draw.turn % 2)]) | (ids[0, i - j] == 3)

        def dense(x):
            options = {"segment_ids": ids, "causal": True} if draw.turn == 0 else {"mask": rule}
            out = jattn.attention(**x, **options, deterministic=True, backend=backend)
            rows = x["v"].reshape(2, length, -1)
            return {
                "out": out,
                "mixed": jattn.causal_conv(rows, jnp.ones((2 * dim, 4)), segment_ids=ids, backend=backend)[0],
            }

        def packed(x):
            flat = (x[name].reshape(2 * length, -1, dim) for name in "qkv")
            return {"out": jattn.varlen_attention(*flat, edges, edges, mask=rule, backend=backend)}

        of_rows = {f"packed_{name}": x for name, x in with_gradients(packed, values, "v").items()}
        return with_gradients(dense, values, "qkv") | of_rows

    return Program(run, values, indices)


def serving(draw):
    """Rotates, appends, attends with trees and a shared prefix, and commits."""
    count, kind, page_size = draw.rotating((7, None, 16), (3, "int4", 6), (270, "int8", 64), (20, FP8, 1))
    kv_heads, dim, keys = draw.choice([1, 2]), draw.choice([32, 64, 128]), 400 if count > 10 else 2500
    q_lens = draw.lengths(count, 40 if count < 100 else 9)
    (table, pages), rows = draw.table(count, keys + 40, page_size), (q_lens.sum() + 2,)
    values = _qkv(draw, rows, rows, kv_heads * draw.choice([1, 4, 7]), kv_heads, (dim, dim))
    values["cache"] = _pages(draw, pages, page_size, kv_heads, dim, kind)
    indices = {"table": table, "lengths": q_lens + draw.lengths(count, keys), "offsets": offsets(q_lens)}
    indices |= {"accepted": np.tile([0, 2, 3], (count, 1))} | draw.rotating({"shared_prefix_len": np.array(200)}, {})
    options = draw.rotating({}, {"split_size": 128}, {}, {"window": (300, None)})
    trees, tables = random_trees([5] * count, draw.turn), jattn.rotary_tables(keys + 200, dim // 2)

    def run(backend, x, indices):
        places, common = (indices["table"], indices["lengths"]), {"tree_mask": trees, "backend": backend}
        q, cache = jattn.rotary_append_kv(
            x["cache"], x["q"], x["k"], x["v"], *tables, *places, cu_seqlens=indices["offsets"], **common
        )
        own = options | {"cu_seqlens_q": indices["offsets"], "shared_prefix_len": indices.get("shared_prefix_len")}
        out = jattn.paged_attention(q, cache, *places, **own, **common)
        return {"out": out, "cache": jattn.commit_kv(cache, *places, 5, indices["accepted"], backend=backend)}

    return Program(run, values, indices)


def decoding(draw):
    """Requests of equal size, which are planned by their own blocks, or not at all."""
    count, tokens, keys = draw.rotating((5, 1, 5000), (70, 3, 450), (1, 1, 30000))
    (table, pages), kv_heads, dim = draw.table(count, keys, 32), draw.choice([1, 3]), draw.choice([40, 64, 128, 256])
    values = {
        "q": 2 * draw.normal(count, tokens, 2 * kv_heads, dim, dtype=FP32),
        "cache": _pages(draw, pages, 32, kv_heads, dim),
    }

    def run(backend, x, indices):
        out, lse = jattn.paged_attention(
            x["q"].astype(draw.dtype), x["cache"], **indices, return_lse=True, backend=backend
        )
        return {"out": out, "lse": lse}

    return Program(run, values, {"page_table": table, "kv_lens": draw.lengths(count, keys)})


def paged_training(draw):
    count, longest, dim, page_size = (
        draw.randint(2, 5),
        draw.randint(70, 200),
        draw.rotating(64, 128, 88),
        draw.choice([8, 48]),
    )
    q_lens, (table, pages) = draw.lengths(count, longest), draw.table(count, longest + 300, page_size)
    values = _qkv(draw, (count, longest), (count, longest), 4, 2, (dim, dim)) | {
        "cache": _pages(draw, pages, page_size, 2, dim)
    }
    indices = {"page_table": table, "kv_lens": q_lens + draw.lengths(count, 300), "q_lens": q_lens}

    def run(backend, values, indices):
        def step(x):
            cache = jattn.append_kv(x["cache"], x["k"], x["v"], **indices, backend=backend)
            return {"out": jattn.paged_attention(x["q"], cache, **indices, deterministic=True, backend=backend)}

        return with_gradients(step, values, values)

    return Program(run, values, indices)


def linear(draw):
    count, longest, group, dims = draw.rotating((3, 900, 1, (72, 40)), (12, 150, 2, (128, 128)), (5, 70, 3, (256, 64)))
    lengths = draw.lengths(count, longest)
    rows, heads = (lengths.sum() + 4,), draw.choice([1, 2])
    values = {name: x / x.dtype.type(4) for name, x in _qkv(draw, rows, rows, group * heads, heads, dims).items()}
    values |= {"decay": np.full(heads, 0.02, FP32), "pool": draw.normal(count + 2, heads, *dims, dtype=FP32)}

    def run(backend, values, indices):
        def step(x):
            out, pool = jattn.segmented_linear_attention(**x, **indices, backend=backend)
            return {"out": out, "pool": pool}

        return with_gradients(step, values, values)

    return Program(run, values, {"slots": draw.rng.permutation(count + 2)[:count], "cu_seqlens": offsets(lengths)})


def drafts(draw):
    count, nodes, dims = draw.randint(2, 9), draw.rotating(5, 70, 11), draw.rotating((40, 72), (128, 128), (64, 256))
    values = {name: x / x.dtype.type(4) for name, x in _qkv(draw, (count, nodes), (count, nodes), 4, 2, dims).items()}
    values |= {
        "pool": draw.normal(count + 2, 2, *dims, dtype=FP32),
        "snapshots": draw.normal(count + 1, 4, 2, *dims, dtype=FP32),
    }
    indices = {"slots": draw.rng.permutation(count + 2)[:count], "q_lens": draw.lengths(count, nodes)}
    path = np.array([0, 1, 4])
    indices["accepted"] = np.where(path < indices["q_lens"][:, None], path, -1)
    indices["rows"] = draw.rng.permutation(count + 1)[:count]
    indices["chain_lens"] = np.minimum(indices["q_lens"], 4)
    trees = random_trees([nodes] * count, draw.turn)

    def run(backend, x, indices):
        given, common = (
            (x["k"], x["v"], 0.05, x["pool"], indices["slots"]),
            {"q_lens": indices["q_lens"], "backend": backend},
        )
        chain, snapshots = jattn.verify_linear_attention(
            *(y[:, :4] for y in (x["q"], *given[:2])),
            *given[2:],
            snapshots=x["snapshots"],
            snapshot_rows=indices["rows"],
            q_lens=indices["chain_lens"],
            backend=backend,
        )
        restored = jattn.commit_snapshots(
            snapshots,
            x["pool"],
            indices["slots"],
            indices["chain_lens"],
            snapshot_rows=indices["rows"],
            backend=backend,
        )
        tree = jattn.verify_linear_attention(x["q"], *given, tree_mask=trees, **common)
        pool = jattn.commit_linear_attention(*given, indices["accepted"], **common)
        return {"chain": chain, "tree": tree, "snapshots": snapshots, "pool": pool, "restored": restored}

    return Program(run, values, indices)


def gated(draw):
    """Gated DeltaNet on a sequence that is cut, KDA on short ones, and Mamba-2, each after its convolution."""
    count, longest, heads, dims = draw.rotating(
        (3, 6200, 1, (64, 128)), (40, 150, 2, (128, 128)), (3, 9000, 2, (64, 56))
    )
    lengths = draw.lengths(count, longest)
    rows, channels = lengths.sum() + 4, 2 * dims[0] + heads * dims[1]
    values = {
        "x": draw.normal(rows, channels),
        "kernel": draw.normal(channels, 4) / draw.dtype(2),
        "decay": draw.rng.uniform(0, 0.1, (rows, heads, *draw.rotating((), dims[:1], ()))).astype(FP32),
        "strength": draw.rng.uniform(0, 1, (rows, heads)).astype(FP32),
        "windows": draw.normal(2 * count, 3, channels),
        "pool": draw.normal(2 * count, heads, *dims, dtype=FP32),
    }
    slots = draw.rng.permutation(2 * count)
    indices = {"slots": slots[:count], "checkpoint_slots": slots[count:], "cu_seqlens": offsets(lengths)}
    indices["checkpoint_at"] = lengths // 128 * 64
    strength = draw.rotating("beta", "beta", "weight")

    def run(backend, x, indices):
        places = indices | {"backend": backend}
        mixed, windows = jattn.segmented_causal_conv(x["x"], x["kernel"], x["windows"], activation="silu", **places)
        q, k, v = (
            y.reshape(rows, -1, dim)
            for y, dim in zip(jnp.split(x["x"], [dims[0], 2 * dims[0]], 1), (dims[0], *dims), strict=True)
        )
        out, pool = jattn.segmented_linear_attention(
            q, k, v, x["decay"], x["pool"], normalize=True, **{strength: x["strength"]}, **places
        )
        return {"mixed": mixed, "windows": windows, "out": out, "pool": pool}

    return Program(run, values, indices)


def gated_training(draw):
    """The gradients of Gated DeltaNet, KDA and Mamba-2, and of the convolution."""
    count, longest, heads, dims = draw.rotating((5, 700, 2, (128, 128)), (9, 150, 1, (64, 56)), (3, 300, 4, (192, 64)))
    lengths = draw.lengths(count, longest)
    rows = lengths.sum() + 4
    values = _qkv(draw, (rows,), (rows,), 1, 1, dims) | {
        "v": draw.normal(rows, heads, dims[1]),
        "decay": draw.rng.uniform(0, 0.1, (rows, heads, *draw.rotating((), dims[:1], ()))).astype(FP32),
        "strength": draw.rng.uniform(0, 1, (rows, heads)).astype(FP32),
        "pool": draw.normal(count + 2, heads, *dims, dtype=FP32),
        "x": draw.normal(rows, 200),
        "kernel": draw.normal(200, 4) / draw.dtype(2),
        "windows": draw.normal(count + 2, 3, 200),
    }
    indices = {"slots": draw.rng.permutation(count + 2)[:count], "cu_seqlens": offsets(lengths)}
    strength = draw.rotating("beta", "beta", "weight")

    def run(backend, x, indices):
        def forward(x):
            places = indices | {"backend": backend}
            mixed, windows = jattn.segmented_causal_conv(x["x"], x["kernel"], x["windows"], activation="silu", **places)
            out, pool = jattn.segmented_linear_attention(
                x["q"], x["k"], x["v"], x["decay"], x["pool"], normalize=True, **{strength: x["strength"]}, **places
            )
            return {"mixed": mixed, "windows": windows, "out": out, "pool": pool}

        return with_gradients(forward, x, values)

    return Program(run, values, indices)


def gated_drafts(draw):
    count, nodes, dims = draw.randint(2, 9), draw.rotating(5, 70, 11), draw.rotating((40, 72), (128, 128), (64, 256))
    values = _qkv(draw, (count, nodes), (count, nodes), 2, 2, dims) | {"x": draw.normal(count, nodes, 40)}
    values |= {"pool": draw.normal(count + 2, 2, *dims[::-1], dtype=FP32), "windows": draw.normal(count + 2, 3, 40)}
    values |= {"kernel": draw.normal(40, 4), "decay": draw.rng.uniform(0, 1, values["k"].shape).astype(FP32)}
    indices = {"slots": draw.rng.permutation(count + 2)[:count], "q_lens": draw.lengths(count, nodes)}
    path = np.array([0, 1, 4])
    indices["accepted"] = np.where(path < indices["q_lens"][:, None], path, -1)
    trees = random_trees([nodes] * count, draw.turn)

    def run(backend, x, indices):
        places = {"slots": indices["slots"], "q_lens": indices["q_lens"], "backend": backend}
        gates = {
            "decay": x["decay"],
            "beta": x["decay"][..., 0],
            "pool": x["pool"],
            "normalize": True,
            "transposed": True,
        }
        mixed, windows = jattn.segmented_causal_conv(
            x["x"], x["kernel"], x["windows"], tree_mask=trees, accepted=indices["accepted"], **places
        )
        tree = jattn.verify_linear_attention(x["q"], x["k"], x["v"], tree_mask=trees, **gates, **places)
        pool = jattn.commit_linear_attention(x["k"], x["v"], accepted=indices["accepted"], **gates, **places)
        wide, _ = jattn.segmented_linear_attention(*(x[name].astype(FP32) for name in "qkv"), **gates, **places)
        return {"mixed": mixed, "windows": windows, "tree": tree, "pool": pool, "wide": wide}

    return Program(run, values, indices)


def latent(draw):
    count, heads, width, narrow = draw.rotating((4, 20, 512, False), (140, 3, 128, False), (6, 128, 512, True))
    q_lens, page_size, keys = draw.lengths(count, 9), draw.choice([16, 64]), 300 if count > 10 else 2000
    (table, pages), rows, tables = (
        draw.table(count, keys + 9, page_size),
        q_lens.sum() + 2,
        jattn.rotary_tables(keys + 99, 64),
    )
    shapes = {"q_latent": (heads, width), "q_rope": (heads, 64), "latent": (width,), "k_rope": (64,)}
    values = {name: draw.normal(rows, *shape) for name, shape in shapes.items()}
    values["cache"] = jattn.LatentCache(draw.normal(pages, page_size, width + 64, dtype=FP8 if narrow else None))
    indices = {"table": table, "lengths": q_lens + draw.lengths(count, keys), "offsets": offsets(q_lens)}

    def run(backend, x, indices):
        places, starts = (indices["table"], indices["lengths"]), indices["offsets"]

        def append(x):
            new = x["q_rope"], x["latent"], x["k_rope"]
            q_rope, _, cache = jattn.mla_append(x["cache"], *new, *tables, *places, cu_seqlens=starts, backend=backend)
            return {"rotated": q_rope, "cache": cache}

        results = append(x) if narrow else with_gradients(append, x, ["q_rope", "latent", "k_rope"])
        inputs = x["q_latent"], results["rotated"], results["cache"], *places
        return results | {"out": jattn.mla_attention(*inputs, scale=0.1, cu_seqlens_q=starts, backend=backend)}

    return Program(run, values, indices)


def sparse(draw):
    """An indexer chooses the keys of latent attention. Its scores are exact, so that all backends choose alike."""
    count, longest, keys, heads = draw.rotating((3, 60, 900, 64), (3, 1, 21000, 20), (9, 3, 300, 128))
    wanted = draw.rotating(200, 70, 64)
    q_lens, page_size, rope_dim = draw.lengths(count, longest, least=1), draw.choice([16, 64]), draw.rotating(64, 0, 64)
    (table, pages), rows = draw.table(count, keys + longest, page_size), q_lens.sum() + 2
    whole = {"index_q": (rows, 8, 64), "index_k": (pages, page_size, 64), "weights": (rows, 8)}
    values = {name: np.round(draw.normal(*shape, dtype=FP32)).astype(draw.dtype) for name, shape in whole.items()}
    values |= {"q": draw.normal(rows, heads, 512 + rope_dim), "rows": draw.normal(rows, 512 + rope_dim)}
    values["cache"] = jattn.LatentCache(draw.normal(pages, page_size, 512 + rope_dim), rope_dim=rope_dim)
    indices = {"table": table, "lengths": q_lens + draw.lengths(count, keys), "offsets": offsets(q_lens)}
    indices |= {"ends": draw.lengths(rows, keys), "more": draw.rng.integers(-9, keys, (rows, 3))}

    def run(backend, x, indices):
        places, starts, on = (indices["table"], indices["lengths"]), indices["offsets"], {"backend": backend}
        scored = x["index_q"], x["index_k"], x["weights"], wanted
        best = jattn.select_keys(*scored, ends=indices["ends"], page_table=places[0], cu_seqlens_q=starts, **on)
        options = {"scale": 0.1, "cu_seqlens_q": starts, "indices": jnp.concatenate([best, indices["more"]], 1)}

        def attend(x):
            """Without the LSE, a token with one key would have only rounding errors for the gradient of its q."""
            q = jnp.split(x["q"], [512], -1)
            out, lse = jattn.mla_attention(*q, x["cache"], *places, return_lse=True, **options, **on)
            return {"out": out, "lse": lse}

        appended = jattn.append_latents(x["cache"], x["rows"], *places, cu_seqlens=starts, **on)
        return {"best": best, "cache": appended} | with_gradients(attend, x, ["q", "cache"])

    return Program(run, values, indices, ("d_cache",))


def wide(draw):
    """Head dims above 256, on packed keys and on pages."""
    dims, kv_heads, kind = draw.rotating(((512, 512), 2, None), ((320, 320), 1, FP8), ((384, 72), 1, None))
    q_lens = draw.lengths(5, 300)
    (table, pages), rows = draw.table(5, 900, 16), (q_lens.sum() + 3,)
    values = _qkv(draw, rows, rows, 4 * kv_heads, kv_heads, dims)
    values["cache"] = _pages(draw, pages, 16, kv_heads, dims[0], kind)
    indices = {"table": table, "lengths": q_lens + draw.lengths(5, 600), "offsets": offsets(q_lens)}

    def run(backend, x, indices):
        places, starts, on = (indices["table"], indices["lengths"]), indices["offsets"], {"backend": backend}

        def attend(x):
            out, lse = jattn.varlen_attention(*map(x.get, "qkv"), starts, starts, causal=True, return_lse=True, **on)
            return {"packed": out, "lse": lse}

        out = jattn.paged_attention(x["q"], x["cache"], *places, cu_seqlens_q=starts, **on)
        return {"out": out} | with_gradients(attend, x, "qkv")

    return Program(run, values, indices, ("d_k", "d_v"))


def rows(draw):
    """The kernels that take each row alone: rotary embedding, rounding to fp8, merging, and the drop-ins' tables."""
    lengths, dim, parts = draw.lengths(5, 200), draw.rotating(48, 128, 72), draw.randint(2, 11)
    shape, tables = (lengths.sum() + 3,), jattn.rotary_tables(400, 16)
    values = _qkv(draw, shape, shape, 4, 2, (dim, dim))
    values |= {"outs": draw.normal(parts, 37, 3, dim + 1), "lses": draw.normal(parts, 37, 3, dtype=FP32)}

    def run(backend, x, indices):
        def merge(x):
            return {"merged": jattn.merge_states(x["outs"], x["lses"], backend=backend)[0]}

        starts = indices["offsets"]
        results = {"rotated": jattn.apply_rotary(x["q"], *tables, cu_seqlens=starts, backend=backend)}
        results["out"] = jattn.varlen_attention(
            x["q"], x["k"], x["v"], starts, starts, round_to_fp8=True, backend=backend
        )
        whole = (x[name][None] for name in "qkv")
        flat = {"scale": 1e-9, "causal": True}  # equal weights are exact in fp8, so both backends agree
        results["in fp8"] = jattn.attention(*whole, **flat, round_to_fp8=True, fp8_weights=True, backend=backend)
        (results["table"],) = computed(Table(starts.shape, lambda starts, i: starts[i] & 15, (starts,)))
        twice = jnp.stack([x["q"], -x["q"]]), jnp.stack([starts, starts // 2])
        results["mapped"] = jax.vmap(lambda q, own: jattn.apply_rotary(q, *tables, cu_seqlens=own, backend=backend))(
            *twice
        )
        results["fitted"], results["descales"] = fp8.fitted(x["v"], Segments(starts, None, len(lengths), *shape))
        return results | with_gradients(merge, x, ["outs", "lses"])

    return Program(run, values, {"offsets": offsets(lengths)})


def crowd(draw):
    """So many packed requests that their offsets are summarised first. Most are single tokens."""
    count, keys, prefix = draw.rotating(
        (1500, 64, {}), (300, 700, {"shared_prefix_len": np.array(128)}), (2100, 900, {})
    )
    q_lens = draw.rng.choice([0, 1, 3], count, p=draw.rotating([0, 1, 0], [0.1, 0.8, 0.1], [0.01, 0.99, 0]))
    q_lens[draw.rng.integers(count // 3, count // 2, 3)] = 2, 9, 40
    (table, pages), rows = draw.table(count, keys, 32), (q_lens.sum() + 3,)
    values = {name: x / x.dtype.type(2) for name, x in _qkv(draw, rows, rows, 2, 1, (32, 32)).items()}
    values |= {"cache": _pages(draw, pages, 32, 1, 32), "pool": draw.normal(count, 1, 32, 32, dtype=FP32)}
    indices = {"table": table, "lengths": np.maximum(q_lens, draw.lengths(count, keys)), "offsets": offsets(q_lens)}
    indices |= {"slots": draw.rng.permutation(count)} | prefix

    def run(backend, x, indices):
        places, starts, on = (indices["table"], indices["lengths"]), indices["offsets"], {"backend": backend}

        def attend(x):
            """Without the LSE, the gradients of q and k for a single token would be zero, and so only rounding."""
            out, lse = jattn.varlen_attention(
                x["q"], x["k"], x["v"], starts, starts, causal=True, return_lse=True, **on
            )
            return {"packed": out, "lse": lse}

        cache = jattn.append_kv(x["cache"], x["k"], x["v"], *places, cu_seqlens=starts, **on)
        shared = indices.get("shared_prefix_len")
        out = jattn.paged_attention(x["q"], cache, *places, cu_seqlens_q=starts, shared_prefix_len=shared, **on)
        recurrence = x["q"], x["k"], x["v"], 0.1, x["pool"], indices["slots"]
        linear, pool = jattn.segmented_linear_attention(*recurrence, cu_seqlens=starts, **on)
        return {"out": out, "cache": cache, "linear": linear, "pool": pool} | with_gradients(attend, x, "qkv")

    return Program(run, values, indices, ("d_q",))


FAMILIES = {
    f.__name__: f
    for f in (
        dense,
        packed,
        masks,
        serving,
        decoding,
        paged_training,
        linear,
        drafts,
        gated,
        gated_training,
        gated_drafts,
        latent,
        sparse,
        wide,
        rows,
        crowd,
    )
}
SEEDS = range(3)
"""Enough to take every branch above that decides between kernels."""

COVER = [
    *((family, 0) for family in FAMILIES if family not in ("packed", "decoding", "crowd", "wide")),
    *(("dense", 1), ("dense", 2), ("rows", 1), ("serving", 2), ("gated", 2), ("gated_training", 2), ("sparse", 1)),
]
"""Enough programs to launch every kernel once."""


def program(family, seed):
    made = FAMILIES[family](Draw(seed))
    return made._replace(indices={name: np.asarray(x, np.int32) for name, x in made.indices.items()})
