"""Seeded choices of arguments, for the drop-ins' tests."""

import contextlib
import itertools
import random
import warnings

import pytest
import torch

import jattn
import torch_bridge
from tests.support.batches import SLOW
from tests.support.tensors import ints
from torch_bridge._tensors import settings


class Draw:
    """The first n seeds take each of an argument's n values once, and so on. So a few seeds cover every value."""

    def __init__(self, seed, device):
        self.seed, self.device, self.random, self.taken = seed, device, random.Random(seed), {}
        torch.manual_seed(seed)

    def __call__(self, name, *values):
        turn, place = divmod(self.seed, len(values))
        self.taken[name] = random.Random(f"{name} {turn}").sample(values, len(values))[place]
        print(name, self.taken[name], end=", ")  # pytest shows it if the test fails
        return self.taken[name]

    @contextlib.contextmanager
    def sometimes_padded(self):
        """Through XLA, sizes are then padded to their buckets. With deterministic algorithms new memory holds NaN."""
        torch.use_deterministic_algorithms(padded := self("padded to buckets", False, False, True))
        try:
            with torch_bridge.configure(bucketing=padded or settings.current.bucketing):
                yield
        finally:
            torch.use_deterministic_algorithms(False)

    def normal(self, *shape, dtype):
        return torch.randn(shape).to(self.device, dtype)

    def uniform(self, *shape, low=0.0, high=1.0):
        return (low + (high - low) * torch.rand(shape)).to(self.device)

    def lengths(self, count, most, least=0):
        """They include both ends."""
        return self.random.sample([least, most, *(self.random.randint(least, most) for _ in range(count - 2))], count)

    def offsets(self, lengths):
        return ints([0, *itertools.accumulate(lengths)], self.device)

    def pages(self, sequences, size, room=0):
        """Returns [pages, size, ...] with NaN in all unused rows, and a table with `room` for more tokens."""
        width = -(-(max(map(len, sequences)) + room) // size) or 1
        table = torch.randperm(len(sequences) * width + 2, generator=torch.Generator().manual_seed(self.seed))[2:]
        first, table = sequences[0], table.view(-1, width)
        rows = torch.full(((table.numel() + 2) * size, *first.shape[1:]), torch.nan, device=self.device)
        for sequence, own in zip(sequences, table, strict=True):
            rows[rows_of(own, size)[: len(sequence)]] = sequence.detach().float()
        return rows.to(first.dtype).unflatten(0, (-1, size)), table.to(self.device, torch.int32)


def rows_of(table, size):
    return (table.long().cpu()[:, None] * size + torch.arange(size)).flatten()


def seeds(quick, anywhere, on_a_gpu):
    """How many run by default on a CPU, by every route, and by direct launch."""
    direct = (pytest.param(seed, marks=pytest.mark.gpu("direct")) for seed in range(anywhere, on_a_gpu))
    return [*range(quick), *map(SLOW, range(quick, anywhere)), *direct]


@contextlib.contextmanager
def on_xla(place, allowed):
    """For a cache whose head dim the kernels do not take."""
    with place.allowing_dlpack(allowed), warnings.catch_warnings():
        if allowed:
            warnings.simplefilter("ignore", jattn.FallbackWarning)
        yield


def captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results
