"""The ops on tensors: values, gradients, views, updates in place and bad input."""

import functools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jattn
import torch_bridge
from tests.support import oracle
from tests.support.batches import SLOW
from tests.support.tensors import (
    BF16,
    FP32,
    OPS,
    arguments_of,
    assert_close,
    assert_equal,
    clone,
    in_jax,
    ints,
    leaves,
    normal,
    numpy,
    with_gradients,
)
from torch_bridge import PagedKVCache, configure


@pytest.mark.parametrize("name", OPS)
def test_values_and_gradients_are_those_of_jax(place, name):
    arguments = arguments_of(name, place.device)
    results, gradients, cotangents = with_gradients(getattr(torch_bridge, name), arguments)
    assert_close((results, gradients), in_jax(name, arguments, cotangents))
    assert all(x.is_contiguous() for x in results)


def fused(device, *rows, heads=(32, 4, 4), dim=16):
    return [
        x.unflatten(-1, (-1, dim))
        for x in normal(*rows, sum(heads) * dim, device=device).split([n * dim for n in heads], -1)
    ]


def grouped(device, *rows):
    """Each head has its q, k and v side by side."""
    return normal(*rows, 2, 3, 72, device=device).unbind(-2)


def heads_first(device, batch, length):
    return [normal(batch, heads, length, 64, device=device).transpose(1, 2) for heads in (4, 2, 2)]


def cut_from_nan(device, batch, length):
    """As from a static cache, and with the sequence outermost."""
    q, kv = normal(length, batch, 4, 64, device=device), torch.full((2, batch + 1, 2, length + 30, 64), torch.nan)
    kv = kv.to(q)[:, 1:, :, 7 : 7 + length].transpose(2, 3)
    return q.transpose(0, 1), *kv.copy_(normal(*kv.shape))


@pytest.mark.parametrize(
    ("make", "batch", "length"),
    [(fused, 2, 70), SLOW(cut_from_nan, 2, 70)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in ((heads_first, 3, 300), (grouped, 2, 131), (fused, 5, 1), (grouped, 1, 1), (cut_from_nan, 1, 200))
    ],
)
@pytest.mark.parametrize("name", ["attention", pytest.param("linear_attention", marks=pytest.mark.slow)])
def test_views_are_not_copied_and_give_the_bits_of_packed_copies(place, name, make, batch, length):
    arguments = dict(zip("qkv", make(place.device, batch, length), strict=True))
    arguments |= {"causal": True, "deterministic": True} if name == "attention" else {"decay": 0.1}
    with configure(strict=True):
        viewed = with_gradients(getattr(torch_bridge, name), arguments)
        assert_equal(viewed, with_gradients(getattr(torch_bridge, name), clone(arguments), viewed[2]))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [64, 128])
def test_the_fast_backward_pass_takes_views_of_packed_input_and_of_the_cotangent(place, dim):
    offsets = ints([0, 150, 151, 400], place.device)
    arguments = dict(zip("qkv", fused(place.device, 400, dim=dim), strict=True))
    arguments |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
    cotangent = normal(32, 400, dim, device=place.device).transpose(0, 1)
    with configure(strict=True):
        viewed = with_gradients(torch_bridge.varlen_attention, arguments, [cotangent])
    assert_close(viewed, with_gradients(torch_bridge.varlen_attention, clone(arguments), [clone(cotangent)]))


@pytest.mark.slow
def test_views_of_masks_biases_parts_and_states_are_not_copied(place):
    q, k, v = heads_first(place.device, 2, 70)
    options = {"bias": normal(90, 4, 71, device=q.device)[4:74, :, 1:].permute(1, 2, 0)}
    options["mask"] = (normal(2, 1, 1, 140, device=q.device) > -1)[..., ::2].expand(2, 4, 70, 70)
    outs, lses = normal(70, 3, 4, 64, device=q.device).transpose(0, 1), normal(3, 70, 4, dtype=FP32, device=q.device)
    states = normal(2, 2, 2, 64, 64, dtype=FP32, device=q.device)[:, 1]
    for function, arguments in (
        (torch_bridge.attention, {"q": q, "k": k, "v": v, "deterministic": True} | options),
        (torch_bridge.merge_states, {"outs": outs, "lses": lses}),
        (torch_bridge.linear_attention, {"q": q, "k": k, "v": v, "decay": 0.1, "initial_state": states}),
    ):
        with configure(strict=True):
            viewed = with_gradients(function, arguments)
        assert_equal(viewed, with_gradients(function, clone(arguments), viewed[2]))


