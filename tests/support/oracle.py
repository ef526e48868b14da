"""The specification, in NumPy. It shares no code with the library.

Each function runs in float64, or, given a `dtype`, as the naive computation that rounds to it after every
step. `check` allows twice that computation's error, plus one rounding step, and `check_gradient` three times.
"""

import ml_dtypes
import numpy as np


def wide(x):
    return np.asarray(x).astype(np.float64)


def _rounding(dtype):
    return wide if dtype is None else lambda x: np.asarray(x).astype(dtype).astype(np.float32)


class _Attention:
    """One sequence: q [Sq, H, D], k and v [Sk, Hkv, D]. `bias`, `mask` and `kept` broadcast to [H, Sq, Sk].

    `kept` is dropout's factor for each weight. `tree` [n, n] is the mask among the last n keys. `score` maps the
    [H, Sq, Sk] logits to new ones.
    """

    def __init__(
        self,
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
        bias=None,
        mask=True,
        kept=1,
        tree=None,
        score=None,
    ):
        rounded = self.rounded = _rounding(dtype)
        self.scale, self.softcap, self.kept = q.shape[-1] ** -0.5 if scale is None else scale, softcap, rounded(kept)
        j, p = np.arange(len(k)), np.arange(len(q))[:, None] + (len(k) - len(q) if q_offset is None else int(q_offset))
        left, right = window or (None, None)
        visible = np.broadcast_to(j >= (kv_start or 0), (len(q), len(k)))
        if tree is not None:
            root, among = len(k) - len(tree), np.tri(len(k), dtype=bool)
            among[root:, root:] = tree
            j = np.concatenate([j[:root], root + np.sum(tree, axis=1) - 1]).astype(int)
            visible, p = visible & among[p[:, 0]], j[p]
        for applies, rule in (
            (causal, lambda: j <= p),
            (left is not None, lambda: j >= p - left),
            (right is not None, lambda: j <= p + right),
        ):
            visible = visible & rule() if applies else visible
        q, k, v = (rounded(x).transpose(1, 0, 2) for x in (q, k, v))
        self.q, self.group, self.distance = np.where(visible.any(axis=1)[:, None], q, 0), len(q) // len(k), abs(p - j)
        self.k, self.v = (np.repeat(np.where(visible.any(axis=0)[:, None], x, 0), self.group, axis=0) for x in (k, v))
        self.products = self.q @ self.k.mT
        logits = self.scaled = rounded(self.products * self.scale)
        if softcap is not None:
            logits = rounded(softcap * np.tanh(logits / softcap))
        if bias is not None:
            logits = rounded(logits + rounded(bias))
        if slopes is not None:
            logits = rounded(logits - wide(slopes)[:, None, None] * self.distance)
        self.derivative = 1
        if score is not None:
            with np.errstate(all="ignore"):
                self.derivative = np.nan_to_num((score(wide(logits) + 1e-5) - score(wide(logits) - 1e-5)) / 2e-5)
                logits = rounded(score(logits))
        sinks = np.full(len(q), -np.inf) if sinks is None else sinks
        sink_column = np.broadcast_to(np.asarray(sinks, logits.dtype)[:, None, None], (*logits.shape[:2], 1))
        logits = np.concatenate([np.where(visible & (mask != 0), logits, -np.inf), sink_column], axis=-1)
        peak = logits.max(axis=-1, keepdims=True)
        weights = np.exp(logits - np.where(np.isfinite(peak), peak, 0))
        total = weights.sum(axis=-1, keepdims=True)
        self.weights = rounded(weights / np.where(total > 0, total, 1))
        self.max_logit = logits[..., :-1].max(axis=(1, 2), initial=-np.inf)
        self.lse = (peak + np.log(np.where(total > 0, total, 1)))[..., 0].T
        self.dropped = rounded(self.weights[..., :-1] * self.kept)


def attention(q, k, v, **options):
    """Returns (out, lse)."""
    forward = _Attention(q, k, v, **options)
    return forward.rounded(forward.dropped @ forward.v).transpose(1, 0, 2), forward.lse


def max_logit(q, k, v, **options):
    return _Attention(q, k, v, **options).max_logit


