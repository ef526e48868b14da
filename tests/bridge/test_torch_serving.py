"""The ops and options of serving, on tensors."""

import inspect
import math

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jattn
import torch_bridge
from tests.support.batches import SLOW, random_trees
from tests.support.tensors import (
    BF16,
    FP32,
    Recorder,
    assert_close,
    assert_equal,
    clone,
    in_jax,
    ints,
    leaves,
    normal,
    numpy,
    on_tensors,
    with_gradients,
)
from torch_bridge import LatentCache, PagedKVCache, configure

FP8 = torch.float8_e4m3fn


def call_of(case, device):
    """An op's name and its keywords, for three requests of up to five tokens."""

    def floats(*shape, dtype=BF16):
        return normal(*shape, dtype=dtype, device=device)

    def scales(*shape):
        return torch.rand(shape, device=device) / 8 + 0.01

    whole, by_token = torch.randint(256, (9, 2, 64, 2, 16), dtype=torch.uint8, device=device), scales(9, 2, 64, 2)
    codings = {"k_scale": scales(2, 32), "k_zero": scales(3, 2)[1], "v_scale": by_token[:, 0], "v_zero": by_token[:, 1]}
    cache = PagedKVCache(whole[:, 0], whole[:, 1], **codings)
    pages = {
        "cache": cache,
        "page_table": ints([[4, 0, 2], [4, 0, 7], [4, 0, 1]], device),
        "kv_lens": ints([133, 140, 190], device),
    }
    q, k, v = floats(3, 5, 4, 32), floats(3, 5, 2, 32), floats(3, 5, 2, 32)
    cos, sin = torch.cat(torch_bridge.rotary_tables(200, 16, device=device), dim=1).chunk(2, dim=1)
    trees, path = (
        torch.tensor(random_trees([5]), device=device).expand(3, 5, 5),
        ints([[0, 2, 4], [1, -1, 0], [3, 4, -1]], device),
    )
    pool = {"pool": floats(5, 2, 32, 32, dtype=FP32), "slots": ints([4, -1, 1], device)}
    linear, snapshots = {"k": k, "v": v, "decay": scales(2)} | pool, floats(3, 5, 2, 32, 32, dtype=FP32)
    fp8 = {"q": q, "k": k, "v": v, "q_descale": scales(3, 4), "v_descale": scales(2), "causal": True}
    fused, row, stack = floats(3, 5, 4, 192), floats(3, 5, 128), floats(2, 9, 64, 128)
    latents = {**pages, "cache": LatentCache(stack[1]), "q_rope": fused[..., 128:], "q_lens": ints([5, 2, 4], device)}
    new = {"latent": row[..., :64], "k_rope": row[..., 64:]}
    new |= dict(zip(("cos", "sin"), torch_bridge.rotary_tables(200, 64, device=device), strict=True))
    narrow = {"cache": LatentCache(stack[1].to(FP8), scale=0.5), "q_descale": scales(3, 4), "q_latent": fused[..., :64]}
    return {
        "mla_append": ("mla_append", latents | new),
        "mla_append/fp8": ("mla_append", latents | new | narrow | {"cos": floats(200, 64, 2, dtype=FP32), "sin": None}),
        "mla": ("mla_attention", latents | {"q_latent": floats(4, 3, 5, 64).permute(1, 2, 0, 3), "scale": 0.1}),
        "mla/fp8": (
            "mla_attention",
            latents
            | narrow
            | dict(zip(("q_latent", "q_rope"), fused.to(FP8).split(64, -1), strict=False))
            | {"scale": scales(), "return_lse": True},
        ),
        "k_rope": (
            "attention",
            {"q": fused[..., :128].contiguous(), "k": fused[:, :, :2, 128:], "v": v, "k_rope": row[..., 64:]},
        ),
        "tree": ("paged_attention", {"q": q, **pages, "tree_mask": trees, "shared_prefix_len": ints(128, device)}),
        "output": (
            "paged_attention",
            {
                "q": q,
                **pages,
                "split_size": 128,
                "out_dtype": torch.int8,
                "out_scale": 0.01,
                "out_smooth": scales(4, 32) + 1,
            },
        ),
        "merge": (
            "merge_states",
            {"outs": q, "lses": floats(3, 5, 4, dtype=FP32), "out_dtype": FP8, "out_shift": scales(4, 32)},
        ),
        "fp8": ("attention", fp8 | {name: fp8[name].to(FP8) for name in "qkv"}),
        "round": ("attention", fp8 | {"round_to_fp8": True}),
        "append": (
            "append_kv",
            {"k": k, "v": v, **pages, "cache": PagedKVCache(*floats(2, 9, 64, 2, 32).to(FP8), k_scale=0.5)},
        ),
        "slots": (
            "append_kv",
            {"k": k, "v": v, "cache": cache, "page_table": None, "kv_lens": None}
            | {"slot_mapping": (torch.arange(15, device=device) * 37 - 1).view(3, 5)},
        ),
        "fp8 queries": ("paged_attention", {"q": q.to(FP8), **pages, "q_descale": scales(3, 2)}),
        "fused": ("rotary_append_kv", {"q": q, "k": k, "v": v, "cos": cos, "sin": sin, **pages, "tree_mask": trees}),
        "step": (
            "append_attention",
            {"qkv": torch.cat([q, k, v], 2).flatten(2), **pages, "cos": cos, "sin": sin, "window": (150, None)}
            | {"q_lens": ints([5, 1, 0], device), "return_lse": True},
        ),
        "rotary": (
            "apply_rotary",
            {"x": q, "cos": cos, "sin": sin, "positions": ints([3, 9, 0, 1, 1], device).expand(3, 5)},
        ),
        "commit": ("commit_kv", {**pages, "tree_sizes": ints(5, device), "accepted": path}),
        "verify": ("verify_linear_attention", {"q": q, **linear, "tree_mask": trees}),
        "snapshots": ("verify_linear_attention", {"q": q, **linear, "snapshots": snapshots}),
        "replay": ("commit_linear_attention", {**linear, "accepted": path}),
        "restore": ("commit_snapshots", {"snapshots": snapshots, **pool, "accepted": ints([2, 1, 5], device)}),
    }[case]


