"""One run's results, as they are saved, and what follows from them."""

from dataclasses import dataclass
from typing import Any

from benchmarks.suite import EVERY_WORKLOAD


@dataclass(frozen=True)
class Report:
    device: str
    jax: str
    ceilings: dict[str, float]  # copy and read in GB/s, and matmul in TFLOP/s
    workloads: dict[str, Any]

    def rate(self, name: str) -> tuple[float, str, float]:
        """With its unit, and its share of the ceiling."""
        workload = EVERY_WORKLOAD[name]
        work, unit = (
            (workload.flops / 1e6, "TFLOP/s") if workload.ceiling == "matmul" else (workload.bytes / 1e3, "GB/s")
        )
        rate = work / self.workloads[name]["microseconds"]
        return rate, unit, rate / self.ceilings[workload.ceiling]

    def speeds(self, name: str) -> dict[str, float]:
        """The time of each peer that ran, over ours."""
        ours = self.workloads[name]
        ran = {peer: result for peer, result in ours["peers"].items() if result["status"] == "ok"}
        return {peer: result["microseconds"] / ours["microseconds"] for peer, result in ran.items()}

    def heading(self) -> str:
        ceilings = "copy {copy:.0f} GB/s, read {read:.0f} GB/s, matrix product {matmul:.0f} TFLOP/s"
        return (
            f"{self.device}, JAX {self.jax}: {ceilings.format(**self.ceilings)}\n"
            f"{'workload':<24}      µs   rate         ceiling scratch   compile  peer µs (peer's time / ours)"
        )

    def line(self, name: str) -> str:
        if (result := self.workloads[name])["status"] != "ok":
            return f"{name:<24}{result['reason']}"
        (rate, unit, share), speeds = self.rate(name), self.speeds(name)
        peers = [
            f"{peer} {one['microseconds']:.0f} ({speeds[peer]:.2f})" if peer in speeds else f"{peer} {one['status']}"
            for peer, one in result["peers"].items()
        ]
        return (
            f"{name:<24}{result['microseconds']:>8.1f}{rate:>7.0f} {unit:<8}{share:>8.0%}"
            f"{result['temporary_share']:>8.1%}{result['compile_seconds']:>8.1f} s  {', '.join(peers)}"
        )
