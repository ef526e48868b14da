"""What only a GPU can show: no access out of bounds, no race, and no harm from hostile index values."""

import os
import shutil
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import oracle
from tests.support.batches import bits
from tests.support.families import FAMILIES, SEEDS, program

pytestmark = [pytest.mark.trust, pytest.mark.timeout(600)]

EACH_PROGRAM = pytest.mark.parametrize(("family", "seed"), [(family, seed) for seed in SEEDS for family in FAMILIES])
REPEATS = 1000

OVERRUN = """
import jax, jax.numpy as jnp
from pallas_kernels.device.launch import launch

def body(index, out, _):
    out[index[0]] = index[0]

jax.block_until_ready(launch("overrun", body, jnp.array([70]), jax.ShapeDtypeStruct((64,), jnp.int32), blocks=1))
"""


def under_memcheck(*arguments):
    """Of JAX's allocators, only this one shows the sanitizer where each array ends."""
    sanitizer = shutil.which("compute-sanitizer")
    assert sanitizer, "this needs the CUDA toolkit's compute-sanitizer on PATH"
    options = "--tool memcheck --padding 4096 --report-api-errors no --kernel-name kns=mosaic --error-exitcode 9"
    options += " --target-processes application-only"  # following XLA's calls of ptxas can stall the sanitizer
    environment = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer="
    command = [sanitizer, *options.split(), sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=580)


def test_memcheck_sees_a_kernel_that_overruns():
    assert "Invalid __global__ write" in under_memcheck("-c", OVERRUN).stdout


@EACH_PROGRAM
def test_memcheck_is_clean(family, seed, pytestconfig):
    card = pytestconfig.getoption("card")
    run = under_memcheck("-m", "tests.support.run_family", family, seed, *[card] * bool(card))
    if card and family == "wide":
        assert "except in Hopper's own kernels" in run.stderr
        return
    assert "ran to the end" in run.stdout and "ERROR SUMMARY: 0 errors" in run.stdout, (
        run.stdout[:4000] + run.stderr[-2000:]
    )


def assert_close(got, want, name):
    """Row by row, since a long request's are much smaller than a short one's."""
    got, want = (np.atleast_2d(oracle.stored_values(x)) for x in (got, want))
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (got, want)), name)
    error, size = (np.linalg.norm(np.where(np.isfinite(want), x, 0), axis=-1) for x in (got - want, want))
    np.testing.assert_array_less(error, 0.03 * size + 0.01 * size.max() + 1e-6, name)


def assert_same_rows_changed(got, want, before, name):
    changed, allowed = ((bits(x) != bits(before)).any(axis=-1) for x in (got, want))
    assert not (changed & ~allowed).any(), name


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("family", "seed"), [*EACH_PROGRAM.args[1], ("serving", 3)])
def test_hostile_indices_mean_the_same_as_on_xla(family, seed):
    """The contract suite holds XLA's results to the oracle, and to the docs' rules for bad values."""
    chosen = program(family, seed)
    runs, values = [chosen.jitted(backend) for backend in ("mosaic", "xla")], jax.device_put(chosen.values)
    for turn, indices in enumerate([chosen.indices, *map(chosen.hostile, range(20))]):
        got, want = (run(values, indices) for run in runs)
        for name in want:
            where = f"{name}, turn {turn}"
            for leaves in zip(*map(jax.tree.leaves, (got[name], want[name])), strict=True):
                assert_close(*leaves, where)
            if name in values:
                for leaves in zip(*map(jax.tree.leaves, (got[name], want[name], values[name])), strict=True):
                    assert_same_rows_changed(*leaves, where)


@pytest.fixture
def busy_memory():
    """Copies on a stream of their own take the bandwidth, empty the L2 cache, and take multiprocessors at odd times."""
    torch, done = pytest.importorskip("torch"), threading.Event()

    def copy():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            source, target = torch.empty(2, 2**27, dtype=torch.uint8, device="cuda")
            while not done.is_set():
                for _ in range(8):
                    torch.bitwise_not(source, out=target)
                stream.synchronize()

    (thread := threading.Thread(target=copy)).start()
    yield
    assert thread.is_alive()
    done.set()
    thread.join()


@EACH_PROGRAM
def test_the_bits_repeat_under_memory_pressure(family, seed, request):
    """Between calls, the memory that they take their buffers from is filled with other bytes."""
    chosen = program(family, seed)
    run, arguments = chosen.jitted("mosaic"), jax.device_put((chosen.values, chosen.indices))
    litter = jax.jit(lambda turn: [jnp.full(4**size, turn * 37, jnp.uint8) for size in (*range(4, 14), *range(4, 12))])

    def ordered_results():
        return jax.tree.leaves({name: x for name, x in run(*arguments).items() if name not in chosen.unordered})

    @jax.jit
    def differences(count, got, first):
        as_bits = ([jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in xs] for xs in (got, first))
        return count + sum((x != y).sum() for x, y in zip(*as_bits, strict=True))

    first, count = ordered_results(), jnp.int32(0)
    request.getfixturevalue("busy_memory")
    for turn in range(REPEATS):
        litter(np.uint8(turn % 256))
        count = differences(count, ordered_results(), first)
    assert count == 0
