"""Builds the program for one range of sizes: traces the call, lowers its kernels, and has them compiled meanwhile."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from jattn._launches import kernels, launch_list, program
from jattn._launches.machine_code import machine_code
from jattn._launches.program import Launch, Program
from pallas_kernels.core import sizes
from pallas_kernels.core.target import Target


class Building(NamedTuple):
    """A program whose guards are known, while its kernels are still being compiled."""

    program: Program
    machine_code: list[Future[bytes]]

    def finish(self) -> Program:
        codes = (future.result() for future in self.machine_code)
        steps = (x._replace(machine_code=next(codes)) if isinstance(x, Launch) else x for x in self.program.steps)
        return self.program._replace(steps=tuple(steps))


def start(
    function: Callable[..., Any],
    types: Sequence[Any],
    updates: Mapping[int, int],
    leads: Sequence[int],
    scope: sizes.Scope,
    device: Any,
) -> Building:
    """Raises `NeedsXla`, before it has lowered anything, if the function cannot be launched directly.

    See `read_launches` for `updates`, and `assemble` for `leads`. The sizes belong to the scope.
    """
    launches = launch_list.read_launches(function, types, updates, Target.of("cuda", [device]))
    described = []
    codes = []
    for step in (step for step in launches.steps if step.kind == "launch"):
        lowered = kernels.lower(step, scope, device)
        described.append(lowered.kernel)
        codes.append(_compilers().submit(machine_code, lowered.program))
    return Building(program.assemble(launches, described, leads, scope), codes)


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="jattn")
