"""What comes before and after the loop over the keys, in each machine's `prefill`."""

import functools
from collections.abc import Callable
from dataclasses import replace

from jax import Array

from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Int
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import Fragment
from pallas_kernels.device.online_softmax import ROW_LAYOUT, QueryRows
from pallas_kernels.portable.merge import merge
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.problems.merge import Part, Parts
from pallas_kernels.problems.quantised import Coding, Descales
from pallas_kernels.tiled.query_tiles import result_index


def with_exact_keys(problem: Attention) -> Attention:
    """Turns a cache's scale that is one number for a head into a descale, so that dequantising rounds nothing."""
    keys = problem.keys
    if not isinstance(keys, PagedKeys):
        return problem

    def as_descale(coding: Coding) -> tuple[Coding, Array | None]:
        if coding.zero is not None or coding.scale is None or len(coding.scale.shape) > 1:
            return coding, None
        return Coding(), coding.scale.reshape(1, -1)

    k_coding, k_descale = as_descale(keys.k_coding)
    v_coding, v_descale = as_descale(keys.v_coding)
    if k_descale is None and v_descale is None:
        return problem
    keys = replace(keys, k_coding=k_coding, v_coding=v_coding)
    return replace(problem, keys=keys, descales=Descales(None, k_descale, v_descale, problem.heads))


def in_parts(target: Target, problem: Attention, parts: int, run: Callable[[Attention, Results], Results]) -> Results:
    """`run(problem, types)` launches the kernel. With several parts, its results have the rows of each in turn."""
    types = problem.result_types()
    if parts == 1:
        return run(problem, types)
    rows, heads, dim = types.out.shape
    partials = run(replace(problem, epilogue=None), Results(*Part.types(parts * rows, heads, dim)))
    outs, lses, remainders = (x.reshape(parts, rows, *x.shape[1:]) for x in partials[:3])
    out, lse = merge(target, Parts(outs, lses, problem.out_dtype, problem.epilogue, remainders))
    return Results(out, lse if problem.return_lse else None, None)


def with_descale(problem: Attention, rows: QueryRows) -> QueryRows:
    if problem.descales is None:
        return rows
    descales = indexed.with_vector_indexing(problem.descales, ROW_LAYOUT)
    descale = descales.of_products(rows.request.index, rows.token_and_head()[1])
    return replace(rows, descale=None if isinstance(descale, float) else descale)


def finish_band(problem: Attention, rows: QueryRows, values: Results, refs: Results, first_column: Int = 0) -> Array:
    """Stores the results that have one number for each row, and returns the output as it is to be stored."""
    out = values.out
    tile = Fragment(*out.shape)
    _, head = rows.token_and_head()
    if problem.descales is not None:
        descales = indexed.with_vector_indexing(problem.descales, ROW_LAYOUT)
        out *= tile.per_row(descales.of_output(rows.request.index, head))
    if problem.epilogue is not None:
        read = functools.partial(indexed.load_rows, index=(head,), tile=tile, first_column=first_column)
        out = problem.epilogue.apply(out, refs.out.dtype, read)
    for ref, vector in zip(refs[1:], values[1:], strict=True):
        if ref is not None:
            indexed.scatter(ref, result_index(rows), vector, ROW_LAYOUT)
    return out
