"""What lets an op pass through JAX's transformations: gradients, sharding, and programs on views."""
