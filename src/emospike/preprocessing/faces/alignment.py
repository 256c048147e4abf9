"""Estimate the position, scale and contrast of a corpus's cropped faces, so that detected faces can match them."""

from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import Field
from scipy import ndimage

from emospike.io.images import resize_image
from emospike.preprocessing.faces.cascade import THUMBNAIL_SIZE
from emospike.preprocessing.faces.detection import (
    DETECTION_THRESHOLD,
    REFERENCE_LANDMARKS,
    Face,
    fit_cropped_face,
    is_nearly_square,
)
from emospike.preprocessing.faces.geometry import ImagePyramid, Square, fit_square
from emospike.utils.settings import Settings

# Estimates are rounded to these steps, so that the folds of a corpus mostly agree and share their cached encodings.
ROUNDING_STEPS = {"brightness": 0.05, "contrast": 0.004, "width": 0.04, "drop": 0.02}
# From the brows to the mouth in a 48 × 48 crop. It excludes hair and background.
INNER_FACE = np.s_[12:42, 12:36]


class Framing(Settings):
    """The geometry and intensity of a face crop. The defaults are the medians of FER2013's training faces."""

    # The crop's edge length, and the downward offset of its centre, both in edge lengths of a FER2013 crop.
    width: float = Field(1.0, ge=0.3, le=3)
    drop: float = Field(0.0, ge=-1, le=1)
    # The mean intensity and the amplitude of fine detail in `INNER_FACE`.
    brightness: float = Field(0.56, ge=0, le=1)
    contrast: float = Field(0.036, ge=0, le=1)
    # The longer edge of the corpus's images, in pixels.
    side: int = Field(48, ge=0)

    def compute_square(self, face: Face) -> Square:
        """Return the square that crops `face` with this framing, from its landmarks."""
        square = fit_square(REFERENCE_LANDMARKS, face.landmarks)
        return Square(square.centre + 1j * self.drop * square.x_axis, self.width * square.x_axis)

    def match_intensity(self, crop: np.ndarray) -> np.ndarray:
        """Return `crop`, on 0..1, rescaled to this framing's brightness and contrast."""
        brightness, contrast = _measure_intensity(crop)
        gain = self.contrast / max(contrast, 1e-4)
        return np.clip(self.brightness + (crop - brightness) * gain, 0, 1)

    def is_corpus_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether an image of `shape` is nearly square and no larger than the corpus's images."""
        return max(shape) <= self.side and is_nearly_square(shape)


FER2013_FRAMING = Framing.model_validate({})


def fills_image(square: Square, pyramid: ImagePyramid) -> bool:
    """Return whether `square` is so close to the whole image in size and angle that cropping is unnecessary."""
    return is_nearly_square(pyramid.shape) and square.size > 0.8 * max(pyramid.shape) and abs(square.angle) < 20


def select_cropped_faces(pyramids: Iterable[ImagePyramid]) -> list[ImagePyramid]:
    """Return the `pyramids` that are cropped faces if they are the majority, and otherwise an empty list."""
    image_count = 0
    cropped = []
    for pyramid in pyramids:
        image_count += 1
        if max(pyramid.shape) <= THUMBNAIL_SIZE or _fit_reference_square(pyramid) is not None:
            cropped.append(pyramid)
        # Stop early on uncropped photographs, which are slow to decode.
        if image_count >= 8 and len(cropped) < image_count / 4:
            return []
    return cropped if len(cropped) > image_count / 2 else []


def estimate_framing(pyramids: Sequence[ImagePyramid]) -> Framing | None:
    """Return the median framing of the cropped faces in `pyramids`.

    Returns None if there are none, or if the framing is within sampling error of FER2013's.
    """
    if not pyramids:
        return None
    brightness, contrast = np.median([_measure_intensity(pyramid.pixels) for pyramid in pyramids], axis=0)
    estimates = {"brightness": brightness, "contrast": contrast} | _estimate_geometry(pyramids)

    overrides: dict[str, float] = {}
    image_size = max(max(pyramid.shape) for pyramid in pyramids)
    if image_size > THUMBNAIL_SIZE:
        overrides["side"] = image_size
    for name, value in estimates.items():
        step = ROUNDING_STEPS[name]
        if abs(value - getattr(FER2013_FRAMING, name)) > 2 * step:
            overrides[name] = round(round(value / step) * step, 3)
    return Framing.from_values("face-crop", overrides) if overrides else None


def _estimate_geometry(pyramids: Sequence[ImagePyramid]) -> dict[str, float]:
    """Return the median `width` and `drop`, or nothing if no face is detected."""
    widths = []
    drops = []
    for pyramid in pyramids:
        square = _fit_reference_square(pyramid)
        if square is not None:
            bounds = pyramid.get_bounding_square()
            widths.append(bounds.size / square.size)
            drops.append(((bounds.centre - square.centre) / square.x_axis).imag)
    if not widths:
        return {}
    return {"width": np.median(widths), "drop": np.median(drops)}


def _fit_reference_square(pyramid: ImagePyramid) -> Square | None:
    """Return the square of FER2013's framing if the image is a cropped face, and otherwise None."""
    face = fit_cropped_face(pyramid)
    if face is None:
        return None
    square = FER2013_FRAMING.compute_square(face)
    if face.log_odds > DETECTION_THRESHOLD and square.size > 0.7 * max(pyramid.shape):
        return square
    return None


def _measure_intensity(crop: np.ndarray) -> tuple[float, float]:
    """Return the brightness and contrast of `crop`, as `Framing` defines them."""
    crop = resize_image(crop, 48, 48)
    detail = np.abs(crop - ndimage.gaussian_filter(crop, 1))[INNER_FACE].mean()
    # A blurred face has little detail. Without this lower bound, amplifying it would saturate the image.
    contrast = max(detail, crop[INNER_FACE].std() / 7)
    return float(crop[INNER_FACE].mean()), float(contrast)
