"""Which chunks of a sequence each device holds while keys go around a ring, and which of them meet."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._collective.sequence import shifted


@dataclass(frozen=True)
class Ring:
    """A causal mask gives late tokens more work. So a `balanced` ring has two chunks on each device, one as far from
    the sequence's start as the other is from its end. At every step each device then has two pairs of chunks to do.
    """

    axis_name: Hashable
    size: int
    length: int  # on each device
    balanced: bool

    @property
    def chunk(self) -> int:
        return self.length // 2 if self.balanced else self.length

    def starts(self, step: Any) -> list[Array]:
        """Returns the first tokens of the chunks that are here after so many steps, in ascending order."""
        source = (lax.axis_index(self.axis_name) - step) % self.size
        if not self.balanced:
            return [source * self.chunk]
        numbers = 2 * source, 2 * (self.size - source) - 1
        return [jnp.minimum(*numbers) * self.chunk, jnp.maximum(*numbers) * self.chunk]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pairs of a chunk of queries and one of keys that meet. No early chunk sees a late one."""
        return [(0, 0), (1, 1), (1, 0)] if self.balanced else [(0, 0)]

    def deal(self, array: Array, axis: int) -> list[Array]:
        """Each device trades its second half for that of the device opposite."""
        if not self.balanced:
            return [array]
        kept, given = jnp.split(array, 2, axis)
        return self._in_order(kept, self._traded(given))

    def collect(self, chunks: Sequence[Array], axis: int) -> Array:
        """The inverse of `deal`."""
        if not self.balanced:
            return chunks[0]
        kept, taken = self._in_order(*chunks)
        return jnp.concatenate([kept, self._traded(taken)], axis)

    def pass_on[Tree](self, tree: Tree) -> Tree:
        return _unpacked(shifted(_packed(tree), self.axis_name), tree)

    def circle(self, visit: Callable[[Any, Any, Any], Any], keys: Any, carry: Any, sums: Any = None) -> Any:
        """Visits the other devices' keys, and returns (carry, sums). `visit` returns its carry and a share of the sums.

        Those belong to the keys, and follow them one step behind. So no visit waits for the transfer beside it.
        """

        def advance(step: Any, state: tuple[Any, Any, Any], *, last: bool = False) -> tuple[Any, Any, Any]:
            keys, carry, sums = state
            leaving = None if last else keys, sums
            words = shifted(_packed(leaving), self.axis_name)
            # XLA takes a branch to cost nothing, and would otherwise await the transfer in the middle of a visit.
            words, (carry, share) = lax.optimization_barrier((words, visit(step, keys, carry)))
            following, sums = _unpacked(words, leaving)
            return following, carry, jax.tree.map(jnp.add, sums, share)

        state = self.pass_on(keys), carry, sums
        if self.size > 2:
            state = lax.fori_loop(jnp.int32(1), jnp.int32(self.size - 1), advance, state)
        return advance(self.size - 1, state, last=True)[1:]

    def _traded(self, array: Array) -> Array:
        return lax.ppermute(array, self.axis_name, [(i, self.size - 1 - i) for i in range(self.size)])

    def _in_order(self, first: Array, second: Array) -> list[Array]:
        early = 2 * lax.axis_index(self.axis_name) < self.size
        return [jnp.where(early, first, second), jnp.where(early, second, first)]


def _packed(tree: Any) -> Array | None:
    """XLA overlaps one transfer at a time, so all arrays go as one. They may differ in their last axis and type."""
    if not (arrays := jax.tree.leaves(tree)):
        return None
    word = jnp.dtype(f"uint{8 * min(x.dtype.itemsize for x in arrays)}")
    return jnp.concatenate([x.view(word) for x in arrays], axis=-1)


def _unpacked[Tree](words: Array | None, like: Tree) -> Tree:
    if words is None:
        return like
    arrays, structure = jax.tree.flatten(like)
    ends = list(itertools.accumulate(x.shape[-1] * x.dtype.itemsize // words.dtype.itemsize for x in arrays))
    pieces = zip(jnp.split(words, ends[:-1], axis=-1), arrays, strict=True)
    return jax.tree.unflatten(structure, [piece.view(x.dtype) for piece, x in pieces])
