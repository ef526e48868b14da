"""Rotary position embedding, and its tables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._backends.indexing import sum_at
from jattn._backends.xla import rows
from jattn._inputs import arguments, checks, requests
from jattn._inputs.arguments import Values
from jattn._serving import yarn as yarn_scaling
from jattn._transforms import autodiff, sharding
from pallas_kernels.core import primitive
from pallas_kernels.core.types import like
from pallas_kernels.core.views import dense
from pallas_kernels.problems.rotation import Rotation
from pallas_kernels.problems.segments import Segments


def rotary_tables(
    length: int,
    rotary_dim: int,
    *,
    base: float | None = None,
    frequencies: Values | None = None,
    magnitude: float = 1.0,
    yarn: Mapping[str, Any] | None = None,
) -> tuple[Array, Array]:
    """Computes the tables of rotary position embedding (RoPE), in float64.

    Args:
        length: The number of positions.
        rotary_dim: The channels that turn, which must be even.
        base: Pair i turns by base ** (-2 * i / rotary_dim) for each position. The default is 10,000.
        frequencies: [rotary_dim / 2], the angle that each pair turns by, in place of `base`.
        magnitude: A factor on both tables.
        yarn: YaRN's settings, such as the `rope_parameters` of a transformers configuration.

    Returns:
        cos and sin, each float32 [length, rotary_dim / 2].
    """
    cos, sin = map(jnp.asarray, host_tables(length, rotary_dim, base, frequencies, magnitude, yarn))
    return cos, sin


def host_tables(
    length: int, rotary_dim: int, base: float | None, frequencies: Any, magnitude: float, yarn: Any
) -> list[Any]:
    length = arguments.size("length", length)
    pairs = arguments.size("rotary_dim", rotary_dim) // 2
    if rotary_dim % 2:
        raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
    if frequencies is not None and (base is not None or yarn is not None):
        raise ValueError(f"pass {'yarn' if base is None else 'base'} or frequencies, got both")
    if yarn is not None:
        yarn = yarn_scaling.checked(yarn)
        if base is not None and yarn.get("rope_theta", base) != base:
            raise ValueError(f"base must be yarn's rope_theta, {yarn['rope_theta']}, or None, got {base}")
        base = yarn.get("rope_theta", base)
    base = 10_000.0 if base is None else base
    arguments.scalar("base", base, positive=True)
    arguments.scalar("magnitude", magnitude)
    frequencies = np.asarray(float(base) ** (-np.arange(pairs) / pairs) if frequencies is None else frequencies, float)
    arguments.require_shape("frequencies", frequencies, (pairs,))
    arguments.require_finite("frequencies", frequencies)
    if yarn is not None:
        frequencies = frequencies * yarn_scaling.slowing(yarn, base, pairs)
        magnitude = magnitude * yarn_scaling.magnitude(yarn)
    angles = np.arange(length)[:, None] * frequencies
    return [(function(angles) * float(magnitude)).astype(np.float32) for function in (np.cos, np.sin)]


def apply_rotary(
    x: Values,
    cos: Values,
    sin: Values,
    *,
    positions: Values | None = None,
    q_offset: Values | None = None,
    q_lens: Values | None = None,
    cu_seqlens: Values | None = None,
    interleaved: bool = False,
    backend: BackendName | None = None,
) -> Array:
    """Applies rotary position embedding (RoPE).

    Args:
        x: [batch, length, heads, dim], or [tokens, heads, dim] with `cu_seqlens` or `positions`.
        cos: [positions, pairs], as from `rotary_tables`. The leading 2 * pairs channels turn.
        sin: Like `cos`.
        positions: [batch, length], [length] or [tokens], each token's position. A negative one marks padding.
        q_offset: A number or [batch], in place of `positions`: token i of a sequence stands at q_offset + i.
        q_lens: [batch], the tokens of each request in a right-padded batch. By default all count.
        cu_seqlens: [batch + 1], for packed input: request b has the rows cu_seqlens[b] to cu_seqlens[b + 1].
        interleaved: Whether pair i is the channels (2i, 2i + 1), and not (i, i + pairs).
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The rotated x, with zeros for padding.
    """
    dispatch.require_known(backend)
    x = arguments.activations("x", x, ("...", "heads", "dim"))
    one_run = x.ndim == 3 and positions is not None and cu_seqlens is None and q_lens is None
    arguments.require_shape("x", x, (*requests.token_axes(one_run or cu_seqlens is not None), "heads", "dim"))
    tokens = requests.new_tokens(("x", x), ("cu_seqlens", cu_seqlens), q_lens)
    tokens = replace(tokens, count=1) if one_run else tokens
    turns = rotation(x, cos, sin, positions, interleaved)
    if positions is not None and q_offset is not None:
        raise ValueError("pass positions or q_offset, got both")
    if all(given is None for given in (positions, q_offset, q_lens, cu_seqlens)) and x.shape[1] > turns.cos.shape[0]:
        raise ValueError(
            f"cos and sin must have a row for each of x's {x.shape[1]} positions, got {turns.cos.shape[0]}"
        )
    turns = replace(turns, starts=arguments.optional_integers("q_offset", q_offset, (), (tokens.count,)))
    checks.rotation(turns, tokens)
    return rotate(turns, x, tokens, backend)


def rotation(x: Array, cos: Values, sin: Values, positions: Values | None, interleaved: bool) -> Rotation:
    cos = arguments.activations("cos", cos, ("positions", "rotary_dim / 2"))
    sin = arguments.activations("sin", sin, cos.shape)
    if not cos.size or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must have at least one row, and 1 to {x.shape[-1] // 2} columns: one for each pair of "
            f"channels. Got {list(cos.shape)}"
        )
    return Rotation(cos, sin, arguments.switch("interleaved", interleaved), places(x, positions))


def places(x: Array, positions: Values | None) -> Any:
    given = arguments.optional_integers("positions", positions, *dict.fromkeys([x.shape[:-2], x.shape[-3:-2]]))
    return None if given is None else given.ravel()


@functools.partial(jax.jit, static_argnames="backend")
def rotate(turns: Rotation, x: Array, tokens: Segments, backend: BackendName | None) -> Array:
    if 0 in (x.size, tokens.count):
        return jnp.zeros_like(x)
    run = functools.partial(dispatch.run, backend=backend)

    def back(kept: tuple[Rotation, Array, Segments], d_out: Array | None, wanted: Any) -> Any:
        turns, x, tokens = kept
        (d_x,), d_turns = pull_back(run, turns, tokens, [(x, jnp.zeros_like(x) if d_out is None else d_out)], wanted[0])
        return d_turns, d_x, None

    def on_device(turns: Rotation, x: Array, tokens: Segments) -> Array:
        operands = turns, requests.flatten_tokens(x), tokens
        turned = autodiff.differentiable(operands, lambda given: run("rotate", given, like(given[1])), back)
        return turned.reshape(x.shape)

    return sharding.across_devices("rotate", on_device, (turns, x, tokens), x)


def pull_back(
    run: Callable[..., Any], turns: Rotation, tokens: Segments, pairs: Sequence[tuple[Array, Array]], wanted: Any
) -> tuple[list[Array], Rotation]:
    """Returns the gradients of the inputs and of the tables, from pairs of an input and its output's cotangent."""
    gradients = [run("rotate", (replace(turns, inverse=True), d_out, tokens), like(x)) for x, d_out in pairs]
    d_turns = autodiff.no_gradients(wanted)
    if wanted.cos or wanted.sin:
        shares = [_table_shares(turns, x, tokens, d_out) for x, d_out in pairs]
        cos, sin = (functools.reduce(jnp.add, own) for own in zip(*shares, strict=True))
        d_turns = replace(d_turns, cos=cos.astype(turns.cos.dtype), sin=sin.astype(turns.sin.dtype))
    return gradients, d_turns


def _table_shares(turns: Rotation, x: Array, tokens: Segments, d_out: Array) -> list[Any]:
    """Plain JAX, behind the primitive so that each device sorts only its own tokens."""

    def shares(_: Any, operands: Any) -> list[Array]:
        turns, x, tokens, d_out = dense(operands)
        x, d_out = (rows.pairs_of(turns, y.astype(jnp.float32)) for y in (x, d_out))
        return table_gradients(x, d_out, rows.positions(turns, tokens), turns.cos.shape[0])

    operands = (turns, x, tokens, d_out)
    types = [jax.ShapeDtypeStruct(turns.cos.shape, jnp.float32)] * 2
    return primitive.call("table_shares", shares, operands, types, sharding.layout_of("table_shares", operands, types))


def table_gradients(x: Sequence[Array], d_out: Sequence[Array], position: Array, rows: int) -> list[Array]:
    """Returns the float32 gradients of cos and sin, from both channels of each pair of x and of the cotangent."""
    a, b = x
    d_a, d_b = d_out
    order = jnp.argsort(position)
    of_tables = a * d_a + b * d_b, a * d_b - b * d_a
    return [sum_at(position[order], shares.sum(axis=1)[order], rows) for shares in of_tables]
