"""Makes `vmap` native: the mapped axis becomes part of the batch, so that all its calls are one.

Dense requests follow one another. Packed ones do too, with the unused rows before and after each call's requests as two
more requests of length 0. What differs between calls but has no axis of requests, such as a cache, a scale or a dropout
key, cannot be folded. The primitive then runs the calls in a loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._transforms.call_axes import call_axes
from pallas_kernels.core.axes import Along, Declared
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.backward import Backward
from pallas_kernels.problems.keys import ContiguousKeys, PagedKeys
from pallas_kernels.problems.mapped_offsets import Joined, MappedOffsets
from pallas_kernels.problems.merge import MAX_MERGED_ROWS, Parts
from pallas_kernels.problems.scores import Dropout, Scores
from pallas_kernels.problems.segments import GAPS, Segments

# Folding repeats some operands. It may add this many bytes, and so many times the bytes that are mapped anyway.
_SPARE_BYTES = 2**24
_MOST_GROWTH = 4


class _CannotFold(Exception):
    pass


def fold(
    op: str,
    run_op: Callable[..., Any],
    operands: Any,
    is_mapped: Sequence[bool],
    result_types: Any,
    run: Callable[[Any, Any], Any],
) -> list[Array] | None:
    """With the first two given, this is the primitive's `Fold`. `run_op` runs another op on the same backend."""
    arrays, tree = jax.tree.flatten(operands)
    calls = len(arrays[is_mapped.index(True)])
    types = [jax.ShapeDtypeStruct(x.shape[flag:], x.dtype) for x, flag in zip(arrays, is_mapped, strict=True)]
    one_call = jax.tree.unflatten(tree, types)
    axes = call_axes(op, one_call, result_types)
    if axes is None or calls == 0:
        return None
    leaves = [_Operand(x, flag, own.along) for x, flag, own in zip(arrays, is_mapped, axes.operands, strict=True)]
    described = jax.tree.unflatten(tree, leaves)
    folder = _Folder.of(calls, described, run_op)
    try:
        folded_types = [folder.result_type(result) for result in axes.results]
        folded = folder.fold(described)
    except _CannotFold:
        return None
    mapped_bytes = _bytes([leaf.array for leaf in leaves if leaf.is_mapped]) + calls * _bytes(result_types)
    if _bytes(folded) - _bytes(arrays) > _SPARE_BYTES + _MOST_GROWTH * mapped_bytes:
        return None
    results = run(folded, jax.tree.unflatten(jax.tree.structure(result_types), folded_types))
    return list(map(folder.unfold, jax.tree.leaves(results), axes.results))


def _bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


