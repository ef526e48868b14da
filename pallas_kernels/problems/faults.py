"""Finds the requests of softmax attention that a bad value on the device leaves without a right result.

Such a value cannot raise without being read back. The request's output and LSE are NaN instead, on both backends.
"""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.core.integers import choose, divide, divide_up, unravel
from pallas_kernels.core.types import Int, Ref
from pallas_kernels.problems.attention import Attention, Request
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.scores import Constant
from pallas_kernels.problems.survey import Scan

type Flag = Array | bool
"""It is the Python value False where the call has nothing that could be bad."""


def any_of(*flags: Flag) -> Flag:
    traced = [flag for flag in flags if flag is not False]
    return functools.reduce(operator.or_, traced) if traced else False


def has_bad_numbers(problem: Attention, request: Request, scan: Scan) -> Flag:
    """Covers the lengths and offsets of the request's keys, its options, and the cache's scales."""
    return any_of(problem.keys.is_bad(request.index), _has_bad_option(problem, request), _has_bad_scale(problem, scan))


def lacks_pages(problem: Attention, request: Request, first_key: Int, end_key: Int, scan: Scan) -> Flag:
    """Whether one of the request's live keys in that range lies in no page of the cache."""
    keys = problem.keys
    if not isinstance(keys, PagedKeys) or keys.has_holes:
        return False
    first_live, end_live = request.live_keys()
    first_key = jnp.maximum(first_key, first_live)
    end_key = jnp.minimum(end_key, end_live)
    end_entry = choose((first_key >= end_key) | (request.length == 0), 0, divide_up(end_key, keys.page_size))
    pages = keys.k.shape[0]

    def is_missing(keys: PagedKeys, entry: Array) -> Array:
        page = keys.page_at(request.index, entry)
        return (page < 0) | (page >= pages)

    return scan.anywhere(is_missing, keys, divide(first_key, keys.page_size), end_entry, keys.table.shape[1])


def _has_bad_option(problem: Attention, request: Request) -> Flag:
    visibility = problem.visibility
    scores = problem.scores
    flags = [side[0] < -1 for side in (visibility.left, visibility.right) if side is not None]
    if visibility.kv_starts is not None:
        flags.append(visibility.kv_starts[request.index if visibility.kv_starts.shape[0] > 1 else 0] < 0)
    if scores.softcap is not None and not isinstance(scores.softcap, Constant):
        flags.append(scores.softcap[0] < 0)
    if scores.dropout is not None and not isinstance(rate := scores.dropout.rate, Constant):
        flags.append(~((rate[0] >= 0) & (rate[0] < 1)))
    return any_of(*flags)


def _has_bad_scale(problem: Attention, scan: Scan) -> Flag:
    """A cache's scale must be positive. On its way to a kernel it may have become a descale of k or v."""
    keys = problem.keys
    if not isinstance(keys, PagedKeys):
        return False
    scales = [coding.scale for coding in (keys.k_coding, keys.v_coding) if not coding.per_token]
    if problem.descales is not None:
        scales += [problem.descales.k, problem.descales.v]
    return any_of(*(_has_entry_not_positive(scale, scan) for scale in scales if scale is not None))


def _has_entry_not_positive(array: Ref, scan: Scan) -> Array:
    size = math.prod(array.shape)
    if size == 1:
        return ~(array[(0,) * len(array.shape)] > 0)

    def is_not_positive(array: Any, number: Array) -> Array:
        return ~(array[tuple(unravel(number, array.shape))] > 0)

    return scan.anywhere(is_not_positive, array, 0, size, size)
