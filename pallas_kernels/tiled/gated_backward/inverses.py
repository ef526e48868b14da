"""Hands the delta rule's inverses from the reverse scan to the scan of the states.

With a decay for each channel, they are most of a solver's work. With one for each token, both scans wait for memory,
and solving again costs less than the copies would.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import Delta
from pallas_kernels.tiled.delta.correction import DeltaCorrection
from pallas_kernels.tiled.delta.inverse import Lower
from pallas_kernels.tiled.gated.run import Chunk
from pallas_kernels.tiled.gated_backward.records import IN_STRIPS, chunk_schedule, in_strips


def inverses_type(problem: Recurrence) -> jax.ShapeDtypeStruct | None:
    if not isinstance(problem.rule, Delta) or problem.rule.form != "channel":
        return None
    return jax.ShapeDtypeStruct((chunk_schedule(problem.tokens).tasks, problem.heads, *IN_STRIPS), jnp.float16)


@dataclass(frozen=True)
class _Recorded(DeltaCorrection):
    inverses: Ref
    first_entry: Array  # of the request

    def index(self, chunk: Chunk) -> tuple[Array, ...]:
        return self.first_entry + chunk.position, chunk.run.head, *in_strips()


class KeptInverses(_Recorded):
    def inverse(self, chunk: Chunk, overlaps: Lower) -> Array:
        inverse = super().inverse(chunk, overlaps)
        indexed.scatter(self.inverses, self.index(chunk), inverse, SQUARE.layout, runs=True)
        return inverse


class KnownInverses(_Recorded):
    needs_overlaps: ClassVar[bool] = False

    def inverse(self, chunk: Chunk, overlaps: Any) -> Array:
        return indexed.gather(self.inverses, self.index(chunk), SQUARE.layout, runs=True)
