"""Flash attention for many queries."""
