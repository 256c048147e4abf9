"""Rotated squares in an image, and resampling of their contents. A point is the complex number x + iy, in pixels."""

from typing import NamedTuple

import numpy as np
from PIL import Image

UNIT_SQUARE_CENTRE = 0.5 + 0.5j


class Square(NamedTuple):
    """A square with any rotation. `x_axis` is the vector from the midpoint of its left edge to that of its right."""

    centre: complex
    x_axis: complex

    @property
    def size(self) -> float:
        """The edge length, in pixels."""
        return abs(self.x_axis)

    @property
    def angle(self) -> float:
        """The clockwise rotation, in degrees."""
        return float(np.angle(self.x_axis, deg=True))

    def transform_points(self, unit_points: np.ndarray | complex) -> np.ndarray:
        """Map `unit_points` to image coordinates. 0 is the square's top left corner, and 1 + i its bottom right."""
        return self.centre + (np.asarray(unit_points) - UNIT_SQUARE_CENTRE) * self.x_axis

    def rotate(self, degrees: float) -> "Square":
        """Return the square rotated clockwise about its centre by `degrees`."""
        return Square(self.centre, self.x_axis * np.exp(1j * np.radians(degrees)))

    def compute_overlap(self, other: "Square") -> float:
        """Return the area shared with `other` as a fraction of the smaller square's area, ignoring both rotations."""
        offset = self.centre - other.centre
        min_size = min(self.size, other.size)
        mean_size = (self.size + other.size) / 2
        width = min(min_size, max(0, mean_size - abs(offset.real)))
        height = min(min_size, max(0, mean_size - abs(offset.imag)))
        return width * height / min_size**2

    def box(self, image_shape: tuple[int, ...]) -> list[int]:
        """Return the left, top, width and height of the unrotated square, clipped to `image_shape`."""
        corners = Square(self.centre, self.size).transform_points(np.array([0, 1 + 1j]))
        left, right = corners.real.clip(0, image_shape[1]).round()
        top, bottom = corners.imag.clip(0, image_shape[0]).round()
        return [int(left), int(top), int(right - left), int(bottom - top)]


def fit_square(unit_points: np.ndarray, image_points: np.ndarray) -> Square:
    """Return the square that maps `unit_points` to `image_points` with the least squared error."""
    centred = unit_points - unit_points.mean()
    x_axis = np.vdot(centred, image_points) / np.vdot(centred, centred)
    centre = image_points.mean() + (UNIT_SQUARE_CENTRE - unit_points.mean()) * x_axis
    return Square(complex(centre), complex(x_axis))


class ImagePyramid:
    """A (height, width) greyscale image on 0..1, with lazily halved levels that make large squares fast to resample."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.shape = pixels.shape
        self._levels = [np.asarray(pixels, np.float32)]

    def get_bounding_square(self) -> Square:
        """Return the smallest unrotated square that is centred on the image and contains it."""
        return Square(complex(self.shape[1], self.shape[0]) / 2, max(self.shape))

    def downscale(self, factor: float) -> np.ndarray:
        """Return the image with its height and width divided by `factor`."""
        height, width = (max(1, round(length / factor)) for length in self.shape)
        level, level_factor = self._select_level(factor)
        box = (0, 0, self.shape[1] / level_factor, self.shape[0] / level_factor)
        return np.asarray(Image.fromarray(level).resize((width, height), Image.Resampling.BILINEAR, box))

    def resample_square(self, square: Square, size: int, high_quality: bool = False) -> np.ndarray:
        """Return the contents of `square` as an upright (size, size) image on 0..1, replicating the image's edges.

        `high_quality` selects bicubic interpolation at 3 times `size`, instead of bilinear at 2 times.
        """
        oversampling = 3 if high_quality else 2
        interpolation = Image.Resampling.BICUBIC if high_quality else Image.Resampling.BILINEAR
        level, level_factor = self._select_level(square.size / (oversampling * size) * 1.5)
        centre = square.centre / level_factor
        step = square.x_axis / (level_factor * oversampling * size)

        radius = int((abs(step.real) + abs(step.imag)) * oversampling * size / 2) + 3
        left = int(centre.real) - radius
        top = int(centre.imag) - radius
        region = _extract_region(level, left, top, 2 * radius)

        origin = centre - complex(left, top) - UNIT_SQUARE_CENTRE * oversampling * size * step
        coefficients = (step.real, -step.imag, origin.real, step.imag, step.real, origin.imag)
        oversampled = region.transform((oversampling * size,) * 2, Image.Transform.AFFINE, coefficients, interpolation)
        return np.clip(np.asarray(oversampled.reduce(oversampling)), 0, 1)

    def _select_level(self, max_factor: float) -> tuple[np.ndarray, int]:
        """Return the smallest level that is downscaled by at most `max_factor`, and its factor."""
        index = max(0, int(np.log2(max_factor)))
        while len(self._levels) <= index:
            self._levels.append(np.asarray(Image.fromarray(self._levels[-1]).reduce(2)))
        return self._levels[index], 2**index


def _extract_region(image: np.ndarray, left: int, top: int, size: int) -> Image.Image:
    rows = image.take(np.arange(top, top + size), axis=0, mode="clip")
    return Image.fromarray(rows.take(np.arange(left, left + size), axis=1, mode="clip"))
