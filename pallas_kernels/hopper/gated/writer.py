"""What a chunk's tokens write to the state, which is all that the rules of the gated scan differ in."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from jax import Array

from pallas_kernels.hopper.gated.run import Chunk
from pallas_kernels.hopper.linear.chunks import RoundedWeights


class Writer(Protocol):
    """A scanner's tiles here are [64 value columns, 64 tokens]. It runs a product of its own between the two halves."""

    name: ClassVar[str]  # that the kernels' names start with
    recalls: ClassVar[bool]  # whether keys read the state

    def allocate(self, stages: int) -> Any:
        """Returns the shared memory in which `solve` leaves its result."""

    def solve(self, chunk: Chunk, overlaps: Array) -> None:
        """Runs in a solver, if keys read the state. `overlaps[i, j]` is what key i reads of a 1 that token j writes."""

    def begin(self, chunk: Chunk, state: RoundedWeights, values: Callable[[], Array]) -> Any:
        """Returns what `finish` goes on from."""

    def finish(self, chunk: Chunk, begun: Any, meanwhile: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        """Returns what each token writes, before its strength, and then the results of `meanwhile`."""


class PlainWriter:
    """Tokens write their values, as in Mamba-2 and GLA."""

    name: ClassVar[str] = "gated"
    recalls: ClassVar[bool] = False

    def allocate(self, stages: int) -> None:
        return None

    def solve(self, chunk: Chunk, overlaps: Array) -> None:
        raise AssertionError("plain writes do not depend on each other")

    def begin(self, chunk: Chunk, state: RoundedWeights, values: Callable[[], Array]) -> Callable[[], Array]:
        return values

    def finish(self, chunk: Chunk, begun: Any, meanwhile: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        return begun(), *meanwhile()