@dataclass(frozen=True)
class _Operand:
    array: Array
    is_mapped: bool
    along: Along

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that it has in one call."""
        return self.array.shape[self.is_mapped :]

    def stacked(self, calls: int) -> Array:
        return self.array if self.is_mapped else jnp.broadcast_to(self.array, (calls, *self.shape))


@dataclass(frozen=True)
class _Folder:
    """Folds `calls` calls, each of which has `count` requests in `rows` rows."""

    calls: int
    count: int
    rows: int
    is_packed: bool
    wanted: frozenset[str]  # gradients. Each call has its own, so their operands cannot stay shared
    joined: dict[int, Joined]  # by the identity of a packed batch's offsets

    @classmethod
    def of(cls, calls: int, operands: tuple[Any, ...], run_op: Callable[..., Any]) -> "_Folder":
        nodes = jax.tree.leaves(operands, is_leaf=lambda node: isinstance(node, Segments))
        batches = [node for node in nodes if isinstance(node, Segments)]
        first = batches[0] if batches else Segments(None, None, 1, 0)
        wanted = operands[0].wanted if isinstance(operands[0], Backward) else frozenset()
        packed = [tokens for tokens in batches if tokens.is_packed]
        mapped = [MappedOffsets(tokens.offsets, tokens.lengths, tokens.rows) for tokens in packed]
        mapped = jax.tree.map(lambda operand: operand.stacked(calls), mapped)
        made = run_op("join_offsets", (mapped,), [batch.result_types() for batch in mapped]) if mapped else []
        joined = {id(tokens.offsets): own for tokens, own in zip(packed, made, strict=True)}
        return cls(calls, first.count, first.rows, first.is_packed, wanted, joined)

    @property
    def requests(self) -> int:
        """The requests that one call has after folding."""
        return self.count + GAPS * self.is_packed

    def result_type(self, result: Declared) -> jax.ShapeDtypeStruct:
        shape = result.array.shape
        letters = result.along.letters
        if "*" in letters:
            return jax.ShapeDtypeStruct((self.calls, *shape), result.array.dtype)
        if letters[0] == "t":
            return jax.ShapeDtypeStruct(self._folded_rows(shape), result.array.dtype)
        if letters[0] == "b" and shape[0] == self.count:
            return jax.ShapeDtypeStruct((self.calls * self.requests, *shape[1:]), result.array.dtype)
        raise _CannotFold

    def unfold(self, array: Array, result: Declared) -> Array:
        shape = result.array.shape
        if result.along.letters[0] == "b" and self.is_packed:
            return array.reshape(self.calls, self.requests, *shape[1:])[:, 1:-1]
        return array.reshape(self.calls, *shape)

    def fold(self, node: Any) -> Any:
        """Folds any part of the operands' pytree."""
        match node:
            case _Operand():
                return self._operand(node)
            case Segments():
                return self._segments(node)
            case ContiguousKeys():
                return self._contiguous_keys(node)
            case PagedKeys(shared=_Operand()):  # each call has a prefix of its own
                raise _CannotFold
            case Scores(bias=_Operand() as bias) if "bias" in self.wanted:
                return self._children(replace(node, bias=replace(bias, along=replace(bias.along, repeats=False))))
            case Dropout():
                return self._dropout(self._children(node))
            case Parts():
                return self._parts(self._children(node))
        return self._children(node)

    def _children(self, node: Any) -> Any:
        return jax.tree.map(self.fold, node, is_leaf=lambda child: child is not node)

    def _operand(self, operand: _Operand) -> Array:
        letters = operand.along.letters
        if "*" in letters:
            return operand.stacked(self.calls)
        if letters[0] == "t":
            return self._by_token(operand, self.rows if operand.along.repeats else operand.shape[0])
        if letters[0] == "b":
            return self._by_request(operand)
        if operand.is_mapped:
            raise _CannotFold
        return operand.array

    def _by_token(self, operand: _Operand, rows: int) -> Array:
        if operand.along.repeats and not operand.is_mapped:
            return operand.array
        return _repeated(operand.stacked(self.calls), rows).reshape(self._folded_rows((rows, *operand.shape[1:])))

    def _by_request(self, operand: _Operand) -> Array:
        if operand.along.repeats and not operand.is_mapped and operand.shape[0] == 1:
            return operand.array
        array = _repeated(operand.stacked(self.calls), self.count)
        if self.is_packed:
            array = jnp.pad(array, [(0, 0), (1, 1)] + [(0, 0)] * (array.ndim - 2))
        return array.reshape(self.calls * self.requests, *operand.shape[1:])

    def _folded_rows(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rows = self.calls * shape[0]
        heads = shape[1] if len(shape) > 1 else 1
        if rows > MAX_ROWS or rows * heads >= 2**31:
            raise _CannotFold
        return rows, *shape[1:]

    def _segments(self, tokens: Any) -> Segments:
        is_plain = tokens.sources is None and tokens.strides == (1, 1)
        if not is_plain or (tokens.rows and tokens.is_packed != self.is_packed):
            raise _CannotFold
        count = self.calls * self.requests
        rows = self.calls * tokens.rows
        if not tokens.is_packed:
            return replace(self._children(tokens), count=count, rows=rows)
        offsets, lengths = self.joined[id(tokens.offsets)]
        return Segments(offsets, lengths, count, rows, calls=self.calls)

    def _contiguous_keys(self, keys: Any) -> ContiguousKeys:
        """Dense keys that all calls share stay as they are, and the requests go through them again and again."""
        arrays = {"k": keys.k, "v": keys.v, "k_rope": keys.k_rope}
        own = keys.segments
        segments = self._segments(own)
        if self.is_packed or self.wanted & {"k", "v"} or any(x.is_mapped for x in jax.tree.leaves(arrays)):
            folded = jax.tree.map(lambda x: self._by_token(x, own.rows if own.period else x.shape[0]), arrays)
            return ContiguousKeys(segments=replace(segments, period=None), **folded)
        shared = jax.tree.map(lambda operand: operand.array, arrays)
        return ContiguousKeys(segments=replace(segments, period=own.period or own.count), **shared)

    def _dropout(self, dropout: Dropout) -> Dropout:
        """The pattern follows a request's number within its own call."""
        earlier = jnp.repeat(jnp.arange(self.calls) * self.requests + self.is_packed, self.requests)
        return replace(dropout, origin=dropout.origin.moved(request=-earlier))

    def _parts(self, parts: Parts) -> Parts:
        parts = replace(parts, stack_axis=parts.stack_axis + parts.is_stacked)
        _, lse = parts.result_types()
        if lse.size > MAX_MERGED_ROWS:
            raise _CannotFold
        return parts


def _repeated(stacked: Array, length: int) -> Array:
    """Repeats what each call has until it is that long."""
    return jnp.tile(stacked, (1, length // stacked.shape[1], *[1] * (stacked.ndim - 2)))
