"""Softmax attention, its gradients and options, and merges."""
