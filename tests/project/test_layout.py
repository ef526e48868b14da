"""The direction of imports, between the packages and between the folders of each."""

import ast
import pkgutil
import subprocess
import sys

import pytest

from jattn._backends import dispatch, xla
from tests import ROOT

# A module imports only from its own entry and from earlier ones. It belongs to the longest entry that starts its name.
LAYERS = [
    *(f"pallas_kernels.{name}" for name in ("core", "problems", "device", "portable")),
    *(f"pallas_kernels.tiled.{name}" for name in ("memory", "query_tiles", "prefill", "decode", "latent")),
    *(f"pallas_kernels.tiled.{name}" for name in ("linear", "gated", "delta", "gated_backward", "backward")),
    "pallas_kernels.tiled",
    *(f"pallas_kernels.hopper.{name}" for name in ("key_copies", "machine", "prefill", "latent")),
    *(f"pallas_kernels.hopper.{name}" for name in ("wide_backward", "backward")),
    "pallas_kernels.hopper",
    "pallas_kernels.mma",
    "pallas_kernels",
    *(
        f"jattn.{name}"
        for name in ("_transforms", "_launches", "_backends", "_inputs", "_flax", "_cache", "_latent_cache")
    ),
    *(f"jattn.{name}" for name in ("_calibrate", "_masks", "_linear", "_softmax", "_serving", "_collective")),
    "jattn",
    "jattn._demo",
    "jattn.__main__",
    *(
        f"torch_bridge.{name}"
        for name in ("_tensors", "_routes", "_masks", "_schema", "_wrap", "_containers", "_cache")
    ),
    *(f"torch_bridge.{name}" for name in ("_latent_cache", "_ops", "compat", "transformers")),
    "torch_bridge",
]
SOURCES = [
    path for name in ("pallas_kernels", "jattn", "torch_bridge") for path in sorted(ROOT.glob(f"{name}/**/*.py"))
]


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def layer_of(name):
    """It is -1 for another library."""
    entries = [entry for entry in LAYERS if f"{name}.".startswith(f"{entry}.")]
    return LAYERS.index(max(entries, key=len)) if entries else -1


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    imports = [(module_of(path), name) for path in SOURCES for name in imports_of(path)]
    assert [(module, name) for module, name in imports if layer_of(name) > layer_of(module)] == []


def test_every_module_has_a_layer_of_its_own():
    loose = {module for module in map(module_of, SOURCES) if "." not in LAYERS[layer_of(module)]}
    assert loose == {"pallas_kernels", "jattn", "torch_bridge"}


def test_descriptions_and_the_xla_backend_load_no_mosaic():
    plain = ("pallas_kernels.core", "pallas_kernels.problems", "jattn")
    modules = [module for module in map(module_of, SOURCES) if module.startswith(plain)]
    program = f"""
import importlib, sys, jax, jattn
for module in {modules}:
    importlib.import_module(module)
x = jax.numpy.ones((1, 4, 1, 8))
jax.grad(lambda x: jattn.attention(x, x, x, backend="xla").sum())(x)
loaded = [name for name in sys.modules if name.startswith(("jax.experimental.mosaic", "pallas_kernels.device"))]
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("family", dispatch.FAMILIES, ids=["hopper", "mma", "portable", "xla"])
def test_a_family_names_functions_that_exist_for_ops_that_xla_has(family):
    assert family.ops.keys() <= xla.FAMILY.ops.keys()
    assert all(callable(pkgutil.resolve_name(name)) for name in family.ops.values())
