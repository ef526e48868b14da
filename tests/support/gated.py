"""Makes the inputs of the gated recurrences, runs them, and compares each sequence with the oracle."""

from dataclasses import dataclass, replace

import jax
import numpy as np

import jattn
from tests.support import oracle
from tests.support.batches import BF16, FP16, FP32, assert_same_bits, normal, offsets_of, packed, unpack

# Each family's form of decay, its strength, and whether it normalises.
FAMILIES = {
    "gated_delta": ("token", "beta", True),
    "kda": ("channel", "beta", True),
    "mamba2": ("token", "weight", False),
    "gla": ("channel", None, False),
}
OTHER_MIXES = {
    "delta_net": ("head", "beta", True),
    "normalised": ("head", None, True),
    "lightning": ("head", None, False),
}
SHARES = {np.dtype(BF16): 2**-7, np.dtype(FP16): 2**-10 * 1.5, np.dtype(FP32): 2**-16}
"""The error that is allowed, as a share of a result's norm. For bfloat16 it is that of four roundings."""


def regular(arrays):
    """Lays out sequences of one length, with no padding."""
    return np.stack(arrays), [(b, slice(None)) for b in range(len(arrays))]


@dataclass
class Gated:
    """`arrays` has a list with an entry for each sequence, under each argument that runs along the tokens."""

    arrays: dict
    options: dict
    function: object = jattn.linear_attention

    @classmethod
    def random(cls, family, lengths, *, heads=(1, 1, 2), dims=(32, 16), dtype=BF16, seed=0, **options):
        """`heads` are those of q, k and v. The first head forgets slowly, and the last fast."""
        form, strength, normalize = (FAMILIES | OTHER_MIXES)[family]
        rng = np.random.default_rng(seed)
        rates = np.geomspace(0.01, 0.5, heads[2], dtype=FP32)
        sizes = {"q": (heads[0], dims[0]), "k": (heads[1], dims[0]), "v": (heads[2], dims[1])}
        arrays = {name: [normal(rng, n, *size, dtype=dtype) for n in lengths] for name, size in sizes.items()}
        if form == "head":
            options["decay"] = rates
        else:
            decays = [rng.exponential(size=(n, heads[2], dims[0])).astype(FP32) * rates[:, None] for n in lengths]
            arrays["decay"] = [x if form == "channel" else x[..., 0] for x in decays]
        if strength is not None:
            low, high = (0, 1.5) if strength == "beta" else (-0.5, 1)
            arrays[strength] = [rng.uniform(low, high, (n, heads[2])).astype(FP32) for n in lengths]
        return cls(arrays, {"normalize": normalize} | options)

    @property
    def lengths(self):
        return [len(q) for q in self.arrays["q"]]

    @property
    def share(self):
        return SHARES[self.arrays["q"][0].dtype]

    def changed(self, **functions):
        return replace(
            self, arrays=self.arrays | {name: list(map(f, self.arrays[name])) for name, f in functions.items()}
        )

    def taken(self, tokens):
        """Keeps the given tokens of each sequence."""
        arrays = {name: [x[own] for x, own in zip(xs, tokens, strict=True)] for name, xs in self.arrays.items()}
        return replace(self, arrays=arrays)

    def states(self, count):
        """They are in the order in which the call stores them."""
        shape = count, self.arrays["v"][0].shape[1], self.arrays["k"][0].shape[-1], self.arrays["v"][0].shape[-1]
        return np.ascontiguousarray(self.oriented(normal(np.random.default_rng(1), *shape, dtype=FP32)))

    def oriented(self, states):
        return states.mT if self.options.get("transposed") else states

    def lay_out(self, lay_out):
        """Returns the call's keywords, with NaN in all padding, and each sequence's index into the output."""
        keywords = {name: lay_out(xs)[0] for name, xs in self.arrays.items()} | self.options
        if lay_out is not regular:
            keywords |= {"cu_seqlens": offsets_of(self.arrays["q"])} if lay_out is packed else {"q_lens": self.lengths}
        return keywords, lay_out(self.arrays["q"])[1]

    def call(self, function, lay_out, **options):
        keywords, places = self.lay_out(lay_out)
        out, states = function(**keywords | options)
        assert out.dtype == keywords["q"].dtype
        return unpack(out, places, 0), np.asarray(states)

    def exact(self, b, earlier=None, tokens=slice(None)):
        options = {name: value for name, value in self.options.items() if name != "transposed"}
        own = {name: xs[b][tokens] for name, xs in self.arrays.items()}
        out, state = oracle.gated_recurrence(
            state=None if earlier is None else self.oriented(earlier), **own, **options
        )
        return out, self.oriented(state)

    def compare(self, b, out, state, earlier, share=None):
        exact_out, exact_state = self.exact(b, earlier)
        oracle.check_share(out, exact_out, share or self.share, f"the output of sequence {b}")
        oracle.check_share(state, exact_state, share or self.share, f"the state of sequence {b}")

    def check(self, lay_out, backend, *, initial=True, share=None):
        """`initial` may be the states themselves."""
        count = len(self.lengths)
        earlier = self.states(count) if initial is True else None if initial is False else initial
        outs, states = self.call(self.function, lay_out, initial_state=earlier, backend=backend)
        for b in range(count):
            self.compare(b, outs[b], states[b], None if earlier is None else earlier[b], share)
        return outs, states

    def gradients(self, lay_out, backend, *, size=1.0, wanted=None, initial=True, final=True):
        """Returns the gradients and the oracle's, for cotangents of that size. Those along the tokens are lists."""
        rng = np.random.default_rng(2)
        count = len(self.lengths)
        q, v = (self.arrays[name][0] for name in "qv")
        heads = max(q.shape[1], v.shape[1])
        d_outs = [(normal(rng, n, heads, v.shape[2], dtype=FP32) * size).astype(q.dtype) for n in self.lengths]
        states = self.states(count)
        d_states = normal(rng, *states.shape, dtype=FP32) * FP32(size * final / 8)
        inputs, places = self.lay_out(lay_out)
        inputs |= {"initial_state": states if initial else None, "backend": backend}
        wanted = wanted or {*self.arrays, "decay"} | ({"initial_state"} if initial else set())

        def call(chosen):
            return self.function(**inputs | chosen)[: 1 + final]

        _, back = jax.vjp(call, {name: inputs[name] for name in wanted})
        (got,) = jax.tree.map(np.asarray, back((lay_out(d_outs)[0], d_states)[: 1 + final]))
        got |= {name: unpack(got[name], places, 0) for name in wanted & self.arrays.keys()}

        options = {name: value for name, value in self.options.items() if name != "transposed"}
        exact = [
            oracle.gated_gradients(
                state=self.oriented(states[b]) * initial,
                d_out=d_outs[b],
                d_final=self.oriented(d_states[b]),
                **{name: xs[b] for name, xs in self.arrays.items()},
                **options,
            )
            for b in range(count)
        ]
        by_name = {name: [own[name] for own in exact] for name in exact[0]}
        by_name["initial_state"] = self.oriented(np.stack(by_name["state"]))
        return got, by_name if "decay" in self.arrays else by_name | {"decay": sum(by_name["decay"])}

    def check_gradients(self, lay_out, backend, *, share=None, **options):
        """A gradient has passed through about twice as many roundings as an output."""
        got, exact = self.gradients(lay_out, backend, **options)
        for name, gradient in got.items():
            pair = (np.concatenate(x) if isinstance(x, list) else x for x in (gradient, exact[name]))
            oracle.check_share(*pair, share or 2 * self.share, f"the gradient of {name}")
        return got

    def check_pool(self, lay_out, backend, slots, has_state=None, checkpoints=None):
        """Slots that no request should read hold NaN. `checkpoints` has each request's pairs of tokens and slot."""
        has_state = has_state or [1] * len(slots)
        options = {"slots": slots, "has_state": has_state, "backend": backend}
        if checkpoints is not None:
            options["checkpoint_at"], options["checkpoint_slots"] = np.moveaxis(checkpoints, 2, 0)
        pool = self.states(max(*slots, np.max(options.get("checkpoint_slots", 0))) + 2)
        continued = [slot for slot, flag in zip(slots, has_state, strict=True) if flag]
        pool[[slot not in continued for slot in range(len(pool))]] = np.nan
        outs, after = self.call(jattn.segmented_linear_attention, lay_out, pool=pool, **options)
        untouched = np.ones(len(pool), bool)
        for b, slot in enumerate(slots):
            if slot < 0:
                assert not outs[b].any()
                continue
            earlier = pool[slot] if has_state[b] else None
            self.compare(b, outs[b], after[slot], earlier)
            untouched[slot] = has_state[b] and not self.lengths[b]
            for at, other in (pair for pair in (checkpoints[b] if checkpoints else ()) if pair[1] >= 0):
                oracle.check_share(after[other], self.exact(b, earlier, slice(at))[1], self.share, f"the state at {at}")
                untouched[other] = False
        assert_same_bits(after[untouched], pool[untouched])
