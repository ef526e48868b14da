"""Drop-ins for other libraries' attention functions. docs/migration.md lists how they differ from the originals.

Each has a part on tensors, with the original's signature, and a JAX function that the bridge runs as one op.
"""

from torch_bridge.compat import flash_attn, flashinfer, seg_la

__all__ = ["flash_attn", "flashinfer", "seg_la"]
