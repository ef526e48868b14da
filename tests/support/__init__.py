"""Oracles, inputs and helpers that tests share. No tests."""
