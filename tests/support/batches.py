"""Lays sequences out as dense, packed or paged inputs, with NaN in every byte that is not theirs."""

import functools
from collections import namedtuple
from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from tests.support import oracle

FP8, BF16, FP16, FP32 = jnp.float8_e4m3fn, jnp.bfloat16, jnp.float16, jnp.float32
COMPILED = functools.partial(pytest.param, marks=pytest.mark.compiled)
SLOW_TO_INTERPRET = functools.partial(pytest.param, marks=pytest.mark.slow("interpreter"))
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
FURTHER = functools.partial(pytest.param, marks=[pytest.mark.compiled, pytest.mark.slow])


def normal(rng, *shape, dtype=BF16):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def channel0(values, dim=16, dtype=BF16):
    """One head whose channel 0 holds the values."""
    x = np.zeros((len(values), 1, dim), dtype)
    x[:, 0, 0] = values
    return x


def filled(values, dim=16, dtype=BF16):
    """One head whose every channel holds the values."""
    return np.repeat(channel0(values, 1, dtype), dim, axis=-1)


def on_device(values):
    """Indices that no check reads before the call. Wider ones saturate, as they do in the ops."""
    return jnp.asarray(np.clip(values, -(2**31), 2**31 - 1), jnp.int32)


def bits(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}")


def assert_same_bits(a, b):
    np.testing.assert_array_equal(bits(a), bits(b))


def padded(sequences, size=None):
    """Returns [batch, size, ...] and each sequence's index into it."""
    x = np.full((len(sequences), size or max(map(len, sequences)), *sequences[0].shape[1:]), np.nan, sequences[0].dtype)
    places = [(b, slice(len(sequence))) for b, sequence in enumerate(sequences)]
    for place, sequence in zip(places, sequences, strict=True):
        x[place] = sequence
    return x, places


def packed(sequences, size=None):
    """Returns [size, ...] with a tail of padding, and each sequence's index into it."""
    offsets = offsets_of(sequences)
    x = padded([np.concatenate(sequences)], size or offsets[-1] + 3)[0][0]
    return x, [slice(*pair) for pair in pairwise(offsets)]


def offsets_of(sequences):
    return np.cumsum([0, *map(len, sequences)])


def lengths_of(sequences):
    return [len(sequence) for sequence in sequences]


def unpack(x, places, padding):
    """Returns the sequences in x, having checked that all other rows hold `padding`."""
    x = np.asarray(x)
    rest = np.ones(x.shape, bool)
    for place in places:
        rest[place] = False
    assert (x[rest] == padding).all()
    return [x[place] for place in places]


