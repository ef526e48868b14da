"""Flash attention for few queries, with the keys split among blocks (split-KV)."""
