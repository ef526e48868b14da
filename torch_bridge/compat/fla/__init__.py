"""flash-linear-attention 0.6.2: the chunked and the recurrent ops of six families. Both forms run the same kernels."""

import sys

from torch_bridge.compat import _install
from torch_bridge.compat.fla import ops

__all__ = ["install", "ops"]
__version__ = "0.6.2"

_FAMILIES = "delta_rule", "gated_delta_rule", "gla", "kda", "lightning_attn", "simple_gla"


def install() -> None:
    """From now on, `fla.ops` has these ops, in this process. Call it before anything else imports them.

    If FLA is installed, it keeps its layers, models and other ops, which then call these.
    """
    modules = {"fla": sys.modules[__name__], "fla.ops": ops}
    for family in _FAMILIES:
        modules |= {f"fla.ops.{family}{part}": getattr(ops, family) for part in ("", ".chunk", ".fused_recurrent")}
    _install.overlay(modules, __version__, "flash_linear_attention", "fla_core")
