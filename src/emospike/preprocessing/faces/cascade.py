"""A check for blank images, and the LBP cascade detector that eye clips and format 1 face models were trained with."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from emospike.errors import NoDetectionError
from emospike.io.images import resize_image

if TYPE_CHECKING:
    from skimage.feature import Cascade

# The first pass downscales the longer edge to this many pixels, so it finds faces down to an eighth of that edge.
SEARCH_SIZE = 192
MIN_FACE_SIZE = 24
# An image whose longer edge has at most this many pixels is never searched for a smaller face.
THUMBNAIL_SIZE = 64
NO_FACE = "no face found"


class Box(NamedTuple):
    """An axis-aligned square, in pixels."""

    top: int
    left: int
    size: int

    def crop(self, image: np.ndarray) -> np.ndarray:
        """Return a view of the part of `image` that is inside the box."""
        return image[self.top : self.top + self.size, self.left : self.left + self.size]


@cache
def _load_cascade() -> "Cascade":
    from skimage.data import lbp_frontal_face_cascade_filename
    from skimage.feature import Cascade

    return Cascade(lbp_frontal_face_cascade_filename())


def require_not_blank(image: np.ndarray) -> None:
    """Raise `NoDetectionError` if `image`, on 0..1, is constant."""
    if np.ptp(image) < 1e-3:
        raise NoDetectionError(f"{NO_FACE}: the image is blank")


def find_largest_face(image: np.ndarray) -> Box | None:
    """Return the box of the largest face in a greyscale `image`, or None.

    The first pass searches for large faces, and the second for small ones at three times the resolution.
    """
    for search_size, max_face_size in ((SEARCH_SIZE, SEARCH_SIZE), (3 * SEARCH_SIZE, 4 * MIN_FACE_SIZE)):
        factor = max(1.0, max(image.shape) / search_size)
        height, width = (max(1, round(length / factor)) for length in image.shape)
        downscaled = np.array(resize_image(image, width, height), np.float32)
        detections = _load_cascade().detect_multi_scale(
            downscaled,
            scale_factor=1.1,
            step_ratio=1,
            min_size=(MIN_FACE_SIZE,) * 2,
            max_size=(min(max_face_size, height, width),) * 2,
            min_neighbor_number=4,
        )
        if detections:
            largest = max(detections, key=lambda detection: detection["width"])
            return Box(round(largest["r"] * factor), round(largest["c"] * factor), round(largest["width"] * factor))
        if factor == 1:
            break
    return None


def find_cascade_crop(image: np.ndarray) -> Box | None:
    """Return the box of the largest face, or of the whole `image` if that is small or a face fills it, or None."""
    image_box = Box(0, 0, max(image.shape))
    if image_box.size <= THUMBNAIL_SIZE:
        return image_box
    face_box = find_largest_face(image)
    if face_box is not None:
        return image_box if face_box.size > 0.7 * image_box.size else face_box
    if image_box.size <= 2 * THUMBNAIL_SIZE:
        return image_box
    # The cascade misses a face that fills the image, unless the image is padded.
    padded_box = find_largest_face(np.pad(resize_image(image, 64, 64), 16, mode="edge"))
    if padded_box is not None and padded_box.size >= 44:
        return image_box
    return None
