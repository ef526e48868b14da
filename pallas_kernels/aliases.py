"""Type aliases."""

from typing import Any

from jax import Array

type Int = Array | int

type Ref = Any
"""A Pallas reference to memory. Descriptions such as `Segments` hold arrays outside a kernel and refs inside."""
