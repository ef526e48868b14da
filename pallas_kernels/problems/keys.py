"""Where keys and values live: in one run of rows per request, in pages, or in pages of latents."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.axes import PER_REQUEST, WHOLE, Along
from pallas_kernels.core.integers import choose, clamp, divide, split
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.quantised import RANGES, Coding, per_element
from pallas_kernels.problems.segments import Segments, Token

type Place = tuple[Array | None, Array]
"""A key's page, if there are pages, and its row."""


class Contents(NamedTuple):
    """The parts of a cache that have an entry for each token. A coding that is not per token is None here."""

    k: Ref
    v: Ref
    k_coding: Coding | None = None
    v_coding: Coding | None = None

    @property
    def pages(self) -> tuple[Ref, Ref]:
        return self.k, self.v

    @property
    def codings(self) -> tuple[Coding | None, Coding | None]:
        return self.k_coding, self.v_coding


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ContiguousKeys:
    """k and v are [rows, heads, dim]. `k_rope` [rows, 1, dim] continues the keys of every head."""

    k: Annotated[Ref, Along("t...k-", "k")]
    v: Annotated[Ref, Along("t...k-", "v")]
    segments: Segments
    k_rope: Annotated[Ref | None, Along("t...", "k_rope")] = None

    is_quantised = False
    shared = None

    @property
    def dims(self) -> tuple[int, int]:
        return self.k.shape[-1] + (0 if self.k_rope is None else self.k_rope.shape[-1]), self.v.shape[-1]

    @property
    def heads(self) -> int:
        return self.k.shape[-2]

    @property
    def capacity(self) -> int:
        return self.segments.longest

    def length(self, request: Int) -> Array:
        return self.segments.length(request)

    def is_bad(self, request: Int) -> Array | bool:
        return self.segments.is_bad(request)

    def find(self, request: Int, key: Int) -> Place:
        return None, self.segments.start(request) + key

    def value_shift(self, request: Int) -> Array | None:
        """The rows from a key to its value."""
        return None if self.segments.sources is None else self.segments.source(request) - self.segments.start(request)

    def index(self, page: Any, row: Any, head: Any) -> tuple[Any, ...]:
        return row, head


