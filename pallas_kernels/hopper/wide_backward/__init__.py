"""The gradients of attention on a latent cache, and at head dims above 256."""
