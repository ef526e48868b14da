"""Finds the rows whose results are NaN because a value on the device is bad."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import MAX_ROWS, Attention
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.segments import Segments
from pallas_kernels.problems.survey import PLAIN


def of_segments(tokens: Segments) -> Flag:
    """Marks every row of a request whose own offset or length is bad. `tokens` must be surveyed."""
    return tokens.is_bad(tokens.holder(jnp.arange(tokens.rows, dtype=jnp.int32)))


def of_attention(problem: Attention) -> Any:
    """Marks those, and the live rows of requests with bad keys or options. `problem` must be surveyed."""
    queries = problem.queries

    def is_bad(number: Array) -> Array | None:
        request = problem.request(number)
        flag = faults.any_of(
            faults.has_bad_numbers(problem, request, PLAIN), faults.lacks_pages(problem, request, 0, MAX_ROWS, PLAIN)
        )
        return None if flag is False else jnp.asarray(flag)

    by_request = jax.vmap(is_bad)(jnp.arange(queries.count, dtype=jnp.int32))
    if by_request is None:
        return of_segments(queries)
    row = jnp.arange(queries.rows, dtype=jnp.int32)
    request = queries.holder(row)
    is_live = row - queries.start(request) < queries.length(request)
    return faults.any_of(of_segments(queries), is_live & by_request[queries.nearest(request)])


def spoiled(array: Array, flags: Flag) -> Array:
    """Returns the array with NaN wherever the flags, which have its leading axes, are set."""
    if isinstance(flags, bool):
        return array
    return jnp.where(flags.reshape(*flags.shape, *[1] * (array.ndim - flags.ndim)), jnp.nan, array)
