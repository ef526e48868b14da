"""Where a test of the bridge runs: on the CPU, or on a Hopper by one route. It fails if it takes the other."""

import contextlib
import warnings

import torch

import jattn
from torch_bridge import configure
from torch_bridge._routes import programs, through_xla
from torch_bridge._tensors import dlpack


class Place(contextlib.ExitStack):
    def __init__(self, route, monkeypatch):
        super().__init__()
        self.route, self.device, self._monkeypatch = route, "cpu" if route == "cpu" else "cuda", monkeypatch
        self._allowed, other = False, through_xla.OnGpu if route == "direct" else programs.Programs
        run = other.__call__

        def guarded(*arguments):
            assert self._allowed, f"a test of the route {route!r} took another"
            return run(*arguments)

        monkeypatch.setattr(other, "__call__", guarded)
        torch.manual_seed(0)
        self.enter_context(configure(direct_launch=route != "dlpack", bucketing=route == "direct"))
        self.enter_context(warnings.catch_warnings(action="error", category=jattn.FallbackWarning))

    @contextlib.contextmanager
    def allowing_dlpack(self, allowed=True):
        """For a program that has work for XLA."""
        self._allowed = allowed and self.route == "direct"
        yield
        self._allowed = False

    @contextlib.contextmanager
    def moving_nothing(self):
        """On a GPU, fails if a result is anywhere but in the memory that torch gave for it."""
        with self._monkeypatch.context() as patch:
            if self.device == "cuda":
                patch.setattr(dlpack.Side, "adopt", None)
            yield
