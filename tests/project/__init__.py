"""The package, its docs, examples, benchmarks and stored formats."""
