"""Rendered eyes, with simulated events. Two classes differ in shape.

The other three look the same in every intensity frame: they differ only in a tremor between frames.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from emospike.io.events.reading import write_recording
from emospike.io.events.recording import FRAME_MICROSECONDS
from emospike.preprocessing.event_simulation import simulate_events

SUFFIX = ".npz"
TAKE_COUNT = 3
# Eyelid opening, horizontal tremor and vertical tremor.
CLASSES = {
    "anger": (1.0, 0.0, 0.06),
    "fear": (1.0, 0.06, 0.0),
    "happiness": (0.45, 0.0, 0.0),
    "neutral": (1.0, 0.0, 0.0),
    "surprise": (1.6, 0.0, 0.0),
}
IMAGE_SIZE = 90
FRAME_COUNT = 16
# The tremor's displacement at each rendered step of a frame period. The first step is the stored intensity frame.
TREMOR_CYCLE = (0.0, 1.0)
STEPS_PER_FRAME = len(TREMOR_CYCLE)


class Person(NamedTuple):
    """Grey levels from 0 to 255, and sizes in coordinates that span the image from -1 to 1."""

    skin_level: float
    iris_level: float
    half_width: float
    half_height: float


def draw_person(rng: np.random.Generator) -> Person:
    """Return a person with parameters drawn from `rng`."""
    return Person(*rng.uniform([110, 30, 0.66, 0.28], [170, 70, 0.78, 0.32]).tolist())


def write(path: Path, person: Person, label: str, rng: np.random.Generator) -> None:
    """Write the events and intensity frames of one clip of `person` in the class `label` to `path`."""
    video = _render_video(person, label, rng)
    times = (np.arange(len(video)) * FRAME_MICROSECONDS // STEPS_PER_FRAME).tolist()
    frame_steps = slice(None, -1, STEPS_PER_FRAME)
    write_recording(path, simulate_events(times, video), video[frame_steps], times[frame_steps])


def _render_video(person: Person, label: str, rng: np.random.Generator) -> np.ndarray:
    """Return (steps, height, width) uint8 images."""
    opening, tremor_x, tremor_y = CLASSES[label]
    step_count = FRAME_COUNT * STEPS_PER_FRAME + 1
    tremor = np.resize(np.array(TREMOR_CYCLE, np.float32), step_count)[:, None, None]
    random_walks = rng.normal(0, 0.04, (3, 1)) + rng.normal(0, 0.0015, (3, step_count)).cumsum(axis=1)
    offset_x, offset_y, gaze = random_walks[..., None, None].astype(np.float32)
    coordinates = np.linspace(-1, 1, IMAGE_SIZE, dtype=np.float32)
    x = coordinates - offset_x - tremor_x * tremor
    y = coordinates[:, None] - offset_y - tremor_y * tremor

    radius = np.hypot(x - 2 * gaze, y)
    iris_mask = _create_soft_mask(0.24 - radius)
    pupil_mask = _create_soft_mask(0.09 - radius)
    eyeball = 225 + (person.iris_level - 225) * iris_mask - 25 * pupil_mask
    brow_mask = _create_soft_mask(0.05 - np.abs(y + 0.7 - 0.2 * x**2))
    skin = person.skin_level * (1 - 0.6 * brow_mask)
    eyelid_height = person.half_height * opening * (1 - (x / person.half_width) ** 2)
    eye_mask = _create_soft_mask(eyelid_height - np.abs(y))
    video = skin + (eyeball - skin) * eye_mask + rng.normal(0, 1.5, eyeball.shape)
    return video.clip(0, 255).astype(np.uint8)


def _create_soft_mask(signed_distance: np.ndarray) -> np.ndarray:
    """Return 1 where `signed_distance` is positive and 0 where it is negative, with an antialiased edge."""
    return np.clip(0.5 + signed_distance * 30, 0, 1)