def attention_gradients(q, k, v, d_out, d_lse, **options):
    """The chain rule, step by step. The gradient of the bias is [H, Sq, Sk]."""
    forward = _Attention(q, k, v, **options)
    rounded, weights, cap = forward.rounded, forward.weights, forward.softcap
    d_out = rounded(d_out).transpose(1, 0, 2)
    d_weights = np.pad(rounded(rounded(d_out @ forward.v.mT) * forward.kept), ((0, 0), (0, 0), (0, 1)))
    d_all = weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True) + d_lse.T[..., None])
    d_logits = d_scaled = rounded(d_all[..., :-1] * forward.derivative)
    gradients = {
        "bias": d_logits,
        "sinks": rounded(d_all[..., -1]).sum(axis=1),
        "alibi_slopes": -(d_logits * forward.distance).sum(axis=(1, 2)),
    }
    if cap is not None:
        tanh = rounded(np.tanh(forward.scaled / cap))
        d_scaled = rounded(d_logits * (1 - tanh**2))
        gradients["softcap"] = (d_logits * tanh - d_scaled * forward.scaled / cap).sum()
    gradients["scale"], d_products = (d_scaled * forward.products).sum(), rounded(d_scaled * forward.scale)
    gradients["q"] = rounded(d_products @ forward.k).transpose(1, 0, 2)
    for name, by_head in (("k", d_products.mT @ forward.q), ("v", forward.dropped.mT @ d_out)):
        grouped = rounded(by_head).reshape(k.shape[1], forward.group, *by_head.shape[1:])
        gradients[name] = rounded(grouped.sum(axis=1)).transpose(1, 0, 2)
    return gradients


def key_scores(q, k, weights):
    """q [T, H, D], k [S, D] and weights [T, H] give [T, S]."""
    return (wide(weights)[..., None] * np.maximum(wide(q) @ wide(k).T, 0)).sum(axis=1)


def select_keys(q, k, weights, count, starts, ends):
    chosen = np.full((len(q), count), -1)
    for own, scores, start, end in zip(chosen, key_scores(q, k, weights), starts, ends, strict=True):
        best = sorted(range(max(start, 0), end), key=lambda key: (-scores[key], key))[:count]
        own[: len(best)] = sorted(best)
    return chosen


def merge(outs, lses, *, dtype=None):
    rounded, lses = _rounding(dtype), np.asarray(lses, np.float64 if dtype is None else np.float32)
    lse = np.logaddexp.reduce(lses, axis=0)
    weights = rounded(np.exp(lses - np.where(np.isfinite(lse), lse, 0)))
    return rounded((weights[..., None] * np.where(np.isfinite(lses)[..., None], rounded(outs), 0)).sum(axis=0)), lse


def merge_gradients(outs, lses, d_out, d_lse, *, dtype=None):
    rounded, (out, lse) = _rounding(dtype), merge(outs, lses, dtype=dtype)
    weights = rounded(np.exp(np.asarray(lses, lse.dtype) - np.where(np.isfinite(lse), lse, 0)))
    outs, d_out = np.where(np.isfinite(lses)[..., None], rounded(outs), 0), rounded(d_out)
    return rounded(weights[..., None] * d_out), weights * (((outs - out) * d_out).sum(axis=-1) + d_lse)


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


def recurrence_gradients(q, k, v, decay, state, d_out, d_final, *, dtype=None, scale=None):
    """Walks back through every state of `recurrence`."""
    rounded, kept = _rounding(dtype), _rounding(dtype and np.float32)
    scale, heads = q.shape[-1] ** -0.5 if scale is None else scale, k.shape[1]
    factor = kept(np.exp(-np.broadcast_to(wide(decay), heads)))[:, None, None]
    q, d_out = (rounded(x).reshape(len(x), heads, x.shape[1] // heads, x.shape[2]) for x in (q, d_out))
    k, v = rounded(k), rounded(v)
    states = [kept(np.zeros((heads, k.shape[-1], v.shape[-1])) if state is None else state)]
    for kt, vt in zip(k, v, strict=True):
        states.append(factor * states[-1] + kt[:, :, None] * vt[:, None, :])
    d_q, d_k, d_v, d_state, d_decay = (
        np.zeros_like(q),
        np.zeros_like(k),
        np.zeros_like(v),
        kept(d_final),
        np.zeros(heads),
    )
    for t in reversed(range(len(k))):
        d_q[t] = rounded(d_out[t] @ rounded(states[t + 1]).mT * scale)
        d_state = d_state + rounded(q[t].mT @ d_out[t] * scale)
        d_k[t], d_v[t] = (
            rounded((rounded(d_state) * v[t, :, None]).sum(axis=2)),
            rounded((rounded(d_state) * k[t, ..., None]).sum(axis=1)),
        )
        d_state = d_state * factor
        d_decay -= (d_state * states[t]).sum(axis=(1, 2))
    d_q = d_q.reshape(len(q), heads * q.shape[2], q.shape[3])
    return {"q": d_q, "k": d_k, "v": d_v, "decay": d_decay, "state": d_state}


def gated_recurrence(q, k, v, decay, state=None, *, beta=None, weight=None, normalize=False, scale=None):
    """One sequence, token by token. Returns (out, final state). `decay` is [H], [T, H] or [T, H, D], for H of v."""
    q, k, v, decay = map(wide, (q, k, v, decay))
    (length, heads, value_dim), dim = v.shape, k.shape[-1]
    if normalize:
        q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    q = q.reshape(length, k.shape[1], q.shape[1] // k.shape[1], dim) * (dim**-0.5 if scale is None else scale)
    q, k = (x.repeat(heads // k.shape[1], axis=1) for x in (q, k))
    fade = np.broadcast_to(np.exp(-decay if decay.ndim == 3 else -decay[..., None]), k.shape)
    state = np.zeros((heads, dim, value_dim)) if state is None else wide(state)
    out = np.zeros((length, heads * q.shape[2], value_dim))
    for t in range(length):
        state = fade[t, :, :, None] * state
        written = v[t] if weight is None else wide(weight[t])[:, None] * v[t]
        if beta is not None:
            written = wide(beta[t])[:, None] * (v[t] - (k[t, :, None] @ state)[:, 0])
        state = state + k[t, :, :, None] * written[:, None, :]
        out[t] = (q[t] @ state).reshape(out[t].shape)
    return out, state


def gated_gradients(q, k, v, decay, state, d_out, d_final, *, beta=None, weight=None, normalize=False, scale=None):
    """Walks back through every state of `gated_recurrence`. Returns the gradients by the names of its arguments."""
    q, k, v, decay, d_out, d_state = map(wide, (q, k, v, decay, d_out, d_final))
    (length, heads, value_dim), (_, key_heads, dim) = v.shape, k.shape
    group = q.shape[1] // key_heads
    scale = dim**-0.5 if scale is None else scale
    norms = [np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) if normalize else 1.0 for x in (q, k)]
    units = {"q": q / norms[0], "k": k / norms[1]}
    q = units["q"].reshape(length, key_heads, group, dim).repeat(heads // key_heads, axis=1)
    k = units["k"].repeat(heads // key_heads, axis=1)
    d_out = d_out.reshape(length, heads, group, value_dim) * scale
    fade = np.broadcast_to(np.exp(-decay if decay.ndim == 3 else -decay[..., None]), k.shape)[..., None]
    strength = wide(beta if beta is not None else weight if weight is not None else np.ones((length, heads)))
    recalls = beta is not None

    def written(t, faded):
        return v[t] - recalls * (k[t, :, None] @ faded)[:, 0]

    states = [np.zeros((heads, dim, value_dim)) if state is None else wide(state)]
    for t in range(length):
        faded = fade[t] * states[t]
        states.append(faded + k[t, :, :, None] * (strength[t, :, None] * written(t, faded))[:, None])
    d_q, d_k, d_v, d_decay, d_strength = map(np.zeros_like, (q, k, v, k, strength))
    for t in reversed(range(length)):
        faded = fade[t] * states[t]
        d_q[t] = d_out[t] @ states[t + 1].mT
        d_state = d_state + q[t].mT @ d_out[t]
        d_written = (k[t, :, None] @ d_state)[:, 0]
        d_strength[t] = (d_written * written(t, faded)).sum(axis=1)
        d_v[t] = strength[t, :, None] * d_written
        d_k[t] = strength[t, :, None] * (d_state * written(t, faded)[:, None]).sum(axis=2)
        d_k[t] -= recalls * (faded * d_v[t, :, None]).sum(axis=2)
        d_state = d_state - recalls * k[t, :, :, None] * d_v[t, :, None]
        d_decay[t] = -(d_state * faded).sum(axis=2)
        d_state = d_state * fade[t]

    gradients = {"v": d_v, "state": d_state, "beta": d_strength, "weight": d_strength}
    gradients["decay"] = d_decay.sum(axis={1: (0, 2), 2: 2, 3: ()}[decay.ndim])
    for (name, unit), norm, shares in zip(units.items(), norms, (d_q, d_k), strict=True):
        total = shares.reshape(length, key_heads, heads // key_heads, *shares.shape[2:]).sum(axis=2).reshape(unit.shape)
        gradients[name] = (total - normalize * unit * (unit * total).sum(axis=-1, keepdims=True)) / norm
    return gradients


def convolution(x, kernel, bias=None, state=None, *, activation=None):
    """One sequence of [T, C]. Returns (out, final state)."""
    width = kernel.shape[1]
    inputs = np.concatenate([np.zeros((width - 1, x.shape[1])) if state is None else wide(state), wide(x)])
    out = np.zeros(x.shape) + (0 if bias is None else wide(bias))
    for t in range(len(x)):
        out[t] += (inputs[t : t + width] * wide(kernel).T).sum(axis=0)
    return out if activation is None else out / (1 + np.exp(-out)), inputs[len(x) :]


def convolution_gradients(x, kernel, bias, state, d_out, d_final, *, activation=None):
    """Returns the gradients of `convolution` by the names of its arguments."""
    width = kernel.shape[1]
    inputs = np.concatenate([np.zeros((width - 1, x.shape[1])) if state is None else wide(state), wide(x)])
    d_sums = wide(d_out)
    if activation is not None:
        sums, _ = convolution(x, kernel, bias, state)
        gate = 1 / (1 + np.exp(-sums))
        d_sums = d_sums * gate * (1 + sums * (1 - gate))
    d_inputs = np.concatenate([np.zeros(x.shape), wide(d_final)])
    d_kernel = np.zeros(kernel.shape)
    for t in range(len(x)):
        d_inputs[t : t + width] += d_sums[t] * wide(kernel).T
        d_kernel += (d_sums[t] * inputs[t : t + width]).T
    return {"x": d_inputs[width - 1 :], "state": d_inputs[: width - 1], "kernel": d_kernel, "bias": d_sums.sum(axis=0)}


def tree_recurrence(q, k, v, decay, state, tree, **options):
    """Each node's output, from the recurrence along its own path."""
    out = np.zeros((*q.shape[:2], v.shape[-1]))
    for node in range(len(q)):
        path = path_to(tree, node)
        out[node] = recurrence(q[path], k[path], v[path], decay, state, **options)[0][-1]
    return out


def path_to(tree, node):
    return sorted(np.flatnonzero(tree[node]), key=lambda other: np.sum(tree[other]))


def rotary(x, cos, sin, positions, interleaved=False):
    """x is [tokens, heads, dim]. A pair is a complex number."""
    x, pairs = wide(x), cos.shape[1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (x[..., real] + 1j * x[..., imaginary]) * (wide(cos) + 1j * wide(sin))[positions, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def latent_rotary(x, cos, sin, positions):
    """DeepSeek's form: it reads pairs, and writes halves."""
    turned = rotary(x, cos, sin, positions, interleaved=True)
    return np.concatenate([turned[..., ::2], turned[..., 1::2]], axis=-1)


LIMITS = {"float8_e4m3fn": (-448, 448), "int8": (-128, 127), "int4": (-8, 7)}


def stored_values(pages):
    pages = np.asarray(pages)
    if pages.dtype != np.uint8:
        return wide(pages)
    halves = np.stack([pages % 16, pages // 16], axis=-1).reshape(*pages.shape[:-1], -1).astype(float)
    return np.where(halves > 7, halves - 16, halves)


def quantise(x, kind):
    """The stored value that is nearest to x."""
    x = np.clip(x, *LIMITS[kind])
    return wide(x.astype(kind)) if "float" in kind else np.rint(x)


def check_quantised(stored, exact, kind, slack=0):
    """Each stored value must be the nearest to a number within `slack`, and float32's rounding, of the exact one."""
    slack = slack + 1e-6 * (abs(exact) + 128 * ("int" in kind))
    assert ((quantise(exact - slack, kind) <= wide(stored)) & (wide(stored) <= quantise(exact + slack, kind))).all()


def _check_error(got, exact, naive, times, name):
    assert got.shape == exact.shape
    if exact.size:
        assert np.isfinite(naive).all()
        step = float(ml_dtypes.finfo(got.dtype).eps) * abs(exact).max()
        error, allowed = abs(wide(got) - exact).max(), times * abs(naive - exact).max() + step
        assert error <= allowed, f"the error of {name}, {error:.3g}, is above {allowed:.3g}"


def check(got, exact, naive):
    """Rows that should be zero must be exactly zero."""
    _check_error(got, exact, naive, 2, "the output")
    assert not wide(got)[~exact.any(axis=-1)].any()


def check_gradient(got, exact, naive, name="the gradient"):
    _check_error(got, exact, naive, 3, name)


def check_lse(got, exact, naive=None):
    """Tighter than a 16-bit computation would be, so that one wrongly masked key in hundreds shows.

    Keys that q's type does not hold have to be rounded. For them, twice the `naive` computation's error is added.
    """
    assert got.dtype == np.float32
    rounding = 0 if naive is None else abs(naive[exact > -np.inf] - exact[exact > -np.inf]).max(initial=0)
    np.testing.assert_allclose(got, exact, rtol=1e-5, atol=3e-4 + 2 * rounding, equal_nan=False)


def check_state(got, exact):
    """States are float32 throughout, so the inputs' precision is no excuse."""
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, exact, rtol=0, atol=3e-5 * abs(exact).max(initial=0), equal_nan=False)


def check_share(got, exact, share, name="the result"):
    """For the gated kernels, whose products round their operands: the error's norm is at most a share of the value's.

    No single entry may be off by more than three times that share of the largest.
    """
    assert got.shape == exact.shape
    error = wide(got) - exact
    assert np.isfinite(error).all(), f"{name} is not finite"
    norms = np.linalg.norm(error), np.linalg.norm(exact)
    assert norms[0] <= share * norms[1], f"{name} is off by {norms[0] / norms[1]:.2g}, which is above {share:.2g}"
    assert abs(error).max(initial=0) <= 3 * share * abs(exact).max(initial=0), f"an entry of {name} stands out"


def check_slopes(loss, inputs, gradients, share):
    """Compares each gradient with the slope of `loss(**inputs)` in float64, along itself and in a random direction.

    An input and its gradient may be lists of arrays.
    """
    rng = np.random.default_rng(0)

    def slope(name, direction, step=1e-6):
        def moved(distance):
            parts = [x + distance * own for x, own in zip(_listed(inputs[name]), direction, strict=True)]
            return loss(**inputs | {name: parts if isinstance(inputs[name], list) else parts[0]})

        return (moved(step) - moved(-step)) / (2 * step)

    for name, gradient in gradients.items():
        parts = _listed(gradient)
        norm = np.sqrt(sum(np.vdot(x, x) for x in parts))
        np.testing.assert_allclose(slope(name, [x / norm for x in parts]), norm, rtol=share, err_msg=name)
        direction = [rng.standard_normal(x.shape) for x in parts]
        expected = sum(map(np.vdot, parts, direction))
        np.testing.assert_allclose(slope(name, direction), expected, rtol=0, atol=share * norm, err_msg=name)


def _listed(arrays):
    return list(map(wide, arrays if isinstance(arrays, list) else [arrays]))