CACHES = {
    "halves of each page": lambda x: (x.view(9, 2, 16, 2, 64).unbind(1), "NHD"),
    "halves": lambda x: (x.view(2, 9, 2, 16, 64).unbind(), "HND"),
    "halves of each head": lambda x: (x.view(9, 2, 16, 128).chunk(2, -1), "HND"),
    "heads outermost": lambda x: (x.view(2, 2, 9, 16, 64).permute(1, 2, 3, 0, 4).unbind(), "NHD"),
}


@pytest.mark.parametrize("form", [pytest.param(x, marks=[pytest.mark.slow] * (i > 0)) for i, x in enumerate(CACHES)])
def test_a_cache_that_is_part_of_a_tensor_is_updated_in_place(place, form):
    whole = normal(9 * 2 * 16 * 2 * 64, device=place.device)
    halves, layout = CACHES[form](whole)
    cache, (q, k, v) = PagedKVCache(*halves, layout=layout), fused(place.device, 24, heads=(4, 2, 2), dim=64)
    apart = PagedKVCache(*clone(halves), layout=layout)
    table = ints([[8, 2, 0, 0, 0], [5, 99, 0, 0, 0], [-1, 3, 0, 0, 0]], place.device)[:, :2]  # two bad pages
    lengths, offsets = ints([30, 18, 17], place.device), ints([0, 20, 23, 24], place.device)
    table = table if table.is_cuda else table.copy_(ints([[8, 2], [5, 1], [4, 3]]))  # on the host they would raise

    def serve(cache, q, k, v, table):
        assert torch_bridge.append_kv(cache, k, v, table, lengths, cu_seqlens=offsets) is cache
        return torch_bridge.paged_attention(q, cache, table, lengths, cu_seqlens_q=offsets), cache

    version = whole._version
    with configure(strict=True), place.moving_nothing():
        assert_equal(serve(cache, q, k, v, table), serve(apart, *clone((q, k, v, table))))
    assert whole._version > version
    assert_equal((cache.v[2, 13] if layout == "NHD" else cache.v[2, :, 13]), v[19])


def test_a_pool_that_is_a_layer_of_a_tensor_is_updated_in_place(place):
    arguments = arguments_of("segmented_linear_attention", place.device)
    layers = normal(5, 3, 2, 16, 16, dtype=FP32, device=place.device)
    earlier, pool = layers.clone(), layers[:, 1]
    expected = torch_bridge.segmented_linear_attention(**arguments | {"pool": clone(pool)})
    with configure(strict=True), place.moving_nothing():
        results = torch_bridge.segmented_linear_attention(**arguments | {"pool": pool})
    assert results[1] is pool and layers._version > 0
    assert_equal((results, layers[:, ::2]), (expected, earlier[:, ::2]))
    assert not torch.equal(pool, earlier[:, 1])


def test_gradients_flow_through_the_halves_of_a_cache(place):
    arguments = arguments_of("append_kv", place.device)
    whole, k, v = (
        x.requires_grad_() for x in (torch.stack(leaves(arguments["cache"]), 1), arguments["k"], arguments["v"])
    )
    updated, cotangent = whole.clone(), torch.randn_like(whole)
    torch_bridge.append_kv(**arguments | {"cache": PagedKVCache(updated[:, 0], updated[:, 1])})
    d_whole, d_k, d_v = torch.autograd.grad(updated, (whole, k, v), cotangent)
    _, (d_pages, *d_rest), _ = with_gradients(torch_bridge.append_kv, arguments, clone(list(cotangent.unbind(1))))
    assert_equal((d_whole.unbind(1), d_k, d_v), (d_pages, d_rest))


def test_an_update_that_autograd_cannot_record_leaves_the_cache_alone(place):
    arguments = arguments_of("append_kv", place.device)
    whole = torch.stack(leaves(arguments["cache"]))
    earlier, arguments["k"] = whole.clone(), arguments["k"].requires_grad_()
    for halves in (whole.unbind(), [x.requires_grad_() for x in whole.detach().unbind()]):
        with pytest.raises(RuntimeError, match="cannot record an update of cache_k"):
            torch_bridge.append_kv(**arguments | {"cache": PagedKVCache(*halves)})
    assert_equal(whole, earlier)


def test_a_backward_pass_notices_that_its_cache_has_changed(place):
    attend, append = (arguments_of(name, place.device) for name in ("paged_attention", "append_kv"))
    out = torch_bridge.paged_attention(**attend | {"q": attend["q"].requires_grad_()})
    torch_bridge.append_kv(**append | {"cache": attend["cache"]})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


