"""Conventional models, for comparison."""
