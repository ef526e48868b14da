"""Linear attention as chunked scans."""
