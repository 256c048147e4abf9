"""Simulate events from video frames.

A pixel emits an event each time its log intensity differs by a threshold from its value at the previous event.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.recording import Events
from emospike.io.images import resize_image
from emospike.preprocessing.faces.cascade import Box, find_largest_face

Crop = Literal["auto", "eye", "none"]
DEFAULT_THRESHOLD = 0.15
MAX_VIDEO_PIXELS = 2**31
# Added before the logarithm, so that sensor noise in dark pixels generates few events.
INTENSITY_OFFSET = 5.0


def gather_frames(
    frames: Iterable[tuple[int, np.ndarray]], crop: Crop, size: int | None
) -> tuple[list[int], np.ndarray]:
    """Return the timestamps of `frames`, and their uint8 images as one (frames, height, width) array.

    `crop="eye"` crops every image to the eye on the left of the first frame, and `crop="auto"` does so if that frame
    contains a face. With `size`, the images are then resized to `size` × `size` pixels.
    """
    times: list[int] = []
    images: list[np.ndarray] = []
    eye_box = None
    first_shape = None
    for time, image in frames:
        if first_shape is None:
            first_shape = image.shape
            eye_box = _find_eye_box(image, crop)
        if image.shape != first_shape:
            raise SampleError(f"its frames differ in size: shapes {first_shape} and {image.shape}")
        if eye_box is not None:
            image = eye_box.crop(image)
        if size:
            image = resize_image(image, size, size)
        images.append(np.array(image))
        times.append(time)
        if len(images) * images[0].size > MAX_VIDEO_PIXELS:
            raise SampleError(f"its frames hold more than the limit of {MAX_VIDEO_PIXELS:,} pixels; crop or shorten it")
    if len(times) < 2:
        raise SampleError(f"events need at least two frames, but it has {len(times)}")
    return times, np.stack(images)


def _find_eye_box(image: np.ndarray, crop: Crop) -> Box | None:
    if crop == "none":
        return None
    face = find_largest_face(image / np.float32(255))
    if face is None:
        if crop == "eye":
            raise SampleError("no face found in the first frame")
        return None
    return Box(
        top=face.top + round(0.14 * face.size),
        left=face.left + round(0.1 * face.size),
        size=round(0.42 * face.size),
    )


def simulate_events(times: Sequence[int], frames: np.ndarray, threshold: float = DEFAULT_THRESHOLD) -> Events:
    """Return the events of (frames, height, width) `frames`, sorted by time.

    `times` holds each frame's timestamp in microseconds, and `threshold` is a difference of natural log intensities.
    Log intensity is interpolated linearly between frames.
    """
    log_frames = (np.log(frame.ravel() + np.float32(INTENSITY_OFFSET)) for frame in frames)
    previous = next(log_frames)
    # Each pixel's log intensity at its latest event.
    reference = previous.copy()
    chunks = []
    for start_time, end_time, current in zip(times, times[1:], log_frames, strict=False):
        signed_counts = np.trunc((current - reference) / threshold).astype(np.int64) * (current != previous)
        active_pixels = np.flatnonzero(signed_counts)
        counts = np.abs(signed_counts[active_pixels])

        # These have one element for each event. A pixel's events have the ranks 1, 2 and so on.
        pixels = np.repeat(active_pixels, counts)
        ranks = np.arange(len(pixels)) - np.repeat(np.cumsum(counts) - counts, counts) + 1
        crossed_levels = reference[pixels] + np.sign(signed_counts[pixels]) * ranks * threshold
        fractions = np.clip((crossed_levels - previous[pixels]) / (current[pixels] - previous[pixels]), 0, 1)
        t = start_time + (fractions * (end_time - start_time - 1)).astype(np.int64)

        order = np.argsort(t, kind="stable")
        y, x = np.divmod(pixels[order], frames.shape[2])
        polarities = signed_counts[pixels[order]] > 0
        chunks.append(Events(t[order], x.astype(np.uint16), y.astype(np.uint16), polarities))

        reference += (signed_counts * threshold).astype(np.float32)
        previous = current
    return Events(*map(np.concatenate, zip(*chunks, strict=True)))
