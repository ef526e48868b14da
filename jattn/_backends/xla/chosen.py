"""Lists the rows of a latent cache that each token has chosen and sees."""

import jax
import jax.numpy as jnp
from jax import Array

from jattn._backends.indexing import put
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.chosen import Chooser, Listed, by_token
from pallas_kernels.problems.keys import LatentKeys


def with_listed_keys(problem: Attention) -> Attention:
    """Returns a surveyed call with no `chosen`."""
    keys = problem.keys
    if problem.chosen is None:
        return problem
    assert isinstance(keys, LatentKeys)

    def list_row(row: Array, indices: Array) -> Listed:
        chooser = Chooser.of(problem, row)
        slots, is_bad = chooser.slots(keys, indices)
        is_seen = slots >= 0
        in_front = put(jnp.zeros_like(slots), jnp.where(is_seen, jnp.cumsum(is_seen) - 1, -1), slots)
        return Listed(in_front, *chooser.summary(is_seen.sum(dtype=jnp.int32), is_bad.any()))

    return by_token(problem, jax.vmap(list_row)(jnp.arange(problem.queries.rows, dtype=jnp.int32), problem.chosen))
