"""Turns a traced call into machine code and a list of launches, for a caller that starts the kernels itself."""
