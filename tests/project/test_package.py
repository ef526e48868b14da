"""What programs written against a release rely on."""

import functools
import inspect
import re
import subprocess
import sys
import typing

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jattn
from jattn import __main__ as demo
from pallas_kernels.core import jax_private
from tests import ROOT
from tests.support.signatures import CODINGS, SIGNATURES, signature


def test_the_public_signatures():
    assert set(jattn.__all__) == {*SIGNATURES, "FallbackWarning"}
    assert {name: signature(getattr(jattn, name)) for name in SIGNATURES} == SIGNATURES
    sizes = "num_pages, page_size, num_kv_heads, head_dim"
    assert signature(jattn.PagedKVCache.empty) == f"({sizes}, dtype, *, v_head_dim=None, layout='NHD', {CODINGS})"
    assert (
        signature(jattn.LatentCache.empty)
        == "(num_pages, page_size, dtype, *, latent_dim=512, rope_dim=64, scale=None)"
    )


PUBLIC = [getattr(jattn, name) for name in SIGNATURES] + [jattn.PagedKVCache.empty, jattn.LatentCache.empty]


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__qualname__)
def test_a_public_function_explains_each_argument_and_has_a_real_type(function):
    declared = inspect.signature(function)
    assert re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE) == list(declared.parameters)
    assert declared.return_annotation is not typing.Any
    for overload in typing.get_overloads(function):
        *named, options = inspect.signature(overload).parameters.values()
        (keywords,) = typing.get_args(options.annotation)
        assert {parameter.name for parameter in named} | keywords.__annotations__.keys() == declared.parameters.keys()


def test_importing_needs_no_torch_touches_no_device_and_changes_no_setting():
    program = """
import os, sys, jax
os.environ.pop("MOSAIC_GPU_CUDA_ROOT", None)  # importing Mosaic sets it, as the parent process has done
settings, environment = dict(jax.config.values), dict(os.environ)
import jattn
assert "torch" not in sys.modules
assert not jax._src.xla_bridge.backends_are_initialized()
assert settings.items() <= jax.config.values.items() and environment == os.environ
sys.modules["torch"] = None  # as if it were not installed
try:
    import torch_bridge
except ImportError as error:
    sys.exit("pip install 'jattn[torch]'" not in str(error))
sys.exit("torch_bridge did not need torch")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=False).returncode == 0


def test_private_names_stand_in_one_module_of_each_package():
    sources = [path for name in ("jattn", "pallas_kernels", "torch_bridge") for path in ROOT.glob(f"{name}/**/*.py")]
    private = [path.name for path in sources if re.search(r"\b(jax|torch)\._[a-zA-Z]", path.read_text())]
    assert sorted(private) == ["jax_private.py", "mosaic_private.py", "private.py"]
    constructors = [path.name for path in sources if re.search(r"\b_registers=|_check_canonical", path.read_text())]
    assert constructors == ["mosaic_private.py"]


def test_private_jax_names_have_not_moved():
    assert not jax_private.interpreting()
    with plgpu.force_gpu_interpret_mode():
        assert jax_private.interpreting()
    with jax_private.unchecked_varying_axes():
        assert not jax.config.values["check_vma"] and not jax_private.checks_varying_axes()
    assert jax_private.explicit_axes_of_vmap() == frozenset()
    devices, tile = jax.devices("cpu")[:4], np.array([1, 0, 0, 1])
    assert jax_private.spread_over(devices).num_devices == 4
    sharding = jax_private.tiled_like(jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P()), [1, 2], tile)
    np.testing.assert_equal(
        jax_private.tiles_of(jax.ShapeDtypeStruct((3, 2), int, sharding=sharding)), [(1, 0), (2, tile)]
    )


def test_the_demo_reports_a_wrong_result(capsys, monkeypatch):
    def doubled(*sizes, cases=demo.core.cases):
        yield (case := next(cases(*sizes)))._replace(expected=2 * case.expected)

    monkeypatch.setattr(demo.core, "cases", doubled)
    monkeypatch.setattr(demo.core, "gradient_cases", lambda *sizes: ())
    monkeypatch.setattr(demo.hybrid, "cases", lambda *sizes: ())
    assert demo.main() == 1
    printed = capsys.readouterr()
    assert "5.0e-01" in printed.out and "FAILED" in printed.err


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_the_demo(capsys):
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in list(SIGNATURES)[: list(SIGNATURES).index("PagedKVCache")])
    assert printed.count("gradient") == 7
    assert "mla_attention" in printed and jax.__version__ in printed


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("api", "masks", "training", "serving", "recurrent", "quantisation", "latent", "models")
        ),
    ],
)
def test_the_code_in_the_docs_runs(page):
    if page == "docs/models.md":
        pytest.importorskip("flax")
    run_samples(page)


def test_the_code_on_meshes_runs(monkeypatch):
    monkeypatch.setattr(jax, "make_mesh", functools.partial(jax.make_mesh, devices=jax.devices("cpu")))
    with jax.default_device(jax.devices("cpu")[0]):
        run_samples("docs/sharding.md")


def run_samples(page):
    """Those that need torch run in test_torch_package.py."""
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert samples
    exec("\n".join(sample for sample in samples if "import torch" not in sample), {})


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == jattn.__version__
