"""Tensors for the tests of the bridge, and one call of each op. Conversions go through NumPy, not the bridge."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import jattn
import torch_bridge
from tests.support import oracle

BF16, FP32 = torch.bfloat16, torch.float32


def normal(*shape, dtype=BF16, device="cpu"):
    return torch.randn(shape).to(device, dtype)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def numpy(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return (
        (tensor.float() if tensor.dtype in (BF16, torch.float8_e4m3fn) else tensor)
        .numpy(force=True)
        .astype(jnp.dtype(dtype))
    )


def leaves(tree):
    return [x for x in jax.tree.leaves(tree) if isinstance(x, torch.Tensor)]


def on_tensors(function, tree):
    return jax.tree.map(lambda x: function(x) if isinstance(x, torch.Tensor) else x, tree)


def clone(tree):
    return on_tensors(lambda x: x.detach().clone(memory_format=torch.contiguous_format), tree)


def assert_equal(got, want):
    torch.testing.assert_close(leaves(got), leaves(want), rtol=0, atol=0, equal_nan=True)


def assert_close(got, want):
    """For two results of the library that may sum in different orders: two rounding steps at the largest element."""
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want)
    coarsest = max(2.0**-7 if "16" in str(x.dtype) else 2.0**-19 for x in want)
    for a, b in zip(got, want, strict=True):
        a, b = (numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in (a, b))
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = oracle.wide(a), oracle.wide(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=2 * coarsest * np.abs(b[np.isfinite(b)]).max(initial=0))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "jattn":
            self.calls.append((op, arguments))
        return op(*arguments, **keywords or {})


def arguments_of(name, device, tokens=20, dim=16):
    """Keyword arguments. The packed ops have three requests, one of them empty, and two rows that none owns."""

    def floats(*shape, dtype=BF16):
        return normal(*shape, dtype=dtype, device=device)

    def qkv(*rows):
        return {"q": floats(*rows, 4, dim), "k": floats(*rows, 2, dim), "v": floats(*rows, 2, dim)}

    offsets, width = ints([0, 3, 3, tokens - 2], device), tokens // 8 + 2
    pages = {
        "cache": torch_bridge.PagedKVCache(floats(32, 8, 2, dim), floats(32, 8, 2, dim)),
        "page_table": torch.randperm(32)[: 3 * width].view(3, width).to(device, torch.int32),
        "kv_lens": ints([7, 2, tokens], device),
    }
    decay = torch.tensor([0.1, 0.5], device=device)
    return {
        "attention": qkv(3, tokens) | {"causal": True, "bias": floats(4, 1, tokens), "sinks": floats(4)},
        "varlen_attention": qkv(tokens)
        | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "window": (5, 2), "softcap": 2.0, "return_lse": True},
        "paged_attention": {"q": floats(tokens, 4, dim), "cu_seqlens_q": offsets} | pages,
        "append_kv": pages | {"k": floats(tokens, 2, dim), "v": floats(tokens, 2, dim), "cu_seqlens": offsets},
        "merge_states": {
            "outs": [floats(tokens, 4, dim) for _ in "ab"],
            "lses": floats(2, tokens, 4, dtype=FP32).unbind(),
        },
        "linear_attention": qkv(tokens)
        | {"decay": decay, "cu_seqlens": offsets, "initial_state": floats(3, 2, dim, dim, dtype=FP32)},
        "segmented_linear_attention": qkv(3, tokens)
        | {"decay": decay, "pool": floats(5, 2, dim, dim, dtype=FP32), "slots": ints([4, -1, 1], device)}
        | {"has_state": torch.tensor([True, True, False], device=device), "q_lens": ints([tokens, 2, 1], device)},
    }[name]


OPS = [
    "append_kv",
    "attention",
    "linear_attention",
    "merge_states",
    "paged_attention",
    "segmented_linear_attention",
    "varlen_attention",
]
"""Those for training as well as serving."""


def with_gradients(function, arguments, cotangents=None):
    """Returns the results, the gradients of all floating-point tensors, and the cotangents. It updates only copies."""
    inputs = on_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), arguments)
    results = leaves(function(**inputs | {name: copy(inputs[name]) for name in ("cache", "pool") if name in inputs}))
    cotangents = cotangents or [torch.randn_like(x) for x in results]
    return results, torch.autograd.grad(results, [x for x in leaves(inputs) if x.requires_grad], cotangents), cotangents


def copy(tree):
    """It keeps the history."""
    return on_tensors(torch.clone, tree)


def in_jax(name, arguments, cotangents):
    """The results and gradients of the JAX op, on the tensors' device."""
    flat, tree = jax.tree.flatten(arguments)
    floats = [i for i, x in enumerate(flat) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    flat = on_tensors(numpy, flat)

    def function(*chosen):
        given = jax.tree.unflatten(tree, (dict(enumerate(flat)) | dict(zip(floats, chosen, strict=True))).values())
        return jax.tree.leaves(getattr(jattn, name)(**given))

    def both(chosen, cotangents):
        results, back = jax.vjp(function, *chosen)
        return results, back(cotangents)

    with jax.default_device(jax.devices(cotangents[0].device.type)[0]):
        return jax.jit(both)([flat[i] for i in floats], on_tensors(numpy, cotangents))
