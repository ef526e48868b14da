"""What programs rely on in `torch_bridge`, and the parts of the direct route that need no GPU."""

import os
import re

import pytest

torch = pytest.importorskip("torch")

import jattn
import torch_bridge
from tests import ROOT
from tests.support.signatures import JAX_ONLY, SIGNATURES, signature
from torch_bridge._tensors import private, settings

MORE_SIGNATURES = {
    "configure": "(*, strict=None, bucketing=None, direct_launch=None)",
    "wrap": "(fn, *, donate_argnums=(), donate_argnames=())",
    "rotary_tables": SIGNATURES["rotary_tables"][:-1] + ", device=None)",
    "precompile": "(function, /, *arguments, max_tokens=None, max_requests=None, max_keys=None, max_table_width=None, "
    "progress=True, **keywords)",
    "to_jax": "(tensor)",
    "to_torch": "(array)",
}
WITH_OUT = ["attention", "varlen_attention", "paged_attention", "mla_attention", "append_attention", "merge_states"]
WITH_OUT += ["linear_attention", "segmented_linear_attention", "verify_linear_attention"]
WITH_OUT += ["causal_conv", "segmented_causal_conv", "apply_rotary", "rotary_append_kv"]


def test_the_public_signatures():
    expected = {name: text for name, text in SIGNATURES.items() if name not in JAX_ONLY} | MORE_SIGNATURES
    for name in WITH_OUT:
        expected[name] = expected[name][:-1] + (", out=None)" if "*" in expected[name] else ", *, out=None)")
    assert {name: signature(getattr(torch_bridge, name)) for name in torch_bridge.__all__} == expected
    for cache in ("PagedKVCache", "LatentCache"):
        ours, theirs = (signature(getattr(package, cache).empty) for package in (torch_bridge, jattn))
        assert ours == theirs[:-1] + ", device=None)"
    assert signature(torch_bridge.transformers.register) == "()"


def test_private_names_have_not_moved():
    assert not private.is_intercepted() and not private.is_in_forward_mode() and not private.autocast_is_on()
    tensor = torch.arange(6.0)
    assert private.tensor_at(tensor.data_ptr() + 8, (2, 2), tensor.dtype, tensor.device).tolist() == [[2, 3], [4, 5]]
    others = tensor[1:], tensor.half(), tensor.to("meta"), tensor.repeat(2)[::2], tensor.clone().requires_grad_()
    others += torch.ones(6, dtype=torch.cfloat).conj().imag, torch.nn.Parameter(tensor, False)
    assert private.guard([tensor])(tensor + 1) and not any(map(private.guard([tensor]), others))
    assert list(map(private.guard([tensor], any_size=True), others)) == [True, False, False, True, False, False, False]
    assert private.autograd_may_update(tensor[1:]) and not private.autograd_may_update(tensor.unbind()[0])


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"), ({"XLA_CLIENT_MEM_FRACTION": "0.2"}, None)],
)
def test_preallocation_is_turned_off_unless_the_user_has_chosen(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(private, "jax_has_started", lambda: False)
    settings.leave_memory_to_torch()
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected


@pytest.mark.parametrize("page", ["README.md", "docs/torch.md", "docs/engines.md", "docs/migration.md"])
def test_the_code_in_the_docs_runs(page):
    pytest.importorskip("transformers")
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    exec("\n".join(samples), {})
