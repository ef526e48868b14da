"""Checks and times each workload on jattn's kernels and on every peer that is installed."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # other processes and torch need memory too
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from benchmarks import measuring, timing
from benchmarks.peers import PEERS
from benchmarks.report import Report
from benchmarks.suite import EVERY_WORKLOAD, GROUPS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"a group ({', '.join(GROUPS)}) or one of {', '.join(EVERY_WORKLOAD)}; default: all",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.json"))
    parser.add_argument("--jobs", type=_positive, default=4, help="workloads that compile at once, with 6 GB each")
    parser.add_argument("--rounds", type=_positive, default=3, help="how often each contender is timed")
    parser.add_argument("--resume", action="store_true", help="keep what the output has, and measure only the rest")
    options = parser.parse_args()
    names = list(dict.fromkeys(x for name in options.workloads or GROUPS for x in GROUPS.get(name, [name])))
    if unknown := set(names) - set(EVERY_WORKLOAD):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}; there are {', '.join(EVERY_WORKLOAD)}")
    try:
        report = Report(**measuring.in_a_process(timing.card), workloads={})
    except timing.NoHopperError as error:
        parser.error(str(error))
    if options.resume and options.output.exists():
        try:
            report = Report.load(options.output).continued_on(report)
        except (TypeError, ValueError) as error:
            parser.error(f"{options.output} cannot be resumed: {error}")
        names = [name for name in names if name not in report.measured(names)]

    print(report.heading())
    for name, result in measuring.measure(names, options.peers, jobs=options.jobs, rounds=options.rounds):
        report.workloads[name] = result
        print(report.line(name), flush=True)
        report.save(options.output)
    print(f"Saved in {options.output}, with the reason for each peer that is missing or failed")
    if failed := [name for name, result in report.workloads.items() if result["status"] != "ok"]:
        raise SystemExit(f"jattn failed on {', '.join(failed)}")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


if __name__ == "__main__":
    main()
