"""What absorbed multi-head latent attention (MLA) is on any machine: all but the loop over the keys."""
