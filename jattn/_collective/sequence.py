"""A sequence that lies along a mesh axis in equal runs, and each device's view of its requests."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.xla.faults import spoiled
from jattn._inputs.arguments import Values
from jattn._inputs.segment_ids import ids_of_rows
from jattn._transforms import sharding
from pallas_kernels.core import jax_private
from pallas_kernels.problems.attention import MAX_ROWS
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import surveyed


def axis_size(axis_name: Hashable) -> int:
    try:
        return lax.axis_size(axis_name)
    except (NameError, TypeError) as error:
        raise ValueError(f"axis_name must name an axis of a surrounding jax.shard_map, got {axis_name!r}") from error


def spanning(tokens: Segments, axis_name: Hashable, arrays: dict[str, Array]) -> Segments:
    """Returns the requests in all devices' tokens together, from offsets or lengths that already count them all."""
    tokens = replace(tokens, rows=tokens.rows * (devices := axis_size(axis_name)))
    *others, last = arrays
    if tokens.rows > MAX_ROWS:
        raise ValueError(f"{next(iter(arrays))} may have 2**29 tokens on all devices together, got {tokens.rows}")
    mapped = axis_name in jax.sharding.get_abstract_mesh().manual_axes and jax_private.checks_varying_axes()
    if devices > 1 and mapped and axis_name not in sharding.varying_axes(arrays):
        subject = f"{', '.join(others)} and {last} are" if others else f"{last} is"
        raise ValueError(f"{subject} the same on all devices of {axis_name!r}: shard the tokens along it")
    return tokens


def bounds(tokens: Segments) -> tuple[Array, Array]:
    """Returns where each request begins and ends on the token axis."""
    tokens = surveyed(tokens)
    requests = jnp.arange(tokens.count, dtype=jnp.int32)
    begin = tokens.start(requests) if tokens.is_packed else jnp.zeros_like(requests)
    return begin, begin + tokens.length(requests)


def within(tokens: Segments, start: Any, length: int) -> Segments:
    """The same requests, in a run of the token axis."""
    begin, end = (jnp.clip(x - start, 0, length) for x in bounds(tokens))
    if tokens.is_packed:
        return Segments(jnp.concatenate([begin[:1], end]), None, tokens.count, length)
    return Segments(None, None if tokens.lengths is None else end, tokens.count, tokens.count * length)


def bad_tokens(tokens: Segments, axis_name: Hashable, length: int) -> Array | bool:
    """Marks this device's tokens of the requests whose offsets or lengths are bad, which `within` would hide."""
    tokens = surveyed(tokens)
    if not tokens.is_packed:
        return tokens.is_bad(jnp.arange(tokens.count, dtype=jnp.int32))
    return tokens.is_bad(tokens.holder(lax.axis_index(axis_name) * length + jnp.arange(length, dtype=jnp.int32)))


def shifted[Tree](tree: Tree, axis_name: Hashable, steps: int = 1) -> Tree:
    """Returns what the device so many steps earlier in the ring has."""
    size = lax.axis_size(axis_name)
    return lax.ppermute(tree, axis_name, [(i, (i + steps) % size) for i in range(size)])


def whole_ids(ids: Values, tokens: Segments, axis_name: Hashable) -> Array:
    """Returns the int32 segment ids of all devices' tokens, from this one's. `tokens` are those of all devices.

    Ids of 64 bits are numbered anew, so they are gathered before that.
    """
    own = replace(tokens, rows=tokens.rows // lax.axis_size(axis_name))
    numbered = ids_of_rows(ids, own)
    given = jnp.asarray(ids if isinstance(ids, Array) else numbered)
    gathered = lax.all_gather(sharding.varying_along(given, axis_name), axis_name, axis=1, tiled=True)
    return ids_of_rows(gathered, tokens)


def where_requests(flags: Array, states: Array, others: Array | None = None) -> Array:
    """Chooses the states of the requests whose flags are set, and else the others or zeros."""
    return jnp.where(flags.reshape(-1, *[1] * (states.ndim - 1)), states, 0 if others is None else others)


@dataclass(frozen=True)
class Run:
    """This device's tokens, for an op that carries a state along them. Its methods take the requests of all devices."""

    axis_name: Hashable
    length: int

    @property
    def start(self) -> Array:
        return lax.axis_index(self.axis_name) * self.length

    def own(self, by_token: Array) -> Array:
        """Returns this device's part of [batch, the tokens of all devices]."""
        return lax.dynamic_slice_in_dim(by_token, self.start, self.length, axis=1)

    def share(self, tokens: Segments) -> Segments:
        return within(tokens, self.start, self.length)

    def earlier_tokens(self, tokens: Segments) -> Array:
        """Returns how many tokens each request has on earlier devices, or 0 if it has ended there."""
        begin, end = bounds(tokens)
        return jnp.where(self.start < end, jnp.maximum(self.start - begin, 0), 0)

    def results(self, tokens: Segments, out: Array, final: Array) -> tuple[Array, Array]:
        """Takes each final state from the device where its request ends, and makes the results of bad requests NaN."""
        _, end = bounds(tokens)
        ends_here = jnp.maximum(end - 1, 0) // self.length * self.length == self.start
        final = lax.psum(where_requests(ends_here, final), self.axis_name)
        is_bad = surveyed(tokens).is_bad(jnp.arange(tokens.count, dtype=jnp.int32))
        return spoiled(out, bad_tokens(tokens, self.axis_name, self.length)), spoiled(final, is_bad)
