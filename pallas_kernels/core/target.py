"""The device that a program is compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

SHARED_BYTES = {
    "8.0": 163 << 10,
    "8.6": 99 << 10,
    "8.9": 99 << 10,
    "9.0": 227 << 10,
    "10.0": 227 << 10,
    "12.0": 99 << 10,
}
"""The shared memory that a block may have. A wrong instruction aborts the process, so there are kernels for these
compute capabilities alone, which the tests compile for."""


@dataclass(frozen=True)
class Target:
    platform: str
    kind: str | None = None  # None when exporting for a platform that is not attached
    capability: str | None = None
    multiprocessors: int = 132  # an H100's; a wrong number costs only speed

    @classmethod
    def of(cls, platform: str, devices: Sequence[Any]) -> "Target":
        """One program may run on any of the devices, so GPUs of several capabilities count as having none."""
        if not devices:
            return cls(platform)
        kinds = " and ".join(sorted({device.device_kind for device in devices}))
        if platform != "cuda" or len({device.compute_capability for device in devices}) > 1:
            return cls(platform, kinds)
        return cls(platform, kinds, devices[0].compute_capability, devices[0].core_count)

    @property
    def shared_bytes(self) -> int:
        """Mosaic takes an unknown card for a Hopper, and so does this."""
        return SHARED_BYTES[self.capability or "9.0"]

    def __str__(self) -> str:
        device = self.kind or f"an unknown {self.platform} device"
        return f"{device} (compute capability {self.capability})" if self.capability else device


INTERPRETER = Target("cuda", "the interpreter", "9.0", multiprocessors=4)
