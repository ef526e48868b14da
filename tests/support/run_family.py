"""Runs a program of `families.py` on the GPU, with good indices and hostile ones, as a process for memcheck to watch.

Usage: python -m tests.support.run_family FAMILY SEED [CARD]
"""

import faulthandler
import sys

import jax
import pytest

from tests.support import cards
from tests.support.families import program


def main(family, seed, card=None):
    faulthandler.dump_traceback_later(300, exit=True)  # shows whether a stall is in compiling, a kernel or the exit
    if card:
        cards.stand_in_for(card, pytest.MonkeyPatch())
    chosen = program(family, int(seed))
    run, values = chosen.jitted("mosaic"), jax.device_put(chosen.values)
    for turn, indices in enumerate([chosen.indices, *map(chosen.hostile, range(8))]):
        jax.block_until_ready(run(values, indices))
        print(f"turn {turn} is done", flush=True)
    print("ran to the end")


if __name__ == "__main__":
    main(*sys.argv[1:])
