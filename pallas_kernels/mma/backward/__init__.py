"""The gradients of softmax attention."""
