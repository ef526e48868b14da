"""What a kernel on tiles asks of a GPU: copies between global and shared memory, and products on the tensor cores.

The two machines are `hopper.machine.Hopper` and `mma.machine.Mma`. The rules here are those of the first, on which all
of this is asynchronous. A kernel that keeps them runs on both.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.keys import Keys

type Sums = Any
"""A float32 tile of 64 rows to which products are added. `sums[...]` waits for them all, and can also be assigned."""

type Load = Callable[[Any, Array, Ref], None]
"""Starts the copies that fill one slot of some `Tiles` and arrive on the barrier."""


class Loads(NamedTuple):
    k: Load
    v: Load


class Window(NamedTuple):
    """A run of rows of an array in global memory. Past the array's ends it reads as zeros, and is not written."""

    array: Ref
    place: tuple[Any, ...]  # on all axes but the last. One entry is a `pl.ds`

    @property
    def rows(self) -> int:
        return next(entry.size for entry in self.place if isinstance(entry, pl.Slice))  # type: ignore[return-value]

    @property
    def columns(self) -> int:
        return self.array.shape[-1]


class Machine(Protocol):
    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block may have."""

    @property
    def moves_registers(self) -> bool:
        """Whether a warpgroup can give registers to another. If not, those of a block all have equally many."""

    @property
    def takes_bands(self) -> bool:
        """Whether `weigh_rows` needs a tall tile to be stored in bands of 64 rows."""

    def with_sums[Result](self, function: Callable[..., Result], *shapes: tuple[int, int]) -> Result:
        """Returns `function(*sums)`, for `Sums` that start from zero."""

    def add_to[Tree](self, starts: Tree, function: Callable[[Any], None]) -> Tree:
        """Calls `function` on `Sums` that start from a tree of tiles, and returns what they come to."""

    def multiply(self, sums: Sums, left: Array | Ref, right: Ref) -> None:
        """Starts sums += left @ right. A ref is a panel, some of its rows, or the transpose of either."""

    def weigh_rows(self, sums: Sums, weights: Sequence[Array], tiles: Any, slot: Int) -> None:
        """Starts sums += own @ tile for each of the weights, as one product for each of those and each 64 rows."""

    def ready(self, sums: Sums, pending: int) -> Array:
        """Returns `sums[...]`, without waiting for so many products that were started after its own."""

    def store_transposed(self, rows: Ref, values: Array) -> None:
        """Does rows[...] = values.T, for a 16-bit panel or some of its rows."""

    def publish(self) -> None:
        """A barrier among a warpgroup's warps, after which products and copies see what those have stored."""

    def load(self, panel: Ref, source: Window, column: Int, barrier: Ref) -> None:
        """Starts to copy one panel's width of a window, from that column on. The copy arrives once on the barrier."""

    def store(self, panel: Ref, destination: Window, column: Int) -> None:
        """Starts the opposite copy. It goes between `publish` and `send`."""

    def send(self) -> None:
        """Makes one group of the stores since the last."""

    def await_sent(self, pending: int = 0) -> None:
        """A barrier among a warpgroup's warps, after which all groups but so many have left shared memory."""

    def keys_per_copy(self, keys: Keys) -> int:
        """Returns how many rows of a tile of keys one copy fills."""

    def key_arrivals(self, keys: Keys, tiles: Any) -> int:
        """Returns how often the copies of one tile of K or V arrive on its barrier."""

    def key_loads(self, keys: Keys, request: Array, head: Array, first_key: Array, size: int) -> Loads:
        """Returns the copies for a tile of K and of V. It may look up their pages at once."""


class Card(NamedTuple):
    """What a kernel is traced for. One that keeps no tiles needs no machine."""

    target: Target | None = None
    machine: Machine | None = None


_card: ContextVar[Card] = ContextVar("card")


@contextmanager
def tracing_for(card: Card) -> Iterator[None]:
    """A family holds this around each of its ops, and `launch` again when it traces a kernel's body."""
    token = _card.set(card)
    try:
        yield
    finally:
        _card.reset(token)


def traced_card() -> Card:
    return _card.get(Card())


def machine() -> Machine:
    own = traced_card().machine
    assert own is not None, "this kernel needs a family that has a machine"
    return own


def converts_fp8() -> bool:
    target = traced_card().target
    return target is None or target.capability not in ("8.0", "8.6")
