"""The ops among torch's own machinery: the dispatcher, the compiler, autocast, checkpointing and the generator."""

import jax
import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint

import jattn
import torch_bridge
from tests.support.tensors import (
    BF16,
    FP32,
    OPS,
    Recorder,
    arguments_of,
    assert_close,
    assert_equal,
    clone,
    normal,
    numpy,
    on_tensors,
    with_gradients,
)
from torch_bridge import PagedKVCache


@pytest.mark.parametrize("name", OPS)
def test_opcheck_and_the_dispatcher_gives_the_eager_result(place, name):
    function, arguments = getattr(torch_bridge, name), arguments_of(name, place.device)
    eager = with_gradients(function, arguments)
    with Recorder() as recorder:
        assert_close(with_gradients(function, arguments, eager[2]), eager)
        if "cache" in arguments or "pool" in arguments:
            function(**clone(arguments))
    assert {op.name().split("::")[1].removesuffix("_functional") for op, _ in recorder.calls} == {
        name,
        f"{name}_backward",
    }
    for op, given in recorder.calls:
        backward = "backward" in op.name()
        given = on_tensors(lambda x: x.detach().requires_grad_(x.requires_grad and not backward), given)  # noqa: B023
        checks = ["test_schema", "test_faketensor", "test_autograd_registration", "test_aot_dispatch_dynamic"]
        torch.library.opcheck(op, given, test_utils=checks[: 2 if backward else 4], atol=0.05, rtol=0.05)


@pytest.fixture
def compiler(place):
    """Inductor needs half a minute to build C++ for a CPU."""
    torch.compiler.reset()
    return "aot_eager" if place.device == "cpu" else "inductor"


@pytest.mark.parametrize("name", OPS)
def test_a_compiled_op_gives_the_eager_values_and_gradients(place, compiler, name):
    function, arguments = getattr(torch_bridge, name), arguments_of(name, place.device)
    eager = with_gradients(function, arguments)
    compiled = torch.compile(function, fullgraph=True, backend=compiler)
    assert_close(with_gradients(compiled, arguments, eager[2]), eager)


def test_a_compiled_step_updates_the_halves_of_a_cache_for_any_number_of_tokens(place, compiler):
    def step(whole, k, v, page_table, kv_lens, cu_seqlens):
        cache = PagedKVCache(whole[:, 0], whole[:, 1])
        torch_bridge.append_kv(cache, k, v, page_table, kv_lens, cu_seqlens=cu_seqlens)
        return torch_bridge.paged_attention(k, cache, page_table, [7, 2, 16], cu_seqlens_q=cu_seqlens, window=(9, None))

    compiled = torch.compile(step, fullgraph=True, backend=compiler, dynamic=True)
    for tokens, stance in ((19, "default"), (21, "fail_on_recompile")):
        cache, *rest = arguments_of("append_kv", place.device, tokens).items()
        whole = torch.stack([cache[1].k, cache[1].v], 1)
        expected = whole.clone()
        with torch.compiler.set_stance(stance):
            assert_equal((compiled(whole, **dict(rest)), whole), (step(expected, **dict(rest)), expected))


@pytest.mark.slow
def test_a_compiled_step_updates_the_right_layer_of_a_pool(place):
    def step(layers, layer, **arguments):
        return torch_bridge.segmented_linear_attention(**arguments, pool=layers[layer])[0]

    arguments = arguments_of("segmented_linear_attention", place.device)
    layers, compiled = torch.stack([arguments.pop("pool")] * 4), torch.compile(step, fullgraph=True, dynamic=True)
    expected = layers.clone()
    for layer in (2, 3):
        assert_equal((compiled(layers, layer, **arguments), layers), (step(expected, layer, **arguments), expected))


@pytest.mark.slow
def test_a_compiled_step_on_the_halves_of_one_layer_is_right_or_refused(place):
    def step(layer, cache, **arguments):
        torch_bridge.append_kv(PagedKVCache(layer[:, 0], layer[:, 1]), **arguments)

    arguments, layers = arguments_of("append_kv", place.device), normal(3, 32, 2, 8, 2, 16, device=place.device)
    compiled, expected = torch.compile(step, fullgraph=True), layers.clone()
    if torch.__version__ < "2.14":
        with pytest.raises(Exception, match="Inductor misplaces"):
            compiled(layers[1], **arguments)
    else:
        compiled(layers[1], **arguments)
        step(expected[1], **arguments)
    assert_equal(layers, expected)


@pytest.mark.gpu
def test_a_compiled_step_does_not_copy_its_cache(place):
    def step(whole, k, table, lengths):
        cache = torch_bridge.append_kv(PagedKVCache(whole[:, 0], whole[:, 1]), k, k, table, lengths)
        return torch_bridge.paged_attention(k, cache, table, lengths)

    ones = torch.ones(1, 1, dtype=torch.int32, device="cuda")
    arguments = (
        torch.zeros(4096, 2, 16, 2, 64, dtype=BF16, device="cuda"),
        normal(1, 1, 2, 64, device="cuda"),
        ones,
        ones[0],
    )
    for function in (step, torch.compile(step, fullgraph=True)):
        function(*arguments)
        torch.cuda.reset_peak_memory_stats()
        assert_equal(function(*arguments), arguments[1])
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < arguments[0].nbytes / 10


def test_meta_tensors_get_their_shapes():
    out, state = torch_bridge.linear_attention(**arguments_of("linear_attention", "meta"))
    assert (out.shape, out.dtype, state.shape, state.dtype) == ((20, 4, 16), BF16, (3, 2, 16, 16), FP32)


def test_autocast_converts_q_k_and_v_but_no_state(place):
    for name in ("linear_attention", "paged_attention"):
        function, arguments = getattr(torch_bridge, name), arguments_of(name, place.device)
        wide = arguments | {slot: x.float() for slot, x in arguments.items() if slot in ("q", "k", "v")}
        with torch.autocast(place.device, BF16 if name == "linear_attention" else torch.float16):
            got = with_gradients(function, wide)
        assert_equal(got[0], with_gradients(function, arguments, got[2])[0])


def test_dropout_follows_the_generator_also_under_checkpointing(place):
    q = normal(1, 20, 2, 16, device=place.device)

    def drop(q):
        return torch_bridge.attention(q, q, q, dropout_rate=0.5, deterministic=True)

    def seeded(seed, function):
        torch.manual_seed(seed)
        return with_gradients(function, {"q": q}, [q])[:2]

    first = seeded(1, drop)
    assert not torch.equal(first[0][0], seeded(2, drop)[0][0])
    assert not torch.equal(seeded(1, lambda q: [drop(q), drop(q)][1])[0][0], first[0][0])
    assert_equal(seeded(1, lambda q: checkpoint(drop, q, use_reentrant=False)), first)


def test_a_dropout_key_gives_the_pattern_of_jax(place):
    q, key = normal(1, 20, 2, 16, device=place.device), jax.random.PRNGKey(2**31 + 5)
    got = torch_bridge.attention(q, q, q, dropout_rate=0.5, dropout_key=jax.device_get(key))
    assert_close(got, jattn.attention(*[numpy(q)] * 3, dropout_rate=0.5, dropout_key=key))


def test_what_has_no_derivative_raises(place):
    arguments = arguments_of("merge_states", place.device)
    part = arguments["outs"][0].requires_grad_()
    (gradient,) = torch.autograd.grad(torch_bridge.merge_states(**arguments)[0].sum(), part, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((gradient * part).sum(), part)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        torch_bridge.merge_states([torch.autograd.forward_ad.make_dual(part, part)] * 2, arguments["lses"])
