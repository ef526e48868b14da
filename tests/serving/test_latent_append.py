"""Rotating for latent attention and appending to its cache, and what both of its ops refuse."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    COMPILED,
    FP8,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    assert_same_bits,
    normal,
    on_device,
    packed,
    padded,
    unpack,
)
from tests.support.gradients import pull_back
from tests.support.latents import latent_cache, tokens_of

NAMES = "q_rope", "latent", "k_rope"


def tensorrt_table(cos, sin):
    return np.tile(np.stack([cos, sin], axis=-1), (1, 2, 1))


def assert_rounded_once(got, exact):
    step = float(jax.numpy.finfo(got.dtype).eps)
    np.testing.assert_allclose(oracle.wide(got), exact, rtol=step / 2, atol=2e-6, equal_nan=False)


@dataclass
class Case:
    """The cache is all NaN, so every row that is written shows."""

    new: dict
    kv_lens: tuple
    cache: jattn.LatentCache
    table: np.ndarray
    tables: list

    @classmethod
    def random(cls, q_lens, kv_lens, heads=3, dims=(64, 64), *, dtype=BF16, scale=None, page_size=16):
        rng, shapes = np.random.default_rng(0), ((heads, dims[1]), dims[:1], dims[1:], (heads, dims[0]))
        new = {
            name: [normal(rng, n, *shape, dtype=dtype) for n in q_lens]
            for name, shape in zip((*NAMES, "q_latent"), shapes, strict=True)
        }
        rows = [np.zeros((n, 1, sum(dims)), FP8 if scale else dtype) for n in kv_lens]
        cache, table = latent_cache(rows, page_size, dims[1], scale)
        cache = jattn.LatentCache(np.full_like(cache.kv, np.nan), rope_dim=dims[1], scale=scale)
        return cls(
            new, kv_lens, cache, table, list(map(np.asarray, jattn.rotary_tables(max(kv_lens), dims[1], magnitude=1.1)))
        )

    def arguments(self, lay_out, names=NAMES):
        given = {name: lay_out(self.new[name])[0] for name in names} | tokens_of(self.new["latent"], lay_out)
        given |= {"cache": self.cache, "page_table": self.table, "kv_lens": self.kv_lens}
        return given | {"cos": self.tables[0], "sin": self.tables[1]}, lay_out(self.new["latent"])[1]

    @property
    def keys(self):
        return [np.arange(end - len(x), end) for x, end in zip(self.new["latent"], self.kv_lens, strict=True)]

    @property
    def rows(self):
        size = self.cache.page_size
        return [(table[key // size], key % size) for table, key in zip(self.table, self.keys, strict=True)]

    def rotated(self, b, positions=None):
        """A request's q_rope and k_rope."""
        both = np.concatenate([self.new["q_rope"][b], self.new["k_rope"][b][:, None]], axis=1)
        both = oracle.latent_rotary(both, *self.tables, self.keys[b] if positions is None else positions[b])
        return both[:, :-1], both[:, -1]

    def written(self, cache):
        """Each request's new rows, having checked that no other byte has changed."""
        pages = np.array(cache.kv)
        rows = [pages[place] for place in self.rows]
        for place in self.rows:
            pages[place] = np.nan
        assert_same_bits(pages, self.cache.kv)
        return rows

    def check(self, lay_out, backend, where=None, **options):
        arguments, places = self.arguments(lay_out)
        q, k, cache = jattn.mla_append(**arguments | options, backend=backend)
        for b, got in enumerate(zip(unpack(q, places, 0), unpack(k, places, 0), self.written(cache), strict=True)):
            exact = self.rotated(b, where)
            row = np.concatenate([oracle.wide(self.new["latent"][b]), exact[1]], axis=-1)
            assert_rounded_once(got[0], exact[0]), assert_rounded_once(got[1], exact[1])
            if cache.scale is None:
                assert_same_bits(got[2], np.concatenate([self.new["latent"][b], got[1]], axis=-1))
            else:
                oracle.check_quantised(got[2], row / float(cache.scale), "float8_e4m3fn", 2e-6 / float(cache.scale))


MIXED = (21, 0, 1, 4, 9), (21, 7, 40, 18, 33)  # a prompt, nothing, a decode, drafts and a continued prompt


@pytest.mark.parametrize(
    ("lay_out", "heads", "dims", "options"),
    [
        (packed, 9, (64, 64), {}),
        SLOW_TO_INTERPRET(padded, 1, (128, 128), {"dtype": FP16, "page_size": 3}),
        FURTHER(packed, 2, (64, 64), {"scale": 0.005}),
        FURTHER(packed, 128, (512, 64), {"page_size": 64}),
        FURTHER(padded, 16, (512, 64), {"scale": 0.005, "page_size": 1}),
    ],
)
def test_any_mix_of_lengths(backend, lay_out, heads, dims, options):
    Case.random(*MIXED, heads, dims, **options).check(lay_out, backend)


