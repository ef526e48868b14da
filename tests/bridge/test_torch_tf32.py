"""float32 tensors follow torch's setting for TF32, and not JAX's."""

import pytest

torch = pytest.importorskip("torch")

import jax

import torch_bridge
from torch_bridge._tensors import private


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def test_the_bridge_reads_the_setting(precision):
    assert not private.allows_tf32()
    precision("high")
    assert private.allows_tf32()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::jattn.FallbackWarning")
def test_each_call_follows_it_in_both_passes(precision):
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 2, 300, 4, 64, device="cuda")

    def results(attend, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q.clone(), k.clone(), v.clone())]
        out = attend(*inputs)
        return torch.stack([out, *torch.autograd.grad(out, inputs, d_out.to(dtype))])

    def sdpa(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)

    exact = results(sdpa, torch.float64)

    def errors(setting):
        precision(setting)
        return (results(torch_bridge.attention, torch.float32) - exact).abs().amax(dim=(1, 2, 3, 4))

    with jax.default_matmul_precision(None):
        assert errors("highest").max() < 1e-5
    assert errors("high").min() > 1e-5 and errors("high").max() < 3e-3
    assert errors("highest").max() < 1e-5


@pytest.mark.gpu
def test_a_graph_captures_tf32_and_the_kernels_for_other_cards(precision):
    precision("high")
    for dtype, backend in ((torch.float32, None), (torch.bfloat16, "mosaic_mma")):
        q = torch.randn(2, 300, 4, 64, device="cuda", dtype=dtype)
        torch_bridge.attention(q, q, q, causal=True, backend=backend)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = torch_bridge.attention(q, q, q, causal=True, backend=backend)
        q.normal_()
        graph.replay()
        assert torch.equal(out, torch_bridge.attention(q, q, q, causal=True, backend=backend))
