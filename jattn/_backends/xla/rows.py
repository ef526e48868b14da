"""Work on each token by itself: rotating it, converting it, and finding its depth in a tree."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import take
from pallas_kernels.core.target import Target
from pallas_kernels.core.views import dense
from pallas_kernels.problems.conversion import Conversion, descale_for
from pallas_kernels.problems.quantised import rounded
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed
from pallas_kernels.problems.trees import Tree


def convert(_: Target, conversion: Conversion) -> Array:
    conversion = surveyed(dense(conversion))
    factor = conversion.factor(*jnp.ix_(*map(jnp.arange, conversion.x.shape[:2])))
    return rounded(conversion.apply(conversion.x, jnp.asarray(factor)[..., None]), conversion.dtype)


def fit_descales(_: Target, x: Array, tokens: Segments) -> Array:
    tokens = surveyed(dense(tokens))
    row = jnp.arange(tokens.rows)
    token = row - tokens.start(request := tokens.owner(row))
    largest = jnp.abs(dense(x).astype(jnp.float32)).max(axis=-1)
    largest = jnp.where(((token >= 0) & (token < tokens.length(request)))[:, None], largest, 0.0)
    return descale_for(jnp.zeros((tokens.count, x.shape[1]), jnp.float32).at[request].max(largest))


def rotate(_: Target, rotation: Rotation, x: Array, tokens: Segments) -> Array:
    return rotated(*dense((rotation, x, tokens))).astype(x.dtype)


def rotated(rotation: Rotation, x: Array, tokens: Segments) -> Array:
    """Returns the rotated rows in float32."""
    position = positions(rotation, tokens)
    x = x.astype(jnp.float32)
    cos, sin = (take(table, position).astype(jnp.float32)[:, None] for table in (rotation.cos, rotation.sin))
    first, second = pairs_of(rotation, x)
    halves = rotation.turn(first, -second, cos, sin), rotation.turn(second, first, cos, sin)
    turned = jnp.stack(halves, axis=-1 if rotation.interleaved else -2).reshape(*x.shape[:-1], -1)
    return rotation.settle(jnp.concatenate([turned, x[..., 2 * rotation.pairs :]], axis=-1), position[:, None, None])


def pairs_of(rotation: Rotation, x: Array) -> tuple[Array, Array]:
    pairs = rotation.pairs
    end = 2 * rotation.pairs
    return (x[..., :end:2], x[..., 1:end:2]) if rotation.interleaved else (x[..., :pairs], x[..., pairs:end])


def positions(rotation: Rotation, tokens: Segments) -> Array:
    tokens = surveyed(tokens)
    if rotation.tree is not None:
        rotation = replace(rotation, tree=with_depths(rotation.tree, tokens))
    row = jnp.arange(tokens.rows)
    return rotation.position(tokens.token(row), row, take)


def live_mask(tree: Tree, tokens: Segments) -> Array:
    """The tree's mask as booleans, and false outside each request's nodes."""
    live = jnp.arange(tree.size) < tree.nodes(tokens.length(jnp.arange(tokens.count)))[:, None]
    return (jnp.asarray(tree.mask) != 0) & live[:, None] & live[..., None]


def with_depths(tree: Tree, tokens: Segments) -> Tree:
    return replace(tree, depths=live_mask(tree, tokens).sum(axis=-1, dtype=jnp.int32) - 1)
