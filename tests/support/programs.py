"""What a seeded program is, how its shapes are drawn, and how its indices are made hostile."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from tests.support.batches import BF16, FP16, normal

EXTREMES = [-(2**31), -(2**29) - 1, -5, -1, 10**6, 2**29 + 1, 2**31 - 1]
OWNED = (
    "table",
    "page_table",
    "slots",
    "checkpoint_slots",
    "accepted",
    "rows",
)  # two requests that name the same place have no defined result


class Program(NamedTuple):
    function: Callable  # from a backend, values and indices to a dict. A result with an input's name is its update
    values: dict
    indices: dict
    unordered: tuple = ()  # results whose bits need not repeat

    def jitted(self, backend):
        return jax.jit(functools.partial(self.function, backend))

    def hostile(self, seed):
        """The indices, with a few entries replaced."""
        draw, indices = random.Random(seed), {name: x.copy() for name, x in self.indices.items()}
        for name in draw.choices(sorted(indices), k=draw.randint(1, 4)) if indices else ():
            own, most = indices[name].reshape(-1), int(self.indices[name].max())
            near = [] if name in OWNED else [0, 1, most, most + 1, most + 64, draw.randint(0, max(most, 0))]
            own[draw.randrange(own.size)] = draw.choice(EXTREMES + near)
        return indices


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.turn, self.rng, self.dtype = seed, np.random.default_rng(seed), (BF16, FP16)[seed % 2]

    def rotating(self, *values):
        """Successive seeds take each in turn."""
        return values[self.turn % len(values)]

    def normal(self, *shape, dtype=None):
        return normal(self.rng, *shape, dtype=dtype or self.dtype)

    def lengths(self, count, most, least=0):
        """One is `most`, and the others are often at the edge of a tile."""
        edges = [n for n in (0, 1, 2, 8, 9, 63, 64, 65, 127, 128, 129, 256, 257) if least <= n <= most]
        lengths = [self.choice([self.choice(edges), self.randint(least, most)]) for _ in range(count - 1)]
        return np.array(self.sample([most, *lengths], count))

    def table(self, count, keys, page_size):
        """With the number of pages, of which three belong to nobody."""
        width = -(-keys // page_size)
        return self.rng.permutation(count * width + 3)[3:].reshape(count, width), count * width + 3

    def some(self, **options):
        return {name: x for name, x in options.items() if self.random() < 0.4}
