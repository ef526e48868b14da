"""Absorbed multi-head latent attention (MLA)."""
