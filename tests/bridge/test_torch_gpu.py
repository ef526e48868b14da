"""Streams, memory and CUDA graphs."""

import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import pytest

torch = pytest.importorskip("torch")

import torch_bridge
from tests.support.sweeps import captured
from tests.support.tensors import (
    BF16,
    FP32,
    OPS,
    arguments_of,
    assert_close,
    assert_equal,
    clone,
    ints,
    normal,
    with_gradients,
)
from torch_bridge import PagedKVCache, configure, to_jax, to_torch

pytestmark = pytest.mark.gpu

from tests import ROOT

MILLISECOND = 1_800_000  # in cycles


def sevens(v):
    return torch_bridge.attention(*[torch.zeros_like(v)] * 2, v)


def test_inputs_written_on_a_side_stream_and_freed_at_once(place):
    outs = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(200):
            v = torch.zeros(1, 512, 4, 64, dtype=BF16, device="cuda")
            torch.cuda._sleep(MILLISECOND)
            outs.append(sevens(v.fill_(7)))
            del v
            [torch.full_like(outs[-1], torch.nan) for _ in range(3)]
        assert (torch.stack(outs) == 7).all()


def test_an_output_that_is_dropped_while_it_is_still_to_be_read(place):
    v = torch.full((1, 512, 4, 64), 7, dtype=BF16, device="cuda")
    other = -v
    for _ in range(10):
        out = sevens(v)
        torch.cuda._sleep(20 * MILLISECOND)
        read = out.clone()
        del out
        sevens(other)
        assert (read == 7).all()


def test_an_array_that_is_dropped_while_torch_is_still_to_read_it():
    fill = jax.jit(lambda x: jnp.full(2**20, x))
    for _ in range(10):
        tensor = to_torch(fill(7.0))[5:]
        torch.cuda._sleep(20 * MILLISECOND)
        read = tensor.clone()
        del tensor
        fill(-1.0).block_until_ready()
        assert (read == 7).all()
    torch.cuda.synchronize()
    before = jax.devices()[0].memory_stats()["bytes_in_use"]
    for _ in range(100):
        to_torch(fill(7.0)).sum().item()
    assert jax.devices()[0].memory_stats()["bytes_in_use"] <= before + 2 * 2**22


def test_a_tensor_that_is_dropped_while_jax_is_still_to_read_it():
    square = jnp.zeros((8192, 8192))
    slow_read = jax.jit(lambda x, square: x + (square @ square @ square).max())
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            tensor = torch.zeros(2**20, device="cuda")
            torch.cuda._sleep(MILLISECOND)
            read = slow_read(to_jax(tensor.fill_(7)), square)
            del tensor
            [torch.full((2**20,), -1.0, device="cuda") for _ in range(3)]
            assert (read == 7).all()


def test_the_host_does_not_wait(place):
    arguments = arguments_of("paged_attention", "cuda") | {"kv_lens": [7, 2, 20], "window": (9, None)}
    double = torch_bridge.wrap(lambda x: 2 * x)

    def work():
        with place.allowing_dlpack():
            return with_gradients(torch_bridge.paged_attention, arguments), to_torch(to_jax(double(arguments["q"])))

    work()
    torch.cuda.synchronize()
    torch.cuda._sleep(3000 * MILLISECOND)
    asleep = torch.cuda.current_stream().record_event()
    work()
    assert not asleep.query()


def test_threads_call_at_once_on_their_own_streams(place):
    inputs, outs = [torch.full((1, 512, 4, 64), n, dtype=BF16, device="cuda") for n in range(4)], {}
    sevens(inputs[0])
    torch.cuda.synchronize()

    def work(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs[n] = all((x == n).all() for x in [sevens(inputs[n]) for _ in range(50)])

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert outs == dict.fromkeys(range(4), True)


def test_memory_is_flat(place):
    arguments, used = arguments_of("paged_attention", "cuda"), []
    for _ in range(2):
        for _ in range(1000):
            torch_bridge.paged_attention(**arguments)
        torch.cuda.synchronize()
        used.append(torch.cuda.memory_allocated() + jax.devices()[0].memory_stats()["bytes_in_use"])
    assert used[1] < used[0] + 2**19  # a leak of outputs would be five times that


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.filterwarnings("ignore::jattn.FallbackWarning")
def test_xla_makes_no_copy_of_the_halves_of_a_cache(dtype):
    whole, k = (
        torch.zeros(2**15, 2, 16, 8, 128, dtype=dtype, device="cuda"),
        normal(1, 1, 8, 128, dtype=dtype, device="cuda"),
    )
    cache, table, lengths = PagedKVCache(*whole.unbind(1)), ints([[2**15 - 1]], "cuda"), ints([1], "cuda")
    before = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    torch.cuda.reset_peak_memory_stats()
    with configure(direct_launch=False, strict=True):
        torch_bridge.append_kv(cache, k, 2 * k, table, lengths)
        assert_equal(torch_bridge.paged_attention(k, cache, table, lengths), 2 * k)
    assert_equal(whole[-1, :, 0], torch.cat([k[0], 2 * k[0]]))
    assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] <= max(before, whole.nbytes / 4)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < whole.nbytes / 4


