"""Bounds the compiled programs in memory. Callers hold recipes, and what has gone unused longest is dropped."""

import functools
from collections.abc import Callable
from typing import Any

MOST_KEPT = 512
"""Each is a program on the DLPack route, or the few that launch one kind of call directly."""


class Recipe(str):
    """Describes what `make` returns. As a string it is found quickly, which happens at every call."""

    make: Callable[[], Any]

    def __new__(cls, description: str, make: Callable[[], Any]) -> "Recipe":
        recipe = super().__new__(cls, description)
        recipe.make = make
        return recipe


@functools.lru_cache(MOST_KEPT)
def get(recipe: Recipe) -> Any:
    return recipe.make()
