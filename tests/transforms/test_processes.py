"""Two processes, joined by `jax.distributed`, each with four of a mesh's devices. This file is also their program."""

import socket
import sys

import jax
import pytest

from tests.support.batches import SLOW
from tests.support.processes import outputs_of_processes

GROUPS = 6  # each well inside the time-out


@pytest.mark.parametrize("choice", ["spread", *(SLOW(f"group {i}") for i in range(GROUPS))])
def test_across_two_processes(choice):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    outputs = outputs_of_processes(__file__, [[address, str(i), choice] for i in range(2)], devices=4)
    assert all("passed on 8 devices" in output for output in outputs)


def main(address, number, choice):
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    from tests.support.meshes import mesh_of
    from tests.support.sharded_calls import ALONG_AN_AXIS, CALLS, EVERY, UNDER_JIT

    # The mesh axis "b" runs across the processes.
    for name in [choice] if choice in EVERY else list(EVERY)[int(choice.removeprefix("group ")) :: GROUPS]:
        call, want = EVERY[name], EVERY[name].expected("xla")
        for kind in ["Auto", "Explicit"] * (name in CALLS | UNDER_JIT):
            call.check(mesh_of(kind, b=2, h=4), call.program("xla"), want)
        if name in CALLS | ALONG_AN_AXIS:
            call.check(mesh := mesh_of("Explicit", b=2, h=4), call.program("xla", mesh), want)
    print(f"passed on {jax.device_count()} devices")


if __name__ == "__main__":
    main(*sys.argv[1:])
