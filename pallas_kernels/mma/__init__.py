"""The `Machine` of every GPU from Ampere on, with `cp.async`, `ldmatrix` and `mma.sync`, and its own kernels."""