CASES = [
    "tree",
    "output",
    "merge",
    "fp8",
    "round",
    "append",
    "slots",
    "fp8 queries",
    "fused",
    "step",
    "rotary",
    "commit",
    "verify",
    "snapshots",
    "replay",
    "restore",
    "mla_append",
    "mla_append/fp8",
    "mla",
    "mla/fp8",
    "k_rope",
]


def on_a_gpu_but(*cases):
    return [case if case in cases else pytest.param(case, marks=pytest.mark.slow) for case in CASES]


def assert_alike(got, want):
    """Integers may differ by a step, where they round a sum."""
    for a, b in zip(leaves(got), jax.tree.leaves(want), strict=True):
        a, b = numpy(a), numpy(b) if isinstance(b, torch.Tensor) else np.asarray(b)
        if a.dtype == np.int8:
            assert b.dtype == np.int8 and abs(a.astype(int) - b).max() <= 1
        else:
            assert_close(a, b)


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_those_of_jax_and_updates_are_in_place(place, case):
    name, arguments = call_of(case, place.device)
    given = jax.tree.map(
        lambda x: str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x, on_tensors(numpy, arguments)
    )
    with jax.default_device(jax.devices(place.device)[0]):
        want = jax.block_until_ready(getattr(jattn, name)(**given))
    for _ in range(2):  # the second call takes the shortcut
        torch.manual_seed(0)
        arguments = call_of(case, place.device)[1]
        first = [
            arguments.pop(x.name)
            for x in inspect.signature(getattr(jattn, name)).parameters.values()
            if x.kind is not x.KEYWORD_ONLY
        ]
        got = getattr(torch_bridge, name)(*first, **arguments)
        assert_alike(got, want)
    if "commit" in name or "append" in name or case == "snapshots":
        assert any(x is (got[-1] if isinstance(got, tuple) else got) for x in (*first, *arguments.values()))


