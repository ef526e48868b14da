"""What the gradients of softmax attention are on any machine: all but the two large kernels."""
