"""The DLPack shim: `to_jax`, `to_torch` and `wrap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

import jattn
import torch_bridge
from tests.support.tensors import FP32, arguments_of, assert_close, assert_equal, clone, normal, numpy, with_gradients
from torch_bridge import configure, to_jax, to_torch, wrap


@pytest.fixture
def device(place):
    with place.allowing_dlpack():
        yield place.device


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "bool"])
def test_memory_is_shared_both_ways(device, dtype):
    tensor = normal(4, 1, 256, dtype=getattr(torch, dtype), device=device)
    for view in (tensor, tensor.permute(2, 1, 0), tensor.transpose(0, 1), tensor[1:3]):
        with configure(strict=True):
            array = to_jax(view)
        back = to_torch(array)
        assert array.unsafe_buffer_pointer() == back.data_ptr() == view.data_ptr()
        np.testing.assert_array_equal(np.asarray(array, np.float32), numpy(view.float()))
        assert_equal(back.float(), view.float())


def test_memory_outlives_its_first_owner(device):
    array, tensor = to_jax(torch.full((999,), 3.0, device=device)), to_torch(to_jax(torch.ones(999, device=device)) * 5)
    others = [torch.zeros(999, device=device), jax.device_put(np.zeros(999), array.sharding)]
    assert (array == 3).all() and (tensor == 5).all() and not any(x.any() for x in others)


AWKWARD = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 3:7],
    "expanded": lambda x: x[0, :1].expand(3, 5, 8),
    "misaligned": lambda x: x.flatten()[1:],
    "unfolded": lambda x: x.unfold(2, 4, 1),
    "empty": lambda x: x[:, :0],
    "scalar": lambda x: x[0, 0, 0],
    "negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("case", AWKWARD)
def test_every_tensor_gives_the_right_value_and_gradient(device, case):
    base = normal(4, 6, 8, dtype=FP32, device=device).requires_grad_()
    tensor = AWKWARD[case](base)
    np.testing.assert_array_equal(to_jax(tensor), numpy(tensor))
    got, want = wrap(lambda x: x * x)(tensor), tensor * tensor
    assert_equal(*((x, torch.autograd.grad(x.sum(), base, retain_graph=True)) for x in (got, want)))


def test_strict_mode_refuses_only_copies(device):
    x, negate = normal(4, 6, 8, device=device), wrap(jnp.negative)
    with configure(strict=True):
        assert_equal(negate(x[1:, ::2, 3:7]), -x[1:, ::2, 3:7])
        for function, tensor in ((negate, x.unfold(2, 4, 1)), (to_jax, x[:, 1]), (to_jax, x.long())):
            with pytest.raises(ValueError, match="would be copied, which strict mode refuses"):
                function(tensor)


def test_fp8_passes_through_a_wrapped_function(device):
    x = normal(4, 6, dtype=torch.float8_e4m3fn, device=device).T[1:]
    got = wrap(jnp.negative)(x)
    assert got.dtype == x.dtype and torch.equal(got.float(), -x.float())


def test_wide_values_are_not_truncated(device):
    wide = torch.tensor([2**33 + 1, -2], device=device)
    assert_equal(wrap(lambda i: (i + 1, jnp.ones(2)))(wide), (wide + 1, torch.ones(2, device=device)))
    assert to_jax(wide[1:]).tolist() == [-2]
    if device == "cpu":
        with pytest.raises(OverflowError, match="jax_enable_x64"):
            to_jax(wide)
    else:
        assert to_jax(wide).tolist() == [2**31 - 1, -2]
    with jax.enable_x64():
        assert to_jax(wide).tolist() == wide.tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradients_match_finite_differences(device, dtype):
    x, y = (torch.randn(3, dtype=dtype, device=device, requires_grad=True) for _ in "xy")
    assert torch.autograd.gradcheck(wrap(lambda x, y: (jnp.sin(x) * y, jnp.abs(x).sum())), (x, y))


def test_pytrees_static_leaves_and_one_compilation_per_signature(device):
    traces = []

    @wrap
    def layer(parameters, x, *, power, key):
        traces.append(power)
        out = jnp.tanh(x @ parameters["w"]) ** power + parameters["b"][0]
        noise = jax.checkpoint(lambda x, key: x * jax.random.bernoulli(key, 1.0))(out, key)
        return {"out": noise, "best": out.argmax(), "nothing": None}

    w, x = (normal(3, 3, dtype=FP32, device=device).requires_grad_() for _ in "wx")
    for power in (2, 2, 3):
        got = layer({"w": w, "b": [np.ones(3, np.float32)]}, x, power=power, key=jax.random.key(0))
        want = torch.tanh(x @ w) ** power + 1
        assert got["nothing"] is None and got["best"] == want.argmax() and not got["best"].requires_grad
        torch.testing.assert_close(
            *((y, torch.autograd.grad(y.sum(), (w, x))) for y in (got["out"], want)), atol=1e-2, rtol=0
        )  # XLA multiplies float32 as TF32 on a GPU
    assert traces == [2, 3]


def test_a_result_never_shares_memory_with_an_argument_or_another(device):
    x = normal(5, device=device)
    assert len({y.data_ptr() for y in (x, *wrap(lambda x: (x, x))(x))}) == 3


def test_a_donated_tensor_is_updated_in_place(device, place):
    step = wrap(lambda state, x: (x * 2, state.at[1].add(x[1])), donate_argnames="state")
    whole, x = normal(4, 2, 8, device=device), normal(3, 8, device=device)
    expected = whole.clone()
    for state in (whole, whole[:, 1]):
        version = whole._version
        with configure(strict=True), place.moving_nothing():
            assert step(state, x)[1] is state
        assert whole._version > version
    expected[1] += x[1]
    expected[1, 1] += x[1]
    assert_equal(whole, expected)


def test_a_dict_names_the_new_values(device):
    v, m = torch.ones(2, device=device), torch.ones(2, device=device)
    wrap(lambda v, m: {"a": v, "m": 2 * m, "v": 3 * v}, donate_argnums=(0, 1))(v, m=m)
    assert (v.tolist(), m.tolist()) == ([3, 3], [2, 2])


def test_gradients_flow_through_a_donated_tensor(device):
    old, x = (normal(4, dtype=FP32, device=device).requires_grad_() for _ in "ox")
    state = old.clone()
    wrap(lambda state, x: state * state * x, donate_argnums=0)(state, x)
    assert_close(torch.autograd.grad(state.sum(), (old, x)), (2 * old * x, old * old))


def test_an_update_that_cannot_happen_raises_and_changes_nothing(device):
    whole = normal(4, 2, device=device)
    earlier, add = whole.clone(), wrap(jnp.add, donate_argnums=0)
    for error, message, call in (
        (ValueError, "as many such results, got 0", lambda: wrap(jnp.sum, donate_argnums=0)(whole)),
        (ValueError, "as many such results, got 2", lambda: wrap(lambda x: (-x, x), donate_argnums=0)(whole)),
        (ValueError, "must not interleave", lambda: add(whole[:, 0], whole[:, 1])),
        (ValueError, "must not share memory", lambda: add(whole[0].expand(2, 2), 1)),
        (RuntimeError, "cannot record", lambda: add(whole.detach().requires_grad_(), 1)),
        (ValueError, "no argument 'cache'", lambda: wrap(lambda x: x, donate_argnames="cache")),
    ):
        with pytest.raises(error, match=message):
            call()
    assert_equal(whole, earlier)


def test_what_has_no_derivative_raises(device):
    x, sin = normal(3, dtype=FP32, device=device).requires_grad_(), wrap(jnp.sin)
    (gradient,) = torch.autograd.grad(sin(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((gradient * x).sum(), x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        sin(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


@pytest.mark.slow
def test_wrapped_kernels_take_the_same_route_and_save_no_copies(place):
    arguments, saved = arguments_of("varlen_attention", place.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got = with_gradients(wrap(jattn.varlen_attention), arguments | {"window": None})
    assert_close(got, with_gradients(torch_bridge.varlen_attention, arguments | {"window": None}, got[2]))
    assert {x.data_ptr() for x in saved if x.numel()} <= {
        x.data_ptr() for x in (*got[0], *list(arguments.values())[:5])
    }


@pytest.mark.slow
def test_a_wrapped_step_updates_a_cache_and_reads_it(place):
    arguments = arguments_of("append_kv", place.device)
    expected = torch_bridge.append_kv(**clone(arguments))

    @functools.partial(wrap, donate_argnames="cache")
    def step(cache, k, v, page_table, kv_lens, cu_seqlens):
        cache = jattn.append_kv(cache, k, v, page_table, kv_lens, cu_seqlens=cu_seqlens)
        return jattn.paged_attention(k, cache, page_table, kv_lens, cu_seqlens_q=cu_seqlens), cache

    with place.moving_nothing():
        out, cache = step(**arguments)
    assert cache.k is arguments["cache"].k
    indices = arguments["page_table"], arguments["kv_lens"]
    want = torch_bridge.paged_attention(arguments["k"], expected, *indices, cu_seqlens_q=arguments["cu_seqlens"])
    assert_equal((out, cache), (want, expected))


@pytest.mark.slow
def test_requests_may_cross_the_rows_of_a_view_that_a_wrapped_function_flattens(device):
    def attend(x):
        return jattn.varlen_attention(*[x.reshape(-1, 2, 64)] * 3, [0, 90], [0, 90])

    x = normal(3, 2, 30, 64, device=device).transpose(1, 2)
    assert_equal(wrap(attend)(x), wrap(attend)(clone(x)))
