"""Softmax attention on a Hopper."""

from dataclasses import replace

from pallas_kernels.core.target import Target
from pallas_kernels.hopper.prefill.fp8_weights import suits_fp8_weights
from pallas_kernels.hopper.prefill.kernel import prefill
from pallas_kernels.hopper.prefill.transposed_values import transposed_keys
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.problems.quantised import FP8
from pallas_kernels.tiled.attention import attend, dequantised


def attention(target: Target, problem: Attention) -> Results:
    return attend(target, problem, _without_fp8, prefill)


def _without_fp8(target: Target, problem: Attention) -> Attention:
    """The tensor cores take fp8 only along the summed axis, so V is transposed for them, or else dequantised.

    So are q and k without rows of 16 bytes, which TMA needs, and wide ones, whose output has no tile of its own.
    """
    assert problem.q.dtype == FP8
    keys = problem.keys
    if problem.q.shape[-1] % 16 or problem.is_wide:
        problem = replace(problem, q=dequantised(target, problem.q))
        keys = replace(keys, k=dequantised(target, keys.k))
    elif suits_fp8_weights(problem):
        return replace(problem, keys=transposed_keys(problem))
    return replace(problem, keys=replace(keys, v=dequantised(target, keys.v)))
