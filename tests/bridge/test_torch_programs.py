"""The parts of a direct launch that need no GPU: finding a call's sizes, and the store."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

import torch_bridge
from jattn._launches.program import Program
from pallas_kernels.core.views import View
from tests.support.tensors import normal
from torch_bridge._routes import store
from torch_bridge._tensors import operands, pattern


def lying(seed, sizes):
    """Returns a view whose form follows the seed. The sizes are its first two, and the room around it."""
    draw = random.Random(seed)
    batch, length, spare = sizes
    shape = [batch, length, draw.choice([1, 4]), draw.choice([32, 64])]
    order = [*draw.sample(range(3), 3), 3]
    before, after = ([draw.choice([0, 0, 2 + spare * (i < 2)]) * (i < 3) for i in range(4)] for _ in "ab")
    whole = [shape[i] + before[i] + after[i] for i in order]
    base = (
        torch.arange(torch.Size(whole).numel(), dtype=torch.float32).view(whole).permute([*map(order.index, range(4))])
    )
    return base[tuple(slice(first, first + size) for first, size in zip(before, shape, strict=True))]


def test_a_pattern_finds_where_another_tensor_lies_or_refuses_it(monkeypatch):
    monkeypatch.setattr(pattern, "GPU_ALIGNMENT", 64)
    matched = 0
    for seed in range(300):
        example = lying(seed, (3, 7, 1))
        operand = operands.enter("x", example, example.device).operand
        if operand.view is None:
            continue
        own = pattern.Pattern()
        view = own.view(own.shape(operand.shape, ["batch", "keys", None, None], 0, is_view=True), operand)
        spelled, match = eval(own.function((view.shape, view.axes, view.base, view.starts))), own.matcher()
        assert match([example]) == tuple(own.examples) and View(*spelled(*own.examples)) == operand.view
        others = [lying(seed, sizes) for sizes in ((2, 9, 1), (5, 2, 4), (3, 7, 0), (1, 7, 1), (4, 1, 2))]
        for other in [*others, *(lying(seed + i, (3, 7, 1)) for i in range(1, 20))]:
            if (sizes := match([other])) is not None:
                matched += 1
                found = operand._replace(shape=tuple(other.shape), view=View(*spelled(*sizes)))
                base = found.base_of(other)  # it raises if that reaches past the memory
                assert base.data_ptr() % 64 == 0 and (found.view.read(base.numpy()) == other.numpy()).all()
    assert matched > 600


def program(number, nbytes=0):
    return Program("", (f"program {number}",), 0, (), (), (), (bytes(nbytes),), ())


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JATTN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jattn"


def stored(description):
    return sorted(store.load(description, set()))


def test_a_program_comes_back_whole_or_not_at_all(folder):
    for number in range(2):
        store.save("a call", program(number))
    assert stored("a call") == [program(0), program(1)] and stored("another") == []
    assert list(store.load("a call", {store.name_of(program(0))})) == [program(1)]
    for path, damage in zip(folder.rglob("*.program"), (b"", b"\xff" * 99), strict=True):
        path.write_bytes(path.read_bytes()[:-5] + damage)
    assert stored("a call") == []


@pytest.mark.parametrize("change", ["source", "ptxas", "flags"])
def test_a_program_is_good_only_for_what_made_it(folder, monkeypatch, change):
    store.save("a call", program(0))
    {
        "source": lambda: monkeypatch.setattr(store.source_digest, "digest", lambda: "another"),
        "ptxas": lambda: monkeypatch.setattr(store, "_assemblers", lambda: [(1, 2)]),
        "flags": lambda: monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_cuda_data_dir=elsewhere"),
    }[change]()
    assert stored("a call") == []


def test_the_store_is_private(folder):
    store.save("a call", program(0))
    assert [path.stat().st_mode & 0o077 for path in folder.rglob("*")] == [0, 0, 0]
    store.root().chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert stored("a call") == []


def test_the_store_can_be_turned_off_and_a_call_survives_one_that_cannot_be_made(folder, monkeypatch):
    monkeypatch.setenv("JATTN_CACHE_DIR", "")
    store.save("a call", program(0))
    assert not folder.exists() and stored("a call") == []
    folder.touch()
    monkeypatch.setenv("JATTN_CACHE_DIR", str(folder))
    with pytest.warns(UserWarning, match="cannot keep compiled kernels.*JATTN_CACHE_DIR"):
        store.save("a call", program(0))


def test_what_has_gone_unused_longest_makes_room(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 35_000)
    for number in range(3):
        store.save(f"call {number}", program(number, 10_000))
        os.utime(next(folder.rglob(f"{store.name_of(program(number))}*")), (number, number))
    assert stored("call 0")
    store.save("call 3", program(3, 10_000))
    assert [len(stored(f"call {number}")) for number in range(4)] == [1, 0, 1, 1] and len(os.listdir(store.root())) == 3


@pytest.mark.filterwarnings("error")
def test_writers_and_readers_need_no_turns(folder, monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 300_000)

    def work(number):
        store.save(f"call {number % 5}", program(number % 7, 50_000))
        return all(x == program(x.lines[0][-1], 50_000) for x in stored(f"call {number % 3}"))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(400)))


def test_precompile_on_a_cpu_makes_its_call_and_names_mistakes():
    x = normal(1, 3, 1, 8)
    assert torch_bridge.precompile(torch_bridge.attention, x, x, x, causal=True, max_tokens=64) == 0
    with pytest.raises(ValueError, match="needs at least one of max_tokens"):
        torch_bridge.precompile(torch_bridge.attention, x, x, x)
    with pytest.raises(ValueError, match="max_requests must be an integer >= 1, got 0"):
        torch_bridge.precompile(torch_bridge.attention, x, x, x, max_requests=0)
    with pytest.raises(ValueError, match="called no op"):
        torch_bridge.precompile(torch.relu, x, max_tokens=64)
    with pytest.raises(TypeError, match=r"takes the op itself"):
        torch_bridge.precompile("attention", x, x, x, max_tokens=64)
