"""What the gated scan asks of a rule in which keys read the state. Without one, tokens write their values."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from jax import Array

from pallas_kernels.tiled.gated.run import Chunk, Meanwhile
from pallas_kernels.tiled.linear.chunks import RoundedWeights


class Correction(Protocol):
    """A solver calls `rounded` and `solve`, and a scanner the others, on tiles of [64 value columns, 64 tokens]."""

    name: ClassVar[str]  # that the kernels' names start with
    needs_overlaps: ClassVar[bool]  # without them, which takes decays by channel and no queries, `solve` gets None

    def allocate(self, stages: int) -> Any:
        """Returns the shared memory in which `solve` leaves its result."""

    def rounded(self, overlaps: Array) -> Any:
        """Returns the overlaps in fewer registers. `overlaps[i, j]` is what key i reads of a 1 that token j writes."""

    def solve(self, chunk: Chunk, overlaps: Any) -> None:
        """Works out how the chunk's tokens correct each other."""

    def errors(self, chunk: Chunk, state: RoundedWeights, values: Callable[[], Array]) -> RoundedWeights:
        """Returns each token's value, less what its key reads from the state before the chunk."""

    def corrected(self, chunk: Chunk, errors: RoundedWeights, meanwhile: Meanwhile) -> Sequence[Any]:
        """Returns what each token writes, before its strength, and then the results of `meanwhile`."""

    def pulled_back(self, chunk: Chunk, d_written: Array) -> Array:
        """Returns the gradient of the errors, given that of what `corrected` returns."""
