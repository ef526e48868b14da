"""The DLPack route: XLA runs a program in torch's memory, between two waits of one stream for another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import Tensor

from torch_bridge import _dlpack, _operands


class Exchange:
    """On a GPU torch allocates the results, and XLA gets them as donations. So no memory of XLA's outlives a call."""

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Any],
        results: Sequence[Any],
        updates: Mapping[int, int],
        side: _dlpack.Side,
    ) -> None:
        self._side, self._updates, self._on_gpu = side, updates, side.device.type == "cuda"
        self._results = [(x.shape, _operands.torch_dtype("a result", x.dtype)) for x in results]
        self._computed = [i for i, x in enumerate(results) if x.size]
        self._donated = [i for i in self._computed if self._on_gpu or i in updates]
        self._read = [i for i, x in enumerate(operands) if x.size and i not in updates.values()]

        def run(donated: list[Any], read: list[Any]) -> list[Any]:
            given = dict(zip(self._read, read, strict=True))
            given |= {updates[i]: x for i, x in zip(self._donated, donated, strict=True) if i in updates}
            made = function(*(given[i] if i in given else jnp.zeros_like(x) for i, x in enumerate(operands)))
            return [made[i] for i in self._computed]

        # JAX gives each result the first free donation of its type, so donations go in the order of the results.
        place = side.sharding
        jitted = jax.jit(run, in_shardings=place, out_shardings=place, donate_argnums=0, keep_unused=True)
        self._run = jitted.lower([results[i] for i in self._donated], [operands[i] for i in self._read]).compile()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """An updated operand comes back as itself, or as a new tensor if XLA moved it."""
        side, updates = self._side, self._updates
        results = [
            tensors[updates[i]] if i in updates else torch.empty(shape, dtype=dtype, device=side.device)
            for i, (shape, dtype) in enumerate(self._results)
        ]
        if self._on_gpu:
            side.follow_torch()
        donated, read = [side.borrow(results[i]) for i in self._donated], [side.borrow(tensors[i]) for i in self._read]
        for i, array in zip(self._computed, self._run(donated, read), strict=True):
            capsule = side.wait_for(array)
            if _dlpack.address(capsule) != results[i].data_ptr():
                results[i] = side.adopt(capsule)
        return results
