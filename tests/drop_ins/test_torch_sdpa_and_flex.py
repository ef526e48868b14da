"""The drop-ins for torch's own attention functions, beside those in float64."""

import inspect
import warnings

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional
from torch.nn.attention import bias
from torch.nn.attention import flex_attention as theirs

from tests.support.batches import SLOW
from tests.support.tensors import normal
from torch_bridge.compat.flex_attention import flex_attention
from torch_bridge.compat.sdpa import scaled_dot_product_attention


def check(ours, exact, inputs):
    """The output and each gradient may err by a hundredth of their norms, which is three roundings of bfloat16."""
    results = []
    for function, dtype in ((ours, torch.bfloat16), (exact, torch.float64)):
        own = [x.to(dtype).requires_grad_() for x in inputs]
        out = function(*own)
        results.append(
            [out, *torch.autograd.grad(out, own, torch.arange(out.numel()).view(out.shape).sin().sign().to(out))]
        )
    for got, want in zip(*results, strict=True):
        assert got.shape == want.shape and got.dtype == torch.bfloat16
        assert (got - want).norm() <= 1e-2 * want.norm()


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 70, 32), (2, 2, 150, 32), (2, 2, 150, 16)], {"is_causal": True, "enable_gqa": True, "scale": 0.1}),
        ([(2, 2, 300, 32)] * 3, {"attn_mask": (2, 300, 300)}),
        SLOW([(3, 2, 2, 40, 32), (1, 2, 1, 50, 32), (2, 1, 50, 32)], {"attn_mask": (3, 1, 1, 1, 50)}),
        SLOW([(4, 150, 32), (4, 70, 32), (4, 70, 32)], {"is_causal": True}),
        SLOW([(9, 32)] * 3, {"attn_mask": (9,)}),
    ],
    ids=str,
)
def test_sdpa(place, shapes, options):
    if "attn_mask" in options:
        options = {"attn_mask": torch.rand(options["attn_mask"], device=place.device) < 0.7}
    check(
        lambda *x: scaled_dot_product_attention(*x, **options),
        lambda *x: functional.scaled_dot_product_attention(*x, **options),
        [normal(*shape, device=place.device) for shape in shapes],
    )


def test_sdpa_with_a_learned_bias(place):
    inputs = [normal(*shape, device=place.device) for shape in [(2, 2, 70, 32)] * 3 + [(2, 70, 70)]]
    check(scaled_dot_product_attention, functional.scaled_dot_product_attention, inputs)


@pytest.mark.parametrize(("make", "diagonal"), [(bias.causal_lower_right, 80), SLOW(bias.causal_upper_left, 0)])
def test_sdpa_with_a_causal_bias(place, make, diagonal):
    mask = torch.ones(70, 150, dtype=torch.bool, device=place.device).tril(diagonal)
    check(
        lambda *x: scaled_dot_product_attention(*x, make(70, 150)),
        lambda *x: functional.scaled_dot_product_attention(*x, mask),
        [normal(1, 2, length, 32, device=place.device) for length in (70, 150, 150)],
    )


def test_sdpa_drops_weights_by_torchs_generator(place):
    x = normal(1, 2, 70, 32, device=place.device)
    first, second, again = (
        torch.manual_seed(i) and scaled_dot_product_attention(x, x, x, None, 0.5) for i in (0, 1, 0)
    )
    assert first.equal(again) and not first.equal(second)


@pytest.mark.parametrize(
    ("size", "compiled"), [(128, False), SLOW(128, True), SLOW(64, False), SLOW((256, 128), False)], ids=str
)
def test_flex_attention(place, size, compiled):
    device = place.device
    ids, slopes = (torch.rand(2, 400, device=device) < 0.01).cumsum(1), torch.rand(4, device=device) / 50
    rule = theirs.and_masks(lambda b, h, i, j: ids[b, i] == ids[b, j], lambda b, h, i, j: j <= i + 100)
    mask = theirs.create_block_mask(rule, 2, None, 300, 400, device=device, BLOCK_SIZE=size)

    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + slopes[h] * (j - i)

    def exact(q, k, v):
        index = torch.meshgrid(*(torch.arange(n, device=device) for n in (2, 4, 300, 400)), indexing="ij")
        logits = score_mod(q @ k.repeat_interleave(2, 1).mT * 0.2, *index).masked_fill(~rule(*index), -torch.inf)
        return logits.softmax(-1) @ v.repeat_interleave(2, 1) + logits.logsumexp(-1, keepdim=True) / 9

    def ours(q, k, v):
        out, aux = flex_attention(q, k, v, score_mod, mask, 0.2, True, return_aux=theirs.AuxRequest(lse=True))
        return (out + aux.lse[..., None] / 9).to(out.dtype)

    inputs = [normal(2, heads, length, 32, device=device) for heads, length in ((4, 300), (2, 400), (2, 400))]
    check(torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours, exact, inputs)


def test_flex_attention_gives_what_torchs_does(place):
    q, k, v = (normal(batch, 2, 200, 32, device=place.device) for batch in (2, 1, 1))
    mask = theirs.create_block_mask(lambda b, h, i, j: (i >= j) & (i > 3), 2, None, 200, 200, device=place.device)
    with warnings.catch_warnings(action="ignore"):
        want = theirs.flex_attention(q.float(), k.float(), v.float(), block_mask=mask, return_lse=True)
    got = flex_attention(q, k, v, block_mask=mask, return_lse=True)
    torch.testing.assert_close([x.float() for x in got], list(want), atol=2e-2, rtol=0)


def test_the_lists_of_a_block_mask_hide_what_they_leave_out(place):
    x = normal(1, 1, 384, 32, device=place.device)
    counts, places = torch.tensor([[[1, 2, 0]]]), torch.tensor([[[[2, 0, 1], [0, 2, 1], [1, 1, 1]]]])
    mask = theirs.BlockMask.from_kv_blocks(counts.int().to(x.device), places.int().to(x.device))
    _, lse = flex_attention(x * 0, x, x, block_mask=mask, return_lse=True)
    assert lse.exp().round()[0, 0, ::128].tolist() == [128, 256, 0]


def test_signatures_and_likely_mistakes():
    assert list(inspect.signature(flex_attention).parameters) == list(
        inspect.signature(theirs.flex_attention).parameters
    )
    q, k = normal(1, 4, 9, 8), normal(1, 2, 9, 8)
    for function in (flex_attention, scaled_dot_product_attention):
        with pytest.raises(ValueError, match="enable_gqa=True"):
            function(q, k, k)
    with pytest.raises(TypeError, match="attn_mask must hold booleans"):
        scaled_dot_product_attention(q, q, q, torch.ones(9, 9).long())
    with pytest.raises(TypeError, match="create_block_mask"):
        flex_attention(q, q, q, block_mask=lambda b, h, i, j: i > j)
    with pytest.raises(ValueError, match="built for 20 queries"):
        flex_attention(q, q, q, block_mask=theirs.create_block_mask(lambda b, h, i, j: i > j, 1, 1, 20, 20, "cpu"))
