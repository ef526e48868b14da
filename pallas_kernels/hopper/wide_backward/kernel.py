"""The gradients of attention whose keys are too wide for a warpgroup to keep their gradients: latents, or over 256.

A block keeps 64 query rows and their gradient, and takes the keys in tiles of 64:

    weights    [64, 64] = exp(logits(q @ k.T) - lse)
    d_products [64, 64] = scale * weights * (d_out @ v.T - delta)
    d_q [64, dim]      += d_products @ k
    d_k [64, dim]       = d_products.T @ q, which is added to float32 sums in global memory
    d_v [64, value dim] = weights.T @ d_out, likewise. For latents it is part of d_k

The formulas are those of FlashAttention-2 (Dao, 2023). The additions are the limit, so a warpgroup does only those,
and a single tile of keys is enough: values that are not part of the keys pass through it first. `roles` has the loops.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.core.sizes import are_same
from pallas_kernels.core.target import Target
from pallas_kernels.core.types import Ref
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.device.launch import block_index, launch, warpgroup_index
from pallas_kernels.hopper.wide_backward import key_sums
from pallas_kernels.hopper.wide_backward.roles import Job, Shared
from pallas_kernels.portable.list_chosen import with_listed_keys
from pallas_kernels.portable.list_tiles import list_tiles
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import ROW_SUMS, Backward, Gradients
from pallas_kernels.problems.keys import LatentKeys
from pallas_kernels.problems.tile_lists import TileLists
from pallas_kernels.tiled.backward.dbias import bias_gradient
from pallas_kernels.tiled.backward.row_terms import row_terms
from pallas_kernels.tiled.memory.pipeline import set_registers
from pallas_kernels.tiled.query_tiles import QueryTiling, pack_of

_ROLES = (Job.differentiate, 192), (Job.add_to_queries, 224), (Job.add_to_keys, 88)  # with their registers
_REGISTERS_AT_START = 168


class _Outputs(NamedTuple):
    by_row: dict[str, Ref]
    sums: dict[str, Ref]  # of k and v


def wide_gradients(_target: Target, backward: Backward) -> Gradients:
    problem = with_listed_keys(backward.problem)
    backward = replace(backward, problem=problem)
    tiling = QueryTiling(bands=1, keys=ROWS, pack=_pack(problem))

    def body(inputs: tuple[Backward, TileLists | None], outputs: _Outputs, shared: Shared) -> None:
        backward, lists = inputs

        def act(role: Any, registers: int) -> None:
            set_registers(registers, "increase" if registers > _REGISTERS_AT_START else "decrease")
            work = tiling.schedule(backward.problem, 0).locate(block_index())
            pl.when(work.exists)(lambda: role(Job.of(backward, lists, tiling, work, shared, *outputs)))

        for number, role in enumerate(_ROLES):
            pl.when(warpgroup_index() == number)(functools.partial(act, *role))

    of_queries = {"q"} if problem.q_rope is None else {"q", "q_rope"}
    by_row = replace(backward, wanted=backward.wanted | of_queries).gradient_types(ROW_SUMS | of_queries)
    of_keys = backward.gradient_types({"k", "v"})
    made = launch(
        "wide_gradients",
        body,
        (backward, list_tiles(problem, tiling.shape)),
        _Outputs(by_row, {name: key_sums.zeros_for(x) for name, x in of_keys.items()}),
        blocks=tiling.schedule(problem, 0).tasks,
        scratch=Shared.allocate(problem),
        warpgroups=len(_ROLES),
        manual_barriers=True,
    )
    gradients = {name: x for name, x in made.by_row.items() if name in backward.wanted}
    for name, type_ in of_keys.items():
        gradients[name] = key_sums.rounded(made.sums[name], type_, problem.scores.dropout if name == "v" else None)
    if "bias" in backward.wanted:
        table, _, _ = row_terms(replace(backward, wanted=frozenset()), ROWS, None)
        gradients["bias"] = bias_gradient(backward, table)
    return gradients


def _pack(problem: Attention) -> int:
    """The heads of a single token fill as few tiles as they can, even if the last overhangs."""
    if not isinstance(problem.keys, LatentKeys):
        return pack_of(problem)
    return ROWS if are_same(problem.queries.longest, 1) else math.gcd(problem.heads, ROWS)
