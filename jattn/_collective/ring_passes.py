"""The forward and the backward pass of ring attention. Neither keeps more than two devices' keys."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.family import BackendName
from jattn._backends.xla.faults import spoiled
from jattn._collective import sequence
from jattn._collective.ring import Ring
from jattn._masks import reading
from jattn._softmax import passes
from jattn._softmax.merge import merge_states
from jattn._transforms import autodiff, sharding
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.keys import ContiguousKeys
from pallas_kernels.problems.pair_functions import PairFunction

type KV = list[tuple[Array, Array]]
"""For each chunk."""


class Dealt(NamedTuple):
    whole: Attention  # of all devices' tokens, without its q, k and v
    q: list[Array]
    kv: KV


@dataclass(frozen=True)
class Passes:
    ring: Ring
    deterministic: bool
    backend: BackendName | None

    def attend(self, problem: Attention) -> tuple[Array, Array | None]:
        ring = self.ring
        axis = problem.q.ndim - 3
        q, k, v = (ring.deal(x, axis) for x in (problem.q, problem.keys.k, problem.keys.v))
        whole = replace(problem, q=None, keys=replace(problem.keys, k=None, v=None))
        dealt = Dealt(whole, q, list(zip(k, v, strict=True)))
        outs, lses = autodiff.differentiable(dealt, self._forward, self._pull_back, self._save)
        is_bad = sequence.bad_tokens(problem.queries, ring.axis_name, ring.length)
        out = spoiled(ring.collect(outs, axis), is_bad)
        return out, spoiled(ring.collect(lses, axis), is_bad) if problem.return_lse else None

    def _forward(self, dealt: Dealt) -> tuple[list[Array], list[Array]]:
        def attend(pair: Attention) -> Any:
            return passes.attend(pair, self.deterministic, self.backend)

        def absorb(pair: Attention, part: Any) -> Any:
            return merge_states(*zip(part, attend(pair), strict=True), backend=self.backend)

        def visit(step: Any, kv: KV, parts: list[Any], pairs: Any = self.ring.pairs) -> Any:
            parts = list(parts)
            for a, b in pairs:
                pair = self._pair(dealt, kv, step, a, b)
                parts[a] = lax.cond(_sees_keys(pair), absorb, lambda _, part: part, pair, parts[a])
            return parts, None

        parts = [attend(self._pair(dealt, dealt.kv, 0, a, a, first=True)) for a in range(len(dealt.q))]
        parts, _ = self.ring.circle(visit, dealt.kv, *visit(0, dealt.kv, parts, self.ring.pairs[len(parts) :]))
        return [out.astype(dealt.whole.out_dtype) for out, _ in parts], [lse for _, lse in parts]

    def _save(self, dealt: Dealt) -> tuple[Any, Any]:
        outs, lses = self._forward(dealt)
        results = list(map(autodiff.name_output, outs)), autodiff.name_lse(lses)
        return results, (dealt, results)

    def _pull_back(self, saved: Any, cotangents: Any, wanted: Dealt) -> Dealt:
        """With the final output and LSE, each pair of chunks has a share of the gradients that needs no other's."""
        dealt, (outs, lses) = saved
        d_outs, d_lses = cotangents
        flags = replace(wanted.whole, q=True, keys=replace(wanted.whole.keys, k=True, v=True))

        def absorb(a: int, pair: Attention, sums: Any) -> Any:
            own = replace(
                flags, scores=replace(flags.scores, sinks=pair.scores.sinks is not None and flags.scores.sinks)
            )
            results = (outs[a], lses[a]), (d_outs[a], d_lses[a])
            made = passes.pull_back_part(pair, *results, own, self.deterministic, self.backend)
            scores = {x: getattr(sums[2], x) + y for x, y in vars(made.scores).items() if isinstance(y, Array)}
            return *_added(sums[:2], (made.q, (made.keys.k, made.keys.v))), replace(sums[2], **scores)

        def visit(step: Any, kv: KV, sums: Any, first: bool = False) -> Any:
            d_q = list(sums[0])
            d_kv = _zeros(kv, dealt)
            d_scores = sums[1]
            for a, b in self.ring.pairs:
                pair = self._pair(dealt, kv, step, a, b, first=first and a == b)
                own = (d_q[a], d_kv[b], d_scores)
                if first and a == b:
                    d_q[a], d_kv[b], d_scores = absorb(a, pair, own)
                else:
                    branches = jax.tree_util.Partial(absorb, a), lambda _, sums: sums
                    d_q[a], d_kv[b], d_scores = lax.cond(_sees_keys(pair), *branches, pair, own)
            return (d_q, d_scores), d_kv

        learned = jax.tree.map(lambda x, flag: x if flag else None, dealt.whole.scores, wanted.whole.scores)
        own = visit(0, dealt.kv, _zeros((dealt.q, learned), dealt), first=True)
        (d_q, d_scores), d_kv = self.ring.circle(visit, dealt.kv, *own)
        d_q, d_kv = jax.tree.map(lambda x: x.astype(dealt.q[0].dtype), (d_q, d_kv))
        return Dealt(replace(autodiff.no_gradients(wanted.whole), scores=d_scores), d_q, self.ring.pass_on(d_kv))

    def _pair(self, dealt: Dealt, kv: KV, step: Any, a: int, b: int, *, first: bool = False) -> Attention:
        """Chunk a of the queries against chunk b of the keys that are here. A row's `first` pair has the sinks."""
        whole = dealt.whole
        starts = (self.ring.starts(0)[a], self.ring.starts(step)[b])
        queries, keys = (sequence.within(whole.queries, start, self.ring.chunk) for start in starts)
        begin = sequence.bounds(whole.queries)[0] if queries.is_packed else jnp.zeros(1, jnp.int32)
        token, key = (jnp.maximum(start - begin, 0) for start in starts)
        if (dropout := whole.scores.dropout) is not None:
            dropout = replace(dropout, origin=dropout.origin.moved(token=token, key=key))
        masks = tuple(self._of_chunks(mask, starts) for mask in whole.visibility.masks)
        return replace(
            whole,
            q=dealt.q[a],
            queries=queries,
            keys=ContiguousKeys(*kv[b], keys),
            visibility=replace(whole.visibility, q_offset=token - key, masks=masks),
            scores=replace(whole.scores, dropout=dropout, sinks=whole.scores.sinks if first else None),
            out_dtype=jnp.dtype(jnp.float32),
            return_lse=True,
        )

    def _of_chunks(self, mask: PairFunction, starts: tuple[Array, Array]) -> PairFunction:
        """The only mask is that of segment ids, which has those of all queries and then those of all keys."""
        sides = zip(mask.operands, starts, strict=True)
        return reading.of_segments(
            *(lax.dynamic_slice_in_dim(x.values, start, self.ring.chunk, 1) for x, start in sides)
        )


def _sees_keys(pair: Attention) -> Array:
    request = pair.request(jnp.arange(pair.queries.count, dtype=jnp.int32))
    first, end = request.live_keys()
    sees_keys = (request.length > 0) & (first < end)
    for mask in pair.visibility.masks:
        queries, keys = (operand.values for operand in mask.operands)
        sees_keys &= (queries.min(axis=1) <= keys.max(axis=1)) & (keys.min(axis=1) <= queries.max(axis=1))
    return jnp.any(sees_keys)


def _zeros[Tree](tree: Tree, dealt: Dealt) -> Tree:
    return sharding.varying_like(jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), tree), dealt)


def _added[Tree](sums: Tree, shares: Any) -> Tree:
    return jax.tree.map(lambda total, share: total + share.astype(jnp.float32), sums, shares)
