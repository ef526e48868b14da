"""Bounds the compiled programs in memory. Callers hold recipes, and what has gone unused longest is dropped."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MOST_KEPT = 512
"""Each is a program on the DLPack route, or the few that launch one kind of call directly."""


@dataclass(frozen=True)
class Recipe:
    description: str  # recipes with the same one make the same
    make: Callable[[], Any] = field(compare=False)


@functools.lru_cache(MOST_KEPT)
def get(recipe: Recipe) -> Any:
    return recipe.make()
