"""Every process traces a call to the same program. This file is also the program of those processes.

Python orders a set of strings differently in each. If that order reached a program, the processes of one mesh could
wait for each other for ever, and a compilation cache would miss.
"""

import hashlib
import re
import sys

import jax
import pytest

from tests.support.batches import SLOW
from tests.support.meshes import mesh_of, placed
from tests.support.processes import outputs_of_processes
from tests.support.sharded_calls import ALONG_AN_AXIS, EVERY


@pytest.mark.parametrize("names", [["dense"], SLOW(list(EVERY))], ids=["dense", "all"])
def test_a_program_does_not_depend_on_the_hash_seed(names):
    outputs = outputs_of_processes(__file__, [names] * 2, devices=8)
    first, second = ([line for line in output.splitlines() if line.startswith("digest")] for output in outputs)
    assert len(first) == len(names) and first == second


def main(*names):
    mesh = mesh_of("Explicit", b=2, h=4)
    for name in names:
        call = EVERY[name]
        program = call.with_gradients(call.program("xla", mesh if name in ALONG_AN_AXIS else None))
        text = jax.jit(program).lower(placed(mesh, call.values, call.letters)).as_text()
        text = re.sub(r'backend_config = "\d+"', "", text)  # the address of JAX's callback for custom partitioning
        print(f"digest of {name}: {hashlib.sha256(text.encode()).hexdigest()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
