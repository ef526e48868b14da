"""The drop-ins for causal_conv1d and mamba_ssm, against their formulas in float64."""

import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import conv1d, pad, silu, softplus

from tests import ROOT
from tests.support.tensors import FP32, assert_equal, ints, normal
from torch_bridge.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from torch_bridge.compat.mamba_ssm import mamba_chunk_scan_combined, selective_state_update

SHARE = 2**-7


def assert_near(got, exact, share=SHARE):
    assert got.shape == exact.shape
    assert (got.double() - exact).norm() <= share * exact.double().norm()


def assert_near_with_gradients(got, exact, leaves):
    assert_near(got, exact)
    cotangent = torch.randn_like(got)
    gradients = (torch.autograd.grad(out, leaves, cotangent.to(out.dtype)) for out in (got, exact))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, 4 * SHARE)


def convolved(x, weight, bias, before=None):
    inputs = pad(x, (weight.shape[1] - 1, 0)) if before is None else torch.cat([before, x], -1)
    return silu(conv1d(inputs.double(), weight[:, None].double(), bias.double(), groups=len(weight)))


def taps(device):
    return normal(24, 4, dtype=FP32, device=device), normal(24, dtype=FP32, device=device)


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_convolution_between_two_states(place, channels_last):
    x, before = (normal(2, length, 24, device=place.device).mT for length in (37, 3))
    leaves = [y.requires_grad_() for y in (x if channels_last else x.contiguous(), *taps(place.device), before)]
    after = torch.empty_like(before)
    out, final = causal_conv1d_fn(*leaves[:3], None, before, True, after, "swish")
    assert final is after and torch.equal(final, x[..., -3:])
    assert_near_with_gradients(out, convolved(*leaves), leaves)


def test_a_convolution_starts_again_with_each_sequence(place):
    x = normal(2, 9, 24, device=place.device).mT
    numbers = ints([[0, 0, 0, 0, 1, 2, 2, 2, 2], [2, 2, 2, 2, 2, 2, 2, -1, -1]], place.device)
    weights = taps(place.device)
    first = torch.cat([convolved(part, *weights) for part in x[:1].split([4, 1, 4], -1)], -1)
    exact = torch.cat([first, pad(convolved(x[1:, :, :7], *weights), (0, 2))])
    assert_near(causal_conv1d_fn(x, *weights, seq_idx=numbers, activation="silu"), exact)


@pytest.mark.parametrize(("kept", "length"), [(3, None), (4, 2), (6, 1)])
def test_a_convolution_advances_a_pool_in_place(place, kept, length):
    x, pool = normal(3, 24, length or 1, device=place.device), normal(4, 24, kept, device=place.device)
    weights = taps(place.device)
    before = pool.clone()
    slots = ints([2, -1, 0], place.device)
    out = causal_conv1d_update(x if length else x[..., 0], pool, *weights, "silu", conv_state_indices=slots)
    assert_near(out[::2].view_as(x[::2]), convolved(x[::2], *weights, before[[2, 0], :, -3:]))
    before[[2, 0]] = torch.cat([before[[2, 0]], x[::2]], -1)[..., -kept:]
    assert_equal(pool, before)


def test_a_convolution_advances_a_ring(place):
    x = normal(1, 24, 12, device=place.device)
    ring = x.new_zeros(1, 24, 5)
    weights = taps(place.device)
    outs = [
        causal_conv1d_update(x[..., t : t + 2], ring, *weights, "silu", ints([t], place.device))
        for t in range(0, 12, 2)
    ]
    assert_near(torch.cat(outs, -1), convolved(x, *weights))


