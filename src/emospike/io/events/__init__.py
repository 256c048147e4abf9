"""Readers of event-camera recordings."""
