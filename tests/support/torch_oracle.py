"""The drop-ins' specification, in plain torch on the CPU. It shares no code with the library.

Attention runs in the type of its inputs: float64 for the exact result, and the tested type for the naive one.
"""

import torch

from tests.support import oracle
from tests.support.tensors import numpy

F64 = torch.float64


def exact(x):
    return x.detach().cpu().to(F64)


def attend(q, k, v, *, scale=None, causal=False, window=(-1, -1), softcap=0, slopes=None, sinks=None, kept=None):
    """One sequence of [tokens, heads, dim]. Returns its output, its LSE as [tokens, heads], and its logits."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("thd,shd->hts", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    left, right = window[0], 0 if causal else window[1]
    hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    if slopes is not None:
        logits = logits - (exact(slopes)[:, None, None] * behind.abs()).to(q.dtype)
    logits = logits.masked_fill(hidden, -torch.inf)
    empty = hidden.all(-1, keepdim=True) & (sinks is None)
    sink = torch.where(empty, 0.0, -torch.inf) if sinks is None else exact(sinks)[:, None, None]
    every = torch.cat([logits, sink.to(q.dtype).expand(q.shape[1], len(q), 1)], -1)
    weights = every.softmax(-1)[..., :-1]
    out = torch.einsum("hts,shd->thd", weights if kept is None else weights * kept.to(q.dtype), v)
    return out, every.logsumexp(-1).T.masked_fill(empty, -torch.inf), logits


def rotate(x, cos, sin, positions, interleaved):
    x, pairs = exact(x).clone(), cos.shape[1]
    turns = torch.complex(exact(cos), exact(sin))[positions][:, None]
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = torch.complex(x[..., halves[0]], x[..., halves[1]]) * turns
    x[..., halves[0]], x[..., halves[1]] = turned.real, turned.imag
    return x


def recur(q, k, v, decay, state, scale, parents=None):
    """One request, token by token. Returns its outputs and the state after each token."""
    q, k, v, states = exact(q), exact(k), exact(v), [exact(state)]
    for i in range(len(q)):
        before = states[i if parents is None else parents[i] + 1]
        states.append(before * exact(decay).reshape(-1, 1, 1).neg().exp() + k[i, :, :, None] * v[i, :, None])
    states = torch.stack(states)[1:]
    return torch.einsum("thd,thde->the", q, states) * scale, states


def arrays(got, *others):
    return numpy(got), *(exact(x).numpy() for x in others)


def check(got, want, naive):
    oracle.check(*arrays(got, want, naive))


def check_gradient(got, want, naive, name):
    oracle.check_gradient(*arrays(got, want, naive), name)


def check_lse(got, want, naive=None):
    oracle.check_lse(*arrays(got, want, *[naive][: naive is not None]))


def check_rounded(got, want):
    """One rounding, after float32 arithmetic."""
    torch.testing.assert_close(exact(got), want, rtol=0.51 * torch.finfo(got.dtype).eps, atol=2e-6)


def check_attention(got, q, k, v, lse=None, dtype=None, **options):
    """Of one sequence, whose inputs may be exact ones that the tested type does not hold."""
    dtype = dtype or q.dtype
    want, naive = (attend(*(exact(x).to(kind) for x in (q, k, v)), **options) for kind in (F64, dtype))
    check(got, want[0], naive[0])
    if lse is not None:
        check_lse(lse, want[1], None if q.dtype == dtype else naive[1])
