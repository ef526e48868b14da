"""The drop-in for flash-linear-attention, against the oracle."""

import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.functional import logsigmoid, softplus

from tests import ROOT
from tests.support import oracle
from tests.support.batches import SLOW
from tests.support.tensors import FP32, normal, numpy
from torch_bridge.compat.fla import ops

LENGTH = 70
SHARE = 2**-7


class Inputs:
    """Two sequences, or with `cu_seqlens` one row that holds both."""

    def __init__(self, device, heads=2):
        self.q, self.k = (normal(2, LENGTH, 2, 32, device=device) / 8 for _ in range(2))
        self.v = normal(2, LENGTH, heads, 16, device=device)
        self.raw = normal(2, LENGTH, heads, 32, dtype=FP32, device=device)
        self.channels = logsigmoid(self.raw) / 8
        self.g = self.channels[..., 0].contiguous()
        self.beta = normal(2, LENGTH, heads, dtype=FP32, device=device).sigmoid()
        self.state = normal(2, heads, 32, 16, dtype=FP32, device=device)
        self.qkv = self.q, self.k, self.v
        self.states = {"initial_state": self.state, "output_final_state": True}

    def exact(self, b, g, beta=None, tokens=slice(None), **options):
        q, k, v = (numpy(x[b])[tokens] for x in self.qkv)
        decay = -numpy(g[b])[tokens] if g.ndim > 1 else -numpy(g)
        beta = None if beta is None else numpy(beta[b])[tokens]
        return oracle.gated_recurrence(q, k, v, decay, numpy(self.state[b]), beta=beta, **options)

    def check(self, results, g, beta=None, **options):
        for b in range(2):
            for got, exact in zip(results, self.exact(b, g, beta, **options), strict=True):
                oracle.check_share(numpy(got[b]), exact, SHARE)


def in_one_row(*tensors):
    offsets = torch.tensor([0, LENGTH, 2 * LENGTH], device=tensors[0].device)
    return [x.flatten(0, 1)[None] for x in tensors], offsets


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_each_family(place, form):
    x = Inputs(place.device)
    gamma = -torch.tensor([0.0, 3.0], device=place.device)  # that of layer 1 of 4

    def op(family):
        return getattr(ops, f"{form}_{family}")

    x.check(op("gated_delta_rule")(*x.qkv, g=x.g, beta=x.beta, **x.states), x.g, x.beta)
    x.check(op("kda")(*x.qkv, x.channels, x.beta, **x.states), x.channels, x.beta)
    x.check(op("delta_rule")(*x.qkv, x.beta, **x.states), 0 * x.g, x.beta)
    x.check(op("gla")(*x.qkv, x.channels, **x.states), x.channels)
    x.check(op("simple_gla")(*x.qkv, x.g, **x.states), x.g)
    x.check(op("simple_gla")(*x.qkv, g_gamma=gamma, **x.states), gamma)
    x.check(op("lightning_attn")(*x.qkv, 1, 4, **x.states), gamma)
    assert op("gla")(*x.qkv, x.channels, initial_state=x.state)[1] is None


