"""For each op: the sizes of its independent axes, and what the arrays that are not fields of a description run along.

Fields declare their own axes. Sharding and `vmap` are both derived from what this returns.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from pallas_kernels.core.axes import PER_REQUEST, WHOLE, Along, Declared, declared
from pallas_kernels.problems import states
from pallas_kernels.problems.appends import NewLatents, NewTokens, Paths
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.backward import ROW_SUMS, Backward
from pallas_kernels.problems.conversion import Conversion
from pallas_kernels.problems.convolution import ALONG_WINDOW_POOL, ALONG_WINDOWS, Convolution
from pallas_kernels.problems.keys import ContiguousKeys, LatentKeys, PagedKeys
from pallas_kernels.problems.mapped_offsets import MappedOffsets
from pallas_kernels.problems.merge import MergeBackward, Parts
from pallas_kernels.problems.recurrence import ALONG_POOL, ALONG_STATES, LinearBackward, Recurrence
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.rules import HeadDecay
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.selection import Selection
from pallas_kernels.problems.state_pool import StatePool
from pallas_kernels.problems.trees import Tree

# What to tell a caller whose sharding does not fit.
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
_SELECTION = "Shard over the batch unless it is packed, and replicate the heads, which a score sums over."
_STATES = "If v has more heads than k, it and its states may also go to a multiple of those that divides its own. "
_POOL = "Shard the pool and q, k and v alike over a divisor of the KV heads. " + _STATES + _WRITING.format("pool")
_LINEAR = (
    "Shard over a divisor of the KV heads, or over the batch unless it is packed. " + _STATES + "Inside "
    "jax.shard_map, ring_linear_attention splits a sequence."
)
_ROTARY = (
    "Shard over heads, or over the batch unless it is packed. Inside jax.shard_map, give each shard its positions."
)
_CONVOLUTION = (
    "Shard x and its states alike over channels. Without a pool, a batch that is not packed may be split too. Inside "
    "jax.shard_map, ring_causal_conv splits a sequence."
)
_MERGE = "Shard the parts alike over any axes but the last, and not across parts."
_FUSED = (
    "Its last axes hold q, k and v one after another. Replicate it beside a cache that is sharded by heads, or give "
    "each device its own heads of all three in jax.shard_map."
)

_BY_QUERY_HEAD = Along("t...h-")
_BY_KV_HEAD = Along("t...k-")
_SNAPSHOTS = replace(ALONG_POOL, name="snapshots")


class Sizes(NamedTuple):
    """The axes along which devices may share a call. An axis of size 1 is not split."""

    batch: int = 1
    heads: int = 1  # of K and V
    group: int = 1  # query heads to each of those
    tokens: int = 0  # of all requests, if some array may repeat along them
    rows: tuple[int, ...] = ()  # that "*" stands for. An op that has these has no others


class CallAxes(NamedTuple):
    """Operands and results are in the order of their pytrees' leaves."""

    sizes: Sizes
    operands: list[Declared]
    results: list[Declared]
    advice: str | None = None  # without it, as for cotangents, an operand that lies otherwise is moved


def call_axes(op: str, operands: tuple[Any, ...], results: Any) -> CallAxes | None:
    """Returns None for the ops that serve only single devices."""
    return _OPS[op](*operands, results) if op in _OPS else None


def _batch(*segments: Segments) -> int:
    """Packed requests cannot be split: where one ends is data."""
    return 1 if any(tokens.is_packed for tokens in segments) else segments[0].count


def _attention_sizes(problem: Attention) -> Sizes:
    keys = problem.keys
    if isinstance(keys, ContiguousKeys):
        return Sizes(_batch(problem.queries, keys.segments), keys.heads, problem.group)
    return Sizes(_batch(problem.queries) if keys.shared is None else 1, keys.heads, problem.group)


def _attention(problem: Attention, results: Any) -> CallAxes:
    return CallAxes(_attention_sizes(problem), declared(problem), declared(Results(*results)), _SOFTMAX)


def _attention_gradients(backward: Backward, gradients: dict[str, Any]) -> CallAxes:
    keys = backward.problem.keys
    axes = dict.fromkeys(ROW_SUMS, Along("t...h")) | dict.fromkeys(("q", "q_rope"), _BY_QUERY_HEAD)
    axes["bias"] = Along("bh--")
    axes |= {name: keys.along_pages(name) if isinstance(keys, PagedKeys) else _BY_KV_HEAD for name in "kv"}
    results = [Declared(gradients[name], replace(axes[name], summed=True)) for name in sorted(gradients)]
    return CallAxes(_attention_sizes(backward.problem), declared(backward), results)


