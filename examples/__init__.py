"""Programs that use jattn."""
