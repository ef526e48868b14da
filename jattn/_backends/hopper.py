"""The family of kernels that use `wgmma` and TMA, and so need compute capability 9.0."""

from jattn._backends import limits, tiled
from jattn._backends.family import Call, Family
from pallas_kernels.core.target import Target

_OPS = {
    "attention": "pallas_kernels.hopper.attention:attention",
    "attention_gradients": "pallas_kernels.hopper.backward.kernels:attention_gradients",
    "latent_attention": "pallas_kernels.hopper.latent.kernel:latent_attention",
    "latent_attention_gradients": "pallas_kernels.hopper.wide_backward.kernel:wide_gradients",
    **tiled.OPS,
}


def _obstacle(call: Call, target: Target | None) -> str | None:
    if target is not None and target.capability != "9.0":
        return f"needs a Hopper GPU (compute capability 9.0), and the call is compiled for {target}"
    return limits.of_tiled(call, is_hopper=True)


FAMILY = Family(
    ("mosaic",),
    _OPS,
    _obstacle,
    prepare="pallas_kernels.portable.summary:summarised",
    machine="pallas_kernels.hopper.machine:running",
)
