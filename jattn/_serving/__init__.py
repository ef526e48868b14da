"""The public ops that write to a cache or rotate, and latent attention (MLA)."""
