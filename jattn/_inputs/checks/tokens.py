"""Rules for what says which tokens are whose: offsets, lengths, slots, trees, paths and positions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jattn._inputs.checks.numbers import Host, everywhere
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.state_pool import CHECKPOINT_STEP, Checkpoints
from pallas_kernels.problems.trees import Tree


def edges(tokens: Segments) -> Host:
    """Returns the row at which each request starts, and the end of the last."""
    if tokens.offsets is None:
        return np.arange(tokens.count + 1) * tokens.longest
    return np.maximum.accumulate((tokens.offsets.astype(np.int64) // tokens.strides[0]).clip(0, tokens.rows))


def lengths(tokens: Segments) -> Host:
    spans = np.diff(edges(tokens))
    return spans if tokens.lengths is None else tokens.lengths.clip(0, spans)


class LiveTokens(NamedTuple):
    request: Host
    number: Host  # within its request
    row: Host


def live_tokens(tokens: Segments) -> LiveTokens:
    counts = lengths(tokens)
    request = np.repeat(np.arange(tokens.count), counts)
    number = np.arange(len(request)) - (np.cumsum(counts) - counts)[request]
    return LiveTokens(request, number, edges(tokens)[request] + number)


def live_rows(tokens: Segments) -> Host:
    return np.bincount(live_tokens(tokens).row, minlength=tokens.rows) > 0


def offsets_fit(name: str, tokens: Segments) -> None:
    """The entries after the last positive one are padding."""
    offsets = np.asarray(tokens.offsets)
    stride = tokens.strides[0]
    is_padding = np.logical_and.accumulate(offsets[::-1] <= 0)[::-1]
    end = tokens.rows * stride
    everywhere(name, offsets, is_padding | ((offsets >= 0) & (offsets <= end)), f"must be in [0, {end}]")
    rises = offsets >= np.concatenate([offsets[:1], offsets[:-1]])
    everywhere(name, offsets, is_padding | rises, "must not be below the entry before")
    everywhere(
        name, offsets, is_padding | (offsets % stride == 0), f"must be a multiple of a token's {stride} elements"
    )


def lengths_fit(name: str, tokens: Segments) -> None:
    given = np.asarray(tokens.lengths)
    everywhere(name, given, given == lengths(tokens), "must be between 0 and the rows that the request has")


def are_few_enough(tokens: Segments, slots: Host, most: int, limit: str) -> None:
    counts = lengths(tokens)
    everywhere("the length of request", counts, (counts <= most) | (slots < 0), limit)


def writers_differ(name: str, places: Host, tokens: Segments, slots: Host, has_state: Host | None) -> None:
    """A request with no token writes nothing, unless it starts from zero."""
    writes = lengths(tokens) > 0
    if has_state is not None:
        writes |= has_state == 0
    writes &= (slots >= 0) & (places >= 0)
    is_first = np.zeros(len(places), bool)
    is_first[np.unique(np.where(writes, places, -1), return_index=True)[1]] = True
    everywhere(name, places, is_first | ~writes, "must not be used by two requests")


def writers_differ_unless_verifying(accepted: Host, tokens: Segments, slots: Host, has_state: Host | None) -> None:
    if accepted.any():
        writers_differ("slots", slots, tokens, slots, has_state)


def gates_are_not_negative(name: str, gates: Host, tokens: Segments, slots: Host | None) -> None:
    """The gates of rows that no request counts may hold anything."""
    counts = lengths(tokens) if slots is None else np.where(slots < 0, 0, lengths(tokens))
    is_live = live_rows(replace(tokens, lengths=counts))
    leading = gates.shape[: 1 if tokens.is_packed else 2]
    advice = ", since the state is multiplied by exp(-decay): pass -g for a logarithm g" if name == "decay" else ""
    is_padding = ~is_live.reshape(leading + (1,) * (gates.ndim - len(leading)))
    everywhere(name, gates, (gates.astype(np.float32) >= 0) | is_padding, f"must be >= 0{advice}")


def checkpoints_are_between_chunks(checkpoints: Checkpoints, slots: Host) -> None:
    at = checkpoints.at
    fits = ~_is_used(checkpoints, slots) | checkpoints.tracked | ((at >= 0) & (at % CHECKPOINT_STEP == 0))
    everywhere("checkpoint_at", at, fits, f"must be a multiple of {CHECKPOINT_STEP}, and >= 0")


def checkpoints_are_reached(checkpoints: Checkpoints, tokens: Segments, slots: Host) -> None:
    fits = ~_is_used(checkpoints, slots) | (lengths(tokens) >= checkpoints.at.T).T
    everywhere("checkpoint_at", checkpoints.at, fits, "must not be above the request's tokens in this call")


def checkpoints_have_own_slots(checkpoints: Checkpoints, slots: Host) -> None:
    is_used = _is_used(checkpoints, slots)
    places, uses = np.unique(np.concatenate([slots, checkpoints.slots[is_used]]), return_counts=True)
    is_shared = is_used & np.isin(checkpoints.slots, places[uses > 1])
    everywhere(
        "checkpoint_slots", checkpoints.slots, ~is_shared, "must not be a request's slot or another checkpoint's"
    )


def _is_used(checkpoints: Checkpoints, slots: Host) -> Host:
    is_used = (checkpoints.slots >= 0) & ((checkpoints.at > 0) | (not checkpoints.tracked))
    return (is_used.T & (slots >= 0)).T


def is_tree(tree: Tree, tokens: Segments) -> None:
    """A node's row is its parent's, with the node itself added. A root has no parent, and padding no node at all."""
    is_node, mask = _live_mask(tree, tokens)
    everywhere("tree_mask", tree.mask, ~mask | (tree.mask == 1), "must be 0 or 1")
    sizes = mask.sum(axis=-1)
    common = mask.astype(np.float32) @ mask.astype(np.float32).mT
    is_parent = mask & ~mask.mT & (common == sizes[:, None]) & (sizes[..., None] == sizes[:, None] + 1)
    fits = mask.diagonal(axis1=1, axis2=2) & ((sizes == 1) | is_parent.any(axis=-1))
    is_padding = ~sizes.any(axis=1, keepdims=True)
    rule = "is not a tree there: a row must be its parent's, and the node itself"
    everywhere("the sum of row tree_mask", sizes, fits | ~is_node | is_padding, rule)


def paths_are_in_trees(accepted: Host, nodes: Host) -> None:
    on_path = np.logical_and.accumulate(accepted >= 0, axis=1)
    everywhere("accepted", accepted, ~on_path | (accepted < nodes[:, None]), "must be a node of the request's tree")
    repeats = np.tril(accepted[..., None] == accepted[:, None], -1).any(axis=-1)
    everywhere("accepted", accepted, ~on_path | ~repeats, "must not be on the path twice")


def accepted_were_verified(accepted: Host, tokens: Segments, slots: Host) -> None:
    counts = lengths(tokens)
    if accepted.ndim == 2:
        paths_are_in_trees(np.where(slots[:, None] < 0, -1, accepted), counts)
    else:
        fits = (accepted >= 0) & (accepted <= counts)
        everywhere(
            "accepted",
            np.resize(accepted, len(slots)),
            fits | (slots < 0),
            "must be between 0 and the request's tokens",
        )


def are_no_counts(accepted: Host) -> None:
    everywhere(
        "accepted", accepted, accepted == 0, "with a tree_mask it must be 0, or each tree's path as [batch, steps]"
    )


def positions_have_angles(turns: Rotation, tokens: Segments, angles: int) -> None:
    counts = lengths(tokens)
    request, token, row = live_tokens(tokens)
    if turns.positions is not None:
        position = turns.positions[row % max(len(turns.positions), 1)]
    elif turns.ends is not None:
        position = token + (turns.ends - counts)[request]
    else:
        position = token + np.broadcast_to(0 if turns.starts is None else turns.starts, counts.shape)[request]
    if turns.tree is not None:
        node = token - np.maximum(counts + turns.tree.earlier - turns.tree.size, 0)[request] + turns.tree.earlier
        depths = _live_mask(turns.tree, tokens)[1].sum(axis=-1) - 1
        position += np.where(node >= 0, depths[request, node.clip(0)] - node, 0)
    by_row = np.zeros(tokens.rows, np.int64)
    by_row[row] = position
    everywhere("the position of token", by_row, by_row < angles, f"must be below the {angles} rows of cos and sin")


def _live_mask(tree: Tree, tokens: Segments) -> tuple[Host, Host]:
    """Returns which nodes each request has, and the mask among those."""
    counts = lengths(tokens)
    is_node = np.arange(tree.size) < np.where(counts > 0, counts + tree.earlier, 0)[:, None]
    return is_node, (tree.mask != 0) & is_node[:, None] & is_node[..., None]
