"""The example's layer and YaRN's tables, against transformers' DeepSeek-V3 with random weights."""

import functools
import sys

import jax
import numpy as np
import pytest

import jattn
from examples import deepseek
from tests.support import oracle
from tests.support.batches import BF16, FP32, SLOW, offsets_of, packed

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
theirs = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

PLAIN = {"rope_type": "default", "rope_theta": 10000.0}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
SIZES = deepseek.Config(hidden=256, heads=4, q_rank=96)
# Each step's new tokens of two requests: prompts, chunks on a prefix and on none, one token each, and drafts.
STEPS = [("prefill", (70, 0)), ("continued", (37, 33)), ("decode", (1, 1)), ("decode", (3, 2))]
TOTALS = np.sum([sizes for _, sizes in STEPS], axis=0)


def configured(rope):
    sizes = {"hidden_size": SIZES.hidden, "q_lora_rank": SIZES.q_rank, "num_hidden_layers": 1}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), SIZES.heads)
    return transformers.DeepseekV3Config(
        **sizes, **heads, max_position_embeddings=256, rope_parameters=dict(rope), attn_implementation="eager"
    )


class Recording:
    """Stands for a cache of transformers', whose interface changes between releases."""

    def update(self, latent, k_rope, *_, **__):
        self.rows = torch.cat([latent, k_rope], dim=-1)[0, 0]
        return latent, k_rope


def reference(config, weights, xs, dtype):
    """Returns the scale, and all requests' outputs and cached rows."""
    layer, rotary = theirs.DeepseekV3Attention(config, 0), theirs.DeepseekV3RotaryEmbedding(config)
    layer.load_state_dict({f"{name}.weight": torch.tensor(oracle.wide(x)) for name, x in weights.items()})
    outs, rows, layer = [], [], layer.to(dtype).requires_grad_(False)
    for x in xs:
        x, cache = torch.tensor(oracle.wide(x))[None].to(dtype), Recording()
        mask = torch.full((x.shape[1],) * 2, -torch.inf, dtype=dtype).triu(1)
        outs.append(layer(x, rotary(x, torch.arange(x.shape[1])[None]), mask[None, None], cache)[0][0])
        rows.append(cache.rows)
    return layer.scaling, [torch.cat(x).double().numpy() for x in (outs, rows)]


def serve(config, layer, xs, backend):
    cache, table = jattn.LatentCache(np.full((5, 64, 576), np.nan, xs[0].dtype)), np.array([[3, 0], [4, -1]])
    outs, lengths = ([], []), np.zeros(2, int)
    for kind, sizes in STEPS:
        new = [x[start : start + size] for x, start, size in zip(xs, lengths, sizes, strict=True)]
        batch = deepseek.Batch(
            packed(new, 6 if kind == "decode" else 72)[0], offsets_of(new), lengths := lengths + sizes, table
        )
        step = (
            deepseek.decode if kind == "decode" else functools.partial(deepseek.prefill, continued=kind == "continued")
        )
        out, cache = step(config, layer, cache, batch, backend=backend)
        for own, part in zip(outs, np.split(np.asarray(out)[: sum(sizes)], sizes[:1]), strict=True):
            own.append(part)
    rows = [np.asarray(cache.kv)[pages].reshape(-1, 576)[:n] for pages, n in zip(table, lengths, strict=True)]
    return np.concatenate(outs[0] + outs[1]), np.concatenate(rows)


def both(rope, dtype, backend):
    """Our outputs and rows, transformers' in float64, and a function that gives those in another type."""
    config, rng = configured(rope), np.random.default_rng(1)
    weights = deepseek.random_weights(SIZES, dtype)
    xs = [rng.standard_normal((n, SIZES.hidden)).astype(dtype) for n in TOTALS]
    scale, exact = reference(config, weights, xs, torch.float64)
    tables = jattn.rotary_tables(128, 64, yarn=config.rope_parameters if "factor" in rope else None)
    got = serve(deepseek.Config(**vars(SIZES) | {"scale": scale}), deepseek.Layer(weights, tables), xs, backend)
    return got, exact, lambda dtype: reference(config, weights, xs, dtype)[1]


ROPES = pytest.mark.parametrize(
    "rope", [SLOW(PLAIN), YARN | {"mscale": 1.3, "mscale_all_dim": 0.8}], ids=["plain", "yarn"]
)


@ROPES
def test_prefill_chunked_prefill_and_decode_in_float32(rope):
    with jax.default_matmul_precision("highest"):
        got, exact, _ = both(rope, FP32, "xla")
    for ours, want in zip(got, exact, strict=True):  # their angles are float32, and ours float64
        np.testing.assert_allclose(ours, want, atol=2e-5 * abs(want).max(), equal_nan=False)


@ROPES
@pytest.mark.compiled
@pytest.mark.slow
def test_prefill_chunked_prefill_and_decode_in_bfloat16(backend, rope):
    got, exact, rounded = both(rope, BF16, backend)
    for results in zip(got, exact, rounded(torch.bfloat16), strict=True):
        oracle.check(*results)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"attention_factor": 1.5, "beta_fast": 4.0, "beta_slow": 2.0},
        {"truncate": False, "rope_theta": 500.0},
        deepseek.YARN,
    ],
)
def test_yarns_tables(more):
    rotary = theirs.DeepseekV3RotaryEmbedding(configured(YARN | more))
    want = rotary(torch.zeros(1), torch.arange(200)[None])
    for got, own in zip(jattn.rotary_tables(200, 64, yarn=YARN | more), want, strict=True):
        np.testing.assert_allclose(got, own[0, :, :32], atol=5e-5)


def test_the_examples_scale_is_deepseeks():
    assert theirs.DeepseekV3Attention(configured(YARN | deepseek.YARN), 0).scaling == pytest.approx(SIZES.scale)


@pytest.mark.gpu
def test_the_example_runs_at_full_size(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["deepseek"])
    deepseek.main()
    differences = [float(line.split(": ")[1].split("%")[0]) for line in capsys.readouterr().out.splitlines()]
    assert len(differences) == 5 and max(differences) < 2
