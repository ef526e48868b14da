"""Puts the drop-in under flash_attn's own names."""

import sys

from torch_bridge.compat._install import shadow

VERSION = "2.8.3"
"""Of flash_attn, whose conventions these are."""

_PACKAGE = __name__.rpartition(".")[0]
_PARTS = "bert_padding", "flash_attn_interface", "layers", "layers.rotary", "ops", "ops.triton", "ops.triton.rotary"
_MODULES = {"flash_attn": "", "flash_attn_2_cuda": "._backend"} | {f"flash_attn.{x}": f".{x}" for x in _PARTS}


def install() -> None:
    """From now on, `import flash_attn` and `import flash_attn_2_cuda` give the drop-in, in this process.

    Call it before anything imports flash_attn or looks for it.
    """
    shadow({name: sys.modules[_PACKAGE + part] for name, part in _MODULES.items()}, VERSION, "flash_attn")
