"""Mask rules and score functions, each written once for NumPy and for JAX, and the dense arrays that they stand for."""

import jax
import jax.numpy as jnp
import numpy as np


def runs(rng, batch, length, ids):
    """Returns [batch, length], in which each row has one run of each id, of random lengths."""
    cuts = np.sort(rng.integers(0, length, (batch, len(ids) - 1)), axis=1)
    return np.asarray(ids, np.int32)[(np.arange(length)[None, :, None] >= cuts[:, None]).sum(axis=-1)]


def rules(xp, batch, heads, length):
    """Returns rules by name, for i and j below `length`. `xp` is NumPy or jax.numpy."""
    rng = np.random.default_rng(3)
    documents = runs(rng, batch, length, [0, 1, 2, 3])
    first = np.stack([np.searchsorted(row, row) for row in documents])
    blocks = -(-length // 128)
    arrays = {
        "documents": documents,
        "positions": np.arange(length) - first,
        "images": runs(rng, batch, length, [-1, 0, -1, 1, -1]),
        "prefix": rng.integers(1, length // 2 + 2, batch),
        "padding": rng.integers(0, length // 3 + 1, batch),
        "live": rng.random((batch, length)) < 0.8,
        "widths": rng.integers(1, length, heads),
        "table": rng.random((batch, blocks, blocks)) < 0.5,
        "band": rng.random((heads, 16)) < 0.6,
        "is_global": rng.random(length) < 0.01,
        "offsets": np.sort(rng.integers(0, length, 4)),
        "places": np.stack(np.divmod(np.arange(length), 24), axis=1),
        "times": np.cumsum(rng.integers(0, 4, (batch, length)), axis=1).astype(np.float32) / 4,
        "hashes": documents.astype(np.uint32) * np.uint32(0x9E3779B9),
        "kinds": documents.astype(np.int8) * 40,
    }
    x = {name: xp.asarray(array) for name, array in arrays.items()}
    documents, positions, images, padding = (x[name] for name in ("documents", "positions", "images", "padding"))

    def packed(b, h, i, j):
        return (j <= i) & (documents[b, i] == documents[b, j])

    def block_diffusion(b, h, i, j):
        half = length // 2 + 1
        is_clean, sees_clean = i >= half, j >= half
        own, other = xp.where(is_clean, i - half, i) // 16, xp.where(sees_clean, j - half, j) // 16
        return ((own == other) & (is_clean == sees_clean)) | ((own > other) & sees_clean)

    def by_offsets(b, h, i, j):
        return xp.searchsorted(x["offsets"], i, side="right") == xp.searchsorted(x["offsets"], j, side="right")

    return {
        # Those of transformers' masking_utils.
        "causal": lambda b, h, i, j: j <= i,
        "window": lambda b, h, i, j: (j <= i) & (j > i - 150),
        "two-sided window": lambda b, h, i, j: abs(i - j) <= 100,
        "chunks": lambda b, h, i, j: (j <= i) & ((i - padding[b]) // 200 == (j - padding[b]) // 200),
        "packed": packed,
        "packed chunks": lambda b, h, i, j: packed(b, h, i, j) & (positions[b, i] // 50 == positions[b, j] // 50),
        "images": lambda b, h, i, j: (j <= i) | ((images[b, i] == images[b, j]) & (images[b, i] >= 0)),
        "holes": lambda b, h, i, j: (j <= i) & x["live"][b, j],
        # Others.
        "prefix": lambda b, h, i, j: (j <= i) | (j < x["prefix"][b]),
        "window by head": lambda b, h, i, j: (j <= i) & (i - j < x["widths"][h]),
        "stripes by head": lambda b, h, i, j: (j // 100 + h) % 3 == (i // 100) % 3,
        "blocks": lambda b, h, i, j: x["table"][b, i // 128, j // 128],
        "table by distance": lambda b, h, i, j: x["band"][h, xp.clip(i - j, -16, 15)],
        "dilated": lambda b, h, i, j: (abs(i - j) < 200) & ((i - j) % 3 == 0),
        "global tokens": lambda b, h, i, j: (abs(i - j) < 30) | x["is_global"][i] | x["is_global"][j],
        "neighbourhood": lambda b, h, i, j: (abs(x["places"][i] - x["places"][j]) <= 3).all(axis=-1),
        "block diffusion": block_diffusion,
        "offsets": by_offsets,
        "times": lambda b, h, i, j: abs(x["times"][b, i] - x["times"][b, j]) < 20.1,
        "hashed": lambda b, h, i, j: x["hashes"][b, i] >= x["hashes"][b, j],
        "bytes that wrap": lambda b, h, i, j: x["kinds"][b, i] + x["kinds"][b, j] > 0,
        "select": lambda b, h, i, j: xp.where(i > j + 40, -5, j) < 0,
        "tree of bits": lambda b, h, i, j: (i ^ j) >> 7 == 0,
        "keys alone": lambda b, h, i, j: x["live"][b, j],
        "nothing": lambda b, h, i, j: j < 0,
    }


def wide_rules(convert, batch, length):
    """Returns rules that 32 bits would get wrong. `convert` makes NumPy's arrays those of JAX or of torch."""
    rng = np.random.default_rng(5)
    ticks = np.cumsum(rng.integers(0, 4, (batch, length)), axis=1)
    hashes = convert((runs(rng, batch, length, [1, 2, -3, 4]).astype(np.int64) << 40) + 7)
    nanoseconds = convert((1_700_000_000 + ticks) * 10**9)
    seconds = convert(1.7e9 + ticks / 4)
    odd = convert(rng.integers(0, 2**20, length) * 2 + 1)
    band = convert(rng.random(16) < 0.6)

    def by_minutes_apart(b, h, i, j):
        return band[((nanoseconds[b, i] - nanoseconds[b, j]) // (60 * 10**9)).clip(0, 15)]

    return {
        "hashes": lambda b, h, i, j: (j <= i) & (hashes[b, i] == hashes[b, j]),
        "nanoseconds": lambda b, h, i, j: abs(nanoseconds[b, i] - nanoseconds[b, j]) < 200 * 10**9,
        "seconds": lambda b, h, i, j: abs(seconds[b, i] - seconds[b, j]) < 20.1,
        "same minute": lambda b, h, i, j: nanoseconds[b, i] // (60 * 10**9) == nanoseconds[b, j] // (60 * 10**9),
        "products": lambda b, h, i, j: odd[i] * odd[j] % 1001 < 500,
        "a wide table": lambda b, h, i, j: hashes[b, abs(i - j)] > hashes[0, -1] // 3,
        "minutes apart": by_minutes_apart,
    }


def scores(xp, heads, length):
    """Returns score functions by name."""
    rng = np.random.default_rng(4)
    table, slopes = xp.asarray(rng.standard_normal((heads, 32), np.float32)), xp.asarray(rng.random(heads, np.float32))
    gates = xp.asarray(rng.random((heads, length), np.float32).cumsum(axis=1) / 50)
    return {
        "slopes": lambda s, b, h, i, j: s - slopes[h] * abs(i - j) / 64,
        "cap": lambda s, b, h, i, j: 2 * xp.tanh(s / 2),
        "table": lambda s, b, h, i, j: s + table[h, xp.clip(i - j, 0, 31)],
        "forgetting": lambda s, b, h, i, j: s - abs(gates[h, i] - gates[h, j]),
        "temperature": lambda s, b, h, i, j: s * (1 + 0.3 * b + xp.log1p(i / 100) / 4),
        "waves": lambda s, b, h, i, j: s * xp.cos((i - j) * 0.25) + xp.sin(s),
        "NaN ahead": lambda s, b, h, i, j: s / xp.sqrt(xp.minimum(i - j + 1.0, 2.0)),
        "hiding": lambda s, b, h, i, j: xp.where((i + j) % 3 == 1, -xp.inf, s),
    }


def indices(shape):
    return np.ix_(*(np.arange(size, dtype=np.int32) for size in shape))


def dense(rule, shape):
    """Returns what a NumPy rule says of all pairs of [batch, heads, queries, keys]."""
    return np.broadcast_to(rule(*indices(shape)), shape)


def dense_by_jax(rule, shape):
    """The same for a rule that only JAX can run."""
    return np.broadcast_to(jax.jit(jnp.vectorize(rule))(*indices(shape)), shape)
