"""Readouts, which map feature vectors to class scores."""
