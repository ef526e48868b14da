"""Rules for page tables, and for the lengths that go with them."""

from typing import NamedTuple

import numpy as np

from jattn._inputs.checks import tokens as token_rules
from jattn._inputs.checks.numbers import Host, everywhere
from pallas_kernels.problems.appends import Paths
from pallas_kernels.problems.attention import Visibility
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.segments import Segments


class Pages(NamedTuple):
    """A call's keys, without their contents."""

    table: Host
    lengths: Host
    shared: Host | None
    size: int
    total: int

    @classmethod
    def of(cls, keys: PagedKeys) -> "Pages":
        return cls(keys.table, keys.lengths, keys.shared, keys.page_size, keys.k.shape[0])

    def holding(self, first: Host, end: Host) -> Host:
        """Marks the entries of the table that hold some of each request's keys in [first, end)."""
        entry = np.arange(self.table.shape[1])
        end = np.where(first < end, end.astype(np.int64), 0)
        return (entry >= first[:, None] // self.size) & (entry < -(-end[:, None] // self.size))

    def require_in_cache(self, is_used: Host) -> None:
        is_inside = self.table < self.total
        everywhere("page_table", self.table, is_inside | ~is_used, f"must be below the cache's {self.total} pages")


def lengths_fit(lengths: Host, capacity: int) -> None:
    fits = (lengths >= 0) & (lengths <= capacity)
    everywhere("kv_lens", lengths, fits, f"must be between 0 and the page table's capacity of {capacity}")


def lengths_count_new_tokens(lengths: Host, tokens: Segments) -> None:
    fits = (lengths == 0) | (lengths >= token_rules.lengths(tokens))
    everywhere("kv_lens", lengths, fits, "must count the new tokens too. If some of those are padding, pass q_lens")


def new_tokens_have_places(pages: Pages, tokens: Segments) -> None:
    first = pages.lengths - token_rules.lengths(tokens)
    is_used = pages.holding(first, pages.lengths)
    pages.require_in_cache(is_used)
    request, entry = np.nonzero(is_used & (pages.table >= 0))
    shift = (pages.table[request, entry] - entry) * pages.size  # from a key to its row in the whole cache
    starts = np.maximum(first[request], entry * pages.size) + shift
    ends = np.minimum(pages.lengths[request], (entry + 1) * pages.size) + shift
    order = np.argsort(starts, kind="stable")
    overlapping = order[1:][starts[order[1:]] < ends[order[:-1]]]
    is_apart = np.ones(pages.table.shape, bool)
    is_apart[request[overlapping], entry[overlapping]] = False
    everywhere("page_table", pages.table, is_apart, "must not send two new tokens to one place")


def slots_are_places(slots: Host, pages: int, page_size: int) -> None:
    rule = f"must be below the {pages * page_size} rows of the cache's {pages} pages"
    everywhere("slot_mapping", slots, slots // page_size < pages, rule)
    is_first = np.zeros(slots.shape, bool)
    is_first[np.unique(slots, return_index=True)[1]] = True
    everywhere("slot_mapping", slots, is_first | (slots < 0), "must not send two new tokens to one place")


def visible_keys_have_pages(pages: Pages, queries: Segments, visibility: Visibility, earlier_nodes: int) -> None:
    counts = token_rules.lengths(queries)
    position = pages.lengths - counts if visibility.q_offset is None else visibility.q_offset.astype(np.int64)
    first = np.zeros_like(counts) if visibility.kv_starts is None else visibility.kv_starts
    end = np.where(counts > 0, pages.lengths, 0)
    if visibility.left is not None and visibility.left[0] >= 0:
        first = np.maximum(first, position - earlier_nodes - visibility.left[0])
    right = 0 if visibility.causal else -1 if visibility.right is None else visibility.right[0]
    if right >= 0:
        end = np.minimum(end, position + counts + right)
    is_visible = pages.holding(first, end)
    if pages.shared is not None and queries.count:
        is_visible = _with_shared_prefix(pages, pages.shared[0] // pages.size, counts, is_visible)
    pages.require_in_cache(is_visible)
    everywhere("page_table", pages.table, (pages.table >= 0) | ~is_visible, "must be >= 0 for a page with visible keys")


def indices_fit(indices: Host, queries: Segments, capacity: int) -> None:
    fits = (indices < capacity) | ~token_rules.live_rows(queries).reshape(*indices.shape[:-1], 1)
    everywhere("indices", indices, fits, f"must be below the page table's capacity of {capacity}")


def chosen_keys_have_pages(pages: Pages, indices: Host, queries: Segments, visibility: Visibility) -> None:
    request, token, row = token_rules.live_tokens(queries)
    later_tokens = token_rules.lengths(queries)[request] - 1 - token
    end = np.minimum(pages.lengths[request] - later_tokens * visibility.causal, pages.table.shape[1] * pages.size)
    own = indices.reshape(queries.rows, indices.shape[-1])[row]
    chooser, place = np.nonzero((own >= 0) & (own < end[:, None]))
    is_used = np.zeros(pages.table.shape, bool)
    is_used[request[chooser], own[chooser, place] // pages.size] = True
    pages.require_in_cache(is_used)
    everywhere("page_table", pages.table, (pages.table >= 0) | ~is_used, "must be >= 0 for a page with chosen keys")


def ends_fit(ends: Host, queries: Segments, capacity: int) -> None:
    fits = (ends <= capacity) | ~token_rules.live_rows(queries).reshape(ends.shape)
    everywhere("ends", ends, fits, f"must not be above the {capacity} keys that a request can have")


def ranges_have_pages(pages: Pages, starts: Host | None, ends: Host, queries: Segments) -> None:
    request, _, row = token_rules.live_tokens(queries)
    end = ends.ravel()[row]
    is_used = np.zeros(pages.table.shape, bool)
    np.logical_or.at(is_used, request, pages.holding(end * 0 if starts is None else starts.ravel()[row], end))
    pages.require_in_cache(is_used)
    everywhere("page_table", pages.table, (pages.table >= 0) | ~is_used, "must be >= 0 for a page with keys to choose")


def trees_have_pages(pages: Pages, paths: Paths, is_local: bool) -> None:
    """A row with no page for its tree is padding. A local table lacks the pages of other devices."""
    sizes = np.broadcast_to(paths.sizes, pages.lengths.shape)
    moves = (paths.accepted[:, :1] >= 0).any(axis=1) & (pages.lengths != 0)
    everywhere("tree_sizes", sizes, (sizes <= pages.lengths) | ~moves, "must not be above kv_lens")
    is_used = pages.holding(pages.lengths - sizes, np.where(moves, pages.lengths, 0))
    pages.require_in_cache(is_used)
    is_present = pages.table >= 0
    is_needed = is_used & (is_used & is_present).any(axis=1, keepdims=True) & (not is_local)
    everywhere("page_table", pages.table, is_present | ~is_needed, "must be >= 0 for a page with a tree's keys")


def _with_shared_prefix(pages: Pages, entries: int, counts: Host, is_visible: Host) -> Host:
    """Returns the entries that are read, of which the shared ones are all in one row. `Attention` chooses the same."""
    is_absent = (counts == 0) | (pages.table[:, :1] < 0).any(axis=1)
    leader = np.argmax(np.where(is_absent, 0, pages.lengths.clip(0, entries * pages.size)))
    is_shared = is_visible & (np.arange(pages.table.shape[1]) < entries)
    agrees = (pages.table < 0) | (pages.table == pages.table[leader])
    rule = f"must be the first row's that is not idle (row {leader}), or negative, within shared_prefix_len"
    everywhere("page_table", pages.table, agrees | ~is_shared, rule)
    is_read = is_visible & ~is_shared
    is_read[leader] |= is_shared.any(axis=0)
    return is_read
