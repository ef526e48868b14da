"""A package, so that no installed one named `tests` hides the oracle from the benchmark."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