def paged(ks, vs, page_size, *, layout="NHD", seed=0, entries=None, fill=np.nan, shared=0):
    """Returns a cache of shuffled pages and its table. Pages that hold nothing but NaN get the entry -1."""
    entries = entries or -(-max(map(len, ks)) // page_size) + 1
    table = np.random.default_rng(seed).permutation(len(ks) * entries).reshape(len(ks), entries)
    arrays = []
    for sequences in (ks, vs):
        x = padded(sequences, entries * page_size)[0].reshape(*table.shape, page_size, *sequences[0].shape[1:])
        pages = np.empty_like(x[0], shape=(table.size, *x.shape[2:]))
        pages[table] = np.where(np.isnan(x), np.asarray(fill, x.dtype), x)
        arrays.append(pages if layout == "NHD" else pages.swapaxes(1, 2))
    table[1:, : shared // page_size] = table[0, : shared // page_size]
    return jattn.PagedKVCache(*arrays, layout=layout), np.where(np.isnan(x).all(axis=(2, 3, 4)), -1, table)


def random_trees(sizes, seed=0, shuffled=False):
    """Masks with ones in the padding. Some trees have several roots, and in `shuffled` ones a child may come first."""
    rng, masks = np.random.default_rng(seed), np.ones((len(sizes), max(sizes), max(sizes)), bool)
    for mask, size in zip(masks, sizes, strict=True):
        tree, order = np.eye(size, dtype=bool), rng.permutation(size) if shuffled else np.arange(size)
        for node in range(size):
            tree[node] |= tree[parent] if (parent := rng.integers(max(-1, node - 5), node)) >= 0 else False
        mask[:size, :size] = tree[order][:, order]
    return masks


def dropout_pattern(shape, rate, key, backend):
    """Which weights of a [batch, heads, queries, keys] call are kept, read off by values that are one-hot."""
    batch, heads, queries, keys = shape
    q, k = np.zeros((batch, queries, heads, 8), BF16), np.zeros((batch, keys, 1, 8), BF16)
    v = np.broadcast_to(np.eye(keys, dtype=BF16)[:, None], (batch, keys, 1, keys))
    return np.asarray(jattn.attention(q, k, v, dropout_rate=rate, dropout_key=key, backend=backend) != 0).swapaxes(1, 2)


Layout = namedtuple("Layout", "call inputs places key_places")


@dataclass
class Batch:
    q: list
    k: list
    v: list

    @classmethod
    def random(cls, q_lens, kv_lens, *, heads=(2, 1), dims=(64, 64), dtype=BF16, seed=0):
        rng = np.random.default_rng(seed)
        shapes = (q_lens, heads[0], dims[0]), (kv_lens, heads[1], dims[0]), (kv_lens, heads[1], dims[1])
        return cls(*([normal(rng, n, *shape, dtype=dtype) for n in lengths] for lengths, *shape in shapes))

    def hide(self, request, keys):
        """Makes NaN of keys that no query should see."""
        self.k[request][keys] = self.v[request][keys] = np.nan

    def lay_out(self, form, rows=None, pages=None):
        """`form` is dense, packed, paged or paged-packed."""
        q, places = (packed if form.endswith("packed") else padded)(self.q, rows)
        q_lens, kv_lens = lengths_of(self.q), lengths_of(self.k)
        if form == "dense":
            (k, key_places), (v, _) = padded(self.k), padded(self.v)
            call = functools.partial(jattn.attention, q_lens=q_lens, kv_lens=kv_lens)
        elif form == "packed":
            (k, key_places), (v, _) = packed(self.k, rows), packed(self.v, rows)
            offsets = {"cu_seqlens_q": offsets_of(self.q), "cu_seqlens_k": offsets_of(self.k)}
            call = functools.partial(jattn.varlen_attention, **offsets)
        else:
            queries = {"q_lens": q_lens} if form == "paged" else {"cu_seqlens_q": offsets_of(self.q)}
            pages = {"page_size": 16} | (pages or {})
            cache, table = paged(self.k, self.v, **pages)
            with_hidden_pages = paged(*[[np.zeros_like(x) for x in self.k]] * 2, **pages)[1]
            k, v, heads = cache.k, cache.v, [slice(None)] * (cache.layout == "HND")
            located = (np.divmod(np.arange(n), cache.page_size) for n in kv_lens)
            key_places = [(with_hidden_pages[b, entry], *heads, row) for b, (entry, row) in enumerate(located)]

            def call(q, k, v, **options):
                given = jattn.PagedKVCache(k, v, layout=cache.layout)
                return jattn.paged_attention(q, given, table, kv_lens, **queries, **options)

        return Layout(call, {"q": q, "k": k, "v": v}, places, key_places)

    def run(self, form, backend, *, causal=False, rows=None, pages=None, **options):
        """Returns a list of outputs and one of LSEs."""
        call, inputs, places, _ = self.lay_out(form, rows, pages)
        out, lse = call(**inputs, causal=causal, backend=backend, return_lse=True, **options)
        assert out.dtype == options.get("out_dtype", self.q[0].dtype)
        return unpack(out, places, 0), unpack(lse, places, -np.inf)

    def own_options(self, b, *, alibi_slopes=None, kv_starts=None, q_offset=None, tree_mask=None, **options):
        """The oracle's options for one sequence."""

        def own(values, axes):
            return values[b] if np.ndim(values) > axes else values

        if rate := options.pop("dropout_rate", 0):
            shape = len(self.q), self.q[0].shape[1], max(lengths_of(self.q)), max(lengths_of(self.k))
            options["kept"] = dropout_pattern(shape, rate, options.pop("dropout_key"), "xla") / (1 - rate)
        for name in {"bias", "mask", "kept"} & set(options):
            pairs = np.array(options[name], ndmin=4)
            options[name] = pairs[min(b, len(pairs) - 1), :, : len(self.q[b]), : len(self.k[b])]
        if "score" in options:
            options["score"] = options["score"][b]
        if tree_mask is not None:
            options["tree"] = tree_mask[b, : len(self.q[b]), : len(self.q[b])]
        unseen = "rows", "pages", "out_dtype", "deterministic", "split_size", "shared_prefix_len", "segment_ids"
        options = {name: x for name, x in options.items() if name not in unseen}
        return options | {"slopes": own(alibi_slopes, 1), "kv_start": own(kv_starts, 0), "q_offset": own(q_offset, 0)}

    def expected(self, b, dtype=None, **options):
        return oracle.attention(self.q[b], self.k[b], self.v[b], dtype=dtype, **self.own_options(b, **options))

    def compare(self, outs, lses, **options):
        for b, (out, lse) in enumerate(zip(outs, lses, strict=True)):
            exact = self.expected(b, **options)
            oracle.check(out, exact[0], self.expected(b, self.q[b].dtype, **options)[0])
            oracle.check_lse(lse, exact[1])

    def check(self, form, backend, **options):
        outs, lses = self.run(form, backend, **options)
        self.compare(outs, lses, **options)
        return outs