@pytest.mark.parametrize("name", OPS)
def test_the_xla_backend_gives_what_the_kernels_do(name):
    function, arguments = getattr(torch_bridge, name), arguments_of(name, "cuda")
    expected = with_gradients(function, arguments | {"backend": "mosaic"})
    assert_close(with_gradients(function, arguments | {"backend": "xla"}, expected[2]), expected)


@pytest.mark.parametrize(("chosen", "direct"), [("xla", False), ("mosaic", False), ("mosaic", True)])
def test_a_layer_of_a_large_pool_is_not_copied_even_for_training(chosen, direct):
    layers, x = torch.zeros(2**13, 2, 4, 128, 128, device="cuda"), normal(1, 2, 4, 128, device="cuda").requires_grad_()
    before = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    torch.cuda.reset_peak_memory_stats()
    with configure(direct_launch=direct):
        out, _ = torch_bridge.segmented_linear_attention(x, x, x, 0.1, layers[:, 1], [2**13 - 1], backend=chosen)
        out.sum().backward()
    assert jax.devices()[0].memory_stats()["peak_bytes_in_use"] <= max(before, layers.nbytes / 4)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < layers.nbytes / 4
    assert layers[-1, 1].any() and not layers[-1, 0].any() and x.grad.any()


def test_a_graph_of_append_and_decode_replays_as_lengths_grow():
    whole = torch.full((64, 2, 16, 2, 128), torch.nan, dtype=BF16, device="cuda")
    cache, qkv = PagedKVCache(*whole.unbind(1)), normal(2, 1, 12, 128, device="cuda")
    (q, k, v), table = qkv.split([8, 2, 2], 2), torch.randperm(64, dtype=torch.int32, device="cuda").view(2, 32)
    lengths, history = torch.zeros(2, dtype=torch.int64, device="cuda"), []

    def step():
        torch_bridge.append_kv(cache, k, v, table, lengths.add_(1))
        return torch_bridge.paged_attention(q, cache, table, lengths, window=(400, None))

    graph, out = captured(step)
    lengths.zero_()
    for _ in range(500):
        history.append(qkv.normal_().float())
        graph.replay()
        keys, values = torch.cat(history[-401:], 1)[:, :, 8:].transpose(1, 2).chunk(2, 1)
        want = torch.nn.functional.scaled_dot_product_attention(
            q.float().transpose(1, 2), keys, values, enable_gqa=True
        )
        assert_close(out, want.transpose(1, 2).to(BF16))


def test_a_graph_of_both_passes_replays_with_new_dropout():
    q, k, v = (normal(2, 2048, 8, 64, device="cuda").requires_grad_() for _ in "qkv")

    def step():
        out = torch_bridge.attention(q, k, v, causal=True, dropout_rate=0.1, deterministic=True)
        return out.detach(), *torch.autograd.grad(out.sum(), (q, k, v))

    with torch.cuda.stream(torch.cuda.Stream()):
        graph, results = captured(step)
        seen = []
        for seed in (1, 2):
            torch.manual_seed(seed)
            graph.replay()
            seen.append(clone(results))
            torch.manual_seed(seed)
            assert_equal(results, step())
    assert not torch.equal(seen[0][0], seen[1][0])