def test_float32_and_any_widths_on_xla():
    Case.random(*MIXED, 2, (20, 6), dtype=FP32).check(packed, "xla")


@pytest.mark.compiled
def test_two_new_tokens_after_four_cached_ones_beside_an_empty_request(backend):
    case = Case.random((0, 2), (0, 6))
    assert case.keys[1].tolist() == [4, 5]
    case.check(packed, backend)


@pytest.mark.parametrize("rope_dim", [SLOW_TO_INTERPRET(64), FURTHER(128)])
def test_tensorrts_table_and_given_positions(backend, rope_dim):
    case, where = Case.random((3, 2), (9, 20), dims=(64, rope_dim)), [np.array([7, 0, 19]), np.array([1, 1])]
    table = tensorrt_table(*case.tables)
    case.check(padded, backend, where, cos=table, sin=None, positions=[[7, 0, 19], [1, 1, 99]])


@pytest.mark.parametrize(("dims", "heads"), [((64, 64), 2), FURTHER((512, 64), 20)])
def test_quantising_the_queries(backend, dims, heads):
    case, descales = (
        Case.random((3, 2), (9, 20), heads, dims),
        np.linspace(0.004, 0.1, 2 * heads, dtype=FP32).reshape(2, -1),
    )
    arguments, places = case.arguments(packed, (*NAMES, "q_latent"))
    *q, k, cache = jattn.mla_append(**arguments, q_descale=descales, backend=backend)
    assert [x.dtype for x in (*q, k)] == [FP8, FP8, BF16] and len(case.written(cache)) == 2
    for b, got in enumerate(zip(*(unpack(x, places, 0) for x in q), strict=True)):
        for stored, exact in zip(got, (oracle.wide(case.new["q_latent"][b]), case.rotated(b)[0]), strict=True):
            oracle.check_quantised(stored, exact / descales[b, :, None], "float8_e4m3fn", 1e-3)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("short", "fault"),
    [
        ("tables", r"position of token\[2\] is 16, but must be below the 16 rows of cos"),
        ("page_table", r"kv_lens\[0\] is 18.*capacity of 16"),
    ],
)
def test_a_position_past_the_tables_or_the_capacity_writes_nothing_and_is_named(backend, short, fault):
    case = Case.random((4, 1), (18, 5))
    arguments, _ = case.arguments(packed)
    want = case.written(jattn.mla_append(**arguments, backend=backend)[2])
    arguments |= (
        {"page_table": case.table[:, :1]} if short == "page_table" else {x: arguments[x][:16] for x in ("cos", "sin")}
    )
    with pytest.raises(ValueError, match=fault):
        jattn.mla_append(**arguments, backend=backend)
    arguments["kv_lens"] = on_device(arguments["kv_lens"])
    q, _, cache = jattn.mla_append(**arguments, backend=backend)
    want[0][2:] = np.nan
    assert_same_bits(np.concatenate(case.written(cache)), np.concatenate(want))
    assert np.isnan(oracle.wide(q[2:4])).all() == (short == "tables") and np.isfinite(oracle.wide(q[:2])).all()
    with pytest.raises(ValueError, match=fault), jattn.checking():
        jattn.mla_append(**arguments, backend=backend)


@pytest.mark.compiled
def test_negative_pages_and_positions_are_never_written(backend):
    case = Case.random((1, 1), (1, 1))
    arguments = case.arguments(padded)[0] | {"page_table": [[-1, -1], case.table[1]], "positions": [[0], [-1]]}
    q, _, cache = jattn.mla_append(**arguments, backend=backend)
    assert_same_bits(cache.kv, case.cache.kv)
    assert q[0].all() and not q[1].any()


@pytest.mark.parametrize(("pages", "count"), [(0, 2), (2, 0)])
def test_nowhere_or_nothing_to_append(pages, count):
    cache, x = jattn.LatentCache.empty(pages, 4, BF16, latent_dim=64), np.ones((count, 1, 64), BF16)
    places = np.full((count, 1), -1), [1] * count
    q, k, new = jattn.mla_append(cache, x[:, :, None], x, x, *jattn.rotary_tables(1, 64), *places)
    assert new.kv.shape == cache.kv.shape and (k == x).all() and q.shape == (count, 1, 1, 64)


