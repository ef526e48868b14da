"""The peers that take masks as functions. They get their block masks ready-made, and that is not timed."""

from typing import Any

import numpy as np

from benchmarks import masks
from benchmarks.calls import Call
from benchmarks.masks import BATCH, BLOCK, CHUNK, LENGTH, Masked, Pattern
from benchmarks.peers.common import forward_of, on_tensors
from benchmarks.suite import Workload
from benchmarks.workloads import Inputs


def flex(workload: Workload, inputs: Inputs) -> Call | None:
    if (pattern := _pattern_of(workload)) is None:
        return None
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    rule = masks.rule_of(pattern, torch.as_tensor(masks.data_of(pattern), device="cuda"))
    block_mask = create_block_mask(rule, BATCH, None, LENGTH, LENGTH, device="cuda")
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(*qkv: Any) -> Any:
        return compiled(*(x.transpose(1, 2) for x in qkv), block_mask=block_mask, enable_gqa=True).transpose(1, 2)

    return on_tensors(attend, workload, inputs)


def fa4(workload: Workload, inputs: Inputs) -> Call | None:
    if (pattern := _pattern_of(workload)) is None:
        return None
    import torch
    from flash_attn.cute import flash_attn_func
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    blocks = LENGTH // BLOCK
    counts = masks.dense_of(pattern).reshape(BATCH, 1, blocks, BLOCK, blocks, BLOCK).sum(axis=(3, 5))

    def on_gpu(array: Any) -> Any:
        return torch.as_tensor(np.ascontiguousarray(array), dtype=torch.int32, device="cuda")

    def lists(counts: Any) -> Any:
        """The number and the places of each row's partial blocks, and then of its full ones."""
        flags = (counts > 0) & (counts < BLOCK**2), counts == BLOCK**2
        arrays = (x for own in flags for x in (own.sum(axis=-1), np.argsort(~own, kind="stable")))
        return BlockSparseTensorsTorch(*map(on_gpu, arrays), block_size=(BLOCK, BLOCK))

    options = {"block_sparse_tensors": lists(counts), "block_sparse_tensors_bwd": lists(counts.mT)}
    options |= {"mask_mod": fa4_rule(pattern), "aux_tensors": [on_gpu(masks.data_of(pattern))]}
    return on_tensors(lambda *qkv: flash_attn_func(*qkv, **options)[0], workload, inputs)


def fa4_rule(pattern: Pattern) -> Any:
    """Returns the rule in the CuTe DSL, where each index is a vector of one element."""
    import cutlass
    from cutlass import cute
    from flash_attn.cute.utils import scalar_to_ssa

    def documents(b: Any, h: Any, i: Any, j: Any, lengths: Any, data: Any) -> Any:
        of_query = scalar_to_ssa(data[0][b[0], i[0]], cutlass.Int32)
        return (j <= i) & (of_query == scalar_to_ssa(data[0][b[0], j[0]], cutlass.Int32))

    def prefix(b: Any, h: Any, i: Any, j: Any, lengths: Any, data: Any) -> Any:
        return (j <= i) | (j < scalar_to_ssa(data[0][b[0]], cutlass.Int32))

    def chunks(b: Any, h: Any, i: Any, j: Any, lengths: Any, data: Any) -> Any:
        return (j <= i) & (i // CHUNK == j // CHUNK)

    def blocks(b: Any, h: Any, i: Any, j: Any, lengths: Any, data: Any) -> Any:
        return j >= 0  # none of them is partial

    return cute.jit({"documents": documents, "prefix": prefix, "chunks": chunks, "blocks": blocks}[pattern])


def _pattern_of(workload: Workload) -> Pattern | None:
    forward = forward_of(workload)
    return forward.pattern if isinstance(forward, Masked) and not forward.as_array else None
