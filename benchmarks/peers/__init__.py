"""Other libraries on the same inputs.

Each function returns a call to time, or None for a workload that its library has no kernel for, and raises
ImportError if the library is not installed. Conversions and planning happen before the call, and are not timed.
"""

import functools

from benchmarks.peers import flash, flash_infer, in_jax, nvidia, recurrent, with_masks
from benchmarks.peers.common import Peer

PEERS: dict[str, Peer] = {
    "cuDNN": nvidia.cudnn,
    "DSA": nvidia.cudnn_frontend,
    "FA2": functools.partial(flash.sdpa, dtype="bfloat16", kernel="FLASH_ATTENTION"),
    "FA3": flash.fa3,
    "FA4": flash.fa4,
    "Flex": with_masks.flex,
    "FlashInfer": flash_infer.flashinfer,
    "XQA": flash_infer.xqa,
    "tokamax": in_jax.tokamax,
    "FLA": recurrent.fla,
    "SGLang": recurrent.sglang,
    "SDPA": functools.partial(flash.sdpa, dtype="float32", kernel="EFFICIENT_ATTENTION"),
    "XLA": in_jax.plain_jax,
    "Hopper": in_jax.hopper,
}
