"""Which tiles of keys a tile of queries has to visit."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import clamp, divide, divide_up
from pallas_kernels.core.types import Int
from pallas_kernels.problems.attention import Request


class KeyTiles(NamedTuple):
    """A range of tiles, numbered from its last. There is always one, so rows with no keys need no path of their own."""

    last: Array
    total: Array
    size: int

    @classmethod
    def visible(cls, request: Request, first_token: Int, tokens: Int, size: int) -> "KeyTiles":
        """Returns the tiles that some of the given query tokens see."""
        last_token = jnp.minimum(first_token + tokens, request.length) - 1
        first = divide(request.first_key(first_token), size)
        end = jnp.where(first_token < request.length, divide_up(request.end_key(last_token), size), 0)
        return cls(jnp.maximum(end - 1, 0), jnp.maximum(end - first, 1), size)

    def within(self, other: "KeyTiles") -> "KeyTiles":
        """Returns the tiles that the other range has too, or else the nearest one."""
        first = self.last - self.total + 1
        last = clamp(other.last, first, self.last)
        return KeyTiles(last, last - clamp(other.last - other.total + 1, first, last) + 1, self.size)

    def part(self, index: Array, parts: Int) -> "KeyTiles":
        share = divide_up(self.total, parts)
        return KeyTiles(self.last - index * share, jnp.minimum(share, self.total - index * share), self.size)

    def cuts(self, every: int) -> Array:
        """Returns into how many parts the multiples of `every` tiles cut the range."""
        return divide(self.last, every) - divide(self.last - self.total + 1, every) + 1

    def cut(self, index: Array, every: int) -> "KeyTiles":
        first = (divide(self.last, every) - index) * every
        last = jnp.minimum(self.last, first + every - 1)
        return KeyTiles(last, last - jnp.maximum(first, self.last - self.total + 1) + 1, self.size)

    def first_key(self, index: Int) -> Array:
        return (self.last - index) * self.size

    def doubts(self, index: Int) -> None:
        """Only a list knows what may hide the pairs of a tile."""

    def may_overhang(self, index: Int) -> bool:
        return True

    def key_range(self) -> tuple[Array, Array]:
        return self.first_key(self.total - 1), self.first_key(-1)
