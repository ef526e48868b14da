"""Compiles the kernels for each GPU without `wgmma`. This file is also the program that does so.

An instruction that a card lacks aborts the process, and a process compiles for one card only, so each has its own.
"""

import json
import os
import re
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import core

import jattn
from benchmarks.hybrid import Gated
from benchmarks.serving import Paged
from benchmarks.suite import EVERY_WORKLOAD, HYBRID, MASKS, MMA, WORKLOADS
from benchmarks.workloads import Linear, Softmax, Training
from pallas_kernels.core.target import SHARED_BYTES
from tests.support import families
from tests.support.batches import SLOW
from tests.support.cards import CARDS
from tests.support.offline import array, kernels_in, kernels_of, lower
from tests.support.processes import outputs_of_processes

pytestmark = [pytest.mark.offline, pytest.mark.timeout(1800)]

OTHER_CARDS = [card for card in CARDS if card != "H100"]
# In bytes. These kernels use every register, and keep some on the stack. Before Blackwell, none may in the group `mma`.
SPILLS = {"prefill_mma": 20, "key_gradients_mma": 24, "delta_scan": 8, "delta_reverse": 72, "chunk_gradients": 104}
SPILLS_ON_BLACKWELL = SPILLS | {"linear_scan": 32, "latent_attention_mma": 96}
# Between them they have every instruction that depends on the card.
SAMPLE = ["F1b/mma", "F1/tf32", "P1/fp8", "M2/fp8", "D1/mma", "rows:0"]
WIDEST = {
    "prefill": Training(replace(WORKLOADS["F1"], dim=256)),
    "deterministic": Training(replace(WORKLOADS["F1"], dim=192, deterministic=True)),
    "paged": replace(WORKLOADS["P6"], dim=256),
    "float32": replace(WORKLOADS["P6"], dtype="float32"),
    "int8": Paged(replace(WORKLOADS["P5"], dim=256), dtype="int8"),
    "int8 decode": Paged(Softmax((1,) * 200, (16384,) * 200, 16, heads=8, kv_heads=1, dim=256), dtype="int8"),
    "lightning": Training(Linear(8, 4096, 32)),
    "gated_delta": Training(Gated("gated_delta", 8, 4096, dims=(256, 256))),
    "kda": Training(Gated("kda", 8, 4096)),
}


def compiled_for(card, names):
    """Returns, for each workload or `family:seed`, its kernels, their shared memory and their spills."""
    (output,) = outputs_of_processes(__file__, [[card, *names]], devices=1, seconds=1700)
    return json.loads(output.splitlines()[-1])


def assert_all_fit(card, builds):
    assert {name: own["shared"] for name, own in builds.items() if own["shared"] > CARDS[card].shared} == {}
    for name in builds.keys() & EVERY_WORKLOAD:
        is_blackwell = float(CARDS[card].capability) >= 10
        allowed = SPILLS_ON_BLACKWELL if is_blackwell else {} if name in MMA else SPILLS
        assert [(kernel, size) for kernel, size in builds[name]["spills"] if size > allowed.get(kernel, 0)] == [], name


def test_every_kernel_compiles_for_an_a100():
    programs = [f"{family}:{seed}" for family, seed in families.COVER]
    builds = compiled_for("A100", dict.fromkeys([*MMA, *SAMPLE, *programs]))
    assert_all_fit("A100", builds)
    assert {kernel for own in builds.values() for kernel in own["kernels"]} == kernels_in("portable", "tiled", "mma")


@pytest.mark.parametrize("card", OTHER_CARDS[1:])
def test_a_sample_compiles_for_each_other_card(card):
    builds = compiled_for(card, SAMPLE)
    assert_all_fit(card, builds)
    assert {"prefill_mma", "key_gradients_mma"} < set(builds["F1b/mma"]["kernels"])


@pytest.mark.parametrize(
    ("card", "names"), [("A10", ["prefill", "int8 decode"]), SLOW("A10", WIDEST), SLOW("A100", WIDEST)]
)
def test_the_widest_heads_fit_in_shared_memory(card, names):
    assert_all_fit(card, compiled_for(card, names))


@pytest.mark.parametrize(
    ("card", "names"),
    [("A100", ["K1"]), *(SLOW(card, MMA) for card in OTHER_CARDS), SLOW("A100", WORKLOADS | HYBRID | MASKS)],
)
def test_the_benchmark_fits_and_does_not_spill(card, names):
    assert_all_fit(card, compiled_for(card, names))


def test_there_is_a_card_for_each_capability():
    assert {own.capability: own.shared for own in CARDS.values()} == SHARED_BYTES


def test_a_scan_that_does_not_fit_is_refused_by_name_and_else_takes_xla():
    q = array(1, 128, 1, 256)

    def scan(backend):
        return lower(lambda q: jattn.linear_attention(q, q, q, 0.1, backend=backend), q, card="A10")

    with pytest.raises(ValueError, match=r"backend='mosaic' needs head dims up to 128 .*A10.*, got 256"):
        scan("mosaic")
    with pytest.warns(jattn.FallbackWarning, match="needs head dims up to 128"):
        assert kernels_of(scan(None)) == set()


def test_the_default_is_the_best_family_for_the_card():
    def kernels(card, backend, dtype=jnp.bfloat16):
        q = array(1, 64, 1, 64, dtype=dtype)
        return kernels_of(lower(lambda q: jattn.attention(q, q, q, backend=backend), q, card=card))

    assert kernels("H100", None) == kernels("H100", "mosaic") == {"prefill"}
    assert kernels("A100", None) == kernels("RTX5090", "mosaic") == kernels("H100", "mosaic_mma") == {"prefill_mma"}
    with jax.default_matmul_precision(None):
        assert kernels("H100", None, jnp.float32) == {"prefill_mma"}


def _lowered(name, card):
    if ":" in name:
        family, seed = name.split(":")
        program = families.program(family, int(seed))
        return lower(program.jitted(None), program.values, program.indices, card=card)
    workload = (EVERY_WORKLOAD | WIDEST)[name]
    return lower(workload.call, *jax.eval_shape(workload.inputs), card=card)


def main(card, *names):
    """Offline, Mosaic takes every card to have 227 KB, so this notes what it finds each kernel to need."""
    warnings.simplefilter("error", jattn.FallbackWarning)
    sizes, measure = [], core._smem_tree_size
    core._smem_tree_size = lambda buffers: sizes.append(measure(buffers)) or sizes[-1]
    builds = {}
    for name in names:
        sizes.clear()
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"MOSAIC_GPU_DUMP_PTXAS": "1", "MOSAIC_GPU_DUMP_TO": folder}
            (lowered := _lowered(name, card)).compile()
            report = "".join(path.read_text() for path in Path(folder).glob("*.ptxas"))
        spills = re.findall(r"properties for (\w+)_mosaic.*?(\d+) bytes spill stores", report, re.DOTALL)
        assert spills or builds, report
        spills = [(kernel, int(size)) for kernel, size in spills]
        builds[name] = {"kernels": sorted(kernels_of(lowered)), "shared": max(sizes), "spills": spills}
    print(json.dumps(builds))


if __name__ == "__main__":
    main(*sys.argv[1:])
