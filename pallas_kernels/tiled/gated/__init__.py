"""Linear attention with gates for each token or channel, as a chunked scan in which warpgroups have two roles."""
