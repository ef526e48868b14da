"""Runs every test that takes `backend`, or for torch `place`, on each way of running an op that this machine has."""

import gc
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # keeps a CUDA plugin available for compiling offline
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JATTN_CACHE_DIR", os.path.join(tempfile.gettempdir(), "jattn-tests"))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # there is a worker for each core
# Each interpreted warpgroup blocks one of XLA's CPU threads at a barrier, so a thread per core can deadlock.
os.environ.setdefault("PJRT_NPROC", "8")
# Tracing makes so many objects that collecting at the default rate takes a quarter of the time.
gc.set_threshold(100_000, 50, 100)

import hypothesis
import jax
import pytest
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import mosaic_gpu as plgpu

import jattn

pytest.register_assert_rewrite("tests.support")
from tests.support import cards
from tests.support.selection import Selection

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=["explicit", "generate"],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
INTERPRETER = jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12, 1)


def keeping_signs(select):
    """Makes Mosaic's `select` fail where it would lose an integer's sign. Only a GPU would show that otherwise."""

    def checked(condition, on_true, on_false):
        result = select(condition, on_true, on_false)
        assert result.is_signed == on_true.is_signed, "use pallas_kernels.integers.choose in place of jnp.where"
        return result

    return checked


FragmentedArray.select = keeping_signs(FragmentedArray.select)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that are marked slow")
    parser.addoption("--trust", action="store_true", help="also run the tests that are marked so")
    parser.addoption("--card", choices=cards.OLDER, help="run the kernels of that card, as it would get them")


def pytest_configure(config):
    config.pluginmanager.register(Selection(config, HOPPER))
    jax.config.update("jax_default_matmul_precision", "highest")  # the tests of TF32 ask for it
    if config.getoption("card"):
        cards.stand_in_for(config.getoption("card"), pytest.MonkeyPatch())


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        plain = [] if "kernels" in metafunc.fixturenames or metafunc.config.getoption("card") else ["xla"]
        metafunc.parametrize("backend", plain + ["interpreter"] * INTERPRETER + ["mosaic"] * HOPPER, indirect=True)
    if "place" in metafunc.fixturenames:
        metafunc.parametrize("place", ["direct", "dlpack"] if HOPPER else ["cpu"], indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The cards with the least shared memory refuse scans over 128 wide, and all but a Hopper heads over 256."""
    try:
        return (yield)
    except (ValueError, jattn.FallbackWarning) as error:
        refused = re.search(r"for this scan in the shared memory of .*, got (\d+)", str(error))
        if item.config.getoption("card") in ("A10", "L40S") and refused and int(refused[1]) > 128:
            pytest.xfail(str(error))
        if item.config.getoption("card") and "except in Hopper's own kernels" in str(error):
            pytest.xfail(str(error))
        raise


def pytest_runtest_setup(item):
    # On a CPU, most programs are small and run once, so optimising them would take longer than it saves.
    jax.config.update(
        "jax_disable_most_optimizations", jax.default_backend() == "cpu" and not item.get_closest_marker("offline")
    )


@pytest.fixture
def optimised():
    """Is for a test that runs long enough on a CPU for XLA's optimisations to pay."""
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each program that is kept for a CPU takes several memory maps, and Linux gives a process 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        forget_the_bridges_programs()
        jax.clear_caches()
        gc.collect()


def forget_the_bridges_programs():
    functions = sys.modules.get("torch_bridge._ops.functions")
    for caller in functions.CALLERS.values() if functions else ():
        caller.shortcuts.__init__()
        for runner in (caller.run.forward, caller.run._backward):
            runner.__init__(runner.pass_)
    if functions:
        sys.modules["torch_bridge._ops.resident"].get.cache_clear()


@pytest.fixture
def backend(request):
    family = "mosaic_mma" if request.config.getoption("card") else "mosaic"
    if request.param != "interpreter":
        yield family if request.param == "mosaic" else request.param
        return
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import reset_gpu_interpret_mode_state

    with plgpu.force_gpu_interpret_mode():
        yield family
    reset_gpu_interpret_mode_state()  # a kernel that raised would leave its memory to the next test


@pytest.fixture
def kernels(backend):
    """Is `backend` for a test that has no meaning on XLA."""
    return backend


@pytest.fixture
def place(request, monkeypatch):
    from tests.support.places import Place

    with Place(request.param, monkeypatch) as place:
        yield place


@pytest.fixture
def deterministic_algorithms():
    import torch

    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)
