"""Lays sequences out as dense, packed or paged inputs, with NaN in every byte that is not theirs."""

from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np

import jattn

import oracle

BF16, FP16, FP32 = jnp.bfloat16, jnp.float16, jnp.float32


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


def paged(ks, vs, page_size, *, layout="NHD", seed=0, entries=None, fill=np.nan):
    """Returns a cache of shuffled pages and its table. Pages that hold nothing but NaN get the entry -1."""
    entries = entries or -(-max(map(len, ks)) // page_size) + 1
    table = np.random.default_rng(seed).permutation(len(ks) * entries).reshape(len(ks), entries)
    arrays = []
    for sequences in (ks, vs):
        x = padded(sequences, entries * page_size)[0].reshape(*table.shape, page_size, *sequences[0].shape[1:])
        pages = np.empty_like(x[0], shape=(table.size, *x.shape[2:]))
        pages[table] = np.where(np.isnan(x), np.asarray(fill, x.dtype), x)
        arrays.append(pages if layout == "NHD" else pages.swapaxes(1, 2))
    return jattn.PagedKVCache(*arrays, layout=layout), np.where(np.isnan(x).all(axis=(2, 3, 4)), -1, table)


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

    def run(self, form, backend, *, causal=False, rows=None, pages=None, **options):
        """Returns a list of outputs and one of LSEs. `form` is dense, packed, paged or paged-packed."""
        options |= {"causal": causal, "backend": backend, "return_lse": True}
        q, places = (packed if form.endswith("packed") else padded)(self.q, rows)
        q_lens, kv_lens = lengths_of(self.q), lengths_of(self.k)
        if form == "dense":
            out, lse = jattn.attention(
                q, padded(self.k)[0], padded(self.v)[0], q_lens=q_lens, kv_lens=kv_lens, **options
            )
        elif form == "packed":
            k, v = packed(self.k, rows)[0], packed(self.v, rows)[0]
            out, lse = jattn.varlen_attention(q, k, v, offsets_of(self.q), offsets_of(self.k), **options)
        else:
            queries = {"q_lens": q_lens} if form == "paged" else {"cu_seqlens_q": offsets_of(self.q)}
            cache, table = paged(self.k, self.v, **{"page_size": 16} | (pages or {}))
            out, lse = jattn.paged_attention(q, cache, table, kv_lens, **queries, **options)
        assert out.dtype == options.get("out_dtype", q.dtype)
        return unpack(out, places, 0), unpack(lse, places, -np.inf)

    def expected(self, b, dtype=None, *, alibi_slopes=None, kv_starts=None, q_offset=None, **options):
        def own(values, axes):
            return values[b] if np.ndim(values) > axes else values

        options = {name: value for name, value in options.items() if name not in ("rows", "pages", "out_dtype")}
        options |= {"slopes": own(alibi_slopes, 1), "kv_start": own(kv_starts, 0), "q_offset": own(q_offset, 0)}
        return oracle.attention(self.q[b], self.k[b], self.v[b], dtype=dtype, **options)

    def compare(self, outs, lses, **options):
        for b, (out, lse) in enumerate(zip(outs, lses, strict=True)):
            exact = self.expected(b, **options)
            oracle.check(out, exact[0], self.expected(b, self.q[b].dtype, **options)[0])
            oracle.check_lse(lse, exact[1])

    def check(self, form, backend, **options):
        outs, lses = self.run(form, backend, **options)
        self.compare(outs, lses, **options)
        return outs
