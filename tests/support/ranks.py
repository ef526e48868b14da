"""What each process of the DTensor tests runs. Every check compares with the same call on whole tensors."""

import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import torch_bridge
from tests.support.tensors import FP32, assert_close, assert_equal, ints, normal
from torch_bridge import PagedKVCache


def floats(*shape):
    return normal(*shape, dtype=FP32)


def spread(mesh, tensor, dim):
    return distribute_tensor(tensor.detach().clone(), mesh, [Replicate() if dim is None else Shard(dim)])


def compare(mesh, op, tensors, dims, **options):
    """The tensors that `dims` does not name stay plain. All get gradients."""
    whole = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    shards = {name: spread(mesh, x, dims[name]) if name in dims else x.clone() for name, x in tensors.items()}
    shards = {name: x.requires_grad_() for name, x in shards.items()}
    results = []
    for given in (shards, whole):
        made = op(**given, **options)
        made = made if isinstance(made, tuple) else (made,)
        assert all(isinstance(x, DTensor) == (given is shards) for x in made)
        made = [x.full_tensor() if given is shards else x for x in made]
        gradients = torch.autograd.grad(sum(x.sin().sum() for x in made), list(given.values()))
        results.append([*made, *(x.full_tensor() if isinstance(x, DTensor) else x for x in gradients)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def softmax(mesh):
    tensors = {"q": floats(3, 9, 4, 16), "k": floats(3, 9, 2, 16), "v": floats(3, 9, 2, 16)}
    more = {"sinks": floats(4), "bias": floats(1, 4, 9, 9)}
    options = {"causal": True, "q_lens": [9, 4, 6], "kv_lens": [9, 4, 6], "return_max_logit": True}
    options["mask"] = lambda b, h, i, j: (j + b + h) % 3 > 0
    options["score"] = lambda logit, b, h, i, j: logit * (h + 1) + b * j
    for dim in (0, 2):
        compare(mesh, torch_bridge.attention, tensors | more, dict.fromkeys("qkv", dim) | {"bias": None}, **options)
    one_head = {name: floats(9, 4 if name == "q" else 1, 16) for name in "qkv"}
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ints([0, 2, 9]))
    compare(mesh, torch_bridge.varlen_attention, one_head, {"q": 1, "k": None, "v": None}, **offsets, return_lse=True)
    parts = {"outs": floats(2, 4, 6, 16), "lses": floats(2, 4, 6)}
    for dim in (1, 2):
        compare(mesh, torch_bridge.merge_states, parts, dict.fromkeys(parts, dim))

    q = spread(mesh, floats(1, 9, 1, 16).expand(1, 9, 2, 16), 2)
    dropped = torch_bridge.attention(q, q, q, dropout_rate=0.5).full_tensor()
    assert not torch.equal(dropped[:, :, 0], dropped[:, :, 1])
    compiled = torch.compile(
        lambda q: torch_bridge.attention(q, q, q, causal=True), fullgraph=True, backend="aot_eager"
    )
    assert_equal(compiled(q).to_local(), torch_bridge.attention(q, q, q, causal=True).to_local())


def recurrent(mesh):
    tensors = {"q": floats(2, 9, 2, 16), "k": floats(2, 9, 2, 16) / 4, "v": floats(2, 9, 4, 16)}
    tensors |= {"decay": torch.rand(2, 9, 4), "beta": torch.rand(2, 9, 4), "initial_state": floats(2, 4, 16, 16)}
    convolution = {"x": floats(2, 9, 32), "kernel": floats(32, 4), "bias": floats(32)}
    for dim in (0, 2):
        compare(mesh, torch_bridge.linear_attention, tensors, dict.fromkeys("qkv", dim))
        compare(mesh, torch_bridge.causal_conv, convolution, {"x": dim})


def serving(mesh):
    pages, q, k = floats(4, 2, 8, 16), floats(2, 1, 4, 16), floats(2, 1, 2, 16)
    places = ints([[3], [1]]), ints([5, 2])
    whole = PagedKVCache(pages.clone(), pages.clone(), layout="HND")
    cache = PagedKVCache(spread(mesh, pages, 1), spread(mesh, pages, 1), layout="HND")
    torch_bridge.append_kv(whole, k, k, *places)
    assert torch_bridge.append_kv(cache, spread(mesh, k, 2), spread(mesh, k, 2), *places) is cache
    assert_equal(cache.k.full_tensor(), whole.k)
    out = spread(mesh, q, 2)
    assert torch_bridge.paged_attention(spread(mesh, q, 2), cache, *places, out=out) is out
    assert_close(out.full_tensor(), torch_bridge.paged_attention(q, whole, *places))

    pool = floats(3, 2, 16, 16)
    shards = [spread(mesh, x, dim) for x, dim in ((k, 2), (k, 2), (k, 2), (torch.rand(2), 0), (pool, 1))]
    want = torch_bridge.segmented_linear_attention(*(x.full_tensor() for x in shards), [2, 0])
    assert_close([x.full_tensor() for x in torch_bridge.segmented_linear_attention(*shards, [2, 0])], list(want))

    with pytest.raises(ValueError, match="could be all heads or a shard"):
        torch_bridge.paged_attention(spread(mesh, q, 2), whole, *places)
    with pytest.raises(NotImplementedError, match="only by heads"):
        torch_bridge.segmented_linear_attention(*[spread(mesh, k, 0)] * 3, 0.1, pool, [2, 0])
    with pytest.raises(NotImplementedError, match="by batch or by heads"):
        torch_bridge.attention(*[spread(mesh, floats(1, 8, 2, 16), 1)] * 3)
    with pytest.raises(ValueError, match="k has 3 heads, which 2 ranks"):
        torch_bridge.attention(spread(mesh, floats(1, 8, 6, 16), 2), *[floats(1, 8, 3, 16)] * 2)


if __name__ == "__main__":
    rank, meeting, check = sys.argv[1:]
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{meeting}", patience, world_size=2, rank=int(rank))
    torch.manual_seed(0)
    globals()[check](init_device_mesh("cpu", (2,)))
    dist.destroy_process_group()
