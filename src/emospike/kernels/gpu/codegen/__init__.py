"""Generate Triton source from scheduled operations."""
