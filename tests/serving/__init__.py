"""Caches, appends, rotary embedding, drafts and latent attention."""