def test_gradients_of_a_packed_row_with_more_heads_of_v(place):
    x = Inputs(place.device, heads=4)
    row, offsets = in_one_row(*x.qkv, x.g, x.beta)
    leaves = [y.clone().requires_grad_() for y in (*row, x.state.mT.contiguous())]
    options = {"use_qk_l2norm_in_kernel": True, "state_v_first": True, "cu_seqlens": offsets}
    out, final = ops.chunk_gated_delta_rule(*leaves[:5], 0.3, leaves[5], True, **options)
    x.check((out.view_as(x.v), final.mT), x.g, x.beta, normalize=True, scale=0.3)
    *by_token, d_state = torch.autograd.grad((out, final), leaves, (row[2], leaves[5].detach()))
    for b in range(2):
        arguments = (numpy(y[b]) for y in (*x.qkv, -x.g, x.state, x.v, x.state))
        exact = oracle.gated_gradients(*arguments, beta=numpy(x.beta[b]), normalize=True, scale=0.3)
        exact["decay"] *= -1
        for name, gradient in zip(("q", "k", "v", "decay", "beta"), by_token, strict=True):
            oracle.check_share(numpy(gradient[0].split(LENGTH)[b]), exact[name], 2 * SHARE, name)
        oracle.check_share(numpy(d_state[b].mT), exact["state"], 2 * SHARE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dim", "steepness"),
    [
        ("gated_delta_rule", 60, 1),
        ("gated_delta_rule", 128, 0),
        ("gated_delta_rule", 256, 100),
        ("kda", 100, 10),
        ("kda", 128, 0.1),
        ("kda", 256, 1000),
        ("gla", 64, 1),
        ("simple_gla", 128, 0.1),
    ],
)
def test_float16_is_as_accurate_as_flas_own_tests_demand(place, family, dim, steepness):
    """They allow 0.5% of the norm, and 0.8% for the gates' gradient. Their keys are alike, with positive entries."""
    rng = np.random.default_rng(0)
    tokens = 1, 500, 2
    q, k, v = rng.random((3, *tokens, dim))
    gates = (*tokens, dim) if family in ("kda", "gla") else tokens
    given = {"q": q / np.linalg.norm(q, axis=-1, keepdims=True), "k": k / np.linalg.norm(k, axis=-1, keepdims=True)}
    given |= {"v": v, "g": -steepness * rng.random(gates) * rng.integers(2, size=gates)}
    given |= {} if "gla" in family else {"beta": rng.random(tokens)}
    given["initial_state"] = rng.normal(size=(1, 2, dim, dim))
    leaves = {
        name: torch.tensor(x, dtype=torch.float16 if name in "qkv" else FP32, device=place.device, requires_grad=True)
        for name, x in given.items()
    }
    results = getattr(ops, f"chunk_{family}")(**leaves, output_final_state=True)
    cotangents = [normal(*x.shape, dtype=x.dtype, device=place.device) for x in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), cotangents)

    q, k, v, g, *beta, state = (numpy(x[0]) for x in leaves.values())
    rule = {"beta": beta[0]} if beta else {}
    exact = oracle.gated_gradients(q, k, v, -g, state, *(numpy(x[0]) for x in cotangents), **rule)
    exact |= {"g": -exact["decay"], "initial_state": exact["state"]}
    exact["out"], exact["final"] = oracle.gated_recurrence(q, k, v, -g, state, **rule)
    for name, got in zip(("out", "final", *leaves), (*results, *gradients), strict=True):
        allowed = (0.008 if name == "g" else 0.005) * np.linalg.norm(exact[name])
        assert np.linalg.norm(numpy(got[0]) - exact[name]) < allowed + 1e-6, name


@pytest.mark.parametrize("form", ["chunk", SLOW("fused_recurrent")])
def test_gates_that_the_op_activates(place, form):
    x = Inputs(place.device)
    a_log, bias = normal(2, dtype=FP32, device=place.device) - 2, normal(2, 32, dtype=FP32, device=place.device)
    raw_beta = x.beta.logit()
    options = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "A_log": a_log} | x.states
    gated, kda = getattr(ops, f"{form}_gated_delta_rule"), getattr(ops, f"{form}_kda")
    g = -a_log.exp()[:, None] * softplus(x.raw + bias)
    bounded = -5 * torch.sigmoid(a_log.exp()[:, None] * (x.raw + bias))

    results = gated(*x.qkv, g=x.raw[..., 0], beta=raw_beta, dt_bias=bias[:, 0], allow_neg_eigval=True, **options)
    x.check(results, g[..., 0], 2 * x.beta)
    x.check(kda(*x.qkv, x.raw, raw_beta, dt_bias=bias.flatten(), **options), g, x.beta)
    x.check(kda(*x.qkv, x.raw, raw_beta, dt_bias=bias.flatten(), lower_bound=-5.0, **options), bounded, x.beta)


def test_two_gates_add_up(place):
    x = Inputs(place.device)
    results = ops.fused_recurrent_gated_delta_rule(*x.qkv, x.g, x.channels, beta=x.beta, **x.states)
    x.check(results, x.g[..., None] + x.channels, x.beta)
    gamma = x.g[0, 0]
    x.check(ops.fused_recurrent_simple_gla(*x.qkv, x.g, gamma, **x.states), x.g + gamma)


def test_a_packed_row_in_reverse_into_a_given_tensor(place):
    x = Inputs(place.device)
    row, offsets = in_one_row(*x.qkv, x.g)
    out = torch.empty_like(row[2])
    got, final = ops.fused_recurrent_simple_gla(*row, reverse=True, cu_seqlens=offsets, out=out, **x.states)
    assert got is out
    x.check((out.view_as(x.v).flip(1), final), x.g, tokens=slice(None, None, -1))


