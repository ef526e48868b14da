"""The recurrent layers of Qwen3-Next, Kimi Linear and Nemotron-H on jattn's ops, against transformers' own code."""

import inspect

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.nn.functional import softplus
from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

import torch_bridge
from tests.support import oracle
from tests.support.tensors import BF16, FP32, ints, numpy


class Engine:
    """Keeps both states of two requests in pools, as a serving engine does."""

    def __init__(self, layer, state_shape, dtype):
        device = layer.conv1d.weight.device
        self.layer, self.dtype = layer, dtype
        self.windows = torch.full((3, 3, len(layer.conv1d.weight)), torch.nan, dtype=dtype, device=device)
        self.states = torch.full((3, *state_shape), torch.nan, device=device)
        self.places = {"slots": ints([2, 0], device), "has_state": ints([0, 0], device)}
        self.places["backend"] = "mosaic" if device.type == "cuda" else "xla"

    def convolve(self, x, *shapes):
        """Returns views of the result, of these heads and dims."""
        conv = self.layer.conv1d
        options = {"bias": conv.bias, "activation": "silu"} | self.places
        out, _ = torch_bridge.segmented_causal_conv(x.to(self.dtype), conv.weight, self.windows, **options)
        parts = out.split([heads * dim for heads, dim in shapes], dim=-1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def recur(self, *inputs, **options):
        out, _ = torch_bridge.segmented_linear_attention(*inputs, self.states, **options, **self.places)
        self.places["has_state"].fill_(1)
        return out.float()


def qwen3_next(engine, x):
    layer = engine.layer
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    q, k, v = engine.convolve(torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], -1), (2, 64), (2, 64), (4, 32))
    decay = layer.A_log.exp() * softplus(a + layer.dt_bias)
    out = engine.recur(q, k, v, decay, beta=b.sigmoid(), normalize=True)
    return layer.out_proj(layer.norm(out, z).flatten(2))


def kimi_linear(engine, x):
    layer = engine.layer
    q, k, v = engine.convolve(torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1), *[(2, 64)] * 3)
    out = engine.recur(q, k, v, -layer.forget_gate(x), beta=layer.b_proj(x).sigmoid(), normalize=True)
    return layer.o_proj(layer.o_norm(out, layer.g_b_proj(layer.g_a_proj(x)).view(out.shape)).flatten(2))


def nemotron_h(engine, x):
    layer = engine.layer
    projected = layer.in_proj(x)
    gate, _, dt = projected.split([layer.intermediate_size, layer.conv_dim, layer.num_heads], dim=-1)
    mixed = projected.to(engine.dtype).narrow(-1, layer.intermediate_size, layer.conv_dim)
    v, k, q = engine.convolve(mixed, (8, 32), (2, 64), (2, 64))
    dt = softplus(dt + layer.dt_bias)
    dt = dt.clamp(*layer.time_step_limit) if x.shape[1] > 1 else dt
    out = engine.recur(q, k, v, layer.A_log.exp() * dt, weight=dt, scale=1.0, transposed=True)
    return layer.out_proj(layer.norm((out + layer.D[:, None] * v).flatten(2), gate))


# Each model's layer, its configuration, and the shape of one state.
MODELS = {
    qwen3_next: (
        Qwen3NextGatedDeltaNet,
        transformers.Qwen3NextConfig(
            hidden_size=48,
            linear_key_head_dim=64,
            linear_value_head_dim=32,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
        ),
        (4, 64, 32),
    ),
    kimi_linear: (
        KimiLinearDeltaAttention,
        transformers.KimiLinearConfig(hidden_size=64, linear_head_dim=64, linear_num_heads=2),
        (2, 64, 64),
    ),
    nemotron_h: (
        NemotronHMamba2Mixer,
        transformers.NemotronHConfig(
            hidden_size=48, mamba_num_heads=8, mamba_head_dim=32, n_groups=2, ssm_state_size=64
        ),
        (8, 32, 64),
    ),
}


def keep_to_plain_torch(module, monkeypatch):
    """transformers replaces these functions by those of FLA, mamba_ssm or causal_conv1d if one of them is installed."""
    for name, function in list(vars(module).items()):
        if name.startswith(("causal_conv1d_", "mamba2_")) or name.endswith(("_delta_rule", "_delta_attention")):
            monkeypatch.setattr(module, name, inspect.unwrap(function))


@pytest.mark.parametrize(("dtype", "share"), [(BF16, 2**-6), (FP32, 2**-15)], ids=["bfloat16", "float32"])
@pytest.mark.parametrize("on_jattn", MODELS, ids=lambda function: function.__name__)
@torch.no_grad()
def test_a_prompt_and_two_steps(place, monkeypatch, on_jattn, dtype, share):
    """transformers runs in float32 on the CPU."""
    kind, config, state_shape = MODELS[on_jattn]
    keep_to_plain_torch(inspect.getmodule(kind), monkeypatch)
    theirs = kind(config, 0).eval()
    for name, parameter in theirs.named_parameters():
        parameter.uniform_(-4, 1) if "A_log" in name else parameter.normal_(std=0.2)
    ours = kind(config, 0).eval().to(place.device)
    ours.load_state_dict(theirs.state_dict())
    engine = Engine(ours, state_shape, dtype)
    cache = transformers.DynamicCache(config=config)
    for length in (150, 1, 1):
        x = torch.randn(2, length, config.hidden_size)
        want = theirs(x, cache_params=cache)
        pairs = {
            "the output": (on_jattn(engine, x.to(place.device)), want),
            "the state": (engine.states[[2, 0]], cache.layers[0].recurrent_states[0]),
            "the convolution's state": (engine.windows[[2, 0]], cache.layers[0].conv_states[0][..., -3:].mT),
        }
        for name, (got, exact) in pairs.items():
            oracle.check_share(numpy(got), oracle.wide(numpy(exact)), share, name)
