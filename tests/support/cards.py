"""The GPUs that the kernels are built for, and a way to make a Hopper or the interpreter stand in for one."""

from dataclasses import replace
from typing import NamedTuple

import pytest
from jax.experimental.mosaic.gpu import utils

from pallas_kernels.core import primitive
from pallas_kernels.core.target import Target


class Card(NamedTuple):
    name: str
    capability: str
    cores: int
    shared: int  # bytes that a block may have


CARDS = {
    "A100": Card("NVIDIA A100-SXM4-80GB", "8.0", 108, 166912),
    "A10": Card("NVIDIA A10", "8.6", 72, 101376),
    "L40S": Card("NVIDIA L40S", "8.9", 142, 101376),
    "H100": Card("NVIDIA H100 80GB HBM3", "9.0", 132, 232448),
    "B200": Card("NVIDIA B200", "10.0", 148, 232448),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", "12.0", 170, 101376),
}
OLDER = ["A100", "A10", "L40S"]
"""Those whose instructions a Hopper has too."""


def stand_in_for(card, patch: pytest.MonkeyPatch):
    """Makes every call get that card's family, tile sizes and instructions. Only ptxas sees the real device.

    JAX's caches do not see the difference, so this comes before any op is compiled, or between `jax.clear_caches`.
    """
    capability = CARDS[card].capability
    real = Target.of

    def of(platform, devices):
        target = real(platform, devices)
        return replace(target, capability=capability) if target.capability else target

    patch.setattr(Target, "of", of)
    patch.setattr(primitive, "INTERPRETER", replace(primitive.INTERPRETER, capability=capability))
    patch.setattr(utils, "_infer_arch", lambda: tuple(map(int, capability.split("."))))
