"""The loop of `prefill` with both products in fp8. For each tile of 128 keys:

    weights [64, 128]   = fp8(256 * exp(logits - the tile's own row maximum))
    out [64, value dim] = out * exp(the last tile's maximum - this one's) + weights @ v

Every tile uses all of fp8's range, however much weight earlier keys have taken. Its product starts from zero and is
added in float32, since the tensor cores' own sums of fp8 keep too few bits for a long context.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.device import intrinsics
from pallas_kernels.device.fragments import ROWS, STRIP, STRIP_TILE, Fragment
from pallas_kernels.device.online_softmax import Running
from pallas_kernels.hopper.prefill.fp8_products import issue_product
from pallas_kernels.hopper.prefill.job import Job
from pallas_kernels.hopper.prefill.transposed_values import KEYS, as_operand
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.keys import ContiguousKeys

_TOP = 8  # a row's largest weight is 2 ** 8


def suits_fp8_weights(problem: Attention) -> bool:
    """Returns whether the loop has the registers for a call, and its sequences fill the tiles of V."""
    keys = problem.keys
    scores = problem.scores
    if not problem.allows_fp8_weights or not isinstance(keys, ContiguousKeys) or max(keys.dims) > KEYS:
        return False
    has_options = not scores.plain_factor or scores.dropout is not None or problem.visibility.masks
    if has_options or problem.return_max_logit or keys.segments.period or keys.segments.sources is not None:
        return False
    return keys.segments.rows >= KEYS * keys.segments.count


def attend_in_fp8(job: Job, key_dim: int) -> Results:
    """Both products have the same registers, so nothing overlaps within a consumer. The other two fill its waits."""
    rows = replace(job.rows, top=_TOP)
    stream = job.stream
    output = Fragment(ROWS, stream.v.tiles.rows)
    queries = job.tiles.untiled(job.slot, 0, ROWS, 0)

    def advance(i: Array, carry: tuple[Array, Running]) -> tuple[Array, Running]:
        out, running = carry
        step = stream.first_step + i
        keys = stream.k.tiles.untiled(stream.k.wait(step), 0, KEYS, 0)
        products = intrinsics.awaited(issue_product(queries, keys, key_dim))
        stream.k.release(step)
        running, weights, rescale = rows.absorb(running, products, stream.tiles.first_key(i), None)
        values = stream.v.tiles.untiled(stream.v.wait(step), 0, output.columns, 0)
        issued = issue_product(as_operand(weights), values, KEYS)
        running = running._replace(
            totals=STRIP_TILE.per_row(running.totals.sum(axis=1) / STRIP)
        )  # in half the registers
        added = intrinsics.awaited(issued)
        stream.v.release(step)
        return out * output.per_row(rescale) + added, running

    job.started()
    empty = output.full(0.0), Running.empty(job.is_bad).following_tiles()
    out, running = lax.fori_loop(0, stream.tiles.total, advance, empty)
    job.multiplied()
    # Rows that see no key may have met a tile of V that is not their request's.
    out = jnp.where(output.per_row(running.row_max) == -jnp.inf, 0.0, out)
    return Results(*rows.finish(running, out, takes_sinks=job.is_first))
