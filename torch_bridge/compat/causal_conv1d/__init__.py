"""causal_conv1d 1.7: the short convolution of Mamba and of other recurrent layers."""

import sys

from torch_bridge.compat import _install
from torch_bridge.compat.causal_conv1d import causal_conv1d_interface
from torch_bridge.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "install"]
__version__ = "1.7.0"


def install() -> None:
    """From now on, `causal_conv1d` has these two functions, in this process. Call it before anything imports them."""
    modules = {"causal_conv1d": sys.modules[__name__], "causal_conv1d.causal_conv1d_interface": causal_conv1d_interface}
    _install.overlay(modules, __version__, "causal_conv1d")
