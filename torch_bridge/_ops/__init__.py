"""jattn's ops as torch functions, built from their descriptions."""
