"""Kernels on tiles in shared memory that run on any `Machine`, and the parts that the others share."""
