"""Linear attention token by token, on a `Walk`: for chains and trees of draft tokens, and for float32 inputs.

    state [dim, columns] = rule.step(state, token)
    out [columns]        = scale * q @ state

A block holds one `StateStrip` of one head.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core.integers import choose, split, unravel
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import F32, Int, Ref
from pallas_kernels.device.checkpoints import CheckpointWriter
from pallas_kernels.device.launch import block_index, launch
from pallas_kernels.device.warp_scan import IN_WARP
from pallas_kernels.portable.state_strip import StateStrip
from pallas_kernels.portable.trees import Branches, branches_of
from pallas_kernels.portable.walk import Staged, Walk
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.trees import Tree, follow


class _Grid(NamedTuple):
    """There is a block for each request, head and strip. With `gaps`, a packed batch's unused rows have blocks too."""

    problem: Recurrence
    strip: StateStrip
    gaps: bool

    @classmethod
    def of(cls, problem: Recurrence, states: Ref, *, gaps: bool) -> "_Grid":
        return cls(problem, StateStrip.of(states, problem.transposed), gaps and problem.tokens.is_packed)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.problem.tokens.count + 2 * self.gaps, self.problem.heads, self.strip.count

    def walk(self, problem: Recurrence, staged: Staged) -> Walk:
        """Returns this block's walk. `problem` has the kernel's refs."""
        number, head, part = unravel(block_index(), self.shape)
        return Walk(
            problem, problem.sequence(number - int(self.gaps)), head, self.strip, part * self.strip.values, staged
        )

    def launch(self, name: str, body: Any, inputs: Any, results: Any) -> Any:
        staged = Staged.allocate(self.problem, self.strip)
        return launch(name, body, inputs, results, blocks=math.prod(self.shape), scratch=staged)


def walk_chains(problem: Recurrence, results: Any, *, longest: int | None = None) -> tuple[Array, Array | None]:
    """Returns the output and the snapshots, if there are any. The pool is `problem.initial`, and is only read.

    With `longest`, longer requests and the rows that no token owns are left to a chunked scan.
    """
    grid = _Grid.of(problem, problem.initial, gaps=longest is None)

    def body(problem: Recurrence, results: tuple[Ref, Ref | None], staged: Staged) -> None:
        out_ref, snapshots = results
        walk = grid.walk(problem, staged)
        sequence = walk.sequence

        def answer(token: Array, member: Array, state: Array, out: Array) -> None:
            if snapshots is not None:
                index = sequence.snapshot, token, walk.head
                pl.when(member == 0)(lambda: walk.strip.store(snapshots, index, walk.first_value, state))
            _write(walk, out_ref, token, member, out)

        @pl.when((sequence.length > 0) & (sequence.length <= (longest or problem.tokens.rows)))
        def _() -> None:
            walk._replace(answer=answer).advance(0, sequence.length, _first_state(walk, problem.initial))

        if longest is None:
            _fill(walk, out_ref, sequence.length)

    return grid.launch("walk_chains", body, problem, results)


def walk_trees(problem: Recurrence, tree: Tree) -> Array:
    """Walks from the root to each leaf in turn, so a node is computed once for each leaf below it."""
    grid = _Grid.of(problem, problem.initial, gaps=True)

    def body(inputs: tuple[Recurrence, Branches], out_ref: Ref, staged: Staged) -> None:
        problem, branches = inputs
        walk = grid.walk(problem, staged)
        request = walk.sequence.entry
        _fill(walk, out_ref, 0)

        @pl.loop(0, walk.sequence.length)
        def _(leaf: Array) -> None:
            def answer(depth: Array, member: Array, _state: Array, out: Array) -> None:
                node = branches.nodes[request, leaf, depth]
                pl.when((node >= 0) & (node < walk.sequence.length))(lambda: _write(walk, out_ref, node, member, out))

            @pl.when(branches.is_leaf[request, leaf] != 0)
            def _() -> None:
                along = walk._replace(answer=answer, path=(branches.nodes, (request, leaf)))
                along.advance(0, branches.depths[request, leaf] + 1, _first_state(walk, problem.initial))

    return grid.launch("walk_trees", body, (problem, branches_of(tree, problem.tokens)), problem.out_type())


def walk_requests(problem: Recurrence, results: Any) -> tuple[Array, Array]:
    """Serves a whole call without the tensor cores, which would round float32 inputs."""
    grid = _Grid.of(problem, results[1], gaps=True)

    def body(problem: Recurrence, results: tuple[Ref, Ref], staged: Staged) -> None:
        out_ref, states = results
        walk = grid.walk(problem, staged)
        sequence = walk.sequence

        def answer(token: Array, member: Array, _state: Array, out: Array) -> None:
            _write(walk, out_ref, token, member, out)

        def store(slot: Array, state: Array) -> None:
            walk.strip.store(states, (slot, walk.head), walk.first_value, state)

        @pl.when(sequence.slot >= 0)
        def _() -> None:
            state = _first_state(walk, problem.earlier_states(states))
            checkpoints = CheckpointWriter(problem.checkpoints, sequence, store)
            state = checkpoints.through(0, sequence.length, state, walk._replace(answer=answer).advance)
            store(sequence.slot if problem.pool is None else sequence.changed_slot, state + sequence.filler)

        _fill(walk, out_ref, sequence.length)

    return grid.launch("walk_requests", body, problem, results)


def replay(_target: Target, problem: Recurrence, accepted: Array, pool: Array) -> Array:
    """Advances each state by its accepted tokens, or makes it NaN if the request is bad. There is no q."""
    grid = _Grid.of(problem, pool, gaps=False)

    def body(inputs: tuple[Recurrence, Ref], pool: Ref, staged: Staged) -> None:
        problem, accepted = inputs
        walk = grid.walk(problem, staged)
        sequence = walk.sequence
        path = follow(accepted, sequence.entry, sequence.length, IN_WARP)
        is_bad = sequence.is_bad | path.is_bad
        slot = choose(is_bad, sequence.named_slot, sequence._replace(length=path.length).changed_slot)

        @pl.when(slot >= 0)
        def _() -> None:
            along = walk if len(accepted.shape) == 1 else walk._replace(path=(accepted, (sequence.entry,)))
            state = along.advance(0, path.length, _first_state(walk, pool))
            walk.strip.store(pool, (slot, walk.head), walk.first_value, state * jnp.where(is_bad, jnp.nan, 1.0))

    return grid.launch("replay", body, (problem, accepted), pool)


def _first_state(walk: Walk, states: Ref | None) -> Array:
    return walk.strip.load(states, (walk.sequence.source, walk.head), walk.first_value)


def _write(walk: Walk, out_ref: Ref, token: Array, member: Array, out: Array) -> None:
    index = walk.sequence.start + token, walk.head * walk.problem.group + member
    walk.strip.store_values(out_ref, index, walk.first_value, out)


def _fill(walk: Walk, out_ref: Ref, first_token: Int) -> None:
    """Writes the filler from a token on to the end of the request's span."""
    group = walk.problem.group
    filler = plgpu.layout_cast(jnp.full(walk.strip.values, walk.sequence.filler, F32), walk.strip.value_layout)

    @pl.loop(first_token * group, walk.sequence.span * group)
    def _(step: Array) -> None:
        token, member = split(step, group)
        _write(walk, out_ref, token, member, filler)
