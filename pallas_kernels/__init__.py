"""jattn's Hopper kernels and the parts they are made of. Internal: import `jattn` instead."""
