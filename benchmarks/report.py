"""One run's results, as they are saved, and what follows from them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.suite import EVERY_WORKLOAD

_NAME_WIDTH = max(map(len, EVERY_WORKLOAD))


@dataclass(frozen=True)
class Report:
    device: str
    jax: str
    ceilings: dict[str, float]  # copy and read in GB/s, and matmul in TFLOP/s
    workloads: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "Report":
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(vars(self), indent=1) + "\n")

    def continued_on(self, here: "Report") -> "Report":
        """Returns this report, if `here` has the same card and version of JAX."""
        if (self.device, self.jax) != (here.device, here.jax):
            raise ValueError(f"it is from {self.device} with JAX {self.jax}, and this is {here.device} with {here.jax}")
        return self

    def rate(self, name: str) -> tuple[float, str, float]:
        """Returns a workload's rate, the unit of that, and its share of the ceiling."""
        workload = EVERY_WORKLOAD[name]
        work, unit = (
            (workload.flops / 1e6, "TFLOP/s") if workload.ceiling == "matmul" else (workload.bytes / 1e3, "GB/s")
        )
        rate = work / self.workloads[name]["microseconds"]
        return rate, unit, rate / self.ceilings[workload.ceiling]

    def speeds(self, name: str, time: str = "microseconds") -> dict[str, float]:
        """The time of each peer that ran, over ours. It is that of the kernels, or the one "in_graph"."""
        ours = self.workloads[name]
        ran = {peer: result for peer, result in ours["peers"].items() if result["status"] == "ok"}
        return {peer: result[time] / ours[time] for peer, result in ran.items()}

    @property
    def card(self) -> str:
        ceilings = "copy {copy:.0f} GB/s, read {read:.0f} GB/s and matrix product {matmul:.0f} TFLOP/s"
        return f"{self.device} with JAX {self.jax}, whose ceilings were\n{ceilings.format(**self.ceilings)}"

    def measured(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.workloads.get(name, {}).get("status") == "ok"]

    def heading(self) -> str:
        columns = "      µs   rate         ceiling scratch   compile  peer µs (peer's time / ours)"
        return f"{self.card}\n{'workload':<{_NAME_WIDTH}}{columns}"

    def line(self, name: str) -> str:
        if (result := self.workloads[name])["status"] != "ok":
            return f"{name:<{_NAME_WIDTH}}{result['reason']}"
        rate, unit, share = self.rate(name)
        speeds = self.speeds(name)
        peers = [
            f"{peer} {one['microseconds']:.0f} ({speeds[peer]:.2f})" if peer in speeds else f"{peer} {one['status']}"
            for peer, one in result["peers"].items()
        ]
        if "in_graph" in result:
            lead = min(self.speeds(name, "in_graph").values(), default=None)
            peers.append(f"in a graph {result['in_graph']:.1f}" + (f" ({lead:.2f})" if lead else ""))
        return (
            f"{name:<{_NAME_WIDTH}}{result['microseconds']:>8.1f}{rate:>7.0f} {unit:<8}{share:>8.0%}"
            f"{result['temporary_share']:>8.1%}{result['compile_seconds']:>8.1f} s  {', '.join(peers)}"
        )
