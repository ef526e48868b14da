"""Installs the last commit in clean environments outside the checkout, and runs the demo there."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT

UV = Path(sys.executable).with_name("uv")
CAN_INSTALL = UV.exists() and (ROOT / ".git").exists()

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not CAN_INSTALL, reason="needs a git checkout, and the environment that make creates"),
]

BRIDGE = """
import torch_bridge, torch
from torch_bridge.compat.flash_attn import flash_attn_func
x = torch.ones(1, 4, 1, 8, dtype=torch.bfloat16)
assert torch_bridge.attention(x, x, x).equal(x) and flash_attn_func(x, x, x).equal(x)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_with_and_without_torch(source, tmp_path):
    def run(*command, check=True):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    python, url = tmp_path / "env/bin/python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "checkout")
        run(UV, "build", "--python", sys.executable, "--out-dir", "dist", "checkout")  # by way of the sdist
        url = next(tmp_path.glob("dist/*.whl")).as_uri()
    run(UV, "venv", "--python", sys.executable, "env")
    for extras in ("", "[torch]"):
        run(
            UV, "pip", "install", "--python", python, "--constraint", ROOT / "constraints.txt", f"jattn{extras} @ {url}"
        )
        assert run(python, "-I", "-c", "import jattn; print(jattn.__file__)").stdout.startswith(str(tmp_path / "env"))
        assert run(python, "-I", "-m", "jattn").stdout.count("gradient") == 7
        bridge = run(python, "-I", "-c", BRIDGE, check=bool(extras))
        assert extras or "jattn[torch]" in bridge.stderr
