"""Noise that can be added to a decoded sample. Importing a module registers its kinds in `registry`."""

from emospike.preprocessing.noise import audio, events, images

__all__ = ["audio", "events", "images"]
