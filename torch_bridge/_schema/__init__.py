"""Describes each op once: its parameters, their roles, and its forward and backward pass."""
