"""Calls as values, and the arithmetic that all backends share. Nothing here imports Mosaic."""