COPIED = {
    "misaligned": ("k", misaligned),
    "last axis not innermost": ("k", lambda x: x.mT.contiguous().mT),
    "expanded": ("v", lambda x: x[:1].expand(x.shape)),
    "overlapping": ("v", lambda x: x.as_strided(x.shape, (24, 16, 1))),
    "int64": ("cu_seqlens_q", lambda x: x.long()),
    "int64 that would wrap": ("kv_starts", lambda x: x.long() + 2**33),
    "strided indices": ("cu_seqlens_k", lambda x: x.repeat_interleave(2)[::2]),
    "misaligned indices": ("cu_seqlens_k", misaligned),
}


@pytest.mark.parametrize("case", COPIED)
def test_what_costs_a_copy_is_right_and_strict_mode_refuses_it(place, case):
    arguments = arguments_of("varlen_attention", place.device) | {"kv_starts": ints([1, 1, 1], place.device)}
    name, change = COPIED[case]
    changed = change(arguments[name])
    plain = clone(changed if changed.is_floating_point() else changed.clamp(max=99).int())
    assert_equal(*(torch_bridge.varlen_attention(**arguments | {name: x}) for x in (changed, plain)))
    with configure(strict=True), pytest.raises(ValueError, match=f"{name} would be copied, which strict mode refuses"):
        torch_bridge.varlen_attention(**arguments | {name: changed})


def test_a_repeated_call_notices_what_has_changed(place):
    q, k, v, offsets, _, *_ = arguments_of("varlen_attention", place.device).values()
    attend = functools.partial(torch_bridge.varlen_attention, window=None)
    first = attend(q, k, k, offsets, offsets)
    assert_equal(attend(q, k, v, offsets, offsets), attend(q, v=v, k=k, cu_seqlens_k=offsets, cu_seqlens_q=offsets))
    assert_equal(attend(q, k, misaligned(k), offsets, offsets), first)
    assert attend(q.requires_grad_(), k, k, offsets, offsets).requires_grad
    with configure(strict=True), pytest.raises(ValueError, match="would be copied"):
        attend(q.detach(), k, misaligned(k), offsets, offsets)


def test_a_cache_that_starts_between_aligned_addresses_is_not_copied(place):
    whole, new = torch.zeros(3, 3, 1, 1, 8, dtype=BF16, device=place.device), normal(1, 1, 1, 8, device=place.device)
    with configure(strict=True), place.moving_nothing():
        torch_bridge.append_kv(
            PagedKVCache(whole[1], whole[2]), new, -new, ints([[2]], place.device), ints([1], place.device)
        )
    assert_equal(whole[1:, 2], torch.cat([new[0], -new[0]])[:, None])
    assert whole.count_nonzero() == 16


def test_lengths_may_be_lists_arrays_or_on_the_host(place):
    arguments = arguments_of("varlen_attention", place.device) | {"kv_lens": ints([1, 0, 9], place.device)}
    expected = torch_bridge.varlen_attention(**arguments)
    for lengths in ([1, 0, 9], np.array([1, 0, 9], np.uint8), torch.tensor([1, 0, 9])):
        assert_equal(torch_bridge.varlen_attention(**arguments | {"kv_lens": lengths}), expected)


def test_a_misaligned_pool_is_copied_back_on_a_cpu_and_refused_on_a_gpu(place):
    arguments = arguments_of("segmented_linear_attention", place.device)
    pool = misaligned(arguments["pool"])
    if pool.is_cuda:
        with pytest.raises(ValueError, match="pool would be copied, which a cache or pool on a GPU never is"):
            torch_bridge.segmented_linear_attention(**arguments | {"pool": pool})
    else:
        torch_bridge.segmented_linear_attention(**arguments | {"pool": pool})
        torch_bridge.segmented_linear_attention(**arguments)
    assert_equal(pool, arguments["pool"])


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_tensors(place, shape):
    q, k = (normal(shape[0], n, 2, 16, device=place.device).requires_grad_() for n in (3, shape[1]))
    with place.allowing_dlpack():
        out, lse = torch_bridge.attention(q, k, k, return_lse=True)
        out.sum().backward()
    assert out.shape == q.shape and not out.any() and (lse == -torch.inf).all()
    assert not q.grad.any() and k.grad.shape == k.shape


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "dtype"), [(59, torch.float16), (64, torch.bfloat16)])
def test_against_the_oracle(place, dim, dtype):
    q, k, v = (normal(1, heads, 150, dim, dtype=dtype, device=place.device).transpose(1, 2) for heads in (6, 2, 2))
    scale = torch.tensor(0.2, device=place.device)
    arguments = {"q": q, "k": k, "v": v, "scale": scale, "causal": True, "backend": "mosaic"}
    (out,), (d_k, d_q, _, d_v), (d_out,) = with_gradients(torch_bridge.attention, arguments)
    inputs, options = [numpy(x[0]) for x in (q, k, v, d_out)], {"causal": True, "scale": 0.2}
    types = None, inputs[0].dtype
    oracle.check(numpy(out[0]), *(oracle.attention(*inputs[:3], dtype=x, **options)[0] for x in types))
    exact, naive = (oracle.attention_gradients(*inputs, np.zeros((1, 1)), dtype=x, **options) for x in types)
    for name, gradient in zip("qkv", (d_q, d_k, d_v), strict=True):
        oracle.check_gradient(numpy(gradient[0]), exact[name], naive[name])


