"""The offsets of many packed calls under `vmap`, and how they become those of one call."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import Along
from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref
from pallas_kernels.problems.segments import GAPS, Segments


class Joined(NamedTuple):
    offsets: Annotated[Ref, Along("*-")]  # [..., calls * requests + 1]
    lengths: Annotated[Ref, Along("*-")]  # [..., calls * requests]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MappedOffsets:
    """Each call has `rows` rows, and its two gaps become requests of length 0.

    The leading axes are those of further `vmap`s, and are not joined.
    """

    offsets: Annotated[Ref, Along("*--")]  # [..., calls, count + 1]
    lengths: Annotated[Ref | None, Along("*--")]  # [..., calls, count]
    rows: int = field(metadata={"static": True})

    @property
    def calls(self) -> int:
        return self.offsets.shape[-2]

    @property
    def count(self) -> int:
        return self.offsets.shape[-1] - 1

    def result_types(self) -> Joined:
        leading = self.offsets.shape[:-2]
        requests = self.calls * (self.count + GAPS)
        return Joined(*(jax.ShapeDtypeStruct((*leading, size), jnp.int32) for size in (requests + 1, requests)))


def start_and_length(tokens: Segments, number: Array) -> tuple[Array, Array]:
    """Returns those of a request or a gap of one surveyed call.

    A bad offset would spoil all later calls too. So it becomes a good one, and its requests get the bad length -1.
    """
    return tokens.start(number), choose(tokens.is_bad(number), -1, tokens.length(number))
