"""The mask that transformers' models get, and a sample of the sweep over all of them that `make models` runs."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

from tests.support import tiny_models
from tests.support.tensors import leaves

SAMPLE = {
    "bloom": "its own",
    "doge": "mask",  # it adds the mask to a bias of its own
    "deepseek_v4": "mask",  # it extends the mask
    "pegasus_x": "lengths",  # its decoder does not say that it is causal
    "inkling_text": "mask",  # it has a position bias
    "modernbert": "lengths",  # its window has two sides
    "vit": "lengths",
}


def assert_right(verdict, path):
    assert set(verdict.cases.values()) == {"right"}, verdict
    assert verdict.path == path


@pytest.mark.parametrize("name", SAMPLE)
def test_a_model_is_as_with_eager_attention(name):
    assert_right(tiny_models.judge(name), SAMPLE[name])


def test_gemma_4_with_layers_that_share_their_keys():
    kinds = ["sliding_attention", "full_attention"] * 2
    verdict = tiny_models.judge("gemma4_text", num_kv_shared_layers=2, layer_types=kinds)
    assert len(verdict.cases) == 5 and not verdict.faults and "refused" not in verdict.cases.values()


def masks(implementation, length):
    """A causal and a windowed one, each plain, padded and packed."""
    config = transformers.MistralConfig(sliding_window=5, attn_implementation=implementation)
    positions = torch.arange(length)[None]
    cases = (None, positions), (positions > 2, positions), (None, positions % 7)
    makers = masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask
    embeddings = torch.empty(1, length, 0)
    return [make(config, embeddings, padding, None, position_ids=at) for make in makers for padding, at in cases]


def written_through_a_view(mask):
    mask[..., 0].fill_(3)
    return mask + 0


def saved_and_loaded(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


USES = {
    "add": lambda mask: mask + 1,
    "last row": lambda mask: mask[:, :, -1:],
    "all keys": lambda mask: mask[..., :99] * 1,
    "extend": lambda mask: torch.cat([mask, mask], -1),
    "convert": lambda mask: mask.double(),
    "compare": lambda mask: mask == 0,
    "write": lambda mask: mask.add_(1) + 0,
    "write through a view": written_through_a_view,
    "copy": lambda mask: copy.deepcopy(mask) + 0,
    "numpy": lambda mask: torch.tensor(mask.numpy()),
    "save": saved_and_loaded,
}


@pytest.mark.parametrize("use", USES)
def test_anything_but_jattn_sees_the_mask_of_eager_attention(use):
    for ours, eager in zip(masks("jattn", 12), masks("eager", 12), strict=True):
        assert torch.equal(USES[use](ours), USES[use](eager))


def test_jattn_sees_what_a_model_has_written_to_its_mask():
    mask, q = masks("jattn", 4)[0], torch.zeros(1, 1, 4, 8)
    mask[..., 3] = 0
    out, _ = transformers.AttentionInterface()["jattn"](None, q, q, q + torch.arange(4.0)[:, None], mask)
    torch.testing.assert_close(out[0, :, 0, 0], torch.tensor([3 / 2, 4 / 3, 6 / 4, 6 / 4]))


class Largest(TorchDispatchMode):
    """Notes the most elements that a plain tensor has had."""

    elements = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        made = op(*arguments, **keywords or {})
        self.elements = max([self.elements, *(x.numel() for x in leaves(made) if type(x) is torch.Tensor)])
        return made


def test_usual_masks_take_no_quadratic_memory():
    q = torch.zeros(1, 1, 1000, 8)
    with Largest() as largest:
        for mask in masks("jattn", 1000):
            transformers.AttentionInterface()["jattn"](None, q, q, q, mask[..., :1000])
    assert largest.elements == q.numel()