def stepped(state, x, dt, A, B, C, D, z):
    """Takes one token, with x and dt of [batch, heads, dim], and returns its output and the new state."""
    B, C = (y.double().repeat_interleave(x.shape[1] // y.shape[1], 1)[:, :, None] for y in (B, C))
    state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B
    return ((state * C).sum(-1) + D * x) * silu(z.double()), state


class Mamba2:
    def __init__(self, device, batch, length):
        self.x, self.z = (normal(batch, length, 4, 16, device=device) for _ in range(2))
        self.B, self.C = (normal(batch, length, 2, 32, device=device) for _ in range(2))
        self.dt = normal(batch, length, 4, dtype=FP32, device=device)
        self.A = -normal(4, dtype=FP32, device=device).exp() / 8
        self.D, self.bias = (normal(4, dtype=FP32, device=device) for _ in range(2))
        self.state = normal(batch, 4, 16, 32, dtype=FP32, device=device)

    def scan(self, **options):
        arguments = self.x, self.dt, self.A, self.B, self.C, 256, self.D, self.z, self.bias
        return mamba_chunk_scan_combined(*arguments, dt_softplus=True, dt_limit=(0.1, 2.0), **options)

    def exact(self, state, tokens):
        dt = softplus(self.dt.double() + self.bias).clamp(0.1, 2.0)[..., None]
        outs = []
        for t in tokens:
            own = self.x[:, t], dt[:, t], self.A[:, None, None], self.B[:, t], self.C[:, t], self.D[:, None]
            out, state = stepped(state, *own, self.z[:, t])
            outs.append(out)
        return torch.stack(outs, 1), state


def test_a_scan_and_its_gradients(place):
    layer = Mamba2(place.device, 2, 70)
    leaves = [x.requires_grad_() for x in vars(layer).values()]
    out, final = layer.scan(initial_states=layer.state, return_final_states=True)
    exact, exact_final = layer.exact(layer.state, range(70))
    assert_near(final, exact_final)
    assert_near_with_gradients(out, exact, leaves)


def test_a_scan_starts_again_with_each_sequence(place):
    layer = Mamba2(place.device, 1, 70)
    numbers = ints([[0] * 9 + [1] * 61], place.device)
    outs, states = zip(*(layer.exact(0, tokens) for tokens in (range(9), range(9, 70))), strict=True)
    assert_near(layer.scan(seq_idx=numbers), torch.cat(outs, 1))
    out, by_sequence = layer.scan(seq_idx=numbers, cu_seqlens=ints([0, 9, 70], place.device), return_varlen_states=True)
    assert_near(out, torch.cat(outs, 1))
    assert_near(by_sequence, torch.cat(states))
    with pytest.raises(ValueError, match="pass seq_idx to keep the sequences apart"):
        layer.scan(cu_seqlens=ints([0, 9, 70], place.device))


@pytest.mark.parametrize("kind", ["Mamba-2", "Mamba"])
def test_a_step_advances_a_pool_in_place(place, kind):
    """Mamba-2 has one dt and one A for each head, and Mamba has no heads."""
    heads, groups = (4, 2) if kind == "Mamba-2" else (1, 1)
    x, z, dt = (normal(3, heads, 16, device=place.device) for _ in range(3))
    B, C = (normal(3, groups, 32, device=place.device) for _ in range(2))
    A = -normal(heads, 16, 32, dtype=FP32, device=place.device).exp()
    D, bias = (normal(heads, 16, dtype=FP32, device=place.device) for _ in range(2))
    pool = normal(4, heads, 16, 32, dtype=FP32, device=place.device)
    if kind == "Mamba-2":
        dt, bias, A = dt[..., :1].expand_as(dt), bias[:, :1].expand_as(bias), A[:, :1, :1].expand_as(A)
    before = pool.clone()
    exact, states = stepped(before[[2, 1, 0]], x, softplus(dt.double() + bias), A, B, C, D, z)
    arguments = [pool, x, dt, A, B, C, D, z, bias]
    if kind == "Mamba":
        arguments = [y.squeeze(y.shape.index(1)) for y in arguments]
    out = selective_state_update(*arguments, True, ints([2, -1, 0], place.device)).view_as(x)
    assert_near(out[::2], exact[::2])
    assert not out[1].any()
    assert_near(pool[[2, 0]], states[::2], 1e-5)
    assert_equal(pool[1::2], before[1::2])


CALLER = """
import torch, torch_bridge
torch_bridge.compat.causal_conv1d.install()
torch_bridge.compat.mamba_ssm.install()
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
for op in (causal_conv1d_fn, causal_conv1d_update, selective_state_update, mamba_chunk_scan_combined):
    assert op.__module__.startswith("torch_bridge")
"""


def test_the_names_that_callers_import():
    subprocess.run([sys.executable, "-c", CALLER], cwd=ROOT, check=True)
