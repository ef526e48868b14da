"""Softmax attention on `mma.sync`."""

from dataclasses import replace

from pallas_kernels.core.target import Target
from pallas_kernels.mma.prefill import prefill
from pallas_kernels.problems.attention import Attention, Results
from pallas_kernels.tiled.attention import attend, dequantised


def attention(target: Target, problem: Attention) -> Results:
    return attend(target, problem, _without_fp8, prefill)


def _without_fp8(target: Target, problem: Attention) -> Attention:
    """bfloat16 holds every fp8 value, and every card multiplies it."""
    keys = problem.keys
    keys = replace(keys, k=dequantised(target, keys.k), v=dequantised(target, keys.v))
    return replace(problem, q=dequantised(target, problem.q), keys=keys)
