"""Shared memory and TMA: tiles, and the pipelines that fill them."""
