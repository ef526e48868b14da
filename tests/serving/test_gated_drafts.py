"""Speculative decoding with gates and the delta rule: verifying and then committing equals stepping."""

import numpy as np
import pytest

import jattn
from tests.support import oracle
from tests.support.batches import (
    BF16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    assert_same_bits,
    packed,
    padded,
    random_trees,
    unpack,
)
from tests.support.gated import Gated


def verified(sequences, lay_out, **options):
    keywords, places = sequences.lay_out(lay_out)
    return unpack(jattn.verify_linear_attention(**keywords, **options), places, 0)


def committed(sequences, lay_out, **options):
    keywords, _ = sequences.lay_out(lay_out)
    del keywords["q"]
    return np.asarray(jattn.commit_linear_attention(**keywords, **options))


@pytest.mark.parametrize(
    ("family", "lay_out", "lengths", "options"),
    [
        ("gated_delta", packed, [4, 11, 0], {}),
        SLOW_TO_INTERPRET("kda", padded, [8, 1, 3], {"transposed": True}),
        FURTHER("mamba2", packed, [70, 9, 8], {"dims": (128, 64), "transposed": True}),
        FURTHER("gla", padded, [20, 2, 5], {"dims": (256, 40), "heads": (2, 1, 1)}),
        FURTHER("kda", packed, [20, 2, 5], {"dims": (96, 192), "dtype": FP32}),
    ],
)
def test_chains_by_replay(backend, family, lay_out, lengths, options):
    sequences = Gated.random(family, lengths, **options)
    pool = sequences.states(4)
    places = {"pool": pool, "slots": [0, 1, 2], "backend": backend}
    accepted = [length * 3 // 4 for length in lengths]
    outs = verified(sequences, lay_out, **places)
    after = committed(sequences, lay_out, accepted=accepted, **places)
    for b, count in enumerate(accepted):
        oracle.check_share(outs[b], sequences.exact(b, pool[b])[0], sequences.share)
        oracle.check_state(after[b], sequences.exact(b, pool[b], slice(count))[1])
    assert_same_bits(after[3], pool[3])


@pytest.mark.parametrize(
    ("family", "options", "dtype"),
    [
        ("kda", {"transposed": True}, FP32),
        FURTHER("gated_delta", {"dims": (128, 128)}, FP32),
        FURTHER("mamba2", {}, BF16),
    ],
)
def test_chains_by_snapshots(backend, family, options, dtype):
    sequences = Gated.random(family, [3, 2], **options)
    pool = sequences.states(2).astype(dtype)
    places = {"pool": pool, "slots": [0, 1], "round_states": dtype != FP32, "backend": backend}
    blank = np.full((2, 3, *pool.shape[1:]), np.nan, dtype)
    outs, snapshots = sequences.call(jattn.verify_linear_attention, padded, snapshots=blank, **places)
    after = np.asarray(jattn.commit_snapshots(snapshots, accepted=[2, 1], **places))
    for b, count in enumerate([2, 1]):
        oracle.check_share(outs[b], sequences.exact(b, pool[b])[0], sequences.share)
        oracle.check_share(after[b], sequences.exact(b, pool[b], slice(count))[1], 2**-16 if dtype == FP32 else 2**-8)


@pytest.mark.parametrize(
    ("family", "lay_out", "sizes", "options"),
    [
        ("kda", packed, [7, 1], {"heads": (1, 1, 1)}),
        FURTHER("gated_delta", padded, [128, 17], {"dims": (128, 128), "transposed": True}),
        FURTHER("mamba2", packed, [63, 20], {"dims": (128, 64)}),
        FURTHER("gla", padded, [20, 5], {"heads": (2, 1, 1)}),
        FURTHER("lightning", packed, [20, 5], {"heads": (1, 1, 1), "transposed": True}),
        FURTHER("lightning", packed, [20, 5], {"heads": (2, 1, 1), "dtype": FP32}),
    ],
)
def test_trees(backend, family, lay_out, sizes, options):
    sequences = Gated.random(family, sizes, **options)
    trees = random_trees(sizes, shuffled=True)
    pool = sequences.states(2)
    places = {"pool": pool, "slots": [0, 1], "backend": backend}
    outs = verified(sequences, lay_out, tree_mask=trees, **places)
    paths = [
        [oracle.path_to(tree[:size, :size], node) for node in range(size)]
        for tree, size in zip(trees, sizes, strict=True)
    ]
    longest = [max(own, key=len) for own in paths]
    accepted = [[*path, *[-1] * (max(sizes) - len(path))] for path in longest]
    after = committed(sequences, lay_out, accepted=accepted, **places)
    for b, own in enumerate(paths):
        oracle.check_share(
            outs[b], np.stack([sequences.exact(b, pool[b], path)[0][-1] for path in own]), sequences.share
        )
        oracle.check_state(after[b], sequences.exact(b, pool[b], longest[b])[1])
