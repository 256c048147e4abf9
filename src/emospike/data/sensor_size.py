"""Infer one sensor size for a corpus, so that clips that don't declare theirs are all scaled equally."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from emospike.data.modalities import EYES
from emospike.data.samples import decode_sample, measure_samples
from emospike.errors import SampleError
from emospike.io.events.recording import MAX_SENSOR_SIDE, EyeRecording
from emospike.utils.cache import Arrays


def infer_sensor_size(samples: Sequence[Any]) -> tuple[int, int] | None:
    """Return the sensor's (width, height) for `samples`, or None if they have no raw events.

    It is the most common declared size, enlarged to contain every event of the clips that declare none.
    """
    declared_sizes = Counter[tuple[int, ...]]()
    sizes: list[tuple[int, ...]] = [(0, 0)]
    for result in measure_samples(_measure_size, samples, EYES, "Finding the sensor's size"):
        if isinstance(result, SampleError):
            continue
        size = tuple(result["size"].tolist())
        if result["is_declared"]:
            declared_sizes[size] += 1
        elif max(size) <= MAX_SENSOR_SIDE:
            sizes.append(size)
    sizes += [size for size, _ in declared_sizes.most_common(1)]
    width, height = np.max(sizes, axis=0).tolist()
    return (width, height) if width and height else None


def lacks_intensity_frames(samples: Sequence[Any]) -> bool:
    """Return whether some samples can be read, and none of those has intensity frames."""
    readable_count = 0
    for sample in samples:
        with suppress(SampleError):
            if decode_sample(sample, EYES).frames:
                return False
            readable_count += 1
    return readable_count > 0


def _measure_size(recording: EyeRecording) -> Arrays:
    """Return the declared sensor size or, without one, the smallest size that contains every event."""
    if recording.size:
        return {"size": np.array(recording.size), "is_declared": np.array(True)}
    extents = [(0, 0)]
    if recording.events:
        extents += [(int(x.max()) + 1, int(y.max()) + 1) for t, x, y, _ in recording.events() if len(t)]
    return {"size": np.max(extents, axis=0), "is_declared": np.array(False)}
