"""Turns saved results into a page of tables and a chart."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.peers import PEERS
from benchmarks.report import Report
from benchmarks.suite import GROUPS, MAIN
from benchmarks.tables import Tables, markdown

_TITLES = {"main": "Main workloads", "variants": "Variants", "shapes": "Shapes from real models"}
OWN_RUNS = {
    "fp8": "Both products in fp8",
    "hybrid": "Recurrent layers",
    "masks": "Masks",
    "mma": "The kernels for other GPUs",
    "sparse": "Sparse attention and wide heads",
}
"""The groups that are saved apart from the others, each under its name."""
_WIN = "#2166ac"
_TIE = "#999999"
_LOSS = "#d6604d"
_NOISE = 0.03  # by which most times change between runs
_OTHERS = {
    "batching": "vmap and packing",
    "bridge": "From PyTorch",
    "stalls": "Stalls",
    "fallback": "The XLA fallback",
    "training": "A whole model",
    "qwen": "A model of transformers",
}
_TICKS = 0.8, 1, 1.25, 1.5, 2, 3


def outcome(speed: float) -> str:
    """Returns the colour of a win, a tie or a loss."""
    return _WIN if speed >= 1 + _NOISE else _LOSS if speed <= 1 - _NOISE else _TIE


def page(results: Path) -> str:
    """Returns the tables of the main benchmark's results, and of the others' that lie beside those."""
    text = tables(Report.load(results))
    for group, title in OWN_RUNS.items():
        if (path := results.with_name(f"{group}.json")).exists():
            report = Report.load(path)
            lines = ["", f"## {title}", "", f"From one run on an {report.card}.", ""]
            text += "\n".join(lines + _table(report, report.measured(GROUPS[group]))) + "\n"
    for name, title in _OTHERS.items():
        if (path := results.with_name(f"{name}.json")).exists():
            saved = Tables.load(path)
            text += f"\n## {title}\n\nFrom one run of `{saved.command}` on an {saved.setting}.\n"
            text += "".join(f"\n### {heading}\n\n{markdown(rows)}\n" for heading, rows in saved.tables.items())
    return text


def tables(report: Report) -> str:
    lines = [
        "# Results",
        "",
        "`make figures` writes this page, and [Benchmarks](benchmarks.md) has the workloads and the method.",
        "",
        f"The kernels' times are from one run on an {report.card}.",
        "A peer's cell gives its time in µs and, in brackets, its time over ours: above 1, jattn is faster. The",
        f"fastest peer is in bold where it beats jattn by {_NOISE:.0%} or more, and less is a tie.",
        "An empty cell was not run.",
    ]
    for group, title in _TITLES.items():
        if names := report.measured(GROUPS[group]):
            lines += ["", f"## {title}", "", _score(report, names), "", *_table(report, names)]
        if in_graphs := [name for name in names if "in_graph" in report.workloads[name]]:
            lines += ["", "### In a CUDA graph", "", *_graph_table(report, in_graphs)]
    return "\n".join(lines) + "\n"


def _table(report: Report, names: Sequence[str]) -> list[str]:
    peers = [peer for peer in PEERS if any(peer in report.workloads[name]["peers"] for name in names)]
    rows = [["Name", "µs", "Rate", "Of ceiling", *peers], ["---"] * (4 + len(peers))]
    return _lines(rows + [_row(report, name, peers) for name in names])


def _graph_table(report: Report, names: Sequence[str]) -> list[str]:
    rows = [["Name", "µs", "Over its kernels' time", "Fastest peer", "Its time over ours"], ["---"] * 5]
    for name in names:
        result = report.workloads[name]
        speeds = report.speeds(name, "in_graph")
        peer = min(speeds, key=speeds.__getitem__, default="")
        growth = result["in_graph"] / result["microseconds"]
        rows.append([name, _time(result, "in_graph"), f"{growth:.2f}", peer, peer and f"{speeds[peer]:.2f}"])
    return _lines(rows)


def _lines(rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in rows]


def _score(report: Report, names: Sequence[str]) -> str:
    speeds = [min(report.speeds(name).values()) for name in names if report.speeds(name)]
    ahead, level, behind = (list(map(outcome, speeds)).count(colour) for colour in (_WIN, _TIE, _LOSS))
    text = f"Against the fastest peer, jattn is ahead on {ahead}, level on {level} and behind on {behind}."
    return f"{text} The median is {statistics.median(speeds):.2f}." if speeds else "No peer ran."


def _row(report: Report, name: str, peers: Sequence[str]) -> list[str]:
    result = report.workloads[name]
    rate, unit, share = report.rate(name)
    speeds = report.speeds(name)

    def cell(peer: str) -> str:
        if peer not in speeds:
            return str(result["peers"].get(peer, {}).get("status", ""))
        text = f"{_time(result['peers'][peer])} ({speeds[peer]:.2f})"
        return f"**{text}**" if speeds[peer] == min(speeds.values()) and outcome(speeds[peer]) == _LOSS else text

    label = f"{name}: {MAIN[name]}" if name in MAIN else name
    return [label, _time(result), f"{rate:.0f} {unit}", f"{share:.0%}", *map(cell, peers)]


def _time(result: dict[str, Any], which: str = "microseconds") -> str:
    return f"{result[which]:.{int(result[which] < 100)}f}"


def draw(report: Report, path: Path) -> None:
    """Draws every main workload and every shape that has a peer, against its fastest one."""
    import matplotlib
    from matplotlib.figure import Figure

    main, shapes = (
        {
            name: min(report.speeds(name).items(), key=lambda x: x[1])
            for name in report.measured(names)
            if report.speeds(name)
        }
        for names in (GROUPS["main"], GROUPS["shapes"])
    )
    figure = Figure(figsize=(9, 8), layout="constrained")
    bars, dots = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    bars.set_title(f"Speed over that of the fastest peer, on an {report.device}", loc="left")
    for name, (peer, speed) in main.items():
        label = f"{name}: {MAIN[name]}"
        bars.barh(label, speed - 1, left=1, color=outcome(speed))
        bars.annotate(f"{speed:.2f} of {peer}", (max(speed, 1), label), (4, -3), textcoords="offset points", fontsize=8)
    dots.set_title(f"{len(shapes)} shapes from real models", loc="left")
    for name, (_, speed) in shapes.items():
        dots.scatter(speed, name.split("/")[0], s=22, alpha=0.7, color=outcome(speed))
    speeds = [speed for _, speed in (main | shapes).values()]
    for axes in (bars, dots):
        axes.set_xscale("log")
        axes.set_xticks(_TICKS, map(str, _TICKS))
        axes.set_xlim(min([0.8, *speeds]) / 1.05, max([1, *speeds]) * 1.25)
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jattn"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, help="as `python -m benchmarks` saves them")
    parser.add_argument("folder", type=Path, help="for results.md and speed.svg")
    options = parser.parse_args()
    try:
        report = Report.load(options.results)
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{options.results} holds no results of the benchmark: {error}")
    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / "results.md").write_text(page(options.results))
    draw(report, options.folder / "speed.svg")


if __name__ == "__main__":
    main()
