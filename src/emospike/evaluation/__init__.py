"""Protocols, jobs, metrics and the studies built from them."""
