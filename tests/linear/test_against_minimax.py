"""An oracle that someone else wrote: a tiny linear attention layer with random weights."""

import jax
import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import BF16

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def minimax():
    """MiniMax's (q, k, v, decay), its output, a cotangent and its gradients. bfloat16 holds the inputs exactly."""
    from transformers.models.minimax.modeling_minimax import MiniMaxLightningAttention

    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "num_attention_heads": 3, "head_dim": 32, "num_hidden_layers": 2, "block_size": 16}
    layer, seen = MiniMaxLightningAttention(transformers.MiniMaxConfig(**sizes), 0), {}

    class Rounded(torch.nn.Module):
        def forward(self, x):
            return seen.setdefault("qkv", torch.nn.functional.silu(x).bfloat16().float())

    layer.act_fn = Rounded()
    layer.norm.register_forward_pre_hook(lambda _, inputs: seen.update(out=inputs[0]))
    rate = layer.slope_rate.requires_grad_()
    layer.query_decay, layer.key_decay, layer.diagonal_decay = layer.decay_factors(rate)
    layer(torch.randn(2, 100, 96), None, None)
    d_out = torch.randn_like(seen["out"]).bfloat16().float()
    d_qkv, d_rate = torch.autograd.grad(seen["out"], (seen["qkv"], rate), d_out)

    def operands(qkv, rate):
        return *np.split(qkv.detach().numpy().reshape(2, 100, 3, 96), 3, axis=-1), rate.detach().numpy().ravel()

    out, d_out = (x.detach().numpy().reshape(2, 100, 3, 32) for x in (seen["out"], d_out))
    return operands(seen["qkv"], rate), out, d_out, operands(d_qkv, d_rate)


def test_minimax_agrees_with_our_oracle_and_with_float32(minimax):
    (q, k, v, decay), want, *_ = minimax
    np.testing.assert_allclose(oracle.recurrence(q[0], k[0], v[0], decay, scale=1)[0], want[0], atol=2e-5)
    np.testing.assert_allclose(jattn.linear_attention(q, k, v, decay, scale=1, backend="xla")[0], want, atol=2e-5)


@pytest.mark.slow("interpreter")
def test_minimax_as_a_prompt_and_then_a_step(backend, minimax):
    (*inputs, decay), want, *_ = minimax
    outs, state = [], None
    for tokens in (slice(99), slice(99, 100)):
        out, state = jattn.linear_attention(
            *(x[:, tokens].astype(BF16) for x in inputs), decay, initial_state=state, scale=1, backend=backend
        )
        outs.append(out)
    for b, out in enumerate(np.concatenate(outs, axis=1)):
        oracle.check(out, want[b], oracle.recurrence(*(x[b] for x in inputs), decay, scale=1, dtype=BF16)[0])


@pytest.mark.compiled
def test_minimax_has_the_same_gradients(backend, minimax):
    (*inputs, decay), _, d_out, (*want, d_decay) = minimax
    _, back = jax.vjp(
        lambda *xs: jattn.linear_attention(*xs, scale=1, backend=backend)[0], *(x.astype(BF16) for x in inputs), decay
    )
    *got, got_decay = back(d_out.astype(BF16))
    np.testing.assert_allclose(got_decay, d_decay, rtol=1e-3)
    for b in range(2):
        operands = *(x[b] for x in inputs), decay, None, d_out[b], np.zeros((3, 32, 32))
        naive = oracle.recurrence_gradients(*operands, scale=1, dtype=BF16)
        for name, ours, theirs in zip("qkv", got, want, strict=True):
            oracle.check_gradient(ours[b], theirs[b], naive[name], name)