@pytest.mark.parametrize("case", on_a_gpu_but("fused", "step", "snapshots", "restore", "mla_append/fp8"))
def test_compiling_and_padding_change_nothing(place, deterministic_algorithms, case):
    name, arguments = call_of(case, place.device)
    function, arguments = getattr(torch_bridge, name), clone(arguments)
    with Recorder() as recorder:
        want = function(**clone(arguments))
    torch.library.opcheck(*recorder.calls[0], test_utils=["test_faketensor"])
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager" if place.device == "cpu" else "inductor")
    assert_equal(compiled(**clone(arguments)), want)
    deterministic_algorithms(True)
    with configure(bucketing=True):
        assert_alike(function(**clone(arguments)), want)


@pytest.mark.parametrize(
    "case",
    [
        "rotary",
        "fused",
        "step",
        "mla_append",
        "mla",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("round", "k_rope")),
    ],
)
def test_the_gradients_are_those_of_jax(place, case):
    name, arguments = call_of(case, place.device)
    arguments |= (
        {"cache": PagedKVCache(*normal(2, 9, 64, 2, 32, device=place.device))} if case in ("fused", "step") else {}
    )
    with place.allowing_dlpack(case != "round"):  # for the gradients that XLA computes
        results, gradients, cotangents = with_gradients(getattr(torch_bridge, name), arguments)
    assert_close((results, gradients), in_jax(name, arguments, cotangents))


def test_inputs_in_fp8_refuse_their_gradients_and_the_descales_have_those_of_jax(place):
    _, arguments = call_of("fp8", place.device)
    descale = arguments["v_descale"].requires_grad_()
    with place.allowing_dlpack():
        out = torch_bridge.attention(**arguments)
        (gradient,) = torch.autograd.grad(out, descale, torch.ones_like(out))
        with pytest.raises(NotImplementedError, match="round_to_fp8"):
            with_gradients(torch_bridge.attention, arguments)
    given = on_tensors(numpy, arguments)
    want = jax.grad(lambda x: jattn.attention(**given | {"v_descale": x}).astype("float32").sum())(given["v_descale"])
    assert_close((out, gradient), (out, want))


@pytest.mark.parametrize(("case", "what"), [("tree", "a quantised cache"), ("verify", "verify_linear_attention")])
def test_serving_runs_with_grad_enabled_and_refuses_the_backward_pass(place, case, what):
    name, arguments = call_of(case, place.device)
    want = getattr(torch_bridge, name)(**arguments)
    out = getattr(torch_bridge, name)(**arguments | {"q": arguments["q"].requires_grad_()})
    assert_equal(out, want)
    with pytest.raises(NotImplementedError, match=f"no gradient through {what}"):
        out.sum().backward()


def test_a_calibrated_cache(place):
    k, v = normal(2, 1, 9, 2, 32, device=place.device)
    with place.allowing_dlpack():
        found = torch_bridge.calibrate_kv(k.requires_grad_(), v, torch.int4, per="channel", zero_points=True)
    assert_close(found, jattn.calibrate_kv(numpy(k), numpy(v), "int4", per="channel", zero_points=True))
    cache = PagedKVCache.empty(
        1, 16, 2, 32, torch.int4, **found | {"v_scale": "per_token", "v_zero": None}, device=place.device
    )
    assert (cache.k.shape, cache.k.dtype, cache.v_scale.shape) == ((1, 16, 2, 16), torch.uint8, (1, 16, 2))
    torch_bridge.append_kv(cache, k, v, [[0]], [9])
    torch.testing.assert_close(cache.v_scale[0, :9], v[0].float().abs().amax(-1) / 7)
    with pytest.raises(ValueError, match=r"k_scale must have shape .*\[2, 32\].*got \[3\]"):
        PagedKVCache(cache.k, cache.v, k_scale=torch.ones(3))


