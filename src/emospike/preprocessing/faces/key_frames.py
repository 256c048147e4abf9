"""Select the frame that represents a short video or an image sequence when a face model is trained or scored on it."""

from collections.abc import Iterable

import numpy as np

from emospike.errors import SampleError
from emospike.io.audio import MAX_SECONDS
from emospike.io.images import read_image
from emospike.io.video import Frame, is_video_or_sequence, read_frames
from emospike.preprocessing.faces.alignment import FER2013_FRAMING
from emospike.preprocessing.faces.cascade import THUMBNAIL_SIZE
from emospike.preprocessing.faces.geometry import ImagePyramid
from emospike.preprocessing.faces.tracking import Tracker

# A longer clip is subsampled to between half this many frames and this many.
MAX_COMPARED_FRAMES = 16
# The edge length at which faces are compared, in pixels.
COMPARISON_SIZE = 24


def read_image_or_key_frame(path: str) -> np.ndarray:
    """Return the greyscale image at `path`, or the key frame if `path` is a video or an image sequence."""
    if is_video_or_sequence(path):
        return select_key_frame(read_frames(path))
    return read_image(path)


def select_key_frame(frames: Iterable[Frame]) -> np.ndarray:
    """Return the greyscale image of the frame that shows the peak expression.

    Posed clips start with a neutral face, so the candidates are the third of `frames` that differ most from the first.
    The result is their medoid, so that a blink is not selected.
    """
    images = [frame.grey() for frame in _subsample_frames(frames)]
    if not images:
        raise SampleError("has no video frames")
    crops = _crop_largest_faces(images) or _resize_images(images)
    vectors = np.array([(crop - crop.mean()).ravel() / (crop.std() + 1e-3) for crop in crops.values()])
    distances = np.linalg.norm(vectors - vectors[:, None], axis=2)
    candidates = np.argsort(-distances[0], kind="stable")[: max(1, len(vectors) // 3)]
    medoid = candidates[distances[np.ix_(candidates, candidates)].sum(axis=1).argmin()]
    frame_indices = list(crops)
    return images[frame_indices[medoid]]


def _crop_largest_faces(images: list[np.ndarray]) -> dict[int, np.ndarray]:
    """Return the largest face of each image that has one, keyed by the image's index."""
    tracker = Tracker()
    crops = {}
    for index, image in enumerate(images):
        if max(image.shape) <= THUMBNAIL_SIZE:
            continue
        pyramid = ImagePyramid(image)
        faces = tracker.track_faces(pyramid)
        if faces:
            largest = max(faces.values(), key=lambda face: face.square.size)
            crops[index] = pyramid.resample_square(FER2013_FRAMING.compute_square(largest), COMPARISON_SIZE)
    return crops


def _resize_images(images: list[np.ndarray]) -> dict[int, np.ndarray]:
    return {
        index: pyramid.resample_square(pyramid.get_bounding_square(), COMPARISON_SIZE)
        for index, pyramid in enumerate(map(ImagePyramid, images))
    }


def _subsample_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Return evenly spaced frames, including the first and the last, in one pass over a video of unknown length."""
    kept: list[Frame] = []
    stride = 1
    frame = None
    for index, frame in enumerate(frames):
        if frame.start > MAX_SECONDS:
            raise SampleError(f"longer than the limit of {MAX_SECONDS} s for one sample; `predict` gives it a timeline")
        if index % stride == 0:
            kept.append(frame)
        if len(kept) > MAX_COMPARED_FRAMES:
            kept = kept[::2]
            stride *= 2
    if frame is not None and kept[-1] is not frame:
        kept.append(frame)
    return kept
