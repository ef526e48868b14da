"""Puts the drop-ins under the names of FlashAttention-3 and of its forks."""

import sys

from torch_bridge.compat._install import shadow
from torch_bridge.compat.flash_attn_3 import flash_attn_interface, sglang, vllm

VERSION = "3.0.0"


def install() -> None:
    """From now on, FlashAttention-3 and the copies of it in vLLM and SGLang are the drop-ins, in this process.

    Call it in each process of an engine, before anything imports them or looks for them.
    """
    package = sys.modules[__name__.rpartition(".")[0]]
    modules = {"flash_attn_3": package}
    modules |= dict.fromkeys(("flash_attn_3.flash_attn_interface", "flash_attn_interface"), flash_attn_interface)
    modules["vllm.vllm_flash_attn.flash_attn_interface"] = vllm
    modules |= dict.fromkeys(("sgl_fa3", "sgl_kernel.flash_attn"), sglang)
    shadow(modules, VERSION, "flash_attn_3")
    # vLLM keeps its package, which also has its rotary layers. Imported anew, that takes its functions from ours.
    sys.modules.pop("vllm.vllm_flash_attn", None)
