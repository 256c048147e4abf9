"""Detect, align and track faces."""