def _along_coding(keys: Any, array: Any) -> Along:
    return keys.along_pages("scales") if len(array.shape) == 3 else Along("k...")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKeys:
    """k and v are [pages, page, heads, dim], or [pages, heads, page, dim] if `heads_first`.

    The whole pages among the first `shared[0]` keys of every request are those in the table's row `leader`.
    """

    k: Annotated[Ref, lambda keys, _: keys.along_pages("k")]
    v: Annotated[Ref, lambda keys, _: keys.along_pages("v")]
    table: Annotated[Ref, Along("b-")]
    lengths: Annotated[Ref, PER_REQUEST]
    heads_first: bool = field(metadata={"static": True})
    k_coding: Annotated[Coding, _along_coding] = field(default_factory=Coding)
    v_coding: Annotated[Coding, _along_coding] = field(default_factory=Coding)
    shared: Annotated[Ref | None, WHOLE] = None
    leader: Annotated[Array | None, WHOLE] = None
    has_holes: bool = field(default=False, metadata={"static": True})  # negative pages, which a mask hides

    k_rope = None

    @property
    def is_quantised(self) -> bool:
        return self.k.dtype in RANGES

    @property
    def dims(self) -> tuple[int, int]:
        return self.k.shape[-1] * per_element(self.k.dtype), self.v.shape[-1] * per_element(self.v.dtype)

    @property
    def contents(self) -> Contents:
        k_coding, v_coding = (coding if coding.per_token else None for coding in (self.k_coding, self.v_coding))
        return Contents(self.k, self.v, k_coding, v_coding)

    def along_pages(self, name: str) -> Along:
        """Returns the axes of any array that has an entry for each token of the pages."""
        return Along("-k..." if self.heads_first else "--k...", f"the cache's {name}", held=True)

    def holding(self, contents: Contents) -> "PagedKeys":
        k, v, k_coding, v_coding = contents
        return replace(self, k=k, v=v, k_coding=k_coding or self.k_coding, v_coding=v_coding or self.v_coding)

    def emptied(self) -> "PagedKeys":
        return self.holding(jax.tree.map(lambda _: None, self.contents))

    def shared_entries(self) -> Array:
        assert self.shared is not None
        return divide(clamp(self.shared[0], 0, self.capacity), self.page_size)

    @property
    def heads(self) -> int:
        return self.k.shape[1 if self.heads_first else 2]

    @property
    def page_size(self) -> int:
        return self.k.shape[2 if self.heads_first else 1]

    @property
    def capacity(self) -> int:
        return self.table.shape[1] * self.page_size

    def length(self, request: Int) -> Array:
        return clamp(self.lengths[request], 0, self.capacity)

    def is_bad(self, request: Int) -> Array:
        return self.lengths[request] != self.length(request)

    def page_at(self, request: Int, entry: Array) -> Array:
        """The page that the caller gave for an entry of a request's row."""
        if self.shared is not None:
            assert self.leader is not None
            request = choose(entry < self.shared_entries(), self.leader, request)
        return self.table[request, clamp(entry, 0, self.table.shape[1] - 1)]

    def find(self, request: Int, key: Int) -> Place:
        """A key with no valid page gets the page past the end, where reads give zeros and writes are dropped."""
        pages = self.k.shape[0]
        entry, row = split(key, self.page_size)
        page = self.page_at(request, entry)
        valid = (page >= 0) & (page < pages) & (key >= 0) & (key < self.capacity)
        return jnp.where(valid, page, pages), row

    def value_shift(self, request: Int) -> None:
        return None

    def index(self, page: Any, row: Any, head: Any) -> tuple[Any, ...]:
        return (page, head, row) if self.heads_first else (page, row, head)

    def destination(self, token: Token) -> Place:
        """Returns a new token's place among its request's last keys. The tokens of a bad request have none."""
        key = jnp.maximum(self.lengths[token.request], 0) - token.length + token.number
        is_written = token.is_live if token.is_bad is False else token.is_live & ~jnp.asarray(token.is_bad)
        return self.find(token.request, jnp.where(is_written, key, -1))

    def excess(self, token: Token) -> Array:
        """Returns how many more new tokens a request has than keys. If any, the keys that it does write are NaN."""
        return token.length - jnp.maximum(self.lengths[token.request], 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SlotKeys(PagedKeys):
    """A cache to append to, with no table. Each token is a request, and `lengths` has its row in the whole cache."""

    @property
    def capacity(self) -> int:
        return self.page_size

    def destination(self, token: Token) -> Place:
        pages = self.k.shape[0]
        slot = self.lengths[token.request]
        page, row = split(jnp.maximum(slot, 0), self.page_size)
        return jnp.where(token.is_live & (slot >= 0) & (page < pages), page, pages), row

    def excess(self, token: Token) -> Array:
        return token.request * 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LatentKeys(PagedKeys):
    """k is [pages, page, dim], with one head. There is no v: the values are the first `latent_dim` columns of k."""

    latent_dim: int = field(default=0, metadata={"static": True})

    @property
    def dims(self) -> tuple[int, int]:
        return self.k.shape[-1], self.latent_dim

    @property
    def heads(self) -> int:
        return 1

    def along_pages(self, name: str) -> Along:
        return replace(super().along_pages(name), letters="...")

    def index(self, page: Any, row: Any, head: Any) -> tuple[Any, ...]:
        return page, row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChosenKeys(LatentKeys):
    """Single rows of a latent cache. The table counts them through all pages of k, as if each were a page."""

    @property
    def page_size(self) -> int:
        return 1

    def find(self, request: Int, key: Int) -> Place:
        """It has no valid page only past the request's length, where the table may hold anything."""
        return split(jnp.maximum(self.table[request, key], 0), self.k.shape[1])


type Keys = ContiguousKeys | PagedKeys
