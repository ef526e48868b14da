"""A package, so that no installed one named `tests` hides the oracle from the benchmark."""
