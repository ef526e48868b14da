"""What a backend needs to know about a call's inputs to accept or decline it."""

from typing import Any, NamedTuple

import numpy as np


class Traits(NamedTuple):
    dtype: np.dtype[Any] | None = None  # of q, k and v, in the ops that have them
    head_dims: tuple[int, ...] = ()
    stored: np.dtype[Any] | None = None  # of the pages, if those are the head dims of a cache, which is never copied
    latent: bool = False  # whether that is a latent cache
