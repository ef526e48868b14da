"""Runs a test file as a program, in several processes at once."""

import os
import subprocess
import sys

from tests import ROOT


def outputs_of_processes(script, arguments, devices, seconds=280):
    """One for each list of `arguments`, on so many CPU devices. Each has its own seed for the hashes of strings."""
    path = os.pathsep.join([str(ROOT), *sys.path])
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": path}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([sys.executable, script, *own], env=environment | {"PYTHONHASHSEED": str(i)}, **options)
        for i, own in enumerate(arguments)
    ]
    try:
        outputs = [process.communicate(timeout=seconds)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs
