"""What the bridge needs to know about torch's tensors, memory, streams and autograd."""
