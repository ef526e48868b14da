"""Kernels for compute capability 9.0, which use `wgmma` and TMA."""
