"""The constructors of Mosaic GPU that take private arguments."""

from typing import Any

from jax.experimental.mosaic import gpu as mgpu


def from_registers(registers: Any, layout: Any, *, is_signed: bool | None) -> Any:
    """Returns the `FragmentedArray` that has these registers in each thread. `is_signed` is None for floats."""
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def canonical_layout(tiling: Any, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...], vector_dim: int) -> Any:
    """Returns a `TiledLayout` without its dimensions of size 1, which the public constructor refuses."""
    return mgpu.TiledLayout(tiling, warp_dims, lane_dims, vector_dim, _check_canonical=False).canonicalize()