@torch.no_grad()
def test_the_state_before_each_chunk(place):
    x = Inputs(place.device)
    *_, states = ops.chunk_kda(*x.qkv, x.channels, x.beta, return_intermediate_states=True, **x.states)
    for b in range(2):
        exact = [numpy(x.state[b]), x.exact(b, x.channels, x.beta, slice(64))[1]]
        oracle.check_share(numpy(states[b]), np.stack(exact), SHARE)


@pytest.mark.parametrize("op", [ops.chunk_kda, ops.fused_recurrent_kda])
def test_the_old_name_of_state_v_first_works_and_warns_as_in_fla(op):
    x = Inputs("cpu")
    arguments = *x.qkv, x.channels, x.beta
    states = {"initial_state": x.state.mT.contiguous(), "output_final_state": True}
    with pytest.warns(DeprecationWarning, match="state_v_first") as caught:
        out, state = op(*arguments, **states, transpose_state_layout=True)
    assert __file__ in [warning.filename for warning in caught]
    x.check((out, state.mT), x.channels, x.beta)
    with pytest.raises(ValueError, match="got both"):
        op(*arguments, **states, transpose_state_layout=True, state_v_first=True)


@pytest.mark.parametrize(
    ("op", "options", "error", "message"),
    [
        ("chunk_gated_delta_rule", {"cp_context": object()}, NotImplementedError, "ring_linear_attention"),
        ("chunk_gated_delta_rule", {"head_first": True}, DeprecationWarning, "head_first has been removed"),
        ("chunk_gated_delta_rule", {"use_qk_l2norm": True}, TypeError, "unexpected keyword argument 'use_qk_l2norm'"),
        ("chunk_gated_delta_rule", {"chunk_size": 48}, ValueError, "power of 2"),
        ("chunk_gated_delta_rule", {"use_gate_in_kernel": True}, ValueError, "needs g and A_log"),
        ("chunk_gated_delta_rule", {"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ("chunk_gated_delta_rule", {"cu_seqlens": torch.tensor([0, 140])}, ValueError, "a batch of 1, got 2"),
        ("chunk_gated_delta_rule", {"return_intermediate_states": True}, ValueError, "needs torch.no_grad"),
        ("chunk_gated_delta_rule", {"g": torch.ones(2, LENGTH, 2)}, ValueError, "must be >= 0"),
        ("fused_recurrent_gated_delta_rule", {"gv": torch.ones(1)}, NotImplementedError, "no decay along the values"),
        ("fused_recurrent_gated_delta_rule", {"beta": torch.ones(2, LENGTH, 2, 16)}, NotImplementedError, "one entry"),
    ],
)
def test_what_is_refused(op, options, error, message):
    x = Inputs("cpu")
    with pytest.raises(error, match=message):
        getattr(ops, op)(*x.qkv, **{"g": x.g, "beta": x.beta} | options)


IMPORTS = """
import importlib.metadata, torch_bridge
torch_bridge.compat.fla.install()
from fla.ops import chunk_kda
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla.fused_recurrent import fused_recurrent_simple_gla
for op in (chunk_kda, chunk_gated_delta_rule, fused_recurrent_simple_gla):
    assert op.__module__.startswith("torch_bridge")
"""


def test_the_names_that_callers_import():
    program = IMPORTS + "assert importlib.metadata.version('fla-core') == '0.6.2'"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_an_installed_fla_keeps_its_layers_which_then_call_jattn(tmp_path):
    families = "delta_rule", "gated_delta_rule", "gla", "kda", "lightning_attn", "simple_gla"
    files = {"__init__": "from fla import layers", "layers": "from fla.ops import chunk_kda"}
    files["ops/__init__"] = "\n".join(f"from fla.ops.{family} import *" for family in families)
    for family in families:
        files[f"ops/{family}/__init__"] = "from .chunk import *\nfrom .fused_recurrent import *"
        files |= {f"ops/{family}/{form}": f"def {form}_{family}(): pass" for form in ("chunk", "fused_recurrent")}
    for name, text in files.items():
        (path := tmp_path / "fla" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}){IMPORTS}"
    program += "import fla.layers; assert fla.layers.chunk_kda is chunk_kda"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
