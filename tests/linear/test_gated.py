"""Gates and the delta rule: Gated DeltaNet, KDA, Mamba-2 and GLA."""

import jax
import numpy as np
import pytest

import jattn
from pallas_kernels.tiled.gated import kernel, spans
from tests.support import oracle
from tests.support.batches import (
    BF16,
    COMPILED,
    FP16,
    FP32,
    FURTHER,
    SLOW_TO_INTERPRET,
    assert_same_bits,
    filled,
    on_device,
    packed,
    padded,
)
from tests.support.gated import FAMILIES, OTHER_MIXES, Gated

each_family = pytest.mark.parametrize("family", FAMILIES)
each_compiled = pytest.mark.parametrize("family", list(map(COMPILED, FAMILIES)))


def test_the_delta_rule_by_hand(backend):
    ones = filled([1, 1, 1], 1)[None]
    gates = {"decay": np.full((1, 3, 1), np.log(2)), "beta": 0.5}
    out, state = jattn.linear_attention(ones, ones, filled([1, 2, 4], 1)[None], **gates, backend=backend)
    np.testing.assert_allclose(np.float32(out).ravel(), [0.5, 1.125, 2.28125], rtol=2**-8)
    np.testing.assert_allclose(state.ravel(), 2.28125, rtol=2**-8)


@each_family
@pytest.mark.parametrize(("lay_out", "dtype"), [SLOW_TO_INTERPRET(padded, FP16), (packed, BF16)])
def test_prompts_steps_and_empty_requests(backend, family, lay_out, dtype):
    Gated.random(family, [200, 1, 0, 64], dtype=dtype).check(lay_out, backend)


@pytest.mark.parametrize("family", ["gated_delta", *map(SLOW_TO_INTERPRET, ["kda", "mamba2", "gla", *OTHER_MIXES])])
def test_a_pool_of_transposed_states(backend, family):
    heads = (1, 1, 1) if family == "lightning" else (1, 1, 2)
    sequences = Gated.random(family, [70, 1, 0, 5, 1, 9, 1, 0], heads=heads, transposed=True)
    sequences.check_pool(packed, backend, [3, 0, 7, 5, 6, -1, -1, 2], [1, 1, 1, 0, 0, 1, 1, 0])


