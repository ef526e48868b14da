"""Kernels that need neither `wgmma` nor TMA."""
