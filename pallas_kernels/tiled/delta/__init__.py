"""What the delta rule adds to the gated scan: a triangular solve in each chunk."""
