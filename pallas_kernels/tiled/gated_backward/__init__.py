"""The backward pass of linear attention with gates: two scans that record each chunk, and a kernel over all chunks."""
