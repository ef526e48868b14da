"""Reads the arguments that say which tokens are whose: offsets, lengths, trees and accepted paths."""

import math
from typing import Any, NamedTuple

from jax import Array

from jattn._inputs.arguments import Shape, Values, as_array, integers, optional_integers, require_shape, zeros_and_ones
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.trees import MAX_NODES, Tree


class RowOffsets(NamedTuple):
    """Stands in for `cu_seqlens` within the library, and brings the other parts of `Segments` with the offsets."""

    offsets: Any
    lengths: Any = None
    sources: Any = None
    strides: tuple[int, int] = (1, 1)


def token_axes(packed: bool) -> Shape:
    return ("tokens",) if packed else ("batch", "length")


def segments(
    array: tuple[str, Array],
    offsets: tuple[str, Values | None],
    lengths: tuple[str, Values | None],
    count: int | None = None,
) -> Segments:
    """The requests in a named [batch, length, heads, dim] array, or in a packed one if there are offsets."""
    rows = math.prod(array[1].shape[:-2])
    if max(rows, array[1].shape[-3]) > MAX_ROWS or rows * array[1].shape[-2] >= 2**31:
        raise ValueError(
            f"{array[0]} may have 2**29 tokens and 2**31 - 1 tokens times heads, got {list(array[1].shape)}"
        )
    more: dict[str, Any] = {}
    if isinstance(spans := offsets[1], RowOffsets):
        offsets = (offsets[0], spans.offsets)
        lengths = (lengths[0] or "q_lens", spans.lengths)
        more = {"sources": spans.sources, "strides": spans.strides}
    edges = optional_integers(*offsets, ("batch + 1" if count is None else count + 1,))
    if edges is not None and edges.size == 0:
        raise ValueError(f"{offsets[0]} must have shape [batch + 1], got [0]")
    count = array[1].shape[0] if edges is None else edges.size - 1
    return Segments(edges, optional_integers(*lengths, (count,)), count, rows, **more)


def new_tokens(array: tuple[str, Array], offsets: tuple[str, Values | None], q_lens: Values | None) -> Segments:
    """Like `segments`, for the ops that take either form."""
    if offsets[1] is not None and q_lens is not None:
        raise ValueError(f"pass q_lens for a padded batch or {offsets[0]} for a packed one, got both")
    return segments(array, offsets, ("q_lens", q_lens))


def flatten_tokens(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])


def tree(value: Values | None, tokens: Segments, *, continues: bool) -> Tree | None:
    """If it `continues`, a padded call may have fewer tokens than the tree has nodes: they are the last ones."""
    if value is None:
        return None
    array = as_array("tree_mask", value)
    nodes = array.shape[-1] if array.ndim else 0
    require_shape(
        "tree_mask", array, (tokens.count, "nodes", "nodes") if array.ndim != 3 else (tokens.count, nodes, nodes)
    )
    if not 0 < nodes <= MAX_NODES:
        raise ValueError(f"tree_mask may have 1 to {MAX_NODES} nodes, got {nodes}")
    earlier = 0 if tokens.is_packed or not tokens.count else nodes - tokens.longest
    if earlier < 0 or (earlier and not continues):
        raise ValueError(f"tree_mask must have a node for each of a request's {tokens.longest} tokens, got {nodes}")
    return Tree(zeros_and_ones("tree_mask", array), earlier)


def paths(value: Values, count: int, *, counts: bool = False) -> Any:
    accepted = integers("accepted", value, *[(count,)] * counts, (count, "steps"))
    if accepted.ndim == 2 and accepted.shape[1] > MAX_NODES:
        raise ValueError(f"accepted may have {MAX_NODES} steps, got {accepted.shape[1]}")
    return accepted