def _selection(problem: Selection, indices: Any) -> CallAxes:
    """A score sums over all heads."""
    return CallAxes(Sizes(_batch(problem.queries)), declared(problem), declared(indices, Along("t...")), _SELECTION)


def _append(keys: PagedKeys, new: NewTokens, results: Any) -> CallAxes:
    contents, q = results
    sizes = Sizes(heads=keys.heads, group=1 if new.q is None else new.q.shape[-2] // keys.heads)
    made = declared(contents, keys.along_pages("pages")) + declared(q, _BY_QUERY_HEAD)
    return CallAxes(sizes, declared((keys, new)), made, _CACHE)


def _fused(qkv: Any, _: None) -> CallAxes:
    return CallAxes(Sizes(), declared(qkv, Along("...", "qkv")), [], _FUSED)


def _extract(keys: PagedKeys, tokens: Segments, results: Any) -> CallAxes:
    pages, rows = results
    made = declared(pages, keys.along_pages("pages")) + declared(rows, _BY_KV_HEAD)
    return CallAxes(Sizes(heads=keys.heads), declared((keys, tokens)), made)


def _commit(keys: PagedKeys, paths: Paths, contents: Any) -> CallAxes:
    made = declared(contents, keys.along_pages("pages"))
    return CallAxes(Sizes(heads=keys.heads), declared((keys, paths)), made, _CACHE)


def _latent_append(keys: LatentKeys, new: NewLatents, results: Any) -> CallAxes:
    made = declared(results, keys.along_pages("k"))
    return CallAxes(Sizes(group=max(new.heads, 1)), declared((keys, new)), made, _LATENT)


def _latent_extract(keys: LatentKeys, cotangents: NewLatents, results: Any) -> CallAxes:
    return _latent_append(keys, cotangents, results)._replace(advice=None)


def _rotate(rotation: Rotation, x: Any, tokens: Segments, result: Any) -> CallAxes:
    sizes = Sizes(_batch(tokens), x.shape[-2], tokens=tokens.rows)
    operands = declared(rotation) + declared(x, replace(_BY_KV_HEAD, name="x")) + declared(tokens)
    return CallAxes(sizes, operands, declared(result, _BY_KV_HEAD), None if rotation.inverse else _ROTARY)


def _table_shares(rotation: Rotation, x: Any, tokens: Segments, d_out: Any, tables: Any) -> CallAxes:
    forward = _rotate(rotation, x, tokens, d_out)
    return CallAxes(forward.sizes, forward.operands + forward.results, declared(tables, replace(WHOLE, summed=True)))


def _convert(conversion: Conversion, result: Any) -> CallAxes:
    rows = conversion.x.shape[0]
    heads = conversion.x.shape[-2]
    scaled = 1 if conversion.descale is None else conversion.descale.shape[1]
    sizes = Sizes(rows if conversion.tokens is None else _batch(conversion.tokens), scaled, heads // scaled)
    return CallAxes(sizes, declared(conversion), declared(result, _BY_QUERY_HEAD))


def _linear_sizes(problem: Recurrence, *, splits_batch: bool) -> Sizes:
    """The heads of v that share a key are a group, as those of q are in softmax attention."""
    return Sizes(_batch(problem.tokens) if splits_batch else 1, problem.k.shape[-2], problem.states_per_key)


def _linear(problem: Recurrence, pool: Any, results: Any) -> CallAxes:
    out, final = results
    made = declared(out, _BY_QUERY_HEAD) + declared(final, ALONG_STATES if pool is None else ALONG_POOL)
    sizes = _linear_sizes(problem, splits_batch=pool is None)
    return CallAxes(sizes, declared(problem) + declared(pool, ALONG_POOL), made, _LINEAR if pool is None else _POOL)


def _linear_gradients(backward: LinearBackward, gradients: dict[str, Any]) -> CallAxes:
    problem = backward.problem
    axes = dict.fromkeys("qk", replace(_BY_KV_HEAD, summed=True)) | {
        "v": _BY_QUERY_HEAD,
        "decay": Along(
            "bh" if isinstance(problem.rule, HeadDecay) else "th-" if problem.rule.form == "channel" else "th"
        ),
        "strength": Along("th"),
        "initial": ALONG_STATES,
    }
    results = [Declared(gradients[name], axes[name]) for name in sorted(gradients)]
    return CallAxes(_linear_sizes(problem, splits_batch=True), declared(backward), results)


def _verify(problem: Recurrence, tree: Tree | None, snapshots: Any, results: Any) -> CallAxes:
    out, written = results
    sizes = _linear_sizes(problem, splits_batch=snapshots is None)
    operands = declared((problem, tree)) + declared(snapshots, _SNAPSHOTS)
    return CallAxes(sizes, operands, declared(out, _BY_QUERY_HEAD) + declared(written, _SNAPSHOTS), _POOL)


def _replay(problem: Recurrence, accepted: Any, pool: Any, result: Any) -> CallAxes:
    operands = declared(problem) + declared(accepted, Along("b...")) + declared(pool, ALONG_POOL)
    return CallAxes(_linear_sizes(problem, splits_batch=False), operands, declared(result, ALONG_POOL), _POOL)


def _move_states(move: states.Move, source: Any, pool: Any, result: Any) -> CallAxes:
    operands = declared(move) + declared(source, _SNAPSHOTS) + declared(pool, ALONG_POOL)
    advice = _POOL if move.choose is states.snapshot_to_pool else None
    return CallAxes(Sizes(heads=source.shape[-3]), operands, declared(result, ALONG_POOL), advice)


def _live_lengths(tokens: Segments, pool: StatePool, lengths: Any) -> CallAxes:
    return CallAxes(Sizes(), declared((tokens, pool)), declared(lengths, PER_REQUEST))


def _convolution(problem: Convolution, pool: Any, results: Any) -> CallAxes:
    """Channels take the place of heads."""
    out, final = results
    made = declared(out, Along("t...k")) + declared(final, ALONG_WINDOWS if pool is None else ALONG_WINDOW_POOL)
    sizes = Sizes(_batch(problem.tokens) if pool is None else 1, problem.channels)
    return CallAxes(sizes, declared(problem) + declared(pool, ALONG_WINDOW_POOL), made, _CONVOLUTION)


def _first_windows(problem: Convolution, pool: Any, windows: Any) -> CallAxes:
    return _convolution(problem, pool, (None, None))._replace(results=declared(windows, ALONG_WINDOWS))


def _convolution_gradients(problem: Convolution, d_out: Any, d_states: Any, gradients: dict[str, Any]) -> CallAxes:
    of_states = ALONG_WINDOWS if problem.pool is None else ALONG_WINDOW_POOL
    axes = {"x": Along("tk"), "kernel": Along("k-", summed=True), "bias": Along("k", summed=True), "states": of_states}
    operands = declared(problem) + declared(d_out, axes["x"]) + declared(d_states, of_states)
    results = [leaf for name in sorted(gradients) for leaf in declared(gradients[name], axes[name])]
    return CallAxes(Sizes(_batch(problem.tokens) if problem.pool is None else 1, problem.channels), operands, results)


def _merge_sizes(parts: Parts) -> Sizes:
    _, lse = parts.result_types()
    return Sizes(rows=lse.shape)


def _merge(parts: Parts, results: Any) -> CallAxes:
    out, lse = results
    return CallAxes(
        _merge_sizes(parts), declared(parts), declared(out, Along("*-")) + declared(lse, Along("*")), _MERGE
    )


def _merge_gradients(backward: MergeBackward, gradients: Parts) -> CallAxes:
    return CallAxes(_merge_sizes(backward.parts), declared(backward), declared(gradients))


def _join_offsets(batches: list[MappedOffsets], joined: Any) -> CallAxes:
    return CallAxes(Sizes(rows=batches[0].offsets.shape[:-2]), declared(batches), declared(joined))


_OPS: dict[str, Callable[..., CallAxes]] = {
    "attention": _attention,
    "attention_gradients": _attention_gradients,
    "latent_attention": _attention,
    "latent_attention_gradients": _attention_gradients,
    "select_keys": _selection,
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
    "linear_gradients": _linear_gradients,
    "gated_gradients": _linear_gradients,
    "verify": _verify,
    "replay": _replay,
    "move_states": _move_states,
    "live_lengths": _live_lengths,
    "convolution": _convolution,
    "first_windows": _first_windows,
    "convolution_gradients": _convolution_gradients,
    "join_offsets": _join_offsets,
    "merge": _merge,
    "merge_gradients": _merge_gradients,
}
