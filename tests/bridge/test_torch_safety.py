"""What the bridge must not take on trust: a tensor's address, a static object, the order of threads."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import jattn
import torch_bridge
from tests import ROOT
from tests.support.tensors import assert_equal, clone, ints, normal
from torch_bridge import PagedKVCache, configure, to_jax, wrap
from torch_bridge._tensors import context, private, settings

double = wrap(lambda x: 2 * x)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


WITHOUT_MEMORY = {
    "subclass": lambda x: TwoTensor(x, x),
    "freed": freed,
    "sparse": torch.Tensor.to_sparse,
    "meta": lambda x: x.to("meta"),
}


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
@pytest.mark.parametrize("function", [double, to_jax], ids=["wrap", "to_jax"])
def test_a_tensor_without_plain_memory_is_refused(place, function, kind):
    with place.allowing_dlpack():
        function(torch.ones(4, device=place.device))
        with pytest.raises((TypeError, ValueError), match=r"no memory|dense tensor|CPU or a CUDA GPU"):
            function(WITHOUT_MEMORY[kind](torch.ones(4, device=place.device)))


def test_an_op_refuses_a_tensor_that_was_freed_since_the_last_call(place):
    q = normal(1, 4, 2, 16, device=place.device)
    for _ in range(2):
        torch_bridge.attention(q, q, q)
    with pytest.raises(ValueError, match="no memory"):
        torch_bridge.attention(q, q, freed(q.clone()))


def test_the_result_of_a_collective_is_waited_for(place):
    x = torch.ones(4, device=place.device, requires_grad=True)
    with place.allowing_dlpack():
        assert double(AsyncCollectiveTensor(x.detach())).tolist() == [2] * 4
        assert to_jax(AsyncCollectiveTensor(x.detach())).tolist() == [1] * 4
        assert torch.autograd.grad(double(x), x, AsyncCollectiveTensor(3 * x.detach()))[0].tolist() == [6] * 4


def test_a_cotangent_of_zeros_that_has_no_memory(place):
    """torch gives one as the gradient of `sgn`."""
    x = normal(1, 4, 2, 16, device=place.device).requires_grad_()
    with place.allowing_dlpack():
        for out in (double(x), torch_bridge.attention(x, x, x)):
            assert not torch.autograd.grad(out.sgn().sum(), x)[0].any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "make_fx"])
def test_a_tracer_cannot_freeze_a_result(tracer):
    x = torch.ones(4)
    double(x)
    for function in (double, lambda x: torch_bridge.to_torch(to_jax(x))):
        with pytest.raises(RuntimeError, match="cannot be recorded"):
            tracer(lambda x: function(x) + 0, x)  # noqa: B023


def test_vmap_over_a_wrapped_function_is_refused():
    with pytest.raises(TypeError, match=r"torch\.vmap"):
        torch.vmap(double)(torch.ones(2, 4))


@dataclasses.dataclass(eq=False)
class Rates:
    factor: float
    more: list


def test_a_static_object_that_has_changed_is_traced_again():
    scaled, x = wrap(lambda x, rates: x * rates.factor * sum(rates.more)), torch.ones(1)
    rates = Rates(2.0, [1])
    results = [scaled(x, rates).item()]
    rates.factor = 3.0
    results.append(scaled(x, rates).item())
    rates.more.append(1)
    assert [*results, scaled(x, rates).item()] == [2, 3, 6]


@pytest.mark.gpu
def test_a_large_constant_does_not_shift_the_operands_of_a_launch():
    """JAX 0.12.1 passes such a constant as an operand, and these variables make 0.11.2 do the same."""
    program = """
