"""Builds and reads quantised caches and outputs as the docs define them, with none of the library's code."""

from dataclasses import dataclass

import numpy as np

import jattn
from tests.support import oracle
from tests.support.batches import FP8, FP32, Batch, lengths_of, normal, offsets_of, padded, paged, unpack


def to_bytes(stored, kind):
    """Unused rows hold NaN if the type has one, and else its largest value."""
    if "float" in kind:
        return stored.astype(kind)
    stored = np.nan_to_num(stored, nan=oracle.LIMITS[kind][1]).astype(np.int8)
    return (
        stored
        if kind == "int8"
        else (stored[..., ::2] % 16).astype(np.uint8) + 16 * (stored[..., 1::2] % 16).astype(np.uint8)
    )


def rows_of(pages, layout, table, length):
    """One request's [length, heads, ...] from an array with an entry for each token."""
    pages = np.asarray(pages) if layout == "NHD" else np.asarray(pages).swapaxes(1, 2)
    return pages[table].reshape(-1, *pages.shape[2:])[:length]


def read(cache, name, table, length):
    """One request's stored values of "k" or "v", and their scales and zero points, ready to broadcast."""

    def spread(x, default):
        if x is None or x.ndim == 0:
            return default if x is None else float(x)
        return oracle.wide(rows_of(x, cache.layout, table, length)[..., None] if x.ndim == 3 else x.reshape(len(x), -1))

    stored = oracle.stored_values(rows_of(getattr(cache, name), cache.layout, table, length))
    return stored, spread(getattr(cache, f"{name}_scale"), 1.0), spread(getattr(cache, f"{name}_zero"), 0.0)


def values(cache, name, table, length):
    stored, scale, zero = read(cache, name, table, length)
    return (stored - zero) * scale


def random_coding(rng, kind, spec, heads, dim, tokens=None):
    """`spec` is none, tensor, head, channel or token, with "+zero" for zero points. Values come out near 1."""
    per, high = spec.removesuffix("+zero"), oracle.LIMITS[kind][1]
    if per == "none":
        return None, None
    shape = {"tensor": (), "head": (heads,), "channel": (heads, dim), "token": (tokens, heads)}[per]
    scale, zero = rng.uniform(1, 4, shape) / high, rng.uniform(-0.3, 0.3, shape) * high
    return np.asarray(scale, FP32), np.asarray(zero, FP32) if "zero" in spec else None


@dataclass
class Quantised:
    """A batch whose keys and values are those that its cache stands for."""

    batch: Batch
    cache: jattn.PagedKVCache
    table: np.ndarray

    @classmethod
    def random(cls, kind, specs, q_lens, kv_lens, *, pages=None, hidden=None, shared=0, **options):
        """The first `hidden[b]` keys of a request are garbage, and the first `shared` ones are those of request 0."""
        batch, rng, pages = (
            Batch.random(q_lens, kv_lens, **options),
            np.random.default_rng(1),
            {"page_size": 16} | (pages or {}),
        )
        stored, codings = [], {}

        def lay_out(sequences):
            for sequence, count in zip(sequences, hidden or [0] * len(sequences), strict=True):
                sequence[:count] = np.nan
            cache, table = paged(sequences, sequences, **pages)
            return np.asarray(cache.k), table

        for name, spec, sequences in zip("kv", specs.split(), (batch.k, batch.v), strict=True):
            spread = 1 if spec == "none" else oracle.LIMITS[kind][1] / 3
            array, table = lay_out([oracle.quantise(oracle.wide(x) * spread, kind).astype(FP32) for x in sequences])
            stored.append(to_bytes(array, kind))
            own = [random_coding(rng, kind, spec, *x.shape[1:], len(x)) for x in sequences]
            for suffix, parts in zip(("scale", "zero"), zip(*own, strict=True), strict=True):
                per_token = "token" in spec and parts[0] is not None
                codings[f"{name}_{suffix}"] = (
                    lay_out([x[..., None] for x in parts])[0][..., 0] if per_token else parts[0]
                )
        cache = jattn.PagedKVCache(*stored, layout=pages.get("layout", "NHD"), **codings)
        table[1:, : shared // cache.page_size] = table[0, : shared // cache.page_size]
        batch.k, batch.v = ([values(cache, name, *own) for own in zip(table, kv_lens, strict=True)] for name in "kv")
        return cls(batch, cache, table)

    def check(self, lay_out, backend, **options):
        batch, (q, places) = self.batch, lay_out(self.batch.q)
        tokens = {"q_lens": lengths_of(batch.q)} if lay_out is padded else {"cu_seqlens_q": offsets_of(batch.q)}
        out, lse = jattn.paged_attention(
            q, self.cache, self.table, lengths_of(batch.k), **tokens, **options, return_lse=True, backend=backend
        )
        assert out.dtype == q.dtype
        for b, got in enumerate(zip(unpack(out, places, 0), unpack(lse, places, -np.inf), strict=True)):
            exact, naive = (batch.expected(b, dtype, causal=True, **options) for dtype in (None, q.dtype))
            oracle.check(got[0], exact[0], naive[0])
            oracle.check_lse(got[1], exact[1], naive[1])


def smoothing(heads, dim):
    rng = np.random.default_rng(0)
    return {
        "out_scale": 0.004,
        "out_shift": normal(rng, heads, dim, dtype=FP32) / 4,
        "out_smooth": rng.uniform(0.5, 2, (heads, dim)),
    }


def check_output(got, wide, out_scale, out_shift, out_smooth):
    """`wide` is the same call's result in float32."""
    exact = (oracle.wide(wide) + out_shift) * out_smooth / out_scale
    high = oracle.LIMITS[got.dtype.name][1]
    assert abs(exact).max() > high
    oracle.check_quantised(got, exact.clip(-high, high), got.dtype.name, slack=1e-3)


def in_fp8(batch, q_heads):
    """Returns the stored batch, its descales, and the batch of its values."""
    rng, count, kv_heads = np.random.default_rng(0), len(batch.q), batch.k[0].shape[1]
    shapes = {"q": (count, q_heads), "k": (count, kv_heads), "v": (kv_heads,)}
    descales = {name: (2 ** rng.uniform(-5, -3, shape)).astype(FP32) for name, shape in shapes.items()}
    stored = Batch(*([(16 * x.astype(FP32)).astype(FP8) for x in getattr(batch, name)] for name in "qkv"))

    def values(name):
        own = np.broadcast_to(descales[name], (count, shapes[name][-1]))
        return [
            oracle.wide(x) * np.repeat(d, x.shape[1] // len(d))[:, None]
            for x, d in zip(getattr(stored, name), own, strict=True)
        ]

    return stored, {f"{name}_descale": np.asarray(x) for name, x in descales.items()}, Batch(*map(values, "qkv"))
