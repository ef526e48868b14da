"""Mamba's terms in those of linear attention: q = C, k = B, v = x, weight = dt and decay = -A * dt."""

import torch
from torch import Tensor
from torch.nn import functional

OPTIONS = {"scale": 1.0, "transposed": True}


def time_steps(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return functional.softplus(dt) if softplus else dt


def by_token(x: Tensor, dt: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> dict[str, Tensor]:
    return {"q": c.to(x.dtype), "k": b.to(x.dtype), "v": x, "decay": decay, "weight": dt}


def finished(out: Tensor, x: Tensor, skip: Tensor | None, z: Tensor | None) -> Tensor:
    """Adds D * x, and applies the gate."""
    if skip is not None:
        out = torch.addcmul(out, x, skip)
    return (out if z is None else out * functional.silu(z)).to(x.dtype)
