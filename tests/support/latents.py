"""Batches for latent attention, with caches built by the documented layout."""

from dataclasses import dataclass

import numpy as np

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP8, Batch, lengths_of, offsets_of, packed, padded, paged, unpack

SCALE = 0.07


def latent_cache(rows, page_size, rope_dim=64, scale=None, **options):
    """From each request's [length, 1, width], with NaN in all other rows. Returns the table too."""
    cache, table = paged(*[[x.astype(np.float32) for x in rows]] * 2, page_size, **options)
    return jattn.LatentCache(np.asarray(cache.k)[:, :, 0].astype(rows[0].dtype), rope_dim=rope_dim, scale=scale), table


def tokens_of(sequences, lay_out, offsets="cu_seqlens"):
    return {offsets: offsets_of(sequences)} if lay_out is packed else {"q_lens": lengths_of(sequences)}


@dataclass
class Latents:
    """`batch` holds the values that `q` and the cache stand for."""

    batch: Batch
    q: list
    cache: jattn.LatentCache
    table: np.ndarray
    q_descale: np.ndarray | None

    @classmethod
    def random(cls, q_lens, kv_lens, heads=3, dims=(64, 64), *, dtype=BF16, page_size=16, scale=None, q_descale=None):
        """A `scale` or a `q_descale` [requests, heads] makes the cache or q fp8."""
        batch = Batch.random(q_lens, kv_lens, heads=(heads, 1), dims=(sum(dims), 1), dtype=dtype)
        q, rows = batch.q, batch.k
        if scale is not None:
            rows = [(oracle.wide(x) / scale).astype(FP8) for x in rows]
            batch.k = [oracle.wide(x) * np.float32(scale) for x in rows]
        if q_descale is not None:
            q = [(oracle.wide(x) / own[:, None]).astype(FP8) for x, own in zip(q, q_descale, strict=True)]
            batch.q = [oracle.wide(x) * own[:, None] for x, own in zip(q, q_descale, strict=True)]
        batch.v = [x[..., : dims[0]] for x in batch.k]
        return cls(batch, q, *latent_cache(rows, page_size, dims[1], scale), q_descale)

    def arguments(self, lay_out):
        """Keywords of `mla_attention`, and each request's place in its results."""
        q, places = lay_out(self.q)
        q_latent, q_rope = np.split(q, [self.cache.latent_dim], axis=-1)
        given = {
            "q_latent": q_latent,
            "q_rope": q_rope,
            "q_descale": self.q_descale,
            "scale": SCALE,
            "return_lse": True,
        }
        pages = {"cache": self.cache, "page_table": self.table, "kv_lens": lengths_of(self.batch.k)}
        return given | pages | tokens_of(self.q, lay_out, "cu_seqlens_q"), places

    def run(self, lay_out, backend, **options):
        arguments, places = self.arguments(lay_out)
        out, lse = jattn.mla_attention(**arguments | options, backend=backend)
        return unpack(out, places, 0), unpack(lse, places, -np.inf)

    def check(self, lay_out, backend, causal=True, **options):
        outs, lses = self.run(lay_out, backend, causal=causal, **options)
        dtype = BF16 if self.q[0].dtype == FP8 else self.q[0].dtype
        for b, (out, lse) in enumerate(zip(outs, lses, strict=True)):
            assert out.dtype == options.get("out_dtype", dtype)
            exact, naive = (self.batch.expected(b, x, causal=causal, scale=SCALE) for x in (None, dtype))
            oracle.check(out, exact[0], naive[0])
            oracle.check_lse(lse, exact[1])
        return outs


LAYOUTS = {"padded": padded, "packed": packed}