@pytest.mark.parametrize(
    ("tensorrt", "dims", "heads"),
    [SLOW_TO_INTERPRET(False, (64, 64), 2), COMPILED(True, (64, 64), 2), FURTHER(False, (512, 128), 11)],
)
def test_the_gradients(backend, tensorrt, dims, heads):
    case, rng = Case.random((5, 0, 2), (5, 3, 4), heads, dims), np.random.default_rng(1)
    (arguments, places), wanted = case.arguments(packed), [*NAMES, "cache", "cos", *["sin"] * (not tensorrt)]
    arguments |= {"cos": tensorrt_table(*case.tables), "sin": None} if tensorrt else {}
    d_q, d_k = ([normal(rng, *x.shape) for x in case.new[name]] for name in ("q_rope", "k_rope"))
    d_pages = normal(rng, *case.cache.kv.shape)
    cotangents = packed(d_q)[0], packed(d_k)[0], jattn.LatentCache(d_pages, rope_dim=dims[1])
    got = pull_back(jattn.mla_append, arguments | {"backend": backend}, wanted, cotangents)[1]
    kept, d_tables = d_pages.copy(), np.zeros(case.tables[0].shape, complex)
    for b, own in enumerate(zip(*(unpack(got[name], places, 0) for name in NAMES), strict=True)):
        kept[case.rows[b]], (d_latent, cached) = 0, np.split(d_pages[case.rows[b]], [dims[0]], axis=-1)
        d_both = np.concatenate([oracle.wide(d_q[b]), (oracle.wide(d_k[b]) + oracle.wide(cached))[:, None]], axis=1)
        d_pairs = d_both[..., : dims[1] // 2] + 1j * d_both[..., dims[1] // 2 :]
        d_x = (d_pairs * (oracle.wide(case.tables[0]) - 1j * case.tables[1])[case.keys[b], None]).view(float)
        (
            assert_rounded_once(own[0], d_x[:, :-1]),
            assert_rounded_once(own[2], d_x[:, -1]),
            assert_same_bits(own[1], d_latent),
        )
        x = oracle.wide(np.concatenate([case.new["q_rope"][b], case.new["k_rope"][b][:, None]], axis=1)).view(complex)
        d_tables[case.keys[b]] += (d_pairs * x.conj()).sum(axis=1)
    assert_same_bits(got["cache"].kv, kept)
    tables = np.moveaxis(got["cos"][:, : dims[1] // 2], -1, 0) if tensorrt else (got["cos"], got["sin"])
    np.testing.assert_allclose(tables, (d_tables.real, d_tables.imag), atol=1e-4)
    assert not tensorrt or not got["cos"][:, dims[1] // 2 :].any()


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


def call(op, **changes):
    pages = {
        "cache": jattn.LatentCache(zeros(2, 4, 192)),
        "page_table": [[0]],
        "kv_lens": [1],
        "q_rope": zeros(1, 1, 2, 64),
    }
    if op is jattn.mla_attention:
        return op(**pages | {"q_latent": zeros(1, 1, 2, 128), "scale": 1} | changes)
    tables = dict.fromkeys(("cos", "sin"), zeros(4, 32))
    return op(**pages | tables | {"latent": zeros(1, 1, 128), "k_rope": zeros(1, 1, 64)} | changes)


attend, append = functools.partial(call, jattn.mla_attention), functools.partial(call, jattn.mla_append)
WIDE = {"q_latent": zeros(1, 1, 2, 576), "backend": "mosaic"}
YARN = {"factor": 2, "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("missing 1 required keyword-only argument: 'scale'", lambda: jattn.mla_attention(*[None] * 5)),
        ("scale must be the model's own", lambda: attend(scale=None)),
        (
            r"q_latent must have shape \[batch, length, heads, 128\], got \[1, 1, 2, 192\]",
            lambda: attend(q_latent=zeros(1, 1, 2, 192)),
        ),
        (r"q_rope must have shape \[1, 1, 2, 64\], got \[1, 1, 2, 32\]", lambda: attend(q_rope=zeros(1, 1, 2, 32))),
        ("q_latent must have the dtype of the cache", lambda: attend(q_latent=zeros(1, 1, 2, 128, dtype=FP16))),
        ("q_rope must have the dtype of q_latent", lambda: attend(q_rope=zeros(1, 1, 2, 64, dtype=FP8))),
        ("q_descale needs q_latent and q_rope in float8", lambda: attend(q_descale=1)),
        ("cache must be a LatentCache", lambda: attend(cache=jattn.PagedKVCache.empty(1, 1, 1, 8, BF16))),
        (
            "latent_dim is a multiple of 64 up to 512, got 576",
            lambda: attend(cache=jattn.LatentCache(zeros(1, 4, 640)), **WIDE),
        ),
        (r"latent must have shape \[1, 1, 128\], got \[1, 1, 64\]", lambda: append(latent=zeros(1, 1, 64))),
        (r"k_rope must have shape \[1, 1, 64\], got \[1, 1, 1, 64\]", lambda: append(k_rope=zeros(1, 1, 1, 64))),
        (r"q_rope must have shape \[batch, length, heads, 64\]", lambda: append(q_rope=zeros(1, 1, 2, 128))),
        (r"cos must have shape \[positions, 32\], got \[4, 64\]", lambda: append(cos=zeros(4, 64))),
        (r"cos must have shape \[positions, 64, 2\], got \[4, 32, 2\]", lambda: append(cos=zeros(4, 32, 2), sin=None)),
        ("sin must be None beside TensorRT", lambda: append(cos=zeros(4, 64, 2))),
        ("sin must be an array, unless", lambda: append(sin=None)),
        ("q_latent is only quantised here", lambda: append(q_latent=zeros(1, 1, 2, 128))),
        ("q_descale must be finite and positive", lambda: append(q_descale=0)),
        ("rope_dim must be even", lambda: jattn.LatentCache.empty(1, 1, BF16, rope_dim=3)),
        ("rows wider than rope_dim=64", lambda: jattn.LatentCache(zeros(1, 1, 64))),
        ("dtype must be bfloat16", lambda: jattn.LatentCache.empty(1, 1, "int8")),
        ("scale needs pages of float8_e4m3fn", lambda: jattn.LatentCache.empty(1, 1, BF16, scale=2)),
        ("scale must be finite and positive", lambda: jattn.LatentCache.empty(1, 1, FP8, scale=0)),
        (
            r"k_rope must have shape \[1, 2, 4\]",
            lambda: jattn.attention(zeros(1, 2, 1, 12), *zeros(2, 1, 2, 1, 8), k_rope=zeros(1, 2, 8)),
        ),
        (
            "k must have fewer than q's 8 channels",
            lambda: jattn.attention(*zeros(3, 1, 2, 1, 8), k_rope=zeros(1, 2, 4)),
        ),
        ("yarn must have 'original_max_position_embeddings'", lambda: jattn.rotary_tables(1, 2, yarn={"factor": 2})),
        ("yarn may have .* got 'beta'", lambda: jattn.rotary_tables(1, 2, yarn=YARN | {"beta": 2})),
        (r"yarn\['rope_type'\] must be 'yarn'", lambda: jattn.rotary_tables(1, 2, yarn=YARN | {"rope_type": "llama3"})),
        (r"yarn\['factor'\] must be finite and positive", lambda: jattn.rotary_tables(1, 2, yarn=YARN | {"factor": 0})),
        ("base must be yarn's rope_theta", lambda: jattn.rotary_tables(1, 2, base=9, yarn=YARN | {"rope_theta": 8})),
        ("pass yarn or frequencies", lambda: jattn.rotary_tables(1, 2, frequencies=[1], yarn=YARN)),
    ],
)
def test_bad_input_is_named(message, function):
    with pytest.raises((TypeError, ValueError), match=message):
        function()


@pytest.mark.parametrize("function", [attend, append])
def test_a_quantised_cache_has_no_gradient(function):
    def total(q_rope):
        return jax.tree.leaves(function(q_rope=q_rope, cache=jattn.LatentCache(zeros(2, 4, 192, dtype=FP8))))[0].sum()

    with pytest.raises(NotImplementedError, match="no gradient through a quantised cache"):
        jax.eval_shape(jax.grad(total), zeros(1, 1, 2, 64))


@pytest.mark.parametrize(
    ("dtype", "width", "scale"), [(BF16, 72, None), FURTHER(FP32, 576, None), FURTHER(BF16, 128, 0.02)]
)
def test_whole_rows_are_appended_as_they_are(backend, dtype, width, scale):
    rows = normal(np.random.default_rng(0), 3, 5, width, dtype=dtype)
    cache = jattn.LatentCache.empty(4, 4, FP8 if scale else dtype, latent_dim=width, rope_dim=0, scale=scale)
    places = [[2, 0], [1, -1], [3, -1]], on_device([7, 2, 1])  # the last request has more new tokens than keys

    def append(rows):
        return jattn.append_latents(cache, rows, *places, q_lens=[5, 2, 2], backend=backend).kv

    want = np.zeros((16, width))
    want[[10, 11, 0, 1, 2, 4, 5]] = np.concatenate([rows[0], rows[1, :2]])
    want[12] = np.nan
    want = oracle.quantise(want.astype(FP32) / np.float32(scale), "float8_e4m3fn") if scale else want
    np.testing.assert_array_equal(oracle.wide(append(rows)).reshape(16, width), want)
    if not scale:
        (d_rows,) = jax.vjp(append, rows)[1](np.nan_to_num(want).astype(dtype).reshape(cache.kv.shape))
        np.testing.assert_array_equal(d_rows, np.where(np.arange(5)[:, None] < [[[5]], [[2]], [[0]]], rows, 0))
