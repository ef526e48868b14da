"""tokamax, plain JAX, and jattn's own kernels for a Hopper."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.calls import Call
from benchmarks.peers.common import also_training, forward_of, jax_mask, jitted
from benchmarks.sparse import Indexer
from benchmarks.suite import Workload, on_backend
from benchmarks.workloads import Inputs, Softmax

_XLA_TOKENS = 512  # whose scores for each head take 1 GiB


@also_training
def tokamax(workload: Workload, inputs: Inputs) -> Call | None:
    if not isinstance(workload, Softmax) or workload.page_size:
        return None
    import tokamax as library
    from tokamax._src.ops.attention import api, base  # its public function takes no range of keys for each query

    if not workload.packed:
        return jitted(library.dot_product_attention, *inputs[:3], implementation="mosaic", **jax_mask(workload))

    def packed(q: Any, k: Any, v: Any, starts: Any) -> Any:
        return api.IMPLEMENTATIONS["mosaic_gpu"](q, k, v, mask=base.Mask(k_start=starts, is_causal=True))

    return jitted(packed, *(x[None] for x in inputs[:3]), jnp.repeat(inputs[3][:-1], np.array(workload.q_lens)))


def plain_jax(workload: Workload, inputs: Inputs) -> Call | None:
    """Scores by einsum, some tokens at a time, and `lax.top_k`."""
    if not isinstance(workload, Indexer):
        return None

    def select(q: Array, k: Array, weights: Array) -> Array:
        def scores(token: tuple[Array, Array]) -> Array:
            products = jnp.einsum("hd,sd->hs", token[0], k, preferred_element_type=jnp.float32)
            return (jax.nn.relu(products) * token[1][:, None]).sum(axis=0)

        return lax.top_k(lax.map(scores, (q, weights), batch_size=min(_XLA_TOKENS, len(q))), workload.count)[1]

    return jitted(select, *inputs[:3])


def hopper(workload: Workload, inputs: Inputs) -> Call | None:
    """Is jattn itself, on the kernels that a Hopper gets by default."""
    forward: Any = forward_of(workload)
    if getattr(forward, "backend", None) != "mosaic_mma" or getattr(forward, "dtype", None) == "float32":
        return None
    return jitted(on_backend(workload, "mosaic").call, *inputs)
