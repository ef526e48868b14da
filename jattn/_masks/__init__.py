"""Masks and score functions: from what a caller passes to the functions of pairs that the backends take."""
