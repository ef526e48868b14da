"""Plumbing around JAX: types, views, the primitive and its partitioning. Nothing here imports Mosaic."""
