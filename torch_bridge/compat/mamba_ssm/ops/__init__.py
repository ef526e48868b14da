"""The path under which mamba_ssm keeps its ops."""

from torch_bridge.compat.mamba_ssm.ops import triton

__all__ = ["triton"]