@pytest.mark.parametrize(
    ("family", "heads", "dims", "dtype"),
    [
        ("gated_delta", (2, 2, 2), (24, 136), FP16),
        SLOW_TO_INTERPRET("kda", (2, 1, 1), (72, 20), BF16),
        ("mamba2", (4, 2, 2), (20, 59), BF16),
        *(FURTHER(family, (2, 2, 4), (128, 128), BF16) for family in FAMILIES),
        *(FURTHER(family, (40, 40, 40), (96, 192), FP16) for family in FAMILIES),
        *(FURTHER(family, (16, 16, 48), (128, 128), BF16) for family in FAMILIES),
        *(FURTHER(family, (1, 1, 2), (256, 128), BF16) for family in FAMILIES),
        FURTHER("mamba2", (2, 2, 72), (128, 64), BF16),
        FURTHER("normalised", (1, 1, 70), (64, 40), FP16),
        ("mamba2", (1, 1, 4), (16, 16), FP16),
        FURTHER("gated_delta", (1, 1, 1), (256, 256), FP16),
        FURTHER("kda", (1, 1, 1), (192, 16), FP16),
        FURTHER("kda", (1, 1, 1), (19, 2), BF16),
        FURTHER("gla", (1, 1, 1), (3, 2), BF16),
        FURTHER("gla", (1, 1, 1), (16, 256), BF16),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_heads_and_dims(backend, family, heads, dims, dtype):
    sequences = Gated.random(family, [331 if dims[0] > 90 else 70, 1], heads=heads, dims=dims, dtype=dtype, scale=0.3)
    sequences.check_pool(packed, backend, [1, 0])


@pytest.mark.parametrize("family", ["kda", "lightning", *map(SLOW_TO_INTERPRET, ["gated_delta", "mamba2", "gla"])])
def test_float32_is_not_rounded(backend, family):
    heads = (2, 1, 1) if family == "lightning" else (1, 1, 2)
    sequences = Gated.random(family, [66, 1, 0, 3], heads=heads, dtype=FP32)
    sequences.check_pool(packed, backend, [1, 0, 2, -1], [1, 1, 0, 1], [[(64, 4)], [(0, 5)], [(0, -1)], [(0, 6)]])


@pytest.mark.parametrize("family", ["mamba2", SLOW_TO_INTERPRET("gated_delta"), SLOW_TO_INTERPRET("kda")])
def test_gates_in_16_bits(backend, family):
    sequences = Gated.random(family, [70, 1])
    narrow = {name: lambda x: x.astype(BF16) for name in sequences.arrays}
    sequences.changed(**narrow).check(padded, backend, initial=False)


def test_plain_writes_keep_a_float32_state(backend):
    sequences = Gated.random("mamba2", [200])
    _, states = sequences.check(padded, backend, initial=False)
    oracle.check_state(states[0], sequences.exact(0)[1])


@pytest.mark.parametrize("family", ["gated_delta", "lightning", *map(SLOW_TO_INTERPRET, ["kda", "mamba2", "gla"])])
def test_checkpoints_in_any_order(backend, family):
    checkpoints = [
        [(128, 5), (64, 6), (128, 7)],
        [(0, 8), (64, -1), (99, -1)],
        [(64, 9), (0, 10), (0, -1)],
        [(0, 11), (0, -1), (0, -1)],
        [(64, 12), (0, 13), (0, -1)],
    ]
    sequences = Gated.random(family, [140, 1, 64, 0, 70], heads=(1, 1, 1))
    sequences.check_pool(packed, backend, [0, 1, 2, 3, -1], [1, 1, 0, 1, 1], checkpoints)


@pytest.mark.parametrize("family", ["gated_delta", COMPILED("lightning")])
@pytest.mark.parametrize(("at", "slot"), [(32, 2), COMPILED(128, 2), COMPILED(-64, 2), COMPILED(64, 4)])
def test_a_bad_checkpoint_spoils_its_own_request(backend, family, at, slot):
    sequences = Gated.random(family, [70, 64], heads=(1, 1, 1))
    keywords, _ = sequences.lay_out(padded)
    pool = sequences.states(4)
    keywords |= {"pool": pool, "slots": [0, 1], "backend": backend}
    with pytest.raises(ValueError, match="checkpoint_"):
        jattn.segmented_linear_attention(**keywords, checkpoint_at=[[at], [64]], checkpoint_slots=[[slot], [3]])
    places = {"checkpoint_at": on_device([[at], [64]]), "checkpoint_slots": on_device([[slot], [3]])}
    out, after = map(np.asarray, jattn.segmented_linear_attention(**keywords, **places))
    assert np.isnan(out[0]).all()
    assert_same_bits(after[::2], pool[::2])
    sequences.compare(1, out[1, :64], after[3], pool[1])


@pytest.fixture
def cutting(monkeypatch):
    """Lets the maps of spans take any memory, and fails a test in which no sequence was cut."""
    calls = []
    monkeypatch.setattr(spans, "MOST_PERCENT", 10**9)
    monkeypatch.setattr(kernel, "span_states", lambda *given: calls.append(given) or spans.span_states(*given))
    jax.clear_caches()
    yield
    jax.clear_caches()
    assert calls


@pytest.mark.parametrize("family", ["gated_delta", "gla", *map(SLOW_TO_INTERPRET, ["kda", "mamba2"])])
def test_spans_drop_no_history(kernels, cutting, monkeypatch, family):
    """The gates are so weak that the initial state still counts at the end."""
    monkeypatch.setattr(spans, "FEWEST_TOKENS", 64)
    sequences = Gated.random(family, [400, 3, 1], heads=(1, 1, 1))
    weak = {name: lambda x: x / 20 for name in sequences.arrays.keys() & {"decay", "beta"}}
    sequences.changed(**weak).check_pool(packed, kernels, [2, 0, 1], None, [[(128, 3), (320, 4)], *[[(0, -1)] * 2] * 2])


@pytest.mark.gpu("mosaic")
@pytest.mark.parametrize(
    ("family", "lay_out", "dims", "dtype"),
    [
        ("gated_delta", padded, (128, 128), BF16),
        ("gated_delta", packed, (96, 192), FP16),
        ("kda", packed, (128, 64), BF16),
        ("mamba2", packed, (256, 128), BF16),
        ("gla", padded, (64, 128), FP16),
        ("mamba2", padded, (128, 64), BF16),
    ],
)
def test_a_long_sequence_is_cut(backend, cutting, family, lay_out, dims, dtype):
    sequences = Gated.random(
        family, [9000, 2500], heads=(1, 1, 2), dims=dims, dtype=dtype, transposed=lay_out is padded
    )
    weak = {name: lambda x: x / 100 for name in sequences.arrays.keys() & {"decay", "beta"}}
    sequences.changed(**weak).check_pool(lay_out, backend, [2, 0], None, [[(4096, 3), (8192, 4)], [(64, 1), (0, -1)]])


@pytest.mark.compiled
@each_family
def test_a_prompt_and_then_steps_equal_one_prompt(backend, family):
    whole = Gated.random(family, [73, 73])
    pool = initial = whole.states(2)
    pieces = []
    for tokens in (slice(70), slice(70, 71), slice(71, 72), slice(72, 73)):
        options = {"pool": pool, "slots": [0, 1], "q_lens": None, "backend": backend}
        outs, pool = whole.taken([tokens] * 2).call(jattn.segmented_linear_attention, padded, **options)
        pieces.append(outs)
    for b in range(2):
        whole.compare(b, np.concatenate([outs[b] for outs in pieces]), pool[b], initial[b])


@pytest.mark.compiled
@pytest.mark.parametrize("family", ["gated_delta", "mamba2"])
def test_many_requests_with_a_few_prompts(backend, family):
    lengths = [1] * 150 + [70, 0, 2, 130] + [1] * 150
    Gated.random(family, lengths).check_pool(packed, backend, list(range(len(lengths)))[::-1])


def test_a_16_bit_pool_is_rounded_once_a_call(backend):
    sequences = Gated.random("gated_delta", [5, 1])
    pool = sequences.states(3).astype(BF16)
    options = {"slots": [2, 0], "backend": backend}
    with pytest.raises(TypeError, match=r"pool must be float32, got bfloat16: .* pass round_states=True"):
        sequences.call(jattn.segmented_linear_attention, packed, pool=pool, **options)
    outs, after = sequences.call(jattn.segmented_linear_attention, packed, pool=pool, round_states=True, **options)
    wanted, exact = sequences.call(jattn.segmented_linear_attention, packed, pool=pool.astype(FP32), **options)
    assert_same_bits(np.concatenate(outs), np.concatenate(wanted))
    assert_same_bits(after, exact.astype(BF16))


@pytest.mark.parametrize(
    ("family", "name"),
    [("gated_delta", "beta"), COMPILED("mamba2", "decay"), COMPILED("kda", "decay"), COMPILED("kda", "beta")],
)
def test_a_negative_gate_raises_on_the_host_and_is_nan_on_the_device(backend, family, name):
    sequences = Gated.random(family, [70, 1, 3])
    for b in (0, 1):
        sequences.arrays[name][b][0] = -0.1
    keywords, places = sequences.lay_out(packed)
    with pytest.raises(ValueError, match=rf"{name}\[0, 0.*must be >= 0"):
        jattn.linear_attention(**keywords, backend=backend)
    keywords[name] = jax.numpy.asarray(keywords[name])
    out, states = map(np.asarray, jattn.linear_attention(**keywords, backend=backend))
    assert np.isnan(out[:71]).all() and np.isnan(states[:2]).all()
    sequences.compare(2, out[places[2]], states[2], None)
    with pytest.raises(ValueError, match=rf"{name}\[0, 0.*must be >= 0"), jattn.checking():
        jattn.linear_attention(**keywords, backend=backend)
