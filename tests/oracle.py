"""The specification, in NumPy. It shares no code with the library.

Each function runs in float64, or, given a `dtype`, as the naive computation that rounds to it after every
step. `check` allows twice that computation's error, plus one rounding step.
"""

import ml_dtypes
import numpy as np


def wide(x):
    return np.asarray(x).astype(np.float64)


def _rounding(dtype):
    return wide if dtype is None else lambda x: np.asarray(x).astype(dtype).astype(np.float32)


def attention(
    q,
    k,
    v,
    *,
    dtype=None,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    slopes=None,
    sinks=None,
    kv_start=None,
    q_offset=None,
):
    """One sequence: q [Sq, H, D], k and v [Sk, Hkv, D]. Returns (out, lse)."""
    rounded = _rounding(dtype)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    j, p = np.arange(len(k)), np.arange(len(q))[:, None] + (len(k) - len(q) if q_offset is None else int(q_offset))
    left, right = window or (None, None)
    visible = np.broadcast_to(j >= (kv_start or 0), (len(q), len(k)))
    for applies, rule in (
        (causal, lambda: j <= p),
        (left is not None, lambda: j >= p - left),
        (right is not None, lambda: j <= p + right),
    ):
        visible = visible & rule() if applies else visible
    q, k, v = (rounded(x).transpose(1, 0, 2) for x in (q, k, v))
    k, v = (np.repeat(np.where(visible.any(axis=0)[:, None], x, 0), len(q) // len(x), axis=0) for x in (k, v))
    logits = rounded(q @ k.transpose(0, 2, 1) * scale)
    if softcap is not None:
        logits = rounded(softcap * np.tanh(logits / softcap))
    if slopes is not None:
        logits = rounded(logits - wide(slopes)[:, None, None] * abs(p - j))
    sinks = np.full(len(q), -np.inf) if sinks is None else sinks
    sink_column = np.broadcast_to(np.asarray(sinks, logits.dtype)[:, None, None], (*logits.shape[:2], 1))
    logits = np.concatenate([np.where(visible, logits, -np.inf), sink_column], axis=-1)
    peak = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isfinite(peak), peak, 0))
    total = weights.sum(axis=-1, keepdims=True)
    out = rounded(rounded(weights[..., :-1] / np.where(total > 0, total, 1)) @ v)
    return out.transpose(1, 0, 2), (peak + np.log(np.where(total > 0, total, 1)))[..., 0].T


def merge(outs, lses, *, dtype=None):
    rounded, lses = _rounding(dtype), np.asarray(lses, np.float64 if dtype is None else np.float32)
    lse = np.logaddexp.reduce(lses, axis=0)
    weights = rounded(np.exp(lses - np.where(np.isfinite(lse), lse, 0)))
    return rounded((weights[..., None] * np.where(np.isfinite(lses)[..., None], rounded(outs), 0)).sum(axis=0)), lse


def recurrence(q, k, v, decay, state=None, *, dtype=None, scale=None):
    """One sequence, token by token. Returns (out, final state). The naive form keeps its state in float32."""
    rounded, kept = _rounding(dtype), _rounding(dtype and np.float32)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    heads, out = k.shape[1], np.zeros((*q.shape[:2], v.shape[-1]))
    state = kept(np.zeros((heads, k.shape[-1], v.shape[-1])) if state is None else state)
    factor = kept(np.exp(-np.broadcast_to(wide(decay), heads)))[:, None, None]
    for t, (qt, kt, vt) in enumerate(zip(*map(rounded, (q, k, v)), strict=True)):
        state = factor * state + kt[:, :, None] * vt[:, None, :]
        out[t] = rounded(qt.reshape(heads, -1, qt.shape[-1]) @ rounded(state) * scale).reshape(out[t].shape)
    return out, state


def check(got, exact, naive):
    """Rows that should be zero must be exactly zero."""
    assert got.shape == exact.shape
    if exact.size:
        assert np.isfinite(naive).all()
        step = float(ml_dtypes.finfo(got.dtype).eps) * abs(exact).max()
        error, allowed = abs(wide(got) - exact).max(), 2 * abs(naive - exact).max() + step
        assert error <= allowed, f"error {error:.3g} is above {allowed:.3g}"
        assert not wide(got)[~exact.any(axis=-1)].any()


def check_lse(got, exact):
    """Tighter than a 16-bit computation would be, so that one wrongly masked key in hundreds shows."""
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, exact, rtol=1e-5, atol=3e-4, equal_nan=False)


def check_state(got, exact):
    """States are float32 throughout, so the inputs' precision is no excuse."""
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, exact, rtol=0, atol=3e-5 * abs(exact).max(initial=0), equal_nan=False)
