"""One fixed, synthetic, decoded sample for each modality."""

import numpy as np

from emospike.data.perceptual_hashes import create_projection
from emospike.io.audio import SAMPLE_RATE
from emospike.io.events.recording import FRAME_MICROSECONDS, Events, EyeRecording


def create_synthetic_image() -> np.ndarray:
    """Return a (48, 48) float32 image of smooth shading, with noise and a few black and white pixels."""
    y, x = np.mgrid[:48, :48] / 48
    image = 0.5 + 0.4 * np.sin(9 * x * y + 4 * x) * np.cos(7 * y) + 0.06 * create_projection(48, 48)
    image[5::11, 3::9] = 0
    image[8::11, 7::9] = 1
    return image.astype(np.float32)


def create_synthetic_audio() -> np.ndarray:
    """Return one second of a harmonic tone that rises in pitch and fades in and out, over white noise."""
    time = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    tone = sum(np.sin(2 * np.pi * 140 * harmonic * (time + 0.2 * time**2)) / harmonic for harmonic in range(1, 30))
    envelope = np.sin(np.pi * time) ** 4
    noise = create_projection(SAMPLE_RATE, 1)[:, 0]
    return (0.3 * tone * envelope + 0.003 * noise).astype(np.float32)


def create_synthetic_recording() -> EyeRecording:
    """Return a recording of 600 events and 4 intensity frames, from a 16×16 sensor."""
    indices = np.arange(600)
    events = Events(t=indices * 211, x=indices * 7 % 16, y=indices**2 // 5 % 16, p=indices % 3 // 2)
    image = np.rint(create_synthetic_image()[:16, :16] * 255).astype(np.uint8)
    frames = [(index * FRAME_MICROSECONDS, np.roll(image, index, axis=1)) for index in range(4)]
    return EyeRecording(events=lambda: [events], frames=lambda: frames, size=(16, 16))
