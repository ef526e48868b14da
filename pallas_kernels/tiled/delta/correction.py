"""The delta rule in a chunk. Each token corrects what its key reads, from the state and from the tokens before it:

    inverse [64, 64] = (I + the part of `overlaps` below its diagonal) ** -1
    written [64, 64] = inverse @ (v - faded k @ state)

This is the WY form of Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence Length" (2024).
In bfloat16 the inverse is too coarse for a repeated key, so its product is always taken in float16.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import SQUARE
from pallas_kernels.tiled.delta.inverse import Lower, invert
from pallas_kernels.tiled.gated.layout import Factor
from pallas_kernels.tiled.gated.run import Chunk, Meanwhile, by_rows, panels_of, products
from pallas_kernels.tiled.linear.chunks import CHUNK, RoundedWeights

_LEAST_UNIT = 2.0**-114  # nothing is divided by it but the errors themselves


class DeltaCorrection:
    name: ClassVar[str] = "delta"
    needs_overlaps: ClassVar[bool] = True

    def allocate(self, stages: int) -> Any:
        """An inverse takes the place of its scratch, whose narrow swizzle allows products of 16 columns."""

        def squares(swizzle: int) -> Any:
            transforms = plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
            return plgpu.SMEM((stages, CHUNK, CHUNK), jnp.float16, transforms=transforms)

        return plgpu.RefUnion(squares(128), squares(32))

    def rounded(self, overlaps: Array) -> Lower:
        return Lower.of(-overlaps)

    def solve(self, chunk: Chunk, overlaps: Lower) -> None:
        inverses, _ = chunk.run.shared.correction
        inverses[chunk.stage] = self.inverse(chunk, overlaps)

    def inverse(self, chunk: Chunk, overlaps: Lower) -> Array:
        _, scratch = chunk.run.shared.correction
        return invert(overlaps, scratch.at[chunk.stage])

    def errors(self, chunk: Chunk, state: RoundedWeights, values: Callable[[], Array]) -> RoundedWeights:
        keys = panels_of(chunk.run.shared.k, chunk.key_slot)
        recalled, wanted = products(by_rows(state.values, keys), meanwhile=lambda: [values()])
        errors = intrinsics.widened(wanted, SQUARE) - state.restored(recalled) * chunk.factor(Factor.RECALL)
        return RoundedWeights.of(errors, jnp.float16, _LEAST_UNIT)

    def corrected(self, chunk: Chunk, errors: RoundedWeights, meanwhile: Meanwhile) -> Sequence[Any]:
        inverses, _ = chunk.run.shared.correction
        written, *others = products([(errors.values, inverses.at[chunk.stage].T)], meanwhile=meanwhile)
        return errors.restored(written), *others

    def pulled_back(self, chunk: Chunk, d_written: Array) -> Array:
        inverses, _ = chunk.run.shared.correction
        rounded = RoundedWeights.of(d_written, jnp.float16, _LEAST_UNIT)
        return rounded.restored(products([(rounded.values, inverses.at[chunk.stage])])[0])
