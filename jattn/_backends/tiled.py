"""The ops whose kernels are written once, for the machines of both `hopper` and `mma`."""

OPS = {
    "select_keys": "pallas_kernels.tiled.selection:select_keys",
    "linear": "pallas_kernels.tiled.recurrent:linear",
    "verify": "pallas_kernels.tiled.recurrent:verify",
    "linear_gradients": "pallas_kernels.tiled.linear.gradients:linear_gradients",
    "gated_gradients": "pallas_kernels.tiled.gated_backward.dispatch:gated_gradients",
}
