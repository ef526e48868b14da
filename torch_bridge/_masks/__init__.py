"""Mask and score functions that are written for torch: recorded as text, and replayed on JAX arrays or tensors."""
