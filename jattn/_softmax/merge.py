"""Merging attention results that were computed over different keys."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jattn._backends import dispatch
from jattn._backends.family import BackendName
from jattn._inputs import arguments, checks
from jattn._inputs.arguments import Values
from jattn._transforms import autodiff, sharding
from pallas_kernels.problems.merge import MAX_MERGED_ROWS, MergeBackward, Parts
from pallas_kernels.problems.quantised import finished


def merge_states(
    outs: Values,
    lses: Values,
    *,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    out_shift: Values | None = None,
    out_smooth: Values | None = None,
    backend: BackendName | None = None,
) -> tuple[Array, Array]:
    """Merges attention results over different keys into the result over all of them.

    Args:
        outs: The parts' outputs, stacked as [parts, ..., dim] or as a sequence.
        lses: Their log-sum-exps (LSEs), as [parts, ...] or as a sequence. A part whose LSE is -inf is ignored, whatever
            its output holds.
        out_dtype: The output's type, by default that of the parts. int8 and float8_e4m3fn quantise it.
        out_scale: For a quantised output, which is (out + out_shift) * out_smooth / out_scale. int8 needs it.
        out_shift: [heads, value dim], for a quantised output.
        out_smooth: [heads, value dim], for a quantised output.
        backend: "mosaic" or "mosaic_mma" for GPU kernels, "xla" for plain JAX, or None for the fastest.

    Returns:
        The output [..., dim], and its float32 LSE [...].
    """
    dispatch.require_known(backend)
    checked: tuple[Any, Any]
    if isinstance(outs, list | tuple) and isinstance(lses, list | tuple):
        if not outs or len(outs) != len(lses):
            raise ValueError(
                f"outs and lses must hold the same number of parts, at least 1, got {len(outs)} and {len(lses)}"
            )
        first = arguments.activations("outs[0]", outs[0], ("...", "dim"))
        checked = (
            tuple(arguments.activations(f"outs[{i}]", out, first.shape) for i, out in enumerate(outs)),
            tuple(arguments.activations(f"lses[{i}]", lse, first.shape[:-1]) for i, lse in enumerate(lses)),
        )
        shape = first.shape
        dtype = jnp.result_type(*checked[0])
    else:
        stacked = arguments.activations("outs", outs, ("parts", "...", "dim"))
        checked = stacked, arguments.activations("lses", lses, stacked.shape[:-1])
        shape = stacked.shape[1:]
        dtype = stacked.dtype
    if math.prod(shape[:-1]) > MAX_MERGED_ROWS:
        raise ValueError(f"a part of outs may have {MAX_MERGED_ROWS} rows, got shape {list(shape)}")
    output = arguments.output(dtype if out_dtype is None else out_dtype, out_scale, out_shift, out_smooth, shape)
    checks.merge(output[1])
    if shape[-1] == 0:
        raise ValueError(f"outs must have a positive last dim, got parts of shape {list(shape)}")
    return merge(Parts(checked[0], checked[1], *output), backend)


@functools.partial(jax.jit, static_argnames="backend")
def merge(parts: Parts, backend: BackendName | None) -> tuple[Array, Array]:
    out, lse = parts.result_types()
    if 0 in (out.size, parts.count):
        return finished(jnp.zeros(out.shape, jnp.float32), out.dtype, parts.epilogue), jnp.full_like(lse, -jnp.inf)
    run = functools.partial(dispatch.run, backend=backend)

    def pull_back(parts: Parts, cotangents: Any, wanted: Parts) -> Parts:
        if parts.epilogue is not None:
            autodiff.refuse("a quantised output")
        d_out = jnp.zeros_like(parts.result_types()[0]) if cotangents[0] is None else cotangents[0]
        flags = tuple(jax.tree.leaves(wanted.outs)), tuple(jax.tree.leaves(wanted.lses))
        backward = MergeBackward(parts, d_out, cotangents[1], flags)
        return run("merge_gradients", (backward,), backward.gradient_types())

    def on_device(parts: Parts) -> tuple[Array, Array]:
        parts = replace(parts, lses=jax.tree.map(lambda lse: lse.astype(jnp.float32), parts.lses))
        return autodiff.differentiable(parts, lambda parts: run("merge", (parts,), parts.result_types()), pull_back)

    return sharding.across_devices("merge", on_device, (parts,), (out, lse))
