"""Rotating for latent attention and appending to its cache, and the transpose of that."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import dense_but_pages, put, take
from pallas_kernels.core.target import Target
from pallas_kernels.problems.appends import LatentGradients, NewLatents, Rotated
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.quantised import FP8, rounded
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.survey import surveyed


def latent_append(_: Target, keys: LatentKeys, new: NewLatents) -> tuple[Array, Rotated]:
    keys, new = surveyed(dense_but_pages((keys, new)))
    position, place = locate(keys, new)
    types = new.result_types()
    rotation = new.rotation

    def written(rows: Array) -> Array:
        return put(keys.k, place, keys.k_coding.encode(rows, FP8) if keys.is_quantised else rows)

    if rotation is None:
        return written(new.stored_latent(new.latent, position[:, None])), types

    def rotated(x: Array) -> Array:
        return jnp.concatenate(_turned(rotation, x[..., ::2], x[..., 1::2], position), axis=-1)

    def stored(q: Array) -> Array:
        row, head = jnp.ix_(*map(jnp.arange, q.shape[:2]))
        return rounded(new.stored_query(q, row, head, lambda x: x[..., None]), types.q_rope.dtype)

    k_rope = rotated(new.k_rope[:, None])[:, 0]
    pages = written(jnp.concatenate([new.latent.astype(jnp.float32), k_rope], axis=-1))
    live = position[:, None, None] >= 0
    q_latent = None if new.q_latent is None else stored(jnp.where(live, new.q_latent.astype(jnp.float32), 0.0))
    return pages, Rotated(q_latent, stored(rotated(new.q_rope)), k_rope.astype(types.k_rope.dtype))


def latent_extract(_: Target, keys: LatentKeys, cotangents: NewLatents) -> tuple[Array, LatentGradients]:
    keys, cotangents = surveyed(dense_but_pages((keys, cotangents)))
    position, place = locate(keys, cotangents)
    if cotangents.rotation is None:
        return put(keys.k, place, jnp.zeros(())), LatentGradients(None, take(keys.k, place), None)
    back = replace(cotangents.rotation, inverse=True)

    def rotated(x: Array) -> Array:
        early, late = jnp.split(x, 2, axis=-1)
        return jnp.stack(_turned(back, early, late, position), axis=-1).reshape(x.shape)

    d_latent, cached = jnp.split(take(keys.k, place), [keys.latent_dim], axis=-1)
    d_k = rotated((cached.astype(jnp.float32) + cotangents.k_rope.astype(jnp.float32))[:, None])[:, 0]
    d_q = rotated(cotangents.q_rope).astype(cotangents.q_rope.dtype)
    return put(keys.k, place, jnp.zeros(())), LatentGradients(d_q, d_latent, d_k.astype(cotangents.k_rope.dtype))


def locate(keys: LatentKeys, new: NewLatents) -> tuple[Array, tuple[Array, Array]]:
    return surveyed(new).locate(keys, jnp.arange(new.tokens.rows), take)


def _turned(rotation: Rotation, first: Array, second: Array, position: Array) -> list[Array]:
    """The two channels of each pair, [rows, heads, pairs], in float32."""
    rows = take(rotation.cos, position)
    first, second = (x.astype(jnp.float32) for x in (first, second))
    if rotation.sin is None:
        angles = [rows[:, i : 2 * first.shape[-1] : 2] for i in range(2)]
    else:
        angles = [rows, take(rotation.sin, position)]
    cos, sin = (x.astype(jnp.float32)[:, None] for x in angles)
    turned = rotation.turn(first, -second, cos, sin), rotation.turn(second, first, cos, sin)
    return [rotation.settle(x, position[:, None, None]) for x in turned]