def test_what_a_graph_cannot_capture_raises():
    q = normal(1, 33, 2, 24, device="cuda")
    for message, launch, options in (("DLPack", False, {}), ("on the host", True, {"kv_lens": [1]})):
        with configure(direct_launch=launch), pytest.raises(RuntimeError, match=message):
            captured(lambda: torch_bridge.attention(q, q, q, **options))  # noqa: B023
    with pytest.raises(RuntimeError, match="not compiled yet"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch_bridge.attention(q, q, q, softcap=1.2345)


@pytest.mark.parametrize("imports", ["torch, torch_bridge, jax", "jax, jattn, torch, torch_bridge"])
def test_jax_leaves_the_memory_to_torch(imports):
    """Other tests share the GPU, so this asks JAX what it holds. The benchmark allocates 60 GB."""
    program = f"""
import {imports}
q = torch.ones(1, 1, 1, 8, dtype=torch.bfloat16, device="cuda")
torch_bridge.wrap(lambda x: (x @ x.mT).sum())(torch_bridge.attention(q, q, q)).item()
jax.numpy.ones(8).block_until_ready()
assert 0 < jax.devices()[0].memory_stats()["pool_bytes"] < 2**30
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


def test_a_second_process_finds_the_programs_of_the_dlpack_route_in_jaxs_cache(tmp_path):
    program = """
import sys, jax, torch, torch_bridge
torch_bridge.configure(direct_launch=False)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
v = torch.full((1, 9, 1, 8), 7, dtype=torch.bfloat16, device="cuda")
assert (torch_bridge.attention(v, v, v) == 7).all()
print(events.count("/jax/compilation_cache/cache_misses"))
"""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        int(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment)) for _ in "ab"
    )
    assert (first, second) == (1, 0)


def test_the_callers_context_stays_current():
    """A second context on the one GPU stands for another GPU's. The process is new, so JAX starts under it."""
    program = """
import ctypes, jax, torch, torch_bridge
q = torch.ones(1, 8, 1, 8, dtype=torch.bfloat16, device="cuda")
driver, mine, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
assert driver.cuCtxCreate_v2(ctypes.byref(mine), 0, 0) == 0

def through_dlpack():
    with torch_bridge.configure(direct_launch=False):
        torch_bridge.attention(q, q, q)

double = torch_bridge.wrap(lambda x: 2 * x)
calls = lambda: torch_bridge.attention(q, q, q), through_dlpack, lambda: double(q), lambda: torch_bridge.to_jax(q)
for number, call in enumerate(2 * calls):
    call()
    driver.cuCtxGetCurrent(ctypes.byref(current))
    assert current.value == mine.value, number
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize(("direct", "rooms"), [(True, range(20, 260, 40)), (False, range(300, 900, 40))])
def test_running_out_of_memory_leaves_the_pool_as_it_was(direct, rooms):
    pool, slots = torch.zeros(2, 8, 128, 128, device="cuda"), ints([0, 1], "cuda")
    total, outcomes = torch.cuda.get_device_properties(0).total_memory, set()
    with configure(direct_launch=direct):
        x = torch.ones(2, 30000, 8, 128, dtype=BF16, device="cuda")  # through DLPack it is padded to a bucket
        torch_bridge.segmented_linear_attention(x, x, x, 0.0, pool, slots)
        for room in rooms:
            pool.zero_()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room * 2**20) / total)
            try:
                with torch.cuda.use_mem_pool(torch.cuda.MemPool()):  # other tests leave free room in reserved memory
                    torch_bridge.segmented_linear_attention(x, x, x, 0.0, pool, slots)
                ran = True
            except torch.OutOfMemoryError:
                ran = False
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
            outcomes.add((ran, pool.max().item()))
    assert outcomes == {(False, 0), (True, 30000)}


def test_a_launch_that_the_driver_refuses_raises():
    """It refuses all work for a stream whose capture has failed."""
    program = """
import ctypes, os, pytest, torch, torch_bridge
q, driver = torch.ones(1, 8, 1, 8, dtype=torch.bfloat16, device="cuda"), ctypes.CDLL("libcuda.so.1")
with torch.cuda.stream(stream := torch.cuda.Stream()):
    for _ in range(3):
        torch_bridge.attention(q, q, q)
    handle = ctypes.c_void_p(stream.cuda_stream)
    assert driver.cuStreamBeginCapture_v2(handle, 2) == 0 and driver.cuStreamSynchronize(handle) != 0
    with pytest.raises(RuntimeError, match="CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"):
        torch_bridge.attention(q, q, q)
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
