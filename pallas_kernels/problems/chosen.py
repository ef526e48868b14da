"""Turns latent attention on chosen keys into the dense kind, with a request for each token. Both backends do that."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose
from pallas_kernels.core.types import Ref
from pallas_kernels.problems.attention import Attention, Visibility
from pallas_kernels.problems.keys import ChosenKeys, LatentKeys, PagedKeys
from pallas_kernels.problems.segments import Segments


class Listed(NamedTuple):
    """What each row of q comes to."""

    slots: Ref  # [rows, count]: the cache's rows that it sees, in the order of its indices, and then anything
    lengths: Ref  # how many those are, or -1 after a bad value
    tokens: Ref  # 1, or 0 for padding
    owners: Ref  # its request

    @classmethod
    def types(cls, problem: Attention) -> "Listed":
        assert problem.chosen is not None
        by_row = jax.ShapeDtypeStruct((problem.queries.rows,), jnp.int32)
        return cls(jax.ShapeDtypeStruct(problem.chosen.shape, jnp.int32), by_row, by_row, by_row)


class Chooser(NamedTuple):
    """One row of q. Padding sees no key, and its indices may hold anything."""

    request: Array
    end_key: Array
    is_live: Array
    is_bad: Array

    @classmethod
    def of(cls, problem: Attention, row: Array) -> "Chooser":
        queries = problem.queries
        token = queries.token(row)
        request = problem.request(token.request)
        is_bad = (token.is_live & problem.keys.is_bad(request.index)) | queries.is_bad(queries.holder(row))
        return cls(request.index, choose(token.is_live, request.end_key(token.number), 0), token.is_live, is_bad)

    def slots(self, keys: PagedKeys, indices: Array) -> tuple[Array, Array]:
        """Returns the indices' rows in the cache, with -1 for those that are left out, and which indices are bad."""
        is_seen = (indices >= 0) & (indices < self.end_key)
        page, row = keys.find(self.request, jnp.where(is_seen, indices, 0))
        assert page is not None
        has_page = page < keys.k.shape[0]
        is_past_table = indices > choose(self.is_live, keys.capacity - 1, 2**31 - 1)
        slots = jnp.where(is_seen & has_page, page * keys.page_size + row, -1)
        return slots, is_past_table | (is_seen & ~has_page)

    def summary(self, seen: Array, has_bad_index: Array) -> tuple[Array, Array, Array]:
        """Returns the row's entries in `Listed`, after its slots."""
        is_bad = self.is_bad | has_bad_index
        return choose(is_bad, -1, seen), (self.is_live | is_bad).astype(jnp.int32), self.request


def by_token(problem: Attention, listed: Listed) -> Attention:
    """Where the keys are cut then follows the count of indices, so a `split_size` keeps each token's keys whole."""
    rows, count = listed.slots.shape
    keys = problem.keys
    assert isinstance(keys, LatentKeys)
    descales = problem.descales
    if descales is not None and descales.q is not None and descales.q.shape[0] > 1:
        descales = replace(descales, q=descales.q[listed.owners])
    return replace(
        problem,
        queries=Segments(None, listed.tokens, rows, rows),
        keys=ChosenKeys(keys.k, None, listed.slots, listed.lengths, False, has_holes=True, latent_dim=keys.latent_dim),
        visibility=Visibility(causal=False),
        split_size=problem.split_size and count,
        descales=descales,
        chosen=None,
    )
