"""The producer of a sweep claims tiles of queries, looks for bad values, and fetches the keys from last to first."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.core import sized
from pallas_kernels.core.integers import divide
from pallas_kernels.core.sizes import varies
from pallas_kernels.core.types import Ref
from pallas_kernels.device import intrinsics
from pallas_kernels.device.launch import block_index
from pallas_kernels.device.warp_scan import WarpScan
from pallas_kernels.hopper.prefill.block import Block, Verdict
from pallas_kernels.hopper.prefill.dequantise import fill_dequantised
from pallas_kernels.hopper.prefill.transposed_values import TransposedKeys
from pallas_kernels.problems import faults
from pallas_kernels.problems.attention import MAX_ROWS, Request
from pallas_kernels.problems.faults import Flag
from pallas_kernels.problems.schedule import Work
from pallas_kernels.tiled.memory.kv_stream import KeyStream

_SCAN = WarpScan(lean=True)


def produce(block: Block, counter: Ref | None, blocks: int) -> None:
    """Each of the `blocks` starts with the task of its own number, and the counter gives out the rest."""
    schedule = block.tiling.schedule(block.problem, block.skip)
    shortcut = schedule.shortcut()
    locate = schedule.locator()

    def nth_task(number: Array) -> Array:
        return number if shortcut is None else shortcut.task(number)

    def serve(work: Work, job: Array, step: Array, cleared: Array) -> tuple[Array, Array, Array]:
        has_bad_rows = block.inputs.is_forward and block.problem.queries.is_bad(work.request)
        stream = block.stream(work, has_bad_rows, step)
        kv_head = _kv_head(block, work)
        is_bad, cleared = _inspect(block, work, stream.request, cleared)
        block.post(job, work, stream.request, Verdict(faults.any_of(is_bad, has_bad_rows), has_bad_rows))
        _fill(block, stream, kv_head)
        return job + 1, step + stream.tiles.total, cleared

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        task, *progress = carry
        work = locate(task)
        after = lax.cond(work.exists, lambda: serve(work, *progress), lambda: tuple(progress))
        return nth_task(blocks + _claim(block, counter, task)), *after

    zero = block_index() * 0
    start: tuple[Array, ...] = nth_task(block_index()), zero, zero, zero - 1
    _, job, _, _ = lax.while_loop(lambda carry: carry[0] < schedule.tasks, advance, start)
    end = Work(zero, zero, zero, zero)
    block.post(job, end, block.stream(end, False, zero).request, Verdict())


def produce_values(block: Block) -> None:
    """A second producer dequantises V. It learns its jobs as a consumer does."""
    quantised = block.shared.quantised
    assert quantised is not None

    def serve(job: Array, work: Work, _verdict: Verdict, stream: KeyStream) -> None:
        block.shared.queries.release(job)
        fill_dequantised(stream, quantised, block.problem.keys, _kv_head(block, work), sides=(1,))

    block.each_posted(serve)


def _claim(block: Block, counter: Ref | None, task: Array) -> Array:
    """Returns how many tasks have been claimed. Without a counter, each block has only its first."""
    if counter is None:
        return task
    increment = functools.partial(intrinsics.fetch_and_increment, sized.memory_of(counter), block.shared.claimed)
    if varies(*counter.shape):
        return lax.cond(jnp.asarray(counter.shape[0]) > 0, increment, lambda: task)
    return increment()


def _kv_head(block: Block, work: Work) -> Array:
    return divide(block.tiling.first_head(work), block.problem.group)


def _inspect(block: Block, work: Work, request: Request, cleared: Array) -> tuple[Flag, Array]:
    """Returns whether a request has bad keys or options, and the last request whose pages were all found.

    The next job is mostly that one's too.
    """
    if not block.inputs.is_forward:
        return False, cleared
    end_key = jnp.where(work.request == cleared, 0, MAX_ROWS)
    lacks_pages = faults.lacks_pages(block.problem, request, 0, end_key, _SCAN)
    if lacks_pages is not False:
        cleared = jnp.where(lacks_pages | (request.length == 0), -1, work.request)
    return faults.any_of(lacks_pages, faults.has_bad_numbers(block.problem, request, _SCAN)), cleared


def _fill(block: Block, stream: KeyStream, kv_head: Array) -> None:
    keys = block.problem.keys
    if block.shared.quantised is not None:
        sides = (0, 1) if block.tiling.producers == 1 else (0,)
        fill_dequantised(stream, block.shared.quantised, keys, kv_head, sides)
    elif isinstance(keys, TransposedKeys):
        keys.fill(stream, kv_head)
    elif block.tiling.keys_first:
        stream.fill_keys_first(keys, kv_head)
    else:
        pl.loop(0, stream.tiles.total)(lambda i: stream.fill(i, stream.loads(keys, kv_head, i)))
