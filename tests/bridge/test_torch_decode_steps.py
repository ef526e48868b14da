"""The layers of a step of generation share a launch. Each still gives the bits of the op on its own tensors."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers import masking_utils

import torch_bridge
from tests.support.tensors import assert_equal, ints, normal
from torch_bridge._ops import runner

torch_bridge.transformers.register()

ATTEND = transformers.AttentionInterface()["jattn"]
BATCH = 2
WINDOW = 9
PADDING = 5


class Step:
    """The mask of one new token, and the options of `attention` that mean the same."""

    def __init__(self, device, keys=40, kind="plain"):
        self.device = device
        self.keys = keys
        self.dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self.options = {"causal": True}
        function = masking_utils.causal_mask_function
        live = torch.ones(BATCH, keys, dtype=torch.bool, device=device)
        if kind == "window":
            function = masking_utils.sliding_window_causal_mask_function(WINDOW)
            self.options["window"] = WINDOW - 1, None
        if kind == "padded":
            live[1, :PADDING] = False
            self.options |= {"kv_starts": ints([0, PADDING], device), "kv_lens": ints([keys, keys], device)}
            self.options["q_offset"] = keys - 1
        sizes = {"batch_size": BATCH, "q_length": 1, "kv_length": keys, "q_offset": keys - 1}
        make_mask = transformers.AttentionMaskInterface()["jattn"]
        self.mask = make_mask(mask_function=function, attention_mask=live, dtype=self.dtype, device=device, **sizes)

    def floats(self, *shape):
        return normal(*shape, dtype=self.dtype, device=self.device)

    def tensors(self, heads=4, kv_heads=2):
        return [self.floats(BATCH, *sizes, 64) for sizes in ((heads, 1), (kv_heads, self.keys), (kv_heads, self.keys))]

    def layer(self, tensors, scale=0.25):
        return ATTEND(None, *tensors, self.mask, scaling=scale, use_cache=True)[0]

    def expected(self, tensors, scale=0.25):
        return torch_bridge.attention(*(x.transpose(1, 2) for x in tensors), scale=scale, **self.options)

    def check(self, tensors, scale=0.25):
        assert_equal(self.layer(tensors, scale), self.expected(tensors, scale))


@pytest.mark.parametrize("kind", ["plain", "window", "padded"])
def test_later_layers_reuse_the_launch_of_their_own_step(place, monkeypatch, kind):
    for keys in (40, 41, 40) if place.device == "cpu" else (40, 41, 700, 701, 40):
        step = Step(place.device, keys, kind)
        for _ in range(2):
            step.check(step.tensors())
        tensors = step.tensors()
        with monkeypatch.context() as patch:
            if place.route == "direct":
                patch.setattr(runner.Kind, "run", None)
                patch.setattr(runner.Kind, "launch_of", None)
            out = step.layer(tensors)
        assert_equal(out, step.expected(tensors))


def test_a_layer_that_differs_from_the_last_gets_its_own_result(place):
    step = Step(place.device)
    q, k, v = step.tensors()
    misaligned = step.floats(k.numel() + 1)[1:].view(k.shape)
    longer = step.floats(BATCH, 2, step.keys + 8, 64)
    tokens_first = step.floats(BATCH, step.keys, 2, 64).transpose(1, 2)
    others = [
        ([q, misaligned, v],),
        ([q, k, longer[:, :, :-8]],),
        ([q, k, longer[:, :, 8:]],),
        ([q, tokens_first, v],),
        ([q, k, k],),
        ([q, k, v], 0.5),
        (step.tensors(kv_heads=1),),
    ]
    for other in others:
        for arguments in ([step.tensors()], [step.tensors()], other, other):
            step.check(*arguments)


def test_a_later_layer_has_a_gradient_and_follows_a_changed_mask(place):
    step = Step(place.device)
    for _ in range(3):
        step.check(step.tensors())
    with place.allowing_dlpack():
        q, k, v = step.tensors()
        v.requires_grad_()
        got, expected = (torch.autograd.grad(run([q, k, v]).sum(), v)[0] for run in (step.layer, step.expected))
        assert_equal(got, expected)

        step.mask[..., 1:] = torch.finfo(step.dtype).min
        first_values = v.detach()[:, None, :, 0].repeat_interleave(2, dim=2)
        torch.testing.assert_close(step.layer([q, k, v.detach()]), first_values)
