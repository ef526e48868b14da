"""Tiles in shared memory, and the pipelines that fill them."""
