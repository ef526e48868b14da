"""Times jattn beside its peers: `python -m benchmarks`."""
