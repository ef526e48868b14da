"""One chunk of one request of linear attention, for every rule, in float32. It is differentiable.

With left[i, j] what remains at token i of what token j wrote, and `since` and `until` what remains from the chunk's
start to a token and from there to its end:

    written = strength * v, or for the delta rule the solution of
    written = strength * (v - (since * k) @ state - (k @ k.T * left below the diagonal) @ written)
    out     = scale * ((since * q) @ state + (q @ k.T * left) @ written)
    state   = since[-1] * state + (until * k).T @ written

Every distance is a sum of decays and never a difference of sums, which would lose a small decay after a large one.
In subscripts, t and s are tokens, h a state's head, g its group of query heads, and d and e key and value channels.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jattn._backends.indexing import take
from jattn._backends.xla.blocks import product
from pallas_kernels.core.types import F32
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.rules import NORM_EPSILON, Delta, safe_decay


class Tokens(NamedTuple):
    """Some rows of a call's inputs. The decay is [tokens, heads, 1 or key dim]."""

    q: Array | None
    k: Array
    v: Array
    decay: Array
    strength: Array | None

    @classmethod
    def at(cls, problem: Recurrence, rows: Array) -> "Tokens":
        """A negative row gives a token that changes nothing."""
        rule = problem.rule
        q, k, v = (None if x is None else take(x, rows).astype(F32) for x in (problem.q, problem.k, problem.v))
        assert k is not None and v is not None
        if rule.form == "head":
            decay = jnp.where(rows[..., None] >= 0, jnp.broadcast_to(rule.decay, problem.heads), 0.0)
        else:
            decay = take(rule.decay, rows)
        strength = None if rule.strength is None else rule.safe_strength(take(rule.strength, rows))
        return cls(q, k, v, safe_decay(decay if rule.form == "channel" else decay[..., None]), strength)


def by_state(problem: Recurrence, vectors: Array) -> Array:
    """Normalises q or k if the call asks for it, and gives each state its own copy."""
    if problem.normalize:
        vectors *= lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + NORM_EPSILON)
    return jnp.repeat(vectors, problem.states_per_key, axis=-2)


def chunk(problem: Recurrence, tokens: Tokens, state: Array) -> tuple[Array, Array]:
    """Returns the output and the new state. The number of tokens is a power of two."""
    decay = tokens.decay
    token = np.arange(len(decay))
    reaches = token[:, None] >= token

    def pairs(readers: Array, keys: Array) -> Array:
        if problem.rule.form == "channel":
            return _pairs_by_anchors(readers, keys, decay)
        if problem.rule.form == "head":
            distance = decay[0, :, :, None] * np.maximum(token[:, None] - token, 0).astype(np.float32)
        else:
            distance = product("tu,hus->hts", jnp.asarray(reaches, F32), decay.swapaxes(0, 1) * ~reaches.T)
        return jnp.where(reaches, product("thgd,shd->hgts", readers, keys) * jnp.exp(-distance)[:, None], 0.0)

    k = by_state(problem, tokens.k)
    since = _left(reaches, decay)
    out, written = _read_and_write(problem, tokens, k, state, since, pairs)
    return out, state * since[-1, :, :, None] + product("shd,she->hde", k * _left(~reaches, decay), written)


def tree_chunk(problem: Recurrence, tokens: Tokens, state: Array, reaches: Array) -> Array:
    """Returns the output if `reaches[i, j]` says that j is i or an ancestor of i, and parents come first."""

    def pairs(readers: Array, keys: Array) -> Array:
        def of_node(node: tuple[Array, Array]) -> Array:
            reader, path = node
            left = _left(path & ~reaches, tokens.decay)
            return jnp.where(path, product("hgd,shd->hgs", reader, keys * left), 0.0)

        return jnp.moveaxis(lax.map(of_node, (readers, reaches), batch_size=8), 0, 2)

    since = _left(reaches, tokens.decay)
    return _read_and_write(problem, tokens, by_state(problem, tokens.k), state, since, pairs)[0]


def _read_and_write(
    problem: Recurrence, tokens: Tokens, k: Array, state: Array, since: Array, pairs: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """Returns the output, and what each token writes. `pairs(readers, k)` gives faded products, as [h, g, t, s]."""
    assert tokens.q is not None
    size = len(k)
    q = by_state(problem, tokens.q).reshape(size, problem.heads, problem.group, -1)
    strength = 1.0 if tokens.strength is None else tokens.strength[..., None]
    if isinstance(problem.rule, Delta):
        errors = strength * (tokens.v - product("thd,hde->the", k * since, state))
        overlaps = pairs((k * strength)[:, :, None], k)[:, 0]
        options = {"left_side": True, "lower": True, "unit_diagonal": True}
        written = lax.linalg.triangular_solve(overlaps, errors.swapaxes(0, 1), **options).swapaxes(0, 1)
    else:
        written = strength * tokens.v
    out = product("hgts,she->thge", pairs(q, k), written) + product("thgd,hde->thge", q * since[:, :, None], state)
    return out.reshape(size, -1, out.shape[-1]) * problem.scale[0], written


def _left(counted: Array | np.ndarray, decay: Array) -> Array:
    """Returns what remains, for each row of `counted`, after the decays of the tokens that it marks."""
    return jnp.exp(-product("ts,shd->thd", jnp.asarray(counted, F32), decay))


def _pairs_by_anchors(readers: Array, keys: Array, decay: Array) -> Array:
    """Cuts each pair's distance in two at the middle of the smallest block that holds both, as the kernel does."""
    token = np.arange(len(decay))
    row = token[:, None]
    total = product("thgd,thd->hgt", readers, keys)[..., None] * np.eye(len(token), dtype=np.float32)
    for size in (1 << level for level in range((len(token) - 1).bit_length())):
        anchor = (row & -size) | size
        left = _left((token >= np.minimum(row + 1, anchor)) & (token < np.maximum(row + 1, anchor)), decay)
        is_own = (row > token) & ((row ^ token) // size == 1)
        total = jnp.where(is_own, product("thgd,shd->hgts", readers * left[:, :, None], keys * left), total)
    return total
