"""Which dimensions of each op's operands and results run along its requests and heads.

A dimension is a letter: "b" for requests, "k" for KV heads, "h" for query heads, and "-" or "..." for what is never
split. Tokens are "b...", which fits both [batch, length] and its flattened rows.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from jattn._transforms import source_digest
from pallas_kernels.core.partition import Axes, Axis, DeviceShare, Dim, Layout
from pallas_kernels.problems import states
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import ROW_SUMS
from pallas_kernels.problems.keys import ContiguousKeys, LatentKeys
from pallas_kernels.problems.quantised import Descales
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.segments import Segments

_GROUPS = (
    "Heads go to a divisor of the KV heads, or to a multiple that divides the query heads. A cache must be sharded by "
    "its own heads in the same way, or be replicated if it has one."
)
_SOFTMAX = (
    "Shard over heads, or over the batch unless it is packed or has a shared prefix. " + _GROUPS + " Inside "
    "jax.shard_map, ring_attention splits a sequence, and spread_paged_attention a cache's pages."
)
_WRITING = "For a batch that is split, give each device its own {} in jax.shard_map."
_CACHE = "Shard the cache and the new tokens alike over heads. " + _GROUPS + " " + _WRITING.format("cache")
_LATENT = "Shard q over heads, and replicate the cache and the new latents. " + _WRITING.format("cache")
_POOL = "Shard the pool and q, k and v alike over a divisor of the KV heads. " + _WRITING.format("pool")
_LINEAR = (
    "Shard over a divisor of the KV heads, or over the batch unless it is packed. Inside jax.shard_map, "
    "ring_linear_attention splits a sequence."
)
_ROTARY = (
    "Shard over heads, or over the batch unless it is packed. Inside jax.shard_map, give each shard its positions."
)
_MERGE = "Shard the parts alike over any axes but the last, and not across parts."
_FUSED = (
    "Its last axes hold q, k and v one after another. Replicate it beside a cache that is sharded by heads, or give "
    "each device its own heads of all three in jax.shard_map."
)

type Described = tuple[Any, Any, str | None]
"""The operands and results with `Axes` for the leaves that can be split, and the advice."""


def layout_of(op: str, operands: Any, results: Any, backend: str | None = None) -> Layout | None:
    """None for the ops that serve only single devices."""
    if op not in _OPS:
        return None
    *described, advice = _OPS[op](*operands, results)
    given, made = (tuple(map(_or_whole, jax.tree.leaves(tree))) for tree in described)
    return Layout(
        given, made, _localised, advice, f"{source_digest.digest()} {op} {backend} {_statics((operands, results))}"
    )


def _or_whole(leaf: Any) -> Axes:
    return leaf if isinstance(leaf, Axes) else Axes(leaf.shape, ((),) * len(leaf.shape))


def _statics(tree: Any) -> str:
    """The same text in every process."""
    text = re.sub(r" at 0x\w+", "", str(jax.tree.structure(tree)))
    return re.sub(r"(?<=frozenset\(\{)[^}]*", lambda names: str(sorted(names[0].split(", "))), text)


def _localised(operands: Any, share: DeviceShare) -> Any:
    """Brings static sizes and dropout's indices in line with arrays that are already one device's."""
    batch = share.along("batch")
    heads = share.along("heads", "group")

    def resized(node: Any) -> Any:
        if isinstance(node, Segments):
            return replace(node, count=node.count // batch.ways, rows=node.rows // batch.ways)
        return replace(node, heads=node.heads // heads.ways) if isinstance(node, Descales) else node

    def placed(node: Any) -> Any:
        if not isinstance(node, Attention) or (dropout := node.scores.dropout) is None:
            return node
        sizes = {"request": (batch, node.queries.count), "head": (heads, node.heads)}
        origin = dropout.origin.moved(**{name: x.index * size for name, (x, size) in sizes.items() if x.ways > 1})
        return replace(node, scores=replace(node.scores, dropout=replace(dropout, origin=origin)))

    operands = jax.tree.map(resized, operands, is_leaf=lambda node: isinstance(node, Segments | Descales))
    return jax.tree.map(placed, operands, is_leaf=lambda node: isinstance(node, Attention))


@dataclass(frozen=True)
class _Call:
    """The sizes of one call's axes. An axis of size 1 is not split."""

    batch: int = 1
    heads: int = 1
    group: int = 1

    def of(self, array: Any, letters: str, name: str | None = None, **kinds: bool) -> Any:
        """A dimension keeps the axes that it spans, so one that is broadcast has none."""
        if array is None or isinstance(array, Constant):
            return array
        heads = Axis("heads", self.heads)
        letters = letters.replace("...", "-" * (len(array.shape) + 3 - len(letters)))
        meanings = {"b": (Axis("batch", self.batch),), "k": (heads,), "h": (heads, Axis("group", self.group)), "-": ()}
        dims = (_spanned(meanings[letter], size) for letter, size in zip(letters, array.shape, strict=True))
        return Axes(array.shape, tuple(dims), name, **kinds)

    def marked(self, node: Any, **letters: str) -> Any:
        """Of small arrays."""
        return node and replace(node, **{field: self.of(getattr(node, field), x) for field, x in letters.items()})

    def deciding(self, node: Any, **letters: str) -> Any:
        return replace(node, **{field: self.of(getattr(node, field), x, field) for field, x in letters.items()})

    def segments(self, segments: Any) -> Any:
        return self.marked(segments, lengths="b")

    def tree(self, tree: Any) -> Any:
        return self.marked(tree, mask="b--")

    def rotation(self, rotation: Any, tokens: Segments) -> Any:
        if rotation is None:
            return None
        by_row = rotation.positions is not None and rotation.positions.shape == (tokens.rows,)
        rotation = self.marked(rotation, positions="b" if by_row else "-", starts="b", ends="b")
        return replace(rotation, tree=self.tree(rotation.tree))

    def pages(self, keys: Any, array: Any, name: str, **kinds: bool) -> Any:
        """Also of what has an entry for each token of the pages."""
        letters = "..." if isinstance(keys, LatentKeys) else "-k..." if keys.heads_first else "--k..."
        return self.of(array, letters, f"the cache's {name}", held=True, **kinds)

    def coding(self, keys: Any, coding: Any) -> Any:
        if coding is None:
            return None
        return coding.map(lambda x: self.pages(keys, x, "scales") if coding.per_token else self.of(x, "k..."))

    def contents(self, keys: Any, contents: Any) -> Any:
        return (
            *(self.pages(keys, x, name) for x, name in zip(contents, "kv", strict=False)),
            *(self.coding(keys, x) for x in contents[2:]),
        )

    def keys(self, keys: Any) -> Any:
        if isinstance(keys, ContiguousKeys):
            marked = self.deciding(keys, k="b...k-", v="b...k-", k_rope="b...")
            return replace(marked, segments=self.segments(keys.segments))
        k, v, k_coding, v_coding = self.contents(keys, (keys.k, keys.v, keys.k_coding, keys.v_coding))
        return replace(self.marked(keys, table="b-", lengths="b"), k=k, v=v, k_coding=k_coding, v_coding=v_coding)

    def attention(self, problem: Attention) -> Attention:
        scores = problem.scores
        visibility = self.marked(problem.visibility, kv_starts="b", q_offset="b")
        by_request = scores.slopes is not None and len(scores.slopes.shape) == 2
        scores = self.deciding(self.marked(scores, slopes="b" * by_request + "h", sinks="h"), bias="bh--", mask="bh--")
        return replace(
            self.deciding(problem, q="b...h-", q_rope="b...h-"),
            queries=self.segments(problem.queries),
            keys=self.keys(problem.keys),
            visibility=replace(visibility, tree=self.tree(visibility.tree)),
            scores=scores,
            descales=self.marked(problem.descales, q="bh", k="bh", v="bh"),
            epilogue=self.marked(problem.epilogue, shift="h-", smooth="h-"),
        )

    def results(self, results: Any) -> Any:
        return [self.of(results[0], "b...h-"), *(self.of(x, "b...h") for x in results[1:])]

    def recurrence(self, problem: Recurrence) -> Recurrence:
        marked = self.marked(problem, decay="k", slots="b", has_state="b")
        pooled = problem.slots is not None
        return replace(
            self.deciding(marked, q="b...k-", k="b...k-", v="b...k-"),
            tokens=self.segments(problem.tokens),
            initial=self.pool(problem.initial) if pooled else self.of(problem.initial, "bk--", "initial_state"),
        )

    def pool(self, pool: Any, name: str = "pool") -> Any:
        return self.of(pool, "...k--", name, held=True)


