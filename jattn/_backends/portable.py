"""The family of kernels that keep no tiles in shared memory, and run on every GPU from Ampere on."""

from jattn._backends import limits
from jattn._backends.family import Call, Family
from pallas_kernels.core.target import Target

_OPS = {
    "append": "pallas_kernels.portable.append:append",
    "extract": "pallas_kernels.portable.append:extract",
    "commit": "pallas_kernels.portable.commit:commit",
    "latent_append": "pallas_kernels.portable.latent_append:latent_append",
    "latent_extract": "pallas_kernels.portable.latent_append:latent_extract",
    "rotate": "pallas_kernels.portable.rotary:rotate",
    "convert": "pallas_kernels.portable.convert:convert",
    "fit_descales": "pallas_kernels.portable.convert:fit_descales",
    "tabulate": "pallas_kernels.portable.tabulate:tabulate",
    "join_offsets": "pallas_kernels.portable.join_offsets:join_offsets",
    "merge": "pallas_kernels.portable.merge:merge",
    "merge_gradients": "pallas_kernels.portable.merge_gradients:merge_gradients",
    "replay": "pallas_kernels.portable.linear_walks:replay",
    "convolution": "pallas_kernels.portable.short_conv:short_conv",
    "convolution_gradients": "pallas_kernels.portable.conv_gradients:conv_gradients",
    "first_windows": "pallas_kernels.portable.conv_gradients:first_windows",
    "move_states": "pallas_kernels.portable.states:move_states",
    "live_lengths": "pallas_kernels.portable.states:live_lengths",
}


def _obstacle(call: Call, target: Target | None) -> str | None:
    return (None if target is None else limits.of_device(target)) or _input_obstacle(call)


def _input_obstacle(call: Call) -> str | None:
    match call.op, call.operands:
        case "append", (keys, new):
            return limits.of_appended(keys, new.k.dtype)
        case "extract", (keys, _):
            return limits.of_appended(keys, keys.k.dtype)
        case "latent_append" | "latent_extract", (keys, new):
            return limits.of_appended_latents(keys, new)
        case "replay", (problem, *_):
            return limits.of_recurrence(problem)
        case "convolution" | "convolution_gradients", (problem, *_):
            return limits.of_convolution(problem)
    return None


FAMILY = Family(("mosaic", "mosaic_mma"), _OPS, _obstacle, prepare="pallas_kernels.portable.summary:summarised")
