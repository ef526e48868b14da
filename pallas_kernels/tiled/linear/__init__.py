"""Linear attention with one decay for each head, as chunked scans, and the parts that all chunked scans share."""