def _spanned(dim: Dim, size: int) -> Dim:
    return dim if size % math.prod(axis.size for axis in dim) == 0 else _spanned(dim[:-1], size)


def _requests(*segments: Any) -> int:
    """Packed requests cannot be split: where one ends is data."""
    return 1 if any(x.is_packed for x in segments) else segments[0].count


def _attending(problem: Attention) -> _Call:
    keys = problem.keys
    heads = problem.keys.heads
    batch = _requests(problem.queries, *([keys.segments] if isinstance(keys, ContiguousKeys) else []))
    return _Call(batch if keys.shared is None else 1, heads, problem.heads // heads)


def _attention(problem: Attention, results: Any) -> Described:
    call = _attending(problem)
    return call.attention(problem), call.results(results), _SOFTMAX


def _attention_gradients(backward: Any, gradients: Any) -> Described:
    call = _attending(backward.problem)
    keys = backward.problem.keys
    marked = call.marked(backward, d_out="b...h-", d_lse="b...h")
    marked = replace(marked, problem=call.attention(backward.problem), results=call.results(backward.results))

    def gradient(name: str, array: Any) -> Axes:
        if name in "kv" and not isinstance(keys, ContiguousKeys):
            return call.pages(keys, array, name, summed=True)
        letters = "b...h" if name in ROW_SUMS else {"q": "b...h-", "bias": "bh--"}.get(name, "b...k-")
        return call.of(array, letters, summed=True)

    return marked, {name: gradient(name, x) for name, x in gradients.items()}, None


def _append(keys: Any, new: Any, results: Any) -> Described:
    call = _Call(1, keys.heads, 1 if new.q is None else new.q.shape[-2] // keys.heads)
    operands = call.keys(keys), call.deciding(new, k="...k-", v="...k-", q="...h-")
    return operands, (call.contents(keys, results[0]), call.of(results[1], "...h-")), _CACHE


def _fused(qkv: Any, _: Any) -> Described:
    return _Call().of(qkv, "...", "qkv"), None, _FUSED


def _extract(keys: Any, tokens: Segments, results: Any) -> Described:
    call = _Call(heads=keys.heads)
    return (call.keys(keys), tokens), (call.contents(keys, results[0]), [call.of(x, "-k-") for x in results[1]]), None


def _commit(keys: Any, paths: Any, contents: Any) -> Described:
    call = _Call(heads=keys.heads)
    return (call.keys(keys), paths), call.contents(keys, contents), _CACHE


def _new_latents(keys: Any, new: Any) -> tuple[_Call, Any]:
    call = _Call(group=new.q_rope.shape[-2])
    marked = call.deciding(
        call.marked(new, q_descale="-h"), q_rope="...h-", q_latent="...h-", latent="...", k_rope="..."
    )
    return call, (call.keys(keys), marked)


def _latent_append(keys: Any, new: Any, results: Any) -> Described:
    call, operands = _new_latents(keys, new)
    pages, (*queries, k_rope) = results
    return operands, (call.pages(keys, pages, "k"), [call.of(x, "...h-") for x in queries], k_rope), _LATENT


def _latent_extract(keys: Any, new: Any, results: Any) -> Described:
    call, operands = _new_latents(keys, new)
    pages, (d_q, *others) = results
    return operands, (pages, call.of(d_q, "...h-"), others), None


def _rotate(rotation: Any, x: Any, tokens: Segments, result: Any) -> Described:
    call = _Call(_requests(tokens), x.shape[-2])
    operands = call.rotation(rotation, tokens), call.of(x, "b...k-", "x"), call.segments(tokens)
    return operands, call.of(result, "b...k-"), None if rotation.inverse else _ROTARY


def _table_shares(rotation: Any, x: Any, tokens: Segments, d_out: Any, tables: Any) -> Described:
    operands, d_out, _ = _rotate(rotation, x, tokens, d_out)
    return (operands, d_out), [_Call().of(table, "--", summed=True) for table in tables], None


def _convert(conversion: Any, result: Any) -> Described:
    rows, heads, _ = conversion.x.shape
    tokens = conversion.tokens
    scaled = 1 if conversion.descale is None else conversion.descale.shape[1]
    call = _Call(rows if tokens is None else _requests(tokens), scaled, heads // scaled)
    marked = replace(call.deciding(call.marked(conversion, descale="bk"), x="bh-"), tokens=call.segments(tokens))
    return marked, call.of(result, "bh-"), None


def _linear(problem: Recurrence, pool: Any, results: Any) -> Described:
    call = _Call(_requests(problem.tokens) if pool is None else 1, problem.heads)
    out, final = results
    made = call.of(out, "b...k-"), call.of(final, "bk--") if pool is None else call.pool(final)
    return (call.recurrence(problem), call.pool(pool)), made, _LINEAR if pool is None else _POOL


def _scan(problem: Recurrence, results: Any) -> Described:
    return *_linear(problem, None, results)[:2], None


def _decay_gradient(problem: Recurrence, d_out: Any, d_final: Any, gradient: Any) -> Described:
    call = _Call(_requests(problem.tokens), problem.heads)
    operands = call.recurrence(problem), call.of(d_out, "b...k-"), call.of(d_final, "bk--")
    return operands, call.of(gradient, "k", summed=True), None


def _verify(problem: Recurrence, tree: Any, snapshots: Any, results: Any) -> Described:
    call = _Call(_requests(problem.tokens) if snapshots is None else 1, problem.heads)
    operands = call.recurrence(problem), call.tree(tree), call.pool(snapshots, "snapshots")
    return operands, (call.of(results[0], "b...k-"), call.pool(results[1], "snapshots")), _POOL


def _replay(problem: Recurrence, accepted: Any, pool: Any, result: Any) -> Described:
    call = _Call(heads=problem.heads)
    return (call.recurrence(problem), accepted, call.pool(pool)), call.pool(result), _POOL


def _move_states(problem: Recurrence, move: Any, source: Any, pool: Any, result: Any) -> Described:
    call = _Call(heads=source.shape[-3])
    restores = move.choose is states.snapshot_to_pool
    operands = call.recurrence(problem), move, call.pool(source, "snapshots"), call.pool(pool)
    return operands, call.pool(result), _POOL if restores else None


def _live_lengths(problem: Recurrence, move: Any, lengths: Any) -> Described:
    return (_Call(heads=problem.heads).recurrence(problem), move), lengths, None


def _rows_of_parts(parts: Any) -> Callable[..., Any]:
    """Every dimension of an LSE is an axis of its own."""
    rows = [(Axis(f"rows{i}", size),) for i, size in enumerate(parts.result_types()[1].shape)]

    def describe(arrays: Any, *, stacked: bool = False, name: str | None = None) -> Any:
        def axes(x: Any) -> Axes:
            return Axes(x.shape, (*[()] * stacked, *rows, ())[: len(x.shape)], name)

        return jax.tree.map(axes, arrays)

    return describe


def _parts(parts: Any) -> Any:
    describe = _rows_of_parts(parts)
    stacked = parts.is_stacked
    heads = ((), *describe(parts.result_types()[1]).dims)[-1]
    epilogue = jax.tree.map(lambda x: Axes(x.shape, (heads, ())) if len(x.shape) == 2 else x, parts.epilogue)
    outs, lses = (describe(getattr(parts, name), stacked=stacked, name=name) for name in ("outs", "lses"))
    return replace(parts, outs=outs, lses=lses, epilogue=epilogue)


def _merge(parts: Any, results: Any) -> Described:
    return _parts(parts), _rows_of_parts(parts)(results), _MERGE


def _merge_gradients(backward: Any, gradients: Any) -> Described:
    describe = _rows_of_parts(parts := backward.parts)
    marked = replace(backward, parts=_parts(parts), d_out=describe(backward.d_out), d_lse=describe(backward.d_lse))
    return marked, describe(gradients, stacked=parts.is_stacked), None


_OPS: dict[str, Callable[..., Described]] = {
    "attention": _attention,
    "attention_gradients": _attention_gradients,
    "latent_attention": _attention,
    "latent_attention_gradients": _attention_gradients,
    "append": _append,
    "fused": _fused,
    "extract": _extract,
    "commit": _commit,
    "latent_append": _latent_append,
    "latent_extract": _latent_extract,
    "rotate": _rotate,
    "table_shares": _table_shares,
    "convert": _convert,
    "linear": _linear,
    "scan": _scan,
    "decay_gradient": _decay_gradient,
    "verify": _verify,
    "replay": _replay,
    "move_states": _move_states,
    "live_lengths": _live_lengths,
    "merge": _merge,
    "merge_gradients": _merge_gradients,
}
