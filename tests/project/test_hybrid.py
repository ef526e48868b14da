"""The example that trains a hybrid model and generates with it."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jattn
from benchmarks.training import Plain
from examples import hybrid, train_hybrid
from tests.support.batches import BF16, FP32
from tests.support.meshes import mesh_of

DOCUMENTS = train_hybrid.documents_of(list(train_hybrid.topics.values()))
TINY = hybrid.Config(layers=2, heads=2, head_dim=16, period=2, dtype=FP32)


def trainer_on(config=TINY, steps=1, backend="xla", mixer=hybrid.Documents, data=1, sequence=1):
    return train_hybrid.Trainer(config, mesh_of("Explicit", data=data, sequence=sequence), steps, backend, mixer)


def test_packing_predicts_every_byte_but_a_documents_first():
    documents = [b"abcdefghijk", b"lm", b"nopq"]
    batch = next(train_hybrid.batches(documents, 2, 7))
    pairs = sorted(zip(batch.tokens.flat, batch.targets.flat, strict=True))
    assert pairs == sorted(pair for document in documents for pair in itertools.pairwise(document))
    for positions, offsets in zip(batch.positions, batch.offsets, strict=True):
        assert positions.tolist() == [i for length in np.diff(offsets) for i in range(length)]


@pytest.mark.usefixtures("optimised")
def test_the_loss_falls_and_generating_computes_what_training_does():
    trainer = trainer_on(steps=40)
    with jax.default_matmul_precision("highest"):
        model, losses = trainer.train(train_hybrid.batches(DOCUMENTS, 1, 128), 40)
        prompts = [b"A class definition is an ", b"x"]
        answers, logits = hybrid.generate(model, prompts, 9, 1.0, "xla")
        texts = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
        tokens, offsets = np.zeros(128, np.int32), np.cumsum([0, *map(len, texts)])
        tokens[: offsets[-1]] = list(b"".join(texts))
        positions = np.arange(128) - np.where(np.arange(128) < offsets[1], 0, offsets[1])
        mixer = Plain(offsets, positions, jattn.rotary_tables(128, 16), "xla")
        want = nnx.jit(lambda model: model(tokens, mixer))(model)
    assert np.mean(losses[-5:]) < losses[0] - 2
    np.testing.assert_allclose(logits, [want[end - 9 : end] for end in offsets[1:]], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_mesh_has_the_gradients_of_plain_jax_on_one_device():
    batch = next(train_hybrid.batches([x[:150] for x in DOCUMENTS], 2, 256))

    def gradients(trainer):
        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.value_and_grad(trainer.loss))(trainer.start()[0], trainer.place(batch))

    def close(got, want):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * float(abs(want).max()))

    jax.tree.map(close, gradients(trainer_on(data=2, sequence=4)), gradients(trainer_on(mixer=Plain)))


@pytest.mark.gpu
@pytest.mark.timeout(900)  # its 1,600 steps take turns on the GPU with every other worker
def test_the_curve_on_the_kernels_follows_that_of_plain_jax():
    """Training amplifies the last bits of sums, whose order varies on a GPU.

    Two single runs can end up 3% apart even on XLA alone, so each curve is the mean of several.
    """
    runs, steps = 8, 100

    def curve(backend, mixer):
        trainer = trainer_on(hybrid.Config(dtype=BF16), steps, backend, mixer)
        data = train_hybrid.batches(DOCUMENTS, 1, 2048)  # each run starts anew, on the next batches
        losses = [trainer.train(data, steps)[1] for _ in range(runs)]
        return np.reshape(losses, (runs, 10, -1)).mean(axis=(0, 2))

    kernels = curve("mosaic", hybrid.Documents)
    assert kernels[-1] < kernels[0] - 1
    np.testing.assert_allclose(kernels, curve("xla", Plain), rtol=0.02)


@pytest.mark.slow
def test_the_command(capsys, tmp_path):
    (text := tmp_path / "text").write_bytes("\ufeffnaïve café\r\n\r\n\r\nand more".encode())
    train_hybrid.main([str(text), "--steps=3", "--tokens=64", "--heads=2", "--new-bytes=4", "--prompt=and"])
    assert "nats per byte.\n\n> and" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data 99", "need 99 devices"),
        ("--tokens 7", "--tokens of twice"),
        ("--rows 0", "at least 1"),
        ("absent", "cannot read"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit):
        train_hybrid.main(arguments.split())
    assert message in capsys.readouterr().err