def test_a_latent_cache_and_the_scale_are_checked():
    cache, q = LatentCache.empty(2, 16, FP8, latent_dim=128, scale=0.5), normal(1, 1, 2, 192)
    assert (cache.kv.shape, cache.kv.dtype, cache.latent_dim, cache.scale.item()) == ((2, 16, 192), FP8, 128, 0.5)
    arguments = q[..., :128], q[..., 128:], cache, [[0]], [1]
    for message, function in {
        "missing the argument 'scale'": lambda: torch_bridge.mla_attention(*arguments),
        "scale must": lambda: torch_bridge.mla_attention(*arguments, scale=None),
        "takes 5 positional arguments": lambda: torch_bridge.mla_attention(*arguments, 0.1),
        r"q_latent must have shape .*128\], got": lambda: torch_bridge.mla_attention(q, *arguments[1:], scale=1),
        "cache must be a PagedKVCache": lambda: torch_bridge.paged_attention(q, *arguments[2:]),
        "scale needs pages of float8": lambda: LatentCache(q[0], scale=torch.ones(())),
        "scale must be finite and positive": lambda: LatentCache(cache.kv, scale=-1.0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            function()


def test_an_indexer_chooses_the_keys_of_latent_attention(place):
    """It equals torch's own ops, in values and gradients, whether called as it is or compiled."""
    device = place.device
    index_q, index_k, weights = (normal(*shape, device=device) for shape in ((2, 9, 16, 64), (2, 48, 64), (2, 9, 16)))
    q, rows = (normal(*shape, device=device).requires_grad_() for shape in ((2, 9, 4, 64), (2, 48, 64)))
    ends = torch.arange(40, 49, device=device)[None]
    places = ints([[2, 0, 4], [1, 3, 5]], device), ints([48, 48], device)

    def attend(q, rows, index_q):
        cache = torch_bridge.LatentCache(rows.new_zeros(6, 16, 64), rope_dim=0)
        torch_bridge.append_latents(cache, rows, *places)
        indices = torch_bridge.select_keys(index_q, index_k, weights, 12, ends=ends)
        return torch_bridge.mla_attention(q, None, cache, *places, scale=0.1, indices=indices), indices

    scores = (torch.einsum("bthd,bsd->bths", index_q.float(), index_k.float()).relu() * weights[..., None]).sum(2)
    scores = scores.masked_fill(torch.arange(48, device=device) >= ends[..., None], -torch.inf)
    best = scores.topk(12).indices.sort().values
    keys = rows.float()[torch.arange(2, device=device)[:, None, None], best]
    want = (0.1 * q.float() @ keys.mT).softmax(-1) @ keys
    wanted = torch.autograd.grad(want, (q, rows), want.detach())
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
        out, indices = function(q, rows, index_q.requires_grad_())
        assert indices.dtype == torch.int32 and torch.equal(indices.long(), best)
        got = torch.autograd.grad(out, (q, rows), want.detach().to(out.dtype))
        for own, exact in zip((out, *got), (want, *wanted), strict=True):
            assert (own.float() - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.parametrize(
    ("rows", "shape"), [((5,), (5,)), ((5,), ()), ((3, 5), ()), SLOW((3, 5), (3, 1)), SLOW((3, 5), (3, 5))]
)
def test_an_indexer_takes_each_form_of_ends(place, rows, shape):
    """Three requests, five tokens and 40 keys all lie within their buckets. The second call is a repeated one."""
    device = place.device
    q, weights = normal(*rows, 16, 64, device=device), normal(*rows, 16, device=device)
    k = normal(*rows[:-1], 40, 64, device=device)
    scores = (torch.einsum("...thd,...sd->...ths", q.float(), k.float()).relu() * weights[..., None]).sum(-2)
    for least in (20, 24):
        ends = torch.arange(least, least + math.prod(shape), device=device).view(shape)
        best = scores.masked_fill(torch.arange(40, device=device) >= ends[..., None], -torch.inf).topk(6).indices
        got = torch_bridge.select_keys(q, k, weights, 6, ends=ends.int() if shape else least)
        assert torch.equal(got.long(), best.sort().values)
