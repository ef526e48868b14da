"""flash-linear-attention, and SGLang's kernel for linear attention."""

import functools
from typing import Any

from benchmarks.calls import Call
from benchmarks.hybrid import Gated
from benchmarks.peers.common import both_passes, forward_of, tensors
from benchmarks.serving import Drafts
from benchmarks.suite import Workload
from benchmarks.workloads import Inputs, Linear


def _gated_fla(workload: Gated, inputs: Inputs) -> Call:
    """FLA's simple GLA has no weights and no groups, so Mamba-2's v is weighted and its q and k repeated beforehand.

    With a cotangent as a ninth input, the call takes the backward pass too.
    """
    from fla.ops import gated_delta_rule, kda, simple_gla

    q, k, v, decay, strength, states, _, offsets, *d_out = tensors(*inputs)
    form = "fused_recurrent" if workload.length == 1 else "chunk"
    options = {"initial_state": states, "output_final_state": True, "state_v_first": workload.transposed}
    if workload.packed:
        q, k, v, decay, strength = (x[None] for x in (q, k, v, decay, strength))
        options["cu_seqlens"] = offsets.long()
    if workload.family == "mamba2":
        q, k = (x.repeat_interleave(workload.heads // workload.key_heads, dim=2) for x in (q, k))
        run = getattr(simple_gla, f"{form}_simple_gla")
        v = (v * strength[..., None]).to(v.dtype)
    else:
        run = (
            getattr(kda, f"{form}_kda")
            if workload.family == "kda"
            else getattr(gated_delta_rule, f"{form}_gated_delta_rule")
        )
        options |= {"beta": strength, "use_qk_l2norm_in_kernel": True}
    options["g"] = -decay

    def output() -> Any:
        return run(q, k, v, **options)[0].view(inputs[2].shape)

    if not d_out:
        return output
    trained = [q, k, v, options["g"], states] + [strength] * ("beta" in options)
    call = both_passes(output, trained, *d_out)

    def comparable_results() -> Any:
        """The others are the gradients of other arrays than jattn's."""
        out, *gradients = call()
        return (
            [out]
            if workload.family == "mamba2"
            else [out, *(x.view(y.shape) for x, y in zip(gradients[:3], inputs, strict=False))]
        )

    return comparable_results


def fla(workload: Workload, inputs: Inputs) -> Call | None:
    forward = forward_of(workload)
    if isinstance(forward, Gated):
        return _gated_fla(forward, inputs)
    if not isinstance(forward, Linear) or forward.packed:
        return None
    from fla.ops import simple_gla

    q, k, v, rate, states = tensors(*inputs[:3], -inputs[3], inputs[4])
    run = simple_gla.fused_recurrent_simple_gla if forward.length == 1 else simple_gla.chunk_simple_gla

    def output() -> Any:
        return run(q, k, v, g_gamma=rate, initial_state=states, output_final_state=True)[0]

    return output if workload is forward else both_passes(output, [q, k, v, states], *tensors(inputs[-1]))


def sglang(workload: Workload, inputs: Inputs) -> Call | None:
    """Needs SGLang's seg_la.py on the module path. On drafts it writes snapshots, and is not timed on a commit."""
    drafts = isinstance(workload, Drafts) and not workload.tree
    workload = workload.base if isinstance(workload, Drafts) and drafts else workload
    if not isinstance(workload, Linear):
        return None
    import seg_la

    q, k, v = tensors(*(x.reshape(-1, workload.heads, workload.dim) for x in inputs[:3]))
    decay, pool, slots, offsets = tensors(*inputs[3:7])
    meta = seg_la.SegLaMeta(workload.batch, workload.length, offsets, slots, offsets.diff(), slots * 0 + 1)
    snapshots = (pool.new_empty(workload.batch, workload.length, *pool.shape[1:]), slots) if drafts else ()
    return functools.partial(seg_la.seg_la_fwd, q, k, v, pool, decay, meta, *snapshots)
