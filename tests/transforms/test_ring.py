"""Softmax and linear attention over a sequence that lies along a mesh axis."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn._collective.ring import Ring
from tests.support import oracle
from tests.support.batches import BF16, FP32, FURTHER, SLOW, Batch, normal
from tests.support.gradients import check_gradients
from tests.support.meshes import along_axis, exchanges, mesh_of

pytestmark = pytest.mark.compiled


@dataclass
class Spanning(Batch):
    """Its sequences attend to themselves, across so many devices."""

    devices: int = 1

    @classmethod
    def of(cls, lengths, devices, **options):
        return cls(
            *vars(Batch.random(lengths, lengths, **{"heads": (4, 2), "dims": (32, 32)} | options)).values(), devices
        )

    def lay_out(self, form, rows=None, pages=None):
        layout, axis = super().lay_out(form, rows), int(form == "dense")
        given = layout.call.keywords
        lengths = {"q_lens": given["q_lens"]} if axis else {"cu_seqlens": given["cu_seqlens_q"]}

        def call(**inputs):
            arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | jax.Array)}
            ring = functools.partial(jattn.ring_attention, **lengths, **{x: inputs[x] for x in inputs.keys() - arrays})
            return along_axis(
                functools.partial(ring, axis_name="s"), self.devices, dict.fromkeys("qkv", axis), [axis] * 2
            )(**arrays)

        return layout._replace(call=call)


PER_HEAD = np.array([0.02, 0.3, 0.1, 0.05], FP32)
DROPOUT = {"dropout_rate": 0.25, "dropout_key": jax.random.key(3)}
EVERYTHING = {
    "window": (21, None),
    "softcap": 2.0,
    "alibi_slopes": PER_HEAD,
    "sinks": PER_HEAD * 9,
    "scale": 0.3,
} | DROPOUT
LEARNED = ("q", "k", "v", "alibi_slopes", "sinks", "scale", "softcap")


@pytest.mark.parametrize(
    ("form", "lengths", "rows", "devices", "options", "wanted"),
    [
        ("packed", [5, 0, 61, 1, 24], 96, 8, {"causal": True} | EVERYTHING, LEARNED),
        SLOW("dense", [45, 0, 13], None, 3, {"window": (9, 17)} | DROPOUT, "qkv"),
        FURTHER("dense", [240, 7, 130], None, 3, {"causal": True} | EVERYTHING, LEARNED),
        FURTHER("packed", [700, 3, 300], 1024, 4, {"causal": True}, "qkv"),
        FURTHER("packed", [100, 31, 200], 335, 5, {"alibi_slopes": PER_HEAD, "deterministic": True}, "qkv"),
        FURTHER("dense", [1200], None, 2, {"causal": True, "out_dtype": FP32}, "qkv"),
        FURTHER("dense", [64, 30], None, 8, {"causal": True}, "qkv"),
        FURTHER("packed", [5, 20], 27, 1, {"causal": True}, "qkv"),
    ],
)
def test_ring_attention_against_the_oracle(backend, form, lengths, rows, devices, options, wanted):
    check_gradients(Spanning.of(lengths, devices), form, backend, wanted, rows=rows, **options)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_causal_ring_gives_every_device_the_same_work_at_every_step(size):
    ring = Ring("s", size, 2, balanced=True)

    def work(step):
        """In halves of a pair of chunks."""
        queries, keys = ring.starts(0), ring.starts(step)
        return sum(1 + jnp.sign(queries[a] - keys[b]) for a, b in ring.pairs)

    by_device = jax.vmap(lambda: jnp.stack([work(step) for step in range(size)]), axis_size=size, axis_name="s")()
    assert (by_device == 4).all()
    assert by_device.sum() == (2 * size) ** 2  # which is all of the causal mask


def training(function, size, length, *others):
    """Compiled for `size` devices with `length` tokens on each."""
    mesh, tokens = mesh_of("Explicit", jax.devices("cpu"), s=size), jax.P("s")
    x = jax.ShapeDtypeStruct((size * length, 2, 16), FP32, sharding=jax.NamedSharding(mesh, tokens))
    call = functools.partial(function, axis_name="s", cu_seqlens=[0, 3, size * length], backend="xla")
    mapped = jax.shard_map(lambda *qkv: jax.tree.leaves(call(*qkv, *others))[0], mesh=mesh, out_specs=tokens)
    return jax.jit(lambda *qkv: jax.vjp(mapped, *qkv)[1](qkv[0])).lower(x, x, x).compile()


def test_a_linear_ring_exchanges_only_states():
    exchanged = exchanges(training(jattn.ring_linear_attention, 8, 40, 0.1))
    assert exchanged == [("collective-permute", [(1, 2, 16, 16)])] * 2 * 4


@pytest.mark.parametrize(
    ("form", "lengths", "devices", "with_state"),
    [
        ("packed", [0, 70, 2, 0, 12, 9], 8, True),
        SLOW("dense", [30, 0, 7, 10], 3, True),
        FURTHER("packed", [500, 12, 509], 8, False),
        FURTHER("dense", [1000, 333], 5, False),
        FURTHER("dense", [4, 2], 4, True),
        FURTHER("packed", [9, 4], 1, True),
    ],
)
def test_ring_linear_attention_equals_that_on_one_device(backend, form, lengths, devices, with_state):
    rng, axis = np.random.default_rng(0), int(form == "dense")
    layout = Batch.random(lengths, lengths, heads=(6, 3), dims=(32, 16)).lay_out(form)
    given = {"q_lens": lengths} if axis else {"cu_seqlens": np.cumsum([0, *lengths])}
    inputs = layout.inputs | {"decay": np.array([0.0, 0.03, 0.9], FP32)}
    inputs |= {"initial_state": normal(rng, len(lengths), 3, 32, 16, dtype=FP32)} if with_state else {}
    plain = functools.partial(jattn.linear_attention, **given, backend=backend)
    ring = functools.partial(jattn.ring_linear_attention, **given, axis_name="s", backend=backend)
    ring = along_axis(ring, devices, dict.fromkeys("qkv", axis), [axis, None])
    cotangents = tuple(normal(rng, *x.shape, dtype=x.dtype) for x in jax.eval_shape(plain, **inputs))

    def both(function):
        results, back = jax.vjp(lambda inputs: function(**inputs), inputs)
        return dict(zip(("out", "final"), results, strict=True)) | back(cotangents)[0]

    got, want = (jax.jit(functools.partial(both, function))() for function in (ring, plain))
    for name, x in jax.tree.map(oracle.wide, want).items():
        tolerance = 2**-7 if want[name].dtype == BF16 else 3e-4 if name == "decay" else 3e-5
        np.testing.assert_allclose(
            oracle.wide(got[name]), x, rtol=0, atol=tolerance * abs(x).max(), equal_nan=False, err_msg=name
        )


def test_one_document_never_reaches_another():
    x = np.ones((16, 1, 8), FP32)
    x[:5] = np.nan
    ring = functools.partial(jattn.ring_linear_attention, decay=np.inf, cu_seqlens=[0, 5, 16], scale=1, axis_name="s")
    out, final = along_axis(functools.partial(ring, backend="xla"), 8, dict.fromkeys("qkv", 0), [0, None])(
        q=x, k=x, v=x
    )
    assert (np.asarray(out)[5:] == 8).all() and (np.asarray(final)[1] == 1).all()


@pytest.mark.parametrize("ring", [jattn.ring_attention, functools.partial(jattn.ring_linear_attention, decay=0.1)])
def test_what_a_ring_refuses(ring):
    x, mesh = np.ones((1, 6, 1, 8), BF16), mesh_of("Auto", jax.devices("cpu"), s=2)

    def mapped(spec, **options):
        call = functools.partial(ring, axis_name="s", **options)
        return jax.shard_map(lambda x: jax.tree.leaves(call(x, x, x))[0], mesh=mesh, in_specs=spec, out_specs=spec)

    with pytest.raises(ValueError, match=r"axis_name must name an axis of a surrounding jax\.shard_map, got 's'"):
        ring(x, x, x, axis_name="s")
    with pytest.raises(ValueError, match="q, k and v are the same on all devices of 's'"):
        jax.eval_shape(mapped(jax.P()), x)
    with pytest.raises(ValueError, match=r"q_lens\[0\] is 7, but must be between 0 and"), jattn.checking():
        jax.jit(mapped(jax.P(None, "s"), q_lens=[7]))(x)
    if ring is jattn.ring_attention:
        with pytest.raises(ValueError, match="needs an even number of tokens on each device, got 3"):
            jax.eval_shape(mapped(jax.P(None, "s"), causal=True), x)
