"""Lists the rows of a latent cache that each token has chosen and sees, with no gaps between them.

    slots[token, n] = table[index // page_size] * page_size + index % page_size, for the token's nth such index

A block takes one token, and up to 2048 of its indices at a time.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core.sizes import capped
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed, intrinsics
from pallas_kernels.device.counting import THREADS, Stretch
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.chosen import Chooser, Listed, by_token
from pallas_kernels.problems.keys import LatentKeys

_MOST_PER_THREAD = 16


def with_listed_keys(problem: Attention) -> Attention:
    """Returns the call with no `chosen`."""
    if problem.chosen is None:
        return problem
    rows, count = problem.chosen.shape
    stretch = Stretch(capped(pl.cdiv(count, THREADS), _MOST_PER_THREAD))
    layout = stretch.tile.layout

    def body(problem: Attention, listed: Listed, scratch: Ref) -> None:
        assert isinstance(problem.keys, LatentKeys)
        row = block_index()
        chooser = Chooser.of(problem, row)
        keys = indexed.with_vector_indexing(problem.keys, layout)

        def take(step: Array, so_far: tuple[Array, Array]) -> tuple[Array, Array]:
            seen, bad = so_far
            place = stretch.numbers() + step * stretch.size
            indices = jnp.where(place < count, indexed.gather(problem.chosen, (row, place), layout), -1)
            slots, is_bad = chooser.slots(keys, indices)
            ranks = stretch.ranks(slots >= 0, scratch)
            indexed.scatter(listed.slots, (row, jnp.where(slots >= 0, seen + ranks.before, -1)), slots, layout)
            return seen + ranks.total, bad | intrinsics.any_in_warp(is_bad, layout).astype(jnp.int32)

        seen, bad = lax.fori_loop(0, pl.cdiv(count, stretch.size), take, (row * 0, row * 0))
        for ref, value in zip(listed[1:], chooser.summary(seen, Stretch.anywhere(bad, scratch)), strict=True):
            ref[row] = value

    inputs = replace(problem, q=None, q_rope=None)
    scratch = Stretch.allocate_scratch()
    listed = launch(
        "list_chosen", body, inputs, Listed.types(problem), blocks=rows, scratch=scratch, manual_barriers=True
    )
    return by_token(problem, listed)
