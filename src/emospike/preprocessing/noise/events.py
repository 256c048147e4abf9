"""Noise for event-camera recordings."""

from dataclasses import replace

import numpy as np

from emospike.io.events.recording import EyeRecording
from emospike.preprocessing.noise.registry import register_noise


@register_noise("events", "events", min_level=0, max_level=10_000)
def add_background_events(recording: EyeRecording, rate: float, rng: np.random.Generator) -> EyeRecording:
    """Return `recording` with `rate` random events per pixel and second. The encoder generates them for each frame."""
    return replace(recording, background=rate, seed=int(rng.integers(2**62)))
