"""Runs linear attention on a list of sequences, and compares each with the recurrence."""

from dataclasses import dataclass

import numpy as np

import jattn

import oracle
from batches import FP32, Batch, assert_same_bits, lengths_of, normal, offsets_of, padded, unpack


@dataclass
class Sequences:
    q: list
    k: list
    v: list

    @classmethod
    def random(cls, lengths, *, heads=(2, 2), **options):
        return cls(**vars(Batch.random(lengths, lengths, heads=heads, **options)))

    @property
    def decay(self):
        return np.geomspace(0.01, 0.8, self.k[0].shape[1], dtype=FP32)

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
            if 0 <= slot < len(pool) and len(outs[b]):
                self.compare(b, outs[b], after[slot], pool[slot] if slot in continued else None)
                untouched[slot] = False
            else:
                assert not outs[b].any()
        assert_same_bits(after[untouched], pool[untouched])
