"""One call of softmax attention as a value, and which keys each of its queries sees. Both backends use it."""

import functools
import operator
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.core.axes import ONE_OR_PER_REQUEST, WHOLE, Along
from pallas_kernels.core.integers import choose, clamp
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.core.views import dense
from pallas_kernels.problems.keys import ContiguousKeys, Keys, LatentKeys, PagedKeys
from pallas_kernels.problems.pair_functions import PairFunction
from pallas_kernels.problems.patches import ByPatch, Mask, Patch
from pallas_kernels.problems.quantised import FP8, Descales, Epilogue
from pallas_kernels.problems.scores import Scores
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import Scan, Surveyable, surveyed
from pallas_kernels.problems.trees import Tree

MAX_ROWS = 2**29
"""Bounds lengths and positions, so that a position plus a window side fits in 32 bits."""

NARROW_DIM = 256
"""The largest head dim at which one warpgroup has registers for 64 rows of a result."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Visibility:
    """The options that decide which keys a query sees. A window side of -1 is open."""

    causal: bool = field(metadata={"static": True})
    left: Annotated[Ref | None, WHOLE] = None
    right: Annotated[Ref | None, WHOLE] = None
    kv_starts: Annotated[Ref | None, ONE_OR_PER_REQUEST] = None
    q_offset: Annotated[Ref | None, ONE_OR_PER_REQUEST] = None
    tree: Tree | None = None
    masks: tuple[PairFunction, ...] = ()

    @property
    def differs_by_head(self) -> bool:
        return any(mask.differs_by_head for mask in self.masks)


@dataclass(frozen=True)
class Request:
    """One request's numbers, made safe. Each query token has a range of keys, and sees those that all `masks` allow.

    A tree's nodes are the keys from `root` on.
    """

    index: Array
    start: Array
    source: Array  # its first row of q
    span: Array
    length: Array
    position: Array  # of token 0
    key_end: Array
    key_start: Array | None = None
    left: Array | None = None
    right: Int | None = None
    tree: Tree | None = None
    pair_masks: tuple[PairFunction, ...] = ()
    key_row: Array | None = None  # its first row of k, if that is packed and a function of pairs may ask

    @property
    def masks(self) -> tuple[Mask, ...]:
        return self.pair_masks if self.tree is None else (TreeMask(self), *self.pair_masks)

    @property
    def hides_early_keys(self) -> bool:
        return self.key_start is not None or self.left is not None

    @property
    def root(self) -> Array:
        assert self.tree is not None
        return self.key_end - self.tree.nodes(self.length)

    def first_key(self, token: Int) -> Array:
        first = jnp.int32(0) if self.key_start is None else self.key_start
        position = self.position + token if self.tree is None else jnp.minimum(self.position + token, self.root)
        return first if self.left is None else jnp.maximum(first, position - self.left)

    def end_key(self, token: Int) -> Array:
        if self.right is None:
            return self.key_end
        end = clamp(self.position + token + self.right + 1, 0, self.key_end)
        return end if self.tree is None else choose(self.position + token >= self.root, self.key_end, end)

    def masked(self, by_patch: ByPatch, values: Array, fill: Any) -> Array:
        """Fills the pairs that one of the masks hides."""

        def on_patch(patch: Patch, values: Array) -> tuple[Array]:
            allowed = functools.reduce(operator.and_, (mask.allows(patch) for mask in self.masks))
            return (jnp.where(allowed, values, fill),)

        return by_patch(on_patch, values)[0] if self.masks else values

    def distances(self, by_patch: ByPatch, in_order: Array) -> Array:
        """Returns each query's position less each key's, given that of a request without a tree."""
        if self.tree is None:
            return in_order
        return by_patch(lambda patch, _: (TreeMask(self).distance(patch).astype(in_order.dtype),), in_order)[0]

    def live_keys(self) -> tuple[Array, Array]:
        """Returns the range of keys that any query sees. Memory outside it may hold anything."""
        return self.first_key(0), self.end_key(self.length - 1)

    def first_token(self, key: Int) -> Array:
        """Returns the first token that sees a live key. `end_token` ends that range."""
        return jnp.int32(0) if self.right is None else jnp.maximum(key - self.position - self.right, 0)

    def end_token(self, key: Int) -> Array:
        if self.left is None:
            return self.length
        return clamp(jnp.minimum(key - self.position, MAX_ROWS) + self.left + 1, 0, self.length)

    def cuts_keys(self, first_token: Int, tokens: int, first_key: Array, end_key: Array) -> Array:
        """Whether one of those tokens has one of those keys outside its range."""
        is_cut = end_key > self.end_key(first_token)
        return is_cut | (first_key < self.first_key(first_token + tokens - 1)) if self.hides_early_keys else is_cut

    def cuts_tokens(self, first_key: Array, keys: int, first_token: Array, end_token: Array) -> Array:
        """Whether one of those keys is not live, or has one of those tokens outside its range."""
        first_live, end_live = self.live_keys()
        is_cut = (first_key < first_live) | (first_key + keys > end_live)
        is_cut |= first_token < self.first_token(first_key + keys - 1)
        return is_cut | (end_token > self.end_token(first_key))

    def seeing_tokens(self, first_key: Int, end_key: Int) -> tuple[Array, Array]:
        """The range of tokens that see any of the given keys. It is empty if the end is not above the first."""
        first_live, end_live = self.live_keys()
        first = jnp.maximum(first_key, first_live)
        end = jnp.minimum(end_key, end_live)
        return self.first_token(first), jnp.where(first < end, self.end_token(end - 1), 0)


class TreeMask(NamedTuple):
    """A node sees the keys before its tree, and its ancestors. Its position follows its depth."""

    request: Request

    def allows(self, patch: Patch) -> Array:
        request = self.request
        assert request.tree is not None
        node = request.position + patch.spread(patch.queries.number) - request.root
        other = patch.spread(patch.keys.number) - request.root
        allowed = (node < 0) | (other < 0) | request.tree.allows(request.index, node, other, patch.take)
        return allowed if request.left is None else allowed & (self.distance(patch) <= request.left)

    def touches(self, first_key: Array, end_key: Array) -> Array:
        request = self.request
        has_nodes = end_key > request.root
        return has_nodes if request.left is None else has_nodes | (first_key < request.key_end - request.left)

    def distance(self, patch: Patch) -> Array:
        """Returns a query's position less a key's."""
        request = self.request
        assert request.tree is not None
        numbers = request.position + patch.spread(patch.queries.number), patch.spread(patch.keys.number)
        query, key = (j + request.tree.lift(request.index, j - request.root, patch.take) for j in numbers)
        return query - key


class Results(NamedTuple):
    """An output and its log-sum-exp (LSE). A result that the call does not return is None."""

    out: Annotated[Ref, Along("t...h-")]
    lse: Annotated[Ref, Along("t...h")]
    # What rounding took from the LSE. Under a bias of -1e9, that is all of log(keys).
    remainder: Annotated[Ref, Along("t...h")] = None
    max_logit: Annotated[Ref, Along("t...h")] = None  # each row's largest visible one


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Attention(Surveyable):
    q: Annotated[Ref, Along("t...h-", "q")]  # [rows, heads, dim]
    queries: Segments
    keys: Keys
    visibility: Visibility
    scores: Scores
    out_dtype: DTypeLike = field(metadata={"static": True})
    return_lse: bool = field(metadata={"static": True})
    return_remainder: bool = field(default=False, metadata={"static": True})
    return_max_logit: bool = field(default=False, metadata={"static": True})
    allows_tf32: bool = field(default=False, metadata={"static": True})  # for the products of float32 inputs
    allows_fp8_weights: bool = field(default=False, metadata={"static": True})  # beside fp8 inputs
    split_size: int | None = field(default=None, metadata={"static": True})
    descales: Descales | None = None
    epilogue: Epilogue | None = None
    q_rope: Annotated[Ref | None, Along("t...h-", "q_rope")] = None  # the columns of q past a latent cache's values
    chosen: Annotated[Ref | None, Along("t...", "indices")] = None  # [rows, count], among a latent cache's keys

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def group(self) -> int:
        return self.heads // self.keys.heads

    @property
    def value_dim(self) -> int:
        return self.keys.dims[1]

    @property
    def is_wide(self) -> bool:
        return max(self.keys.dims) > NARROW_DIM

    @property
    def key_segments(self) -> Segments:
        """Each request's keys as a span of rows. On pages, those rows are only numbers."""
        count = self.queries.count
        keys = self.keys
        return Segments(None, None, count, count * keys.capacity) if isinstance(keys, PagedKeys) else keys.segments

    @property
    def pair_functions(self) -> tuple[PairFunction, ...]:
        score = self.scores.function
        return self.visibility.masks if score is None else (*self.visibility.masks, score)

    @property
    def uses_positions(self) -> bool:
        visibility = self.visibility
        return visibility.causal or any(x is not None for x in (visibility.left, visibility.right, self.scores.slopes))

    @property
    def needs_depths(self) -> bool:
        return self.visibility.tree is not None and (self.visibility.left is not None or self.scores.slopes is not None)

    @property
    def latent_dtype(self) -> np.dtype[Any]:
        """The type in which a latent cache meets its queries."""
        return jnp.dtype(next(x for x in (self.keys.k.dtype, self.q.dtype, jnp.bfloat16) if x != FP8))

    def joined(self) -> "Attention":
        """The same call with no rotary parts of their own. That copies q or k, but never a cache."""
        keys = self.keys
        if isinstance(keys, LatentKeys):
            parts = jax.tree.leaves(dense((self.q, self.q_rope)))
            return replace(self, q=jnp.concatenate([x.astype(self.latent_dtype) for x in parts], axis=-1), q_rope=None)
        if isinstance(keys, ContiguousKeys) and keys.k_rope is not None:
            k, k_rope = dense((keys.k, keys.k_rope))
            k = jnp.concatenate([k, jnp.broadcast_to(k_rope, (*k.shape[:-1], k_rope.shape[-1]))], axis=-1)
            return replace(self, keys=replace(keys, k=k, k_rope=None))
        return self

    def result_types(self) -> Results:
        by_row = jax.ShapeDtypeStruct(self.q.shape[:-1], jnp.float32)
        out = jax.ShapeDtypeStruct((*by_row.shape, self.value_dim), self.out_dtype)
        flags = self.return_lse, self.return_remainder, self.return_max_logit
        return Results(out, *(by_row if is_returned else None for is_returned in flags))

    def surveyed(self, scan: Scan) -> "Attention":
        problem = replace(self, queries=self.queries.surveyed(scan), keys=surveyed(self.keys, scan))
        if isinstance(problem.keys, PagedKeys) and problem.keys.shared is not None:
            known = problem.keys.leader
            leader = known[0] if known is not None and known.shape else _leader(problem.queries, problem.keys, scan)
            return replace(problem, keys=replace(problem.keys, leader=leader))
        return problem

    def request(self, number: Array) -> Request:
        """`number` may be that of a gap, which has no live queries."""
        queries = self.queries
        visibility = self.visibility
        index = self.queries.nearest(number)

        def read(values: Ref | None, low: int, high: int) -> Array | None:
            return None if values is None else clamp(values[index if values.shape[0] > 1 else 0], low, high)

        def side(values: Ref | None) -> Array | None:
            return None if values is None else choose(values[0] < 0, 2 * MAX_ROWS, jnp.minimum(values[0], 2 * MAX_ROWS))

        length = queries.length(number)
        key_end = self.keys.length(index)
        offset = read(visibility.q_offset, -MAX_ROWS, MAX_ROWS)
        start = queries.start(number)
        return Request(
            index=index,
            start=start,
            source=start if queries.sources is None else queries.source(number),
            span=queries.span(number),
            length=length,
            position=key_end - length if offset is None else offset,
            key_start=read(visibility.kv_starts, 0, MAX_ROWS),
            key_end=key_end,
            left=side(visibility.left),
            right=0 if visibility.causal else side(visibility.right),
            tree=visibility.tree,
            pair_masks=visibility.masks,
            key_row=self.key_segments.start(index) if self.pair_functions and self.key_segments.is_packed else None,
        )


def _leader(queries: Segments, keys: PagedKeys, scan: Scan) -> Array:
    """Returns the row of the table that gives the shared pages.

    It is the first of those that hold the most shared keys. An idle row holds none, whatever it is filled with, and
    neither does one that starts with a negative page. So if all rows are such, it is the first.
    """
    count = queries.count
    shared_keys = keys.shared_entries() * keys.page_size

    def lacking(arrays: tuple[Segments, PagedKeys], number: Array) -> Array:
        queries, keys = arrays
        row = queries.nearest(number)
        is_absent = (queries.length(number) == 0) | (keys.table[row, row * 0] < 0)
        return choose(is_absent, shared_keys, jnp.maximum(shared_keys - keys.length(row), 0))

    def search() -> Array:
        least = scan.least(lacking, (queries, keys), count)
        return scan.least(lambda arrays, i: choose(lacking(arrays, i) > least, count, i), (queries, keys), count)

    first = shared_keys * 0
    return lax.cond(lacking((queries, keys), first) == 0, lambda: first, search)
