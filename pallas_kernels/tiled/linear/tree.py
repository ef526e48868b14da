"""Linear attention for a tree of draft tokens: one chunk of the scan, with depths for distances.

With f = exp(-decay), for node i and the nodes j on its path from the root:

    out[i] = scale * (f ** (depth[i] + 1) * q[i] @ state + sum over j of f ** (depth[i] - depth[j]) * q[i].k[j] * v[j])

A block owns 64 nodes and 64 value columns of one head. The pool is `problem.initial`, and is only read.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.core.integers import unravel
from pallas_kernels.core.types import Ref
from pallas_kernels.device import indexed
from pallas_kernels.device.fragments import PANEL, SQUARE
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.machine import machine
from pallas_kernels.portable.trees import with_depths
from pallas_kernels.problems.schedule import TileSchedule
from pallas_kernels.problems.trees import Tree
from pallas_kernels.tiled.linear.chunks import CHUNK, Chunks, RoundedState, RoundedWeights
from pallas_kernels.tiled.linear.problem import LinearScan
from pallas_kernels.tiled.linear.states import load_state, state_tile
from pallas_kernels.tiled.memory import tiles
from pallas_kernels.tiled.memory.tiles import Tiles


class Shared(NamedTuple):
    q: Tiles
    k: Tiles
    v: Tiles
    state: RoundedState


def linear_tree(problem: LinearScan, tree: Tree) -> Array:
    key_dim = problem.k.shape[-1]
    dtype = problem.k.dtype
    chunks = range(pl.cdiv(tree.size, CHUNK))
    grid = TileSchedule(problem.tokens, CHUNK).tasks, problem.heads, tiles.panels_for(problem.v.shape[-1])

    def body(inputs: tuple[LinearScan, Tree], out_ref: Ref, shared: Shared) -> None:
        problem, tree = inputs
        task, head, strip = unravel(block_index(), grid)
        work = TileSchedule(problem.tokens, CHUNK).locate(task)
        column = strip * PANEL
        key_tile = state_tile(problem)
        sequence = problem.sequence(work.request)
        request = problem.tokens.nearest(work.request)
        nodes = tree.nodes(sequence.length)
        node = SQUARE.row_numbers() + work.first_token
        faded = Chunks.of(problem, sequence.start, nodes, head).faded

        def rows(token: Array, end: Array) -> Array:
            return jnp.where(token < end, sequence.start + token, -1)

        def store(member: Array, out: Array) -> None:
            indexed.store_rows(out_ref, (rows(node, sequence.span), head * problem.group + member), out, SQUARE, column)

        def weights(chunk: int, depth: Array) -> Array:
            """Returns each node's weights for the nodes of a chunk, which are zero off its path."""
            other = SQUARE.column_vector_numbers() + chunk * CHUNK
            gap = SQUARE.per_row(depth) - SQUARE.per_column(
                indexed.gather(tree.depths, (request, other), SQUARE.column_layout)
            )
            pair = SQUARE.per_row(node), SQUARE.per_column(jnp.where(other < nodes, other, -1))
            on_path = tree.allows(request, *pair, lambda ref, i: indexed.gather_tile(ref, i, SQUARE))
            return jnp.where(on_path, faded(gap) * problem.scale[0], 0.0)

        @pl.when(work.exists & (work.first_token >= nodes))
        def _() -> None:
            pl.loop(0, problem.group)(lambda member: store(member, SQUARE.full(sequence.filler)))

        @pl.when(work.exists & (work.first_token < nodes))
        def _() -> None:
            state = load_state(problem, problem.initial, sequence.source, head, column)
            indices = [(rows(SQUARE.row_numbers() + chunk * CHUNK, nodes), head) for chunk in chunks]
            keys = [indexed.load_rows(problem.k, index, key_tile) for index in indices]
            values = [indexed.load_rows(problem.v, index, SQUARE, column) for index in indices]
            depth = indexed.gather(tree.depths, (request, node), SQUARE.row_layout)
            for chunk in chunks:
                shared.k.write(chunk, keys[chunk])
                shared.v.write(chunk, values[chunk])
            shared.state.publish(state)
            within = [weights(chunk, depth) for chunk in chunks]
            carried = faded(depth + 1) * problem.scale[0]

            @pl.loop(0, problem.group)
            def _(member: Array) -> None:
                shared.q.write(
                    0, indexed.load_rows(problem.q, (rows(node, nodes), head * problem.group + member), key_tile)
                )
                machine().publish()  # the tensor cores see the queries
                out = shared.state.read(shared.q, 0) * SQUARE.per_row(carried)
                for chunk in chunks:
                    scores = jnp.where(
                        within[chunk] == 0, 0.0, tiles.row_products(shared.q, 0, shared.k, chunk) * within[chunk]
                    )
                    out = RoundedWeights.of(scores, dtype).add_values(out, shared.v, chunk)
                store(member, jnp.where(SQUARE.per_row(node) < nodes, out, 0.0))
                machine().publish()  # every warp has finished with them

    k, v = (Tiles.allocate(len(chunks), CHUNK, width, dtype) for width in (key_dim, PANEL))
    shared = Shared(Tiles.allocate(1, CHUNK, key_dim, dtype), k, v, RoundedState.allocate(key_dim, dtype))
    inputs = (problem, with_depths(tree, problem.tokens))
    blocks = math.prod(grid)
    return launch("linear_tree", body, inputs, problem.out_type(), blocks=blocks, scratch=shared, manual_barriers=True)
