"""Gated DeltaNet and latent attention."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jattn
from jattn._demo.case import PAGE, Case, Sizes, forward_case, gradient_case, last_head, normals, softmax_reference, wide

_DECAY = 0.05
_BETA = 0.5
_REMEMBERED = 320  # tokens, beyond which the decay leaves less than 1e-6
_LATENT_DIM = 512
_ROPE_DIM = 64


def _delta_reference(q: Any, k: Any, v: Any) -> Any:
    q, k = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k[-_REMEMBERED:]))
    state = np.zeros((k.shape[1], v.shape[1]))
    out = []
    for token in range(-len(k), 0):
        state *= np.exp(-_DECAY)
        state += np.outer(k[token], _BETA * (v[token] - k[token] @ state))
        if token >= -len(q):
            out.append(q[token] @ state)
    return np.array(out) / np.sqrt(q.shape[1])


def cases(sizes: Sizes) -> Iterator[Case]:
    batch, length, heads, dim, backend = sizes
    qkv = normals(*[(batch, length, heads, dim)] * 3)

    def gated_delta(q: Any, k: Any, v: Any) -> Any:
        decay, beta = (jnp.full(q.shape[:-1], value) for value in (_DECAY, _BETA))
        return jattn.linear_attention(q, k, v, decay, beta=beta, normalize=True, backend=backend)[0]

    name = "linear_attention, delta rule"
    yield forward_case(name, f"{batch} x {length} tokens", gated_delta, tuple(qkv), _delta_reference(*last_head(*qkv)))
    yield gradient_case(name, gated_delta, qkv, _delta_reference)

    width = _LATENT_DIM + _ROPE_DIM
    table = np.arange(batch * length // PAGE).reshape(batch, -1)
    q, pages = normals((batch, 1, heads, width), (table.size, PAGE, width))
    keys = wide(pages[table[-1]]).reshape(length, width)
    expected = softmax_reference(wide(q[-1, :, -1]), keys, keys[:, :_LATENT_DIM])
    arguments = q[..., :_LATENT_DIM], q[..., _LATENT_DIM:], jattn.LatentCache(pages), table, np.full(batch, length)
    latent = functools.partial(jattn.mla_attention, scale=width**-0.5, backend=backend)
    yield forward_case("mla_attention", f"{batch} x 1 token", latent, arguments, expected)