import jax.numpy as jnp, torch, jattn, torch_bridge
v = jnp.full((1, 64, 2, 64), 7, jnp.bfloat16)
q = torch.ones(v.shape, dtype=torch.bfloat16, device="cuda")
assert (torch_bridge.wrap(lambda q, k: jattn.attention(q, k, v, backend="mosaic"))(q, 2 * q) == 7).all()
"""
    hoisting = {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1", "JAX_EMBEDDED_CONSTANTS_MAX_BYTES": "1024"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | hoisting, check=True)


def test_threads_that_append_to_their_own_pages_lose_nothing(place):
    cache = PagedKVCache.empty(16, 16, 2, 16, torch.bfloat16, device=place.device)
    new = torch.ones(1, 1, 2, 16, dtype=torch.bfloat16, device=place.device)

    def fill(first_page):
        for length in range(1, 65):
            torch_bridge.append_kv(cache, new, new, [list(range(first_page, first_page + 4))], [length])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(0, 16, 4)))
    assert (cache.k == 1).all() and (cache.v == 1).all()


@pytest.mark.parametrize("form", [list, np.array, torch.tensor], ids=["list", "array", "tensor"])
def test_a_bad_index_on_the_host_raises_at_any_call_and_changes_nothing(place, form):
    cache = PagedKVCache.empty(4, 2, 1, 16, torch.bfloat16, device=place.device)
    new = normal(1, 4, 1, 16, device=place.device)
    for _ in range(3):  # by the third call, the bridge has a shortcut
        torch_bridge.append_kv(cache, new, new, form([[0, 1]]), form([4]))
    before = clone(cache)
    for table, length, message in (([0, 4], 4, "4 pages"), ([2, 3], 5, "capacity of 4"), ([2, 3], 2, "pass q_lens")):
        with pytest.raises(ValueError, match=message):
            torch_bridge.append_kv(cache, new, new, form([table]), form([length]))
    assert_equal(cache, before)


def test_an_additive_mask_is_refused_on_any_device(place):
    q = normal(1, 4, 1, 16, device=place.device)
    with pytest.raises(TypeError, match="pass an additive mask as bias"):
        torch_bridge.attention(q, q, q, mask=torch.full((4, 4), -torch.inf, device=place.device).triu(1))


def test_minus_one_and_zero_mean_no_window_and_no_cap(place):
    q = normal(1, 40, 1, 16, device=place.device)
    want = torch_bridge.attention(q, q, q)
    for side, cap in ((-1, 0), (ints(-1, place.device), torch.zeros((), device=place.device))):
        torch.testing.assert_close(torch_bridge.attention(q, q, q, window=(side, side), softcap=cap), want)


def test_a_list_of_floats_ignores_the_default_dtype():
    x = torch.ones(1, 32, 1, 8)
    want = torch_bridge.linear_attention(x, x, x, [0.0123456])
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_equal(torch_bridge.linear_attention(x, x, x, [0.0123456]), want)
    finally:
        torch.set_default_dtype(torch.float32)


def test_blocks_of_settings_may_end_in_any_order():
    before = settings.current
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(configure(strict=True))
    second.enter_context(configure(direct_launch=False))
    first.close()
    assert settings.current == before._replace(direct_launch=False)
    second.close()
    assert settings.current == before


@pytest.mark.parametrize(
    ("environment", "opened", "visible"),
    [
        ({}, [], "all"),
        ({"JAX_CUDA_VISIBLE_DEVICES": "1,3", "LOCAL_RANK": "0"}, [], "1,3"),
        ({"LOCAL_RANK": "2"}, [], "2"),
        ({"LOCAL_RANK": "1"}, [2, 3], "1,2,3"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}, [], "all"),
    ],
)
def test_which_of_four_gpus_jax_opens(monkeypatch, environment, opened, visible):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(private, "torch_has_opened", opened.__contains__)
    try:
        context._choose_gpus()
        assert jax.config.values["jax_cuda_visible_devices"] == visible
    finally:
        jax.config.update("jax_cuda_visible_devices", "all")


@pytest.mark.gpu
def test_a_fallback_warning_points_at_the_callers_line(monkeypatch):
    q = torch.ones(1, 3, 1, 24, device="cuda")
    for call in (lambda: torch_bridge.attention(q, q, q), lambda: jattn.attention(*[jnp.ones((1, 5, 1, 24))] * 3)):
        monkeypatch.setattr(jattn._backends.dispatch, "_warned", set())
        with pytest.warns(jattn.FallbackWarning, match="simplefilter") as caught:
            call()
        assert [x.filename for x in caught if x.category is jattn.FallbackWarning] == [__file__]


def test_xla_holds_no_tensor_when_python_ends():
    """Handlers run last to first, so this one follows the bridge's."""
    program = """
import atexit, os
atexit.register(lambda: os._exit(len(torch_bridge._routes.through_xla._on_loan)))
import torch, torch_bridge
x = torch.ones(1, 4, 1, 8)
print(torch_bridge.attention(x, x, x).sum().item(), flush=True)
"""
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)) == 32
