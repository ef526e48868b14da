"""The `Machine` of compute capability 9.0, which has `wgmma` and TMA, and the kernels that are built around those."""
