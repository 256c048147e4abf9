"""Crop the faces of greyscale images on 0..1. These classes implement the `face-crop` encoder's two detectors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from emospike.errors import NoDetectionError
from emospike.io.images import resize_image
from emospike.preprocessing.faces.alignment import Framing, fills_image
from emospike.preprocessing.faces.cascade import NO_FACE, THUMBNAIL_SIZE, find_cascade_crop, require_not_blank
from emospike.preprocessing.faces.detection import (
    Face,
    could_be_cropped_face,
    find_faces,
    fit_cropped_face,
    is_nearly_square,
)
from emospike.preprocessing.faces.geometry import ImagePyramid

NO_FACE_WITH_HINT = f"{NO_FACE}; if the images are cropped faces, train with face-crop.missing=whole"


class Crop(NamedTuple):
    """A face's resampled `pixels`, and its `box` in the image: left, top, width and height."""

    box: list[int]
    pixels: np.ndarray

    def contains_point(self, point: complex) -> bool:
        """Return whether the image point x + iy is inside `box`."""
        left, top, width, height = self.box
        return left <= point.real <= left + width and top <= point.imag <= top + height


@dataclass(frozen=True)
class FaceCropper:
    """Crops the faces that MTCNN detects. The fields are the settings of the `face-crop` encoder."""

    size: int
    missing: Literal["refuse", "whole"]
    align: bool
    framing: Framing

    def crop_largest_face(self, image: np.ndarray) -> np.ndarray:
        """Return the largest face in `image` as a (size, size) array, or raise `NoDetectionError`.

        An image shaped like those of a cropped corpus is assumed to be a face, so that all of such a corpus loads.
        """
        assume_face = max(image.shape) <= THUMBNAIL_SIZE or self.framing.is_corpus_shape(image.shape)
        return next(self.iterate_crops(image, assume_face)).pixels

    def iterate_crops(self, image: np.ndarray, assume_face: bool = False) -> Iterator[Crop]:
        """Yield every face in `image`, starting with the one that `crop_largest_face` returns.

        If there is none, yields the whole image given `assume_face` or `missing="whole"`, and otherwise raises
        `NoDetectionError`.
        """
        if self.missing == "refuse":
            require_not_blank(image)
        else:
            assume_face = True
        pyramid = ImagePyramid(image)
        faces = find_faces(pyramid)

        if max(image.shape) <= THUMBNAIL_SIZE:
            if not (assume_face or could_be_cropped_face(pyramid) or next(faces, None)):
                raise NoDetectionError(NO_FACE)
            yield self.crop_whole_image(pyramid)
            return

        largest = next(faces, None)
        if largest is not None:
            yield from self._crop_detections(pyramid, largest, faces)
        elif assume_face or (max(image.shape) <= 2 * THUMBNAIL_SIZE and could_be_cropped_face(pyramid)):
            yield self.crop_whole_image(pyramid)
        else:
            raise NoDetectionError(NO_FACE_WITH_HINT if is_nearly_square(image.shape) else NO_FACE)

    def crop_face(self, pyramid: ImagePyramid, face: Face) -> Crop:
        """Return `face` upright, with the geometry and intensity of `framing`."""
        square = self.framing.compute_square(face)
        pixels = pyramid.resample_square(square, self.size, high_quality=True)
        return Crop(square.box(pyramid.shape), self.framing.match_intensity(pixels))

    def crop_whole_image(self, pyramid: ImagePyramid) -> Crop:
        """Return the whole image as one face."""
        box = _get_image_box(pyramid)
        if self.align:
            face = fit_cropped_face(pyramid, iterations=2)
            if face is not None and face.log_odds > 0:
                return Crop(box, self.crop_face(pyramid, face).pixels)
        pixels = self._resize(pyramid.pixels)
        is_larger_than_corpus = max(pyramid.shape) > max(THUMBNAIL_SIZE, self.framing.side)
        if self.align or is_larger_than_corpus:
            pixels = self.framing.match_intensity(pixels)
        return Crop(box, pixels)

    def _crop_detections(self, pyramid: ImagePyramid, largest: Face, others: Iterator[Face]) -> Iterator[Crop]:
        yield self._crop_first_face(pyramid, largest)
        for face in others:
            yield self.crop_face(pyramid, face)

    def _crop_first_face(self, pyramid: ImagePyramid, face: Face) -> Crop:
        if not self.align and fills_image(self.framing.compute_square(face), pyramid):
            return self.crop_whole_image(pyramid)
        return self.crop_face(pyramid, face)

    def _resize(self, image: np.ndarray) -> np.ndarray:
        return resize_image(image, self.size, self.size)


class CascadeFaceCropper(FaceCropper):
    """Crops the largest face as format 1 models did: the LBP cascade's box, resized and otherwise unchanged.

    Format 1 had one face for each image, so any further faces come from MTCNN.
    """

    def crop_largest_face(self, image: np.ndarray) -> np.ndarray:
        if self.missing == "refuse":
            require_not_blank(image)
        box = find_cascade_crop(image)
        if box is not None:
            return self._resize(box.crop(image))
        if self.missing == "refuse":
            raise NoDetectionError(NO_FACE_WITH_HINT)
        return self._resize(image)

    def crop_whole_image(self, pyramid: ImagePyramid) -> Crop:
        return Crop(_get_image_box(pyramid), self._resize(pyramid.pixels))

    def _crop_detections(self, pyramid: ImagePyramid, largest: Face, others: Iterator[Face]) -> Iterator[Crop]:
        first_crop = self._crop_first_face(pyramid, largest)
        yield first_crop
        # The cascade's largest face may differ from MTCNN's.
        for face in chain([largest], others):
            if not first_crop.contains_point(face.square.centre):
                yield self.crop_face(pyramid, face)

    def _crop_first_face(self, pyramid: ImagePyramid, face: Face) -> Crop:
        box = find_cascade_crop(pyramid.pixels)
        if box is None:
            return super()._crop_first_face(pyramid, face)
        pixels = box.crop(pyramid.pixels)
        height, width = pixels.shape
        return Crop([box.left, box.top, width, height], self._resize(pixels))


def _get_image_box(pyramid: ImagePyramid) -> list[int]:
    height, width = pyramid.shape
    return [0, 0, width, height]
