"""Calls that change a paged cache: new tokens, new latents, and the accepted paths of drafts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import ONE_OR_PER_REQUEST, Along
from pallas_kernels.core.integers import choose, clamp
from pallas_kernels.core.types import F32, Int, Ref, like
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.keys import LatentKeys, PagedKeys, Place
from pallas_kernels.problems.quantised import FP8, Coding, descale_of, positive
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import Scan
from pallas_kernels.problems.trees import Path, Take, follow


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewTokens:
    """Arrays are [rows, heads, dim]. A rotation turns q and k."""

    k: Annotated[Ref, Along("t...k-", "k")]
    v: Annotated[Ref, Along("t...k-", "v")]
    tokens: Segments
    q: Annotated[Ref, Along("t...h-", "q")] = None  # with a rotation
    rotation: Rotation | None = None


def row_types(keys: PagedKeys, tokens: Segments) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((tokens.rows, keys.heads, x.shape[-1]), x.dtype) for x in (keys.k, keys.v))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paths:
    """The nodes that each request has accepted from its tree of draft tokens."""

    accepted: Annotated[Ref, Along("b-")]  # [requests, steps]
    sizes: Annotated[Ref, ONE_OR_PER_REQUEST]  # of the trees: one for all, or one each

    def nodes(self, request: Any) -> Array:
        return clamp(self.sizes[request if self.sizes.shape[0] > 1 else request * 0], 0, MAX_ROWS)

    def follow(self, request: Array, scan: Scan) -> Path:
        return follow(self.accepted, request, self.nodes(request), scan)

    def move(self, keys: PagedKeys, request: Int, step: Array, path: Path) -> tuple[Place, Place]:
        """Returns the source and the destination of a step. Either may lack a page.

        A bad request moves nothing. The first key of its tree arrives from no page instead, which makes it NaN.
        """
        kv_len = clamp(keys.lengths[request], 0, MAX_ROWS)
        root = kv_len - self.nodes(request)
        is_bad = (kv_len > 0) & (path.is_bad | ((root < 0) & (path.length > 0)))
        node = self.accepted[request, jnp.minimum(step, self.accepted.shape[1] - 1)]
        moves = (step < choose(is_bad, 0, path.length)) & (node != step)
        source = jnp.where(moves, root + node, -1)
        destination = jnp.where(moves, root + step, -1)
        destination = choose(step < choose(is_bad, 1, 0), jnp.maximum(root, 0), destination)
        return keys.find(request, source), keys.find(request, destination)


def arriving(values: Array, is_found: Array) -> Array:
    """A key whose page is missing arrives as NaN, so that the rejected key in its place is not taken for it."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return jnp.where(is_found, values.astype(F32), jnp.nan)


class Rotated(NamedTuple):
    """The results of a latent append, besides the cache. `q_latent` is there only to be quantised."""

    q_latent: Annotated[Ref | None, Along("t...h-")]
    q_rope: Annotated[Ref, Along("t...h-")]
    k_rope: Annotated[Ref, Along("t...")]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NewLatents:
    """Queries are [rows, heads, dim], and the others [rows, dim]. Without a rotation there are only latents."""

    q_rope: Annotated[Ref, Along("t...h-", "q_rope")]
    latent: Annotated[Ref, Along("t...", "latent")]
    k_rope: Annotated[Ref, Along("t...", "k_rope")]
    tokens: Segments
    rotation: Rotation | None  # its `sin` is None if `cos` holds (cos, sin) for one pair after another
    q_latent: Annotated[Ref | None, Along("t...h-", "q_latent")] = None
    q_descale: Annotated[Ref | None, Along("bh", repeats=True)] = None

    @property
    def heads(self) -> int:
        return 0 if self.q_rope is None else self.q_rope.shape[-2]

    def result_types(self) -> Rotated:
        def stored(q: Ref) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(q.shape, q.dtype if self.q_descale is None else FP8)

        q_latent, q_rope = jax.tree.map(stored, (self.q_latent, self.q_rope))
        return Rotated(q_latent, q_rope, jax.tree.map(like, self.k_rope))

    def locate(self, keys: LatentKeys, row: Array, take: Take) -> tuple[Array, tuple[Array, Array]]:
        """Returns each row's position, and its place in the pages. A row that has no angle has no place."""
        token = self.tokens.token(row)
        page, slot = keys.destination(token)
        assert page is not None
        if self.rotation is None:
            return choose(keys.excess(token) > 0, -1, token.number), (page, slot)
        position = self.rotation.position(token, row, take)
        has_angle = (position >= 0) & (position < self.rotation.cos.shape[0])
        return position, (jnp.where(has_angle, page, keys.k.shape[0]), slot)

    def stored_latent(self, latent: Array, position: Array) -> Array:
        """Without a rotation, a negative position says that the request has more new tokens than keys."""
        return latent if self.rotation is not None else jnp.where(position < 0, jnp.nan, latent.astype(F32))

    def stored_query(self, q: Array, row: Array, head: Any, per_row: Callable[[Array], Array]) -> Array:
        if self.q_descale is None:
            return q
        descale = descale_of(self.q_descale, self.tokens.owner(row), head, self.heads)
        encoded = Coding(per_row(positive(descale))).encode(q, FP8)
        return jnp.where(q == 0, 0.0, encoded)  # padding may have a descale of 0


class LatentGradients(NamedTuple):
    q_rope: Annotated[Ref, Along("t...h-")]
    latent: Annotated[Ref, Along("t...")]
    k_rope: Annotated[Ref, Along("t...")]


def gradient_types(keys: LatentKeys, new: NewLatents) -> LatentGradients:
    latent = jax.ShapeDtypeStruct((new.tokens.rows, keys.latent_dim), keys.k.dtype)
    return LatentGradients(jax.tree.map(like, new.q_rope), latent, jax.tree.map(like, new.k_rope))
