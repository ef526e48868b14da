"""A tile of queries, and the tiles of keys that it sees. Both passes of softmax attention walk these."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import take
from jattn._backends.xla import tile_kinds
from jattn._backends.xla.blocks import blocks_at_once, careful_product, tokens_per_block
from pallas_kernels.core.integers import divide_up
from pallas_kernels.core.target import Target
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.patches import BLOCK
from pallas_kernels.problems.quantised import stored_values
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.scores import Pairs
from pallas_kernels.problems.tile_kinds import Extremes, TileShape

_MOST_QUERIES = 128
_MOST_KEYS = 256
_FIXED_QUERIES = 16
_FIXED_WIDTH = 8


class Blocking(NamedTuple):
    schedule: TileSchedule
    keys: int  # in a tile
    width: int  # tiles of queries at once
    extremes: Extremes | None = None  # of the masks' operands, if tiles of keys are taken from lists

    @classmethod
    def choose(cls, target: Target, problem: Attention) -> "Blocking":
        """With a `split_size`, no shape depends on the batch: XLA chooses the order of a sum by shapes."""
        fixed = problem.split_size is not None
        tokens = _FIXED_QUERIES if fixed else tokens_per_block(problem.queries, _MOST_QUERIES)
        schedule = TileSchedule(problem.queries, tokens)
        masks = problem.visibility.masks
        has_lists = bool(masks) and not fixed and problem.keys.capacity > BLOCK
        keys = BLOCK if has_lists else max(1, min(_MOST_KEYS, problem.split_size or problem.keys.capacity))
        per_key = schedule.tokens * problem.heads + problem.keys.heads * (problem.q.shape[-1] + problem.value_dim)
        width = blocks_at_once(target, _FIXED_WIDTH if fixed else schedule.tasks, keys * per_key)
        return cls(schedule, keys, width, tile_kinds.extremes(masks, TileShape(tokens, keys)) if has_lists else None)

    @property
    def rounds(self) -> int:
        return -(-self.schedule.tasks // self.width)

    def blocks(self, round_: Array) -> Array:
        return round_ * self.width + jnp.arange(self.width)


class KeyTile(NamedTuple):
    """Arrays over pairs are [tokens, KV heads, group, keys]."""

    index: Any  # into k and v
    pairs: Pairs
    visible: Array
    products: Array


class KeyList(NamedTuple):
    """The tiles of keys that masks leave to a tile of queries, for any of its heads."""

    tiles: Array  # the first `total` count
    total: Array


@dataclass(frozen=True)
class QueryTile:
    problem: Attention
    request: Request
    token: Array
    live: Array
    size: int  # of a tile of keys
    listed: KeyList | None = None

    @classmethod
    def of(cls, problem: Attention, blocking: Blocking, block: Array, listed: KeyList | None = None) -> "QueryTile":
        """`listed` spares the search for a list that is already known."""
        work = blocking.schedule.locate(block)
        request = problem.request(work.request)
        token = work.first_token + jnp.arange(blocking.schedule.tokens)
        tile = cls(problem, request, token, work.exists & (token < request.length), blocking.keys, listed)
        if listed is not None or blocking.extremes is None:
            return tile
        return replace(tile, listed=tile._list_keys(blocking.extremes))

    @property
    def rows(self) -> Array:
        """The tokens' rows in the output, with -1 for a token that is not live."""
        return jnp.where(self.live, self.request.start + self.token, -1)

    @property
    def q(self) -> Array:
        return self.take(self.problem.q, jnp.where(self.live, self.request.source + self.token, -1))

    @property
    def head(self) -> Array:
        return jnp.arange(self.problem.heads).reshape(-1, self.problem.group)

    @property
    def steps(self) -> Array:
        first, end = self._key_range()
        return divide_up(jnp.maximum(end - first, 0), self.size) if self.listed is None else self.listed.total

    def take(self, array: Array, rows: Array | None = None) -> Array:
        """Rows of a [rows, heads, ...] array, as [tokens, KV heads, group, ...]."""
        return take(array, self.rows if rows is None else rows).reshape(-1, *self.head.shape, *array.shape[2:])

    def flatten(self, array: Array) -> Array:
        return array.reshape(len(array), self.problem.heads, *array.shape[3:])

    def keys(self, step: Array, q: Array) -> KeyTile:
        first, end = self._key_range()
        keys = self.problem.keys
        request = self.request
        key = first + step * self.size + jnp.arange(self.size)
        if self.listed is not None:
            key = jnp.where(step < self.steps, self.listed.tiles[step] * self.size, end) + jnp.arange(self.size)
        token = self.token[:, None, None, None]
        head = self.head
        page, row = keys.find(request.index, key)
        index = keys.index(page, jnp.where((key >= first) & (key < end), row, -1), slice(None))
        patch = tile_kinds.patch(request.index, head[..., None], (token, request.source), (key, request.key_row))

        def by_patch(function: Any, values: Array) -> tuple[Array, ...]:
            shape = len(token), *head.shape, self.size
            return tuple(jnp.broadcast_to(x, shape) for x in function(patch, values))

        distance = request.distances(by_patch, request.position + token - key)
        visible = request.masked(by_patch, (key >= request.first_key(token)) & (key < request.end_key(token)), False)
        visible &= key < end
        products = careful_product("thgd,khd->thgk", q, self.read("k", index), right_axis=-1)
        if self.problem.descales is not None:
            products *= self.problem.descales.of_products(request.index, head[..., None])
        slope = self.problem.scores.slope(request.index, head[..., None])
        pairs = Pairs(request.index, head[..., None], token, key, distance.astype(jnp.float32), slope, take, by_patch)
        return KeyTile(index, pairs, visible, products)

    def read(self, name: str, index: Any) -> Array:
        """A tile of "k" or "v", in q's type."""
        keys = self.problem.keys
        if isinstance(keys, LatentKeys):
            return take(keys.k, with_heads(index, 1))[..., : keys.dims[name == "v"]].astype(self.problem.q.dtype)
        if name == "v" and (shift := keys.value_shift(self.request.index)) is not None:
            index = jnp.where(index[0] < 0, -1, index[0] + shift), *index[1:]
        if not keys.is_quantised:
            return take(getattr(keys, name), index)
        coding = getattr(keys, f"{name}_coding")
        index = with_heads(index, keys.heads)
        coding = coding.map(lambda x: take(x, index)[..., None] if coding.per_token else x.reshape(len(x), -1))
        return coding.decode(stored_values(take(getattr(keys, name), index))).astype(self.problem.q.dtype)

    def _list_keys(self, extremes: Extremes) -> KeyList:
        request = self.request
        visibility = self.problem.visibility
        first, end = self._key_range()
        key = jnp.arange(0, self.problem.keys.capacity, self.size)
        head = jnp.arange(self.problem.heads if visibility.differs_by_head else 1)[:, None]
        corners = tile_kinds.patch(request.index, head, (self.token[0], request.source), (key, request.key_row))
        kinds = tile_kinds.classify(visibility.masks, extremes, TileShape(len(self.token), self.size), corners)
        may_be_seen = jnp.broadcast_to(kinds.high, (len(head), len(key))).any(axis=0)
        is_listed = may_be_seen & (key + self.size > first) & (key < end)
        return KeyList(jnp.argsort(~is_listed, stable=True), is_listed.sum())

    def _key_range(self) -> tuple[Array, Array]:
        last = jnp.minimum(self.token[-1], self.request.length - 1)
        return self.request.first_key(self.token[0]), jnp.where(self.live[0], self.request.end_key(last), 0)


def with_heads(index: tuple[Any, ...], heads: int) -> tuple[Array, ...]:
    """Spells out the slice of all heads, which `vmap` cannot return."""
    return tuple(jnp.arange(heads)[None] if isinstance(i, slice) else i[:, None] for i in index)
