"""Bad input, limits, random lengths, real activations and races."""
