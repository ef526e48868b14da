"""Turns the axes that a call declares into the layout by which devices share it."""

import math
import re
from dataclasses import replace
from typing import Any

import jax

from jattn._transforms import source_digest
from jattn._transforms.call_axes import Sizes, call_axes
from pallas_kernels.core.axes import Declared
from pallas_kernels.core.partition import Axes, Axis, DeviceShare, Dim, Layout
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.quantised import Descales
from pallas_kernels.problems.segments import Segments


def layout_of(op: str, operands: Any, results: Any, backend: str | None = None) -> Layout | None:
    """Returns None for the ops that serve only single devices."""
    if (call := call_axes(op, operands, results)) is None:
        return None
    return Layout(
        operands=tuple(_axes_of(operand, call.sizes) for operand in call.operands),
        results=tuple(_axes_of(result, call.sizes) for result in call.results),
        localise=_localised,
        advice=call.advice,
        identity=f"{source_digest.digest()} {op} {backend} {_statics((operands, results))}",
    )


def _axes_of(leaf: Declared, sizes: Sizes) -> Axes:
    shape = leaf.array.shape
    along = leaf.along
    batch = Axis("batch", sizes.batch)
    heads = Axis("heads", sizes.heads)
    rows: list[Dim] = [(Axis(f"rows{i}", size),) for i, size in enumerate(sizes.rows)]
    meanings: dict[str, list[Dim]] = {
        "b": [(batch,)],
        "t": [() if along.repeats and shape[0] != sizes.tokens else (batch,)],
        "k": [(heads,)],
        "h": rows[-1:] or [(heads, Axis("group", sizes.group))],  # a merge's last axis of rows stands for the heads
        "*": rows,
        "-": [()],
    }
    letters = along.letters.replace("...", "-" * (len(shape) - len(along.letters.replace("...", ""))))
    dims = [dim for letter in letters for dim in meanings[letter]]
    spanned = tuple(_spanned(dim, size) for dim, size in zip(dims, shape, strict=True))
    return Axes(shape, spanned, along.name, along.held, along.summed)


def _spanned(dim: Dim, size: int) -> Dim:
    """Keeps the axes that a dimension of that size spans, so one that is broadcast has none."""
    return dim if size % math.prod(axis.size for axis in dim) == 0 else _spanned(dim[:-1], size)


def _statics(tree: Any) -> str:
    """Describes all but the leaves, in the same words in every process."""
    text = re.sub(r" at 0x\w+", "", str(jax.tree.structure(tree)))
    return re.sub(r"(?<=frozenset\(\{)[^}]*", lambda names: str(sorted(names[0].split(", "))), text)


def _localised(operands: Any, share: DeviceShare) -> Any:
    """Brings static sizes and dropout's indices in line with arrays that are already one device's."""
    batch = share.along("batch")
    heads = share.along("heads", "group")

    def resized(node: Any) -> Any:
        if isinstance(node, Segments):
            return replace(node, count=node.count // batch.ways, rows=node.rows // batch.ways)
        return replace(node, heads=node.heads // heads.ways) if isinstance(node, Descales) else node

    def placed(node: Any) -> Any:
        if not isinstance(node, Attention) or (dropout := node.scores.dropout) is None:
            return node
        sizes = {"request": (batch, node.queries.count), "head": (heads, node.heads)}
        origin = dropout.origin.moved(**{name: x.index * size for name, (x, size) in sizes.items() if x.ways > 1})
        return replace(node, scores=replace(node.scores, dropout=replace(dropout, origin=origin)))

    operands = jax.tree.map(resized, operands, is_leaf=lambda node: isinstance(node, Segments | Descales))
    return jax.tree.map(placed, operands, is_leaf=lambda node: isinstance(node, Attention))
