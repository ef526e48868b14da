"""The one call that all of FLA's ops come down to."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pallas_kernels.problems.state_pool import CHECKPOINT_STEP
from torch_bridge._ops.functions import FUNCTIONS
from torch_bridge.compat._common import require_axes


@dataclass(frozen=True)
class Scan:
    """With `cu_seqlens`, the batch is 1. A `decay` is a number, [heads], or has an entry for each token."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor | float
    scale: float | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    transposed: bool = False
    beta: Tensor | float | None = None
    normalize: bool = False

    def run(
        self, keeps_state: bool, *, reverse: bool = False, out: Tensor | None = None, chunk_size: int | None = None
    ) -> Any:
        """Returns the output, the final state or None, and with a `chunk_size` the state before each chunk."""
        if reverse:
            made, final = self._reversed().run(True)
            made = made.flip(1)
            final = final if self.cu_seqlens is None else final.flip(0)
        else:
            initial = None if self.initial_state is None else self.initial_state.float()
            made, final = FUNCTIONS["linear_attention"](**self._arguments(), initial_state=initial)
            made = made if self.cu_seqlens is None else made[None]
        results = made if out is None else out.copy_(made), final if keeps_state else None
        return results if chunk_size is None else (*results, self._states_before_chunks(final, chunk_size))

    def _arguments(self) -> dict[str, Any]:
        require_axes("q", self.q, "batch", "length", "heads", "dim")
        if self.cu_seqlens is not None and len(self.q) != 1:
            raise ValueError(f"with cu_seqlens, q must have a batch of 1, got {len(self.q)}: flatten the sequences")
        given = {"q": self.q.to(self.v.dtype), "k": self.k.to(self.v.dtype), "v": self.v}
        given |= {"decay": self.decay, "beta": self.beta}
        if self.cu_seqlens is not None:
            given = {name: x[0] if _is_by_token(x) else x for name, x in given.items()}
        options = {"normalize": bool(self.normalize), "transposed": bool(self.transposed), "scale": self.scale}
        return given | options | {"cu_seqlens": self.cu_seqlens}

    def _reversed(self) -> "Scan":
        """Turning a packed row around also turns the order of its sequences around."""
        turned = replace(
            self, **{name: x.flip(1) for name in ("q", "k", "v", "decay") if _is_by_token(x := vars(self)[name])}
        )
        if self.cu_seqlens is None:
            return turned
        initial = None if self.initial_state is None else self.initial_state.flip(0)
        return replace(turned, cu_seqlens=self.q.shape[1] - self.cu_seqlens.flip(0), initial_state=initial)

    def _states_before_chunks(self, final: Tensor, size: int) -> Tensor:
        """They are checkpoints of a second pass. Their number is data, so this waits for the device."""
        if torch.is_grad_enabled():
            raise ValueError("return_intermediate_states needs torch.no_grad() or torch.inference_mode()")
        if size != CHECKPOINT_STEP:
            raise NotImplementedError(f"return_intermediate_states needs chunk_size={CHECKPOINT_STEP}, got {size}")
        batch, length = self.q.shape[:2]
        count = len(final)
        lengths = torch.full((count,), length) if self.cu_seqlens is None else self.cu_seqlens.diff().cpu()
        at = torch.arange(0, max(int(lengths.max()), 1), size).expand(count, -1)
        exists = at < lengths[:, None]
        slots = (exists.flatten().cumsum(0).view_as(at) + count - 1).masked_fill(~exists, -1)
        pool = final.new_zeros(count + int(exists.sum()), *final.shape[1:])
        if self.initial_state is not None:
            pool[:count] = self.initial_state
        places = {"slots": torch.arange(count), "checkpoint_at": at * exists, "checkpoint_slots": slots}
        places = {name: x.to(pool.device) for name, x in places.items()}
        FUNCTIONS["segmented_linear_attention"](**self._arguments(), pool=pool, **places)
        return pool[count:].unflatten(0, (batch, -1)).to(self.v.dtype)


def _is_by_token(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1
