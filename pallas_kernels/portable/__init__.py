"""Kernels that keep no tiles in shared memory, and so need no `Machine`."""
