"""The family of kernels that use `cp.async` and `mma.sync`, and so run on every GPU from Ampere on."""

from jattn._backends import limits, tiled
from jattn._backends.family import Call, Family
from pallas_kernels.core.target import Target

_OPS = {
    "attention": "pallas_kernels.mma.attention:attention",
    "attention_gradients": "pallas_kernels.mma.backward.kernels:attention_gradients",
    "latent_attention": "pallas_kernels.mma.latent:latent_attention",
    **tiled.OPS,
}


def _obstacle(call: Call, target: Target | None) -> str | None:
    if target is None:
        return limits.of_tiled(call, is_hopper=False)
    return limits.of_device(target) or limits.of_tiled(call, is_hopper=False) or limits.of_shared_memory(call, target)


FAMILY = Family(
    ("mosaic", "mosaic_mma"),
    _OPS,
    _obstacle,
    prepare="pallas_kernels.portable.summary:summarised",
    machine="pallas_kernels.mma.machine:running",
)