@pytest.mark.slow
def test_an_odd_head_dim_is_padded_on_either_route(place):
    arguments = arguments_of("varlen_attention", place.device, dim=59)
    results, gradients, cotangents = with_gradients(torch_bridge.varlen_attention, arguments)
    assert_close((results, gradients), in_jax("varlen_attention", arguments, cotangents))


def test_checking_mode_names_bad_values(place):
    arguments = arguments_of("append_kv", place.device) | {"kv_lens": [7, 2, 999]}
    with place.allowing_dlpack(), pytest.raises(ValueError, match=r"kv_lens\[2\] is 999"), jattn.checking():
        torch_bridge.append_kv(**arguments)


X = normal(1, 4, 2, 16)
BAD_CALLS = [
    (TypeError, "q must be a torch.Tensor", {"q": np.zeros((1, 4, 2, 16))}),
    (TypeError, "q must be bfloat16, float16, float32 or float8_e4m3fn, got torch.float64", {"q": X.double()}),
    (TypeError, "k must have the dtype of q", {"k": X.float()}),
    (ValueError, r"q must have shape \[batch, length, heads, dim\]", {"q": X[0]}),
    (ValueError, r"v must have shape \[1, 4, 2, dim\]", {"v": X[:, :3]}),
    (ValueError, "kv_lens needs q_lens", {"kv_lens": [2], "causal": True}),
    (TypeError, "kv_lens must hold integers", {"kv_lens": [2.5]}),
    (TypeError, "q_lens must be a tensor or a list of equally long lists", {"q_lens": [[1], [1, 2]]}),
    (ValueError, r"window\[0\] must be >= 0", {"window": (-2, 0)}),
    (ValueError, r"window\[1\].*must be >= 0", {"window": torch.tensor([3, -2])}),
    (ValueError, "window must be a pair", {"window": 3}),
    (TypeError, "pass an additive mask as bias", {"mask": torch.tensor([0, -torch.inf, 0, 0])}),
    (TypeError, "causal must be True or False", {"causal": None}),
    (TypeError, "out_dtype must be torch.bfloat16", {"out_dtype": "float32"}),
    (ValueError, "dropout_rate must be at least 0 and below 1", {"dropout_rate": 1.0}),
    (ValueError, "backend='mosaic' needs a GPU of compute capability", {"backend": "mosaic"}),
    (TypeError, "unexpected argument 'is_causal'", {"is_causal": True}),
]


@pytest.mark.parametrize(("error", "message", "changes"), BAD_CALLS, ids=[case[1] for case in BAD_CALLS])
@pytest.mark.parametrize("always_pad", [False, True])
def test_bad_input_is_named(error, message, changes, always_pad, deterministic_algorithms):
    deterministic_algorithms(always_pad)
    with pytest.raises(error, match=message):
        torch_bridge.attention(**{"q": X, "k": X, "v": X} | changes)


def test_bad_caches_and_decays_are_named():
    pages = normal(2, 4, 2, 16)
    for decay in (-1, torch.tensor([0.1, -0.1])):
        with pytest.raises(ValueError, match="decay must be >= 0"):
            torch_bridge.linear_attention(X, X, X, decay)
    with pytest.raises(ValueError, match="the cache's v must have shape"):
        PagedKVCache(pages, pages[:1])
    with pytest.raises(ValueError, match="page_size must be an integer >= 1"):
        PagedKVCache.empty(2, 0, 2, 16, torch.bfloat16)
    for cache, message in (
        (PagedKVCache(pages, pages), "same memory"),
        (PagedKVCache(pages, X.expand(2, 4, 2, 16)), "share memory"),
    ):
        with pytest.raises(ValueError, match=message):
            torch_bridge.append_kv(cache, X, X, [[0]], [4])


def test_an_empty_cache():
    cache = PagedKVCache.empty(3, 4, 2, 16, torch.float16, v_head_dim=8, layout="HND")
    assert (cache.num_pages, cache.page_size, cache.num_kv_heads) == (3, 4, 2)
    assert_equal(cache, [torch.zeros(3, 2, 4, dim, dtype=torch.float16) for dim in (16, 8)])
