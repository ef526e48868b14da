"""Runs linear attention on a list of sequences, and compares each with the recurrence."""

from dataclasses import dataclass

import numpy as np

import jattn
from tests.support import oracle
from tests.support.batches import FP32, Batch, assert_same_bits, lengths_of, normal, offsets_of, padded, unpack
from tests.support.gradients import pull_back


@dataclass
class Sequences:
    q: list
    k: list
    v: list
    least_decay: float = 0.01

    @classmethod
    def random(cls, lengths, *, heads=(2, 2), least_decay=0.01, **options):
        return cls(**vars(Batch.random(lengths, lengths, heads=heads, **options)), least_decay=least_decay)

    @property
    def decay(self):
        return np.geomspace(self.least_decay, 0.8, self.k[0].shape[1], dtype=FP32)

    def states(self, count):
        return normal(np.random.default_rng(1), count, *self.k[0].shape[1:], self.v[0].shape[-1], dtype=FP32)

    def call(self, function, lay_out, *arguments, rows=None, **options):
        (q, places), (k, _), (v, _) = (lay_out(x, rows) for x in (self.q, self.k, self.v))
        options |= {"q_lens": lengths_of(self.q)} if lay_out is padded else {"cu_seqlens": offsets_of(self.q)}
        out, states = function(q, k, v, self.decay, *arguments, **options)
        assert out.dtype == q.dtype
        return unpack(out, places, 0), np.asarray(states)

    def compare(self, b, out, state, earlier, scale=None):
        inputs = self.q[b], self.k[b], self.v[b], self.decay, earlier
        exact = oracle.recurrence(*inputs, scale=scale)
        oracle.check(out, exact[0], oracle.recurrence(*inputs, scale=scale, dtype=out.dtype.type)[0])
        oracle.check_state(state, exact[1])

    def check(self, lay_out, backend, *, initial=False, scale=None):
        earlier = self.states(len(self.q)) if initial else None
        outs, states = self.call(jattn.linear_attention, lay_out, initial_state=earlier, scale=scale, backend=backend)
        for b, (out, state) in enumerate(zip(outs, states, strict=True)):
            self.compare(b, out, state, earlier[b] if initial else None, scale)

    def check_pool(self, lay_out, backend, slots, has_state=None, rows=None):
        """The pool has two slots more than there are requests. Those that no request should read hold NaN."""
        slots, pool = list(slots), self.states(len(self.q) + 2)
        continued = [slot for b, slot in enumerate(slots) if has_state is None or has_state[b]]
        pool[[slot not in continued for slot in range(len(pool))]] = np.nan
        outs, after = self.call(
            jattn.segmented_linear_attention, lay_out, pool, slots, has_state=has_state, rows=rows, backend=backend
        )
        untouched = np.ones(len(pool), bool)
        for b, slot in enumerate(slots):
            if slot >= 0 and len(outs[b]):
                self.compare(b, outs[b], after[slot], pool[slot] if slot in continued else None)
                untouched[slot] = False
            else:
                assert not outs[b].any()
            if slot >= 0 and not len(outs[b]) and slot not in continued:
                assert not after[slot].any()
                untouched[slot] = False
        assert_same_bits(after[untouched], pool[untouched])

    def check_gradients(self, lay_out, backend, *, slots=None, has_state=None, wanted=None, rows=None, scale=None):
        """With `slots`, on a pool like that of `check_pool`. Cotangents hold NaN in the padding too."""
        rng, count, dtype = np.random.default_rng(2), len(self.q), self.q[0].dtype
        d_outs = [normal(rng, *q.shape[:2], self.v[0].shape[-1], dtype=dtype) for q in self.q]
        (d_out, places), states = lay_out(d_outs, rows), self.states(count if slots is None else count + 2)
        options = {"q_lens": lengths_of(self.q)} if lay_out is padded else {"cu_seqlens": offsets_of(self.q)}
        options |= {"scale": scale, "backend": backend}
        own = list(range(count) if slots is None else slots)
        continued = [slot for b, slot in enumerate(own) if has_state is None or has_state[b]]
        states[[slot not in continued for slot in range(len(states))]] = np.nan

        def call(q, k, v, decay, state):
            if slots is None:
                return jattn.linear_attention(q, k, v, decay, initial_state=state, **options)
            return jattn.segmented_linear_attention(q, k, v, decay, state, slots, has_state=has_state, **options)

        inputs = {name: lay_out(getattr(self, name), rows)[0] for name in "qkv"} | {
            "decay": self.decay,
            "state": states,
        }
        d_states = normal(rng, *states.shape, dtype=FP32)
        got = pull_back(call, inputs, wanted or inputs, (d_out, d_states))[1]
        d_decay, decay_size, d_earlier = 0, 0, oracle.wide(d_states)
        active = [b for b, slot in enumerate(own) if 0 <= slot < len(states) and len(self.q[b])]
        by_request = {name: unpack(got[name], [places[b] for b in active], 0) for name in set("qkv") & set(got)}
        for i, b in enumerate(active):
            earlier = states[own[b]] if own[b] in continued else None
            operands = self.q[b], self.k[b], self.v[b], self.decay, earlier, d_outs[b], d_states[own[b]]
            exact, naive = (oracle.recurrence_gradients(*operands, scale=scale, dtype=x) for x in (None, dtype))
            for name, gradients in by_request.items():
                oracle.check_gradient(gradients[i], exact[name], naive[name], name)
            d_decay, decay_size = d_decay + exact["decay"], decay_size + abs(exact["decay"]).max()
            d_earlier[own[b]] = exact["state"] * (earlier is not None)
        d_earlier[[slot for slot in own if slot >= 0 and slot not in continued]] = 0
        if "decay" in got:
            np.testing.assert_allclose(got["decay"], d_decay, rtol=0, atol=3e-4 * decay_size, equal_nan=False)
        if "state" in got:
            oracle.check_state(got["state"], d_earlier)
