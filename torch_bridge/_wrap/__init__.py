"""`wrap`, which makes any JAX function a differentiable torch function."""
