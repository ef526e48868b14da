"""Linear attention and its gradients."""
