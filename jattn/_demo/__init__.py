"""The cases of `python -m jattn`."""
