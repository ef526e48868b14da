"""Chooses the cases that run by their markers, and reports those that are left out."""

import collections

import pytest

REASONS = {
    "gpu": "need a Hopper GPU, or the other route",
    "trust": "need --trust",
    "compiled": "do not suit the interpreter",
    "slow": "need --thorough",
}


def way_of(item):
    """Returns the backend or the bridge's route that a case runs on, if it takes one."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("backend") or params.get("place")


class Selection:
    def __init__(self, config, has_hopper):
        self.config, self.has_hopper, self.left_out = config, has_hopper, {}

    def reason_to_leave_out(self, item):
        way = way_of(item)
        if item.get_closest_marker("trust") and not self.config.getoption("trust"):
            return "trust"
        if any(not self.has_hopper or (mark.args and way not in mark.args) for mark in item.iter_markers("gpu")):
            return "gpu"
        if way == "interpreter" and item.get_closest_marker("compiled"):
            return "compiled"
        is_fastest = self.has_hopper and way != "xla"
        is_slow = any(way in mark.args if mark.args else not is_fastest for mark in item.iter_markers("slow"))
        return "slow" if is_slow and not self.config.getoption("thorough") else None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """If all cases of a function are slow, the first runs all the same, so that no test goes stale unseen."""
        reasons = {item: self.reason_to_leave_out(item) for item in items}
        running = {item.function for item, reason in reasons.items() if reason is None}
        for item in items:
            if reasons[item] == "slow" and item.function not in running:
                reasons[item] = None
                running.add(item.function)
        self.left_out = dict(collections.Counter(filter(None, reasons.values())))
        self.config.hook.pytest_deselected(items=[item for item in items if reasons[item]])
        items[:] = [item for item in items if not reasons[item]]
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["left_out"] = self.left_out

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        """Under xdist only the workers collect."""
        self.left_out = getattr(node, "workeroutput", {}).get("left_out", self.left_out)

    def pytest_terminal_summary(self, terminalreporter):
        for marker, count in self.left_out.items():
            terminalreporter.write_line(f"deselected: {count} cases marked {marker}, which {REASONS[marker]}")
