"""Compiles the portable kernels for each GPU that they accept. This file is also the program that does so.

An instruction that a card lacks aborts the process, and a process compiles for one card only, so each has its own.
"""

import sys
import warnings

import jax.numpy as jnp
import pytest

import jattn
from jattn._backends import portable
from tests.support import families
from tests.support.batches import SLOW
from tests.support.offline import CARDS, array, kernels_of, lower
from tests.support.processes import outputs_of_processes

pytestmark = pytest.mark.offline

PORTABLE = {"append", "extract", "commit", "rotate", "tree_depths", "latent_append", "latent_extract", "merge"}
PORTABLE |= {"merge_gradients", "replay", "move_states", "live_lengths", "tabulate", "fit_descales"}
PORTABLE |= {"summarise", "join_summaries", "join_offsets", "short_conv", "tree_branches"}
PORTABLE |= {"conv_gradients", "sum_conv_shares"}
PROGRAMS = {
    "serving": (0, 1, 3),
    "paged_training": (0,),
    "linear": (0,),
    "drafts": (0,),
    "gated_training": (1,),
    "gated_drafts": (0,),
    "latent": (0, 2),
    "rows": (0,),
    "crowd": (0,),
}
OTHER_CARDS = [card for card in CARDS if card != "H100"]


def test_there_is_a_card_for_each_capability():
    assert {card.capability for card in CARDS.values()} == set(portable.CAPABILITIES)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("card", [card if card == "A100" else SLOW(card) for card in OTHER_CARDS])
def test_a_card_without_wgmma_gets_the_portable_kernels_and_no_others(card):
    (output,) = outputs_of_processes(__file__, [[card]], devices=1, seconds=580)
    has_fp8 = float(CARDS[card].capability) >= 8.9
    assert set(output.splitlines()[-1].split()) == PORTABLE | ({"convert"} if has_fp8 else set())


def test_a_named_backend_refuses_what_the_card_cannot_run():
    q = array(1, 64, 1, 64)
    with pytest.raises(ValueError, match=r"backend='mosaic' needs a Hopper GPU.*A100"):
        lower(lambda q: jattn.attention(q, q, q, backend="mosaic"), q, card="A100")

    def to_fp8(outs, lses):
        return jattn.merge_states(outs, lses, out_dtype=jnp.float8_e4m3fn, backend="mosaic")

    with pytest.raises(ValueError, match=r"needs compute capability 8\.9 or above for float8_e4m3fn.*A100"):
        lower(to_fp8, array(2, 64, 64), array(2, 64, dtype=jnp.float32), card="A100")


def main(card):
    warnings.simplefilter("ignore", jattn.FallbackWarning)
    launched = set()
    for family, seeds in PROGRAMS.items():
        for seed in seeds:
            program = families.program(family, seed)
            lowered = lower(program.jitted(None), program.values, program.indices, card=card)
            lowered.compile()
            launched |= kernels_of(lowered)
    print(*sorted(launched))


if __name__ == "__main__":
    main(*sys.argv[1:])
