"""What the tests of `vmap` share."""

import jax
import pytest

from jattn._transforms import folding


@pytest.fixture
def folds(monkeypatch):
    """Lists, for each op under `vmap` that is lowered from here on, whether it was folded."""
    seen, fold = [], folding.fold

    def noting(*arguments):
        results = fold(*arguments)
        seen.append(results is not None)
        return results

    jax.clear_caches()  # traces hold the function
    monkeypatch.setattr(folding, "fold", noting)
    yield seen
    jax.clear_caches()
