"""Hopper's kernels for the backward pass of softmax attention, and their block sizes."""

from pallas_kernels.core.target import Target
from pallas_kernels.device.fragments import ROWS
from pallas_kernels.hopper.backward.dkv import key_gradients
from pallas_kernels.hopper.backward.dq import query_gradient
from pallas_kernels.hopper.backward.dq_sums import TmaSums
from pallas_kernels.hopper.wide_backward.kernel import wide_gradients
from pallas_kernels.problems.attention import Attention
from pallas_kernels.problems.backward import Backward, Gradients
from pallas_kernels.problems.keys import PagedKeys
from pallas_kernels.tiled.backward import dispatch
from pallas_kernels.tiled.backward.key_tiling import KeyTiling, fits_one_warpgroup, panels_of

_STAGES = 2


def attention_gradients(target: Target, backward: Backward) -> Gradients:
    if backward.problem.is_wide:
        return dispatch.with_aligned_rows(backward, lambda padded: wide_gradients(target, padded))
    kernels = dispatch.Kernels(_key_tiling, _query_sums, key_gradients, query_gradient)
    return dispatch.attention_gradients(target, backward, kernels)


def _key_tiling(problem: Attention, with_sums: bool) -> KeyTiling:
    tokens = 2 * ROWS if panels_of(problem) == (1, 1) else ROWS
    # The interpreter cannot let two warpgroups add to one page, and pages need no exchange between them.
    alone = isinstance(problem.keys, PagedKeys) or not fits_one_warpgroup(problem)
    # A producer takes registers that options, or longer steps, would need.
    plain = bool(problem.scores.plain_factor) and problem.scores.dropout is None
    return KeyTiling(1 if alone else 2, tokens, _STAGES, has_producer=with_sums and plain and tokens == ROWS)


def _query_sums(backward: Backward) -> TmaSums | None:
    """A step's share of q's gradient must be two squares of 64, one for each warpgroup.

    Only a producer has time to wait for its turn, and only ranges of keys tell it whose turn comes before.
    """
    problem = backward.problem
    if backward.deterministic and (problem.visibility.masks or not _key_tiling(problem, True).has_producer):
        return None
    key_panels, value_panels = panels_of(problem)
    return TmaSums.of(problem) if value_panels <= key_panels <= 2 else None
