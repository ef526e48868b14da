"""The ops under JAX's transformations, and on meshes."""
