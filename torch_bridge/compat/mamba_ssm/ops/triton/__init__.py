"""The path under which mamba_ssm keeps its Triton kernels. None is used here."""

from torch_bridge.compat.mamba_ssm.ops.triton import selective_state_update, ssd_combined

__all__ = ["selective_state_update", "ssd_combined"]
