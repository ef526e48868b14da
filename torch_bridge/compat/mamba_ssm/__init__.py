"""mamba_ssm 2.3: the chunked scan of Mamba-2, and the state update of both Mambas."""

import sys

from torch_bridge.compat import _install
from torch_bridge.compat.mamba_ssm import ops
from torch_bridge.compat.mamba_ssm.ops.triton.selective_state_update import selective_state_update
from torch_bridge.compat.mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

__all__ = ["install", "mamba_chunk_scan_combined", "ops", "selective_state_update"]
__version__ = "2.3.2"

_PARTS = "", ".ops", ".ops.triton", ".ops.triton.ssd_combined", ".ops.triton.selective_state_update"


def install() -> None:
    """From now on, `mamba_ssm` has these two functions, in this process. Call it before anything imports them."""
    _install.overlay({f"mamba_ssm{part}": sys.modules[__name__ + part] for part in _PARTS}, __version__, "mamba_ssm")
