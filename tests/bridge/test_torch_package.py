"""What programs rely on in `torch_bridge`, and the parts of the direct route that need no GPU."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest

torch = pytest.importorskip("torch")

import jattn
import torch_bridge
from jattn._masks.tracing import OnOneDevice
from tests import ROOT
from tests.support.offline import array
from tests.support.signatures import JAX_ONLY, SIGNATURES, signature
from torch_bridge._routes import launch_list, launch_list_store
from torch_bridge._tensors import private, settings

MORE_SIGNATURES = {
    "configure": "(*, strict=None, bucketing=None, direct_launch=None)",
    "wrap": "(fn, *, donate_argnums=(), donate_argnames=())",
    "rotary_tables": SIGNATURES["rotary_tables"][:-1] + ", device=None)",
    "to_jax": "(tensor)",
    "to_torch": "(array)",
}


def test_the_public_signatures():
    expected = {name: text for name, text in SIGNATURES.items() if name not in JAX_ONLY} | MORE_SIGNATURES
    assert {name: signature(getattr(torch_bridge, name)) for name in torch_bridge.__all__} == expected
    for cache in ("PagedKVCache", "LatentCache"):
        ours, theirs = (signature(getattr(package, cache).empty) for package in (torch_bridge, jattn))
        assert ours == theirs[:-1] + ", device=None)"
    assert signature(torch_bridge.transformers.register) == "()"


def test_private_names_have_not_moved():
    launchers = [x for x in private.kernel_compiler().__code__.co_consts if getattr(x, "co_name", None) == "launch"]
    assert [x.co_freevars in private.LAUNCH_FORMS for x in launchers] == [True]
    assert not private.is_intercepted() and not private.is_in_forward_mode() and not private.autocast_is_on()
    tensor = torch.arange(6.0)
    assert private.tensor_at(tensor.data_ptr() + 8, (2, 2), tensor.dtype, tensor.device).tolist() == [[2, 3], [4, 5]]
    others = tensor[1:], tensor.half(), tensor.to("meta"), tensor.repeat(2)[::2], tensor.clone().requires_grad_()
    others += torch.ones(6, dtype=torch.cfloat).conj().imag, torch.nn.Parameter(tensor, False)
    assert private.guard(tensor)(tensor + 1) and not any(map(private.guard(tensor), others))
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


def plan_of(function, *arguments, updates=None):
    lowered = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("cuda",))
    return launch_list.read_launches(lowered.compiler_ir(), len(arguments), updates or {})


def append(k_pages, v_pages, k, table):
    cache = jattn.append_kv(jattn.PagedKVCache(k_pages, v_pages), k, k, table, table.reshape(1), backend="mosaic")
    return cache.k, cache.v


APPEND = array(2, 4, 1, 8), array(2, 4, 1, 8), array(1, 1, 1, 8), array(1, 1, dtype=jnp.int32)


def test_a_plan_writes_only_to_the_operands_that_it_is_to_update():
    plan = plan_of(append, *APPEND, updates={0: 0})
    assert [step.kind for step in plan.steps] == ["convert", "launch"]
    assert [x.block for x in plan.steps[0].buffers] == [1, 4] and [x.block for x in plan.results] == [0, 4]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *x: (append(*x)[0], x[0]), "read after it was updated"),
        (lambda *x: append(*x)[::-1], "not in place"),
        (lambda *x: append(*x[:2], -x[2], x[3]), "negate"),
    ],
)
def test_other_programs_are_left_to_xla(function, reason):
    with pytest.raises(launch_list.NeedsXla, match=reason):
        plan_of(function, *APPEND, updates={0: 0})


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_rule_on_64_bits_needs_no_xla(dtype):
    def attend(x, times):
        rule = OnOneDevice(lambda b, h, i, j: times[i - j] < 100)
        return jattn.attention(x, x, x, mask=rule, backend="mosaic")

    with jax.enable_x64(True):
        plan = plan_of(attend, array(1, 64, 1, 64), array(64, dtype=dtype))
    assert {step.kind for step in plan.steps} <= {"launch", "zero"}


def test_a_stored_plan_comes_back_whole_or_not_at_all(tmp_path, monkeypatch):
    merge = functools.partial(jattn.merge_states, backend="mosaic")
    plan = plan_of(lambda *x: merge(*x)[1].sum(axis=0), array(2, 4, 8), array(2, 4))
    assert [step.kind for step in plan.steps] == ["convert", "launch", "sum"]
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_compilation_cache_dir": tmp_path})
    path = launch_list_store.path_for("merge")
    assert launch_list_store.load(path) is None and path != launch_list_store.path_for("another")
    launch_list_store.save(path, plan)
    assert launch_list_store.load(path) == plan
    path.write_bytes(path.read_bytes().replace(b"float32", b"float16"))
    assert launch_list_store.load(path) is None


@pytest.mark.parametrize("page", ["README.md", "docs/torch.md", "docs/migration.md"])
def test_the_code_in_the_docs_runs(page):
    pytest.importorskip("transformers")
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    exec("\n".join(samples), {})


def test_a_plan_has_no_operand_that_the_caller_lacks():
    lowered = jax.jit(lambda hoisted, x: x + hoisted).lower(1.0, 2.0)
    with pytest.raises(launch_list.NeedsXla, match="an operand that the caller does not have"):
        launch_list.read_launches(lowered.compiler_ir(), 1, {})
