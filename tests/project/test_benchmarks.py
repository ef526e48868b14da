"""The published figures follow from the saved results."""

import re
from dataclasses import replace

import pytest

from benchmarks import publish
from benchmarks.report import Report
from benchmarks.suite import EVERY_WORKLOAD, MAIN, WORKLOADS
from tests import ROOT


@pytest.fixture
def report():
    return Report.load(ROOT / "benchmarks/results/h200.json")


def test_the_tables_are_those_of_a_whole_run(report):
    others = [Report.load(ROOT / f"benchmarks/results/{x}.json") for x in publish.OWN_RUNS]
    assert [name for run in (report, *others) for name in run.measured(EVERY_WORKLOAD)] == list(EVERY_WORKLOAD)
    assert (ROOT / "docs/results.md").read_text() == publish.page(ROOT / "benchmarks/results/h200.json")


def test_the_chart_has_every_main_workload_against_its_fastest_peer(report, tmp_path):
    pytest.importorskip("matplotlib")
    publish.draw(report, tmp_path / "speed.svg")
    drawn, published = (
        re.findall(r">(\d\.\d\d) of \w+<", (x / "speed.svg").read_text()) for x in (tmp_path, ROOT / "docs")
    )
    assert drawn == published == [f"{min(report.speeds(name).values()):.2f}" for name in MAIN]


def test_a_loss_stands_out_and_a_missing_peer_is_named():
    peers = {"cuDNN": {"status": "ok", "microseconds": 900}, "FA3": {"status": "missing"}}
    ours = {"F1": {"status": "ok", "microseconds": 1000, "peers": peers}, "F2": {"status": "failed"}}
    page = publish.tables(Report("a card", "0", {"copy": 1, "read": 1, "matmul": 1100}, ours))
    assert page.endswith(f"| F1: {MAIN['F1']} | 1000 | 550 TFLOP/s | 50% | **900 (0.90)** | missing |\n")


def test_times_in_a_graph_have_their_own_fastest_peer():
    peers = {"cuDNN": {"microseconds": 900, "in_graph": 1320}, "FA3": {"microseconds": 1000, "in_graph": 1210}}
    peers = {name: times | {"status": "ok"} for name, times in peers.items()}
    ours = {"F1": {"status": "ok", "microseconds": 1000, "in_graph": 1100, "peers": peers}}
    page = publish.tables(Report("a card", "0", {"copy": 1, "read": 1, "matmul": 1100}, ours))
    assert page.endswith("| F1 | 1100 | 1.10 | FA3 | 1.10 |\n")


def test_a_run_is_resumed_only_on_the_same_card(report, tmp_path):
    report.save(tmp_path / "saved.json")
    saved = Report.load(tmp_path / "saved.json")
    assert saved.continued_on(replace(report, ceilings={}, workloads={})) == report
    with pytest.raises(ValueError, match=f"it is from {report.device} with JAX {report.jax}, and this is another"):
        saved.continued_on(replace(report, device="another"))


def test_a_window_counts_only_the_pairs_and_keys_that_it_leaves():
    assert WORKLOADS["F1"].flops == 4 * 4 * 4096**2 / 2 * 32 * 128
    assert EVERY_WORKLOAD["prefill/mistral/1x16384"].flops == 4 * (4096**2 / 2 + 12288 * 4096) * 32 * 128
    assert EVERY_WORKLOAD["decode/mistral/16x16384"].bytes == 16 * 2 * 2 * 128 * (32 + 4096 * 8)
