"""Reads the options that several of FLA's ops share."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

CHUNK_SIZE = 64


class Extras:
    """The keywords that an op takes through `**kwargs`. FLA ignores those that it does not know, and this raises."""

    def __init__(self, given: dict[str, Any], *known: str) -> None:
        if "head_first" in given:
            raise DeprecationWarning("head_first has been removed: pass q, k and v as [batch, length, heads, dim]")
        if unknown := [name for name, value in given.items() if name not in known and value is not None]:
            raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
        self.get = given.get
        self.chunk_size = given.get("chunk_size") or CHUNK_SIZE
        if self.chunk_size & (self.chunk_size - 1):
            raise ValueError(f"chunk_size must be a power of 2, got {self.chunk_size}")

    def transposed(self, state_v_first: bool) -> bool:
        by_old_name = self.get("transpose_state_layout")
        if by_old_name is None:
            return bool(state_v_first)
        if state_v_first:
            raise ValueError("pass state_v_first or its old name transpose_state_layout, got both")
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            warnings.warn("FLA now calls transpose_state_layout state_v_first", DeprecationWarning, stacklevel=3)
        return bool(by_old_name)


def refuse(**arguments: Any) -> None:
    """Raises for those that are given."""
    reasons = {
        "cp_context": "jattn.ring_linear_attention splits a sequence across devices",
        "gv": "jattn has no decay along the values",
    }
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported: {reasons[name]}")


def decay_of(*gates: Tensor | None) -> Tensor | float:
    """Returns minus the sum of gates, which are given from the fewest axes to the most: heads, tokens, channels."""
    total = None
    for gate in (gate for gate in gates if gate is not None):
        total = gate if total is None else gate.float() + (total[..., None] if gate.ndim == 4 else total)
    return 0.0 if total is None else -total


def activated(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None) -> Tensor:
    """Returns the decay for `use_gate_in_kernel`, from a raw gate with or without an axis of channels."""
    raw = g.float() if dt_bias is None else g.float() + dt_bias.view(g.shape[2:])
    rate = 1.0 if a_log is None else a_log.float().exp().view(-1, *[1] * (g.ndim - 3))
    return rate * functional.softplus(raw) if lower_bound is None else -lower_bound * torch.sigmoid(rate * raw)


def beta_of(beta: Tensor | None, needs_sigmoid: bool, allow_neg_eigval: bool) -> Tensor | float:
    if allow_neg_eigval and not needs_sigmoid:
        raise ValueError("allow_neg_eigval=True needs use_beta_sigmoid_in_kernel=True")
    if beta is not None and beta.ndim == 4:
        raise NotImplementedError(f"beta must have one entry for each token and head, got {list(beta.shape)}")
    if not needs_sigmoid:
        return 1.0 if beta is None else beta
    if beta is None:
        raise ValueError("use_beta_sigmoid_in_kernel=True needs beta, got None")
    return 2 * beta.float().sigmoid() if allow_neg_eigval else beta.float().sigmoid()
