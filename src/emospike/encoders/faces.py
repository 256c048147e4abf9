"""Encoders for greyscale images on 0..1."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from scipy import ndimage

from emospike.data.modalities import FACES
from emospike.data.samples import decode_sample, infer_modality
from emospike.encoders.registry import Encoder, register
from emospike.errors import SampleError
from emospike.preprocessing.faces.alignment import FER2013_FRAMING, Framing, estimate_framing, select_cropped_faces
from emospike.preprocessing.faces.cropping import CascadeFaceCropper, Crop, FaceCropper
from emospike.preprocessing.faces.detection import Face, could_be_cropped_face
from emospike.preprocessing.faces.geometry import ImagePyramid

# The framing is estimated from at most this many training images.
MAX_FRAMING_SAMPLES = 48
# A speck is a black or white pixel that differs from the median of its neighbourhood by more than this.
MIN_SPECK_CONTRAST = 0.3


@register("despeckle")
class Despeckle(Encoder):
    """Interpolates pure black and white pixels from their neighbours, if over `share` of the pixels are specks."""

    modality = "faces"
    share: float = Field(0.004, ge=0, le=1)
    """The minimum fraction of salt-and-pepper pixels at which they are interpolated."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        max_speck_count = self.share * sample.size
        is_black = sample <= 0
        is_white = sample >= 1
        if min(np.count_nonzero(is_black), np.count_nonzero(is_white)) <= max_speck_count / 4:
            return sample
        # A speck differs from five of its neighbours, so from at least one in its row or column. This upper bound
        # avoids the median filter for most video frames.
        edge_count = sum(np.count_nonzero(np.abs(np.diff(sample, axis=axis)) > MIN_SPECK_CONTRAST) for axis in (0, 1))
        if 2 * edge_count <= max_speck_count:
            return sample
        is_saturated = is_black | is_white
        median = ndimage.median_filter(sample, 3, mode="mirror")
        if np.count_nonzero(is_saturated & (np.abs(sample - median) > MIN_SPECK_CONTRAST)) <= max_speck_count:
            return sample
        return _interpolate_pixels(sample, is_saturated, median)


def _interpolate_pixels(image: np.ndarray, mask: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Replace the pixels in `mask` by a weighted mean of the other pixels, in which near ones count most.

    `fallback` has a small weight, so it determines the result only where a whole region is masked.
    """
    is_valid = (~mask).astype(np.float32)
    weighted_sum = 1e-3 * fallback
    total_weight = np.full_like(image, 1e-3)
    for sigma, weight in ((0.6, 1.0), (1.2, 0.02)):
        weighted_sum += weight * ndimage.gaussian_filter(image * is_valid, sigma)
        total_weight += weight * ndimage.gaussian_filter(is_valid, sigma)
    return np.where(mask, weighted_sum / total_weight, image)


@register("face-crop")
class FaceCrop(Encoder):
    """Crops the largest face to (size, size): upright, and with the framing and contrast of the training faces.

    `missing="whole"` uses the whole image if no face is detected. `align` also normalises images that are already
    cropped faces, which are otherwise only resized. `detector="cascade"` crops as format 1 models did.
    """

    modality = "faces"
    size: int = Field(48, ge=8, le=1024)
    """The side of the square output. In pixels."""
    missing: Literal["refuse", "whole"] = "refuse"
    """Whether to `refuse` an image in which no face is found, or use the `whole` of it."""
    align: bool = False
    """Whether faces that come cropped are also turned upright and framed."""
    detector: Literal["mtcnn", "cascade"] = "mtcnn"
    """`mtcnn`, or scikit-image's LBP `cascade`."""
    framing: Framing | None = None
    """How a face sits in its square, and its brightness and contrast. With `null`, `fit` takes that from training faces
    that come cropped, or else FER2013's."""

    @model_validator(mode="after")
    def _validate_detector(self) -> Self:
        if self.detector == "cascade" and (self.align or self.framing):
            raise ValueError("detector=cascade finds no landmarks, so it takes neither align nor framing")
        return self

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        return self._create_cropper().crop_largest_face(sample)

    def iterate_crops(self, image: np.ndarray) -> Iterator[Crop]:
        """Yield every face in `image`, starting with the one that a call returns, or raise `NoDetectionError`."""
        return self._create_cropper().iterate_crops(image)

    def crop(self, pyramid: ImagePyramid, face: Face) -> Crop:
        """Return the crop of a `face` that has been detected in `pyramid`."""
        return self._create_cropper().crop_face(pyramid, face)

    def get_fallback_crops(self, pyramid: ImagePyramid) -> list[Crop]:
        """Return the crops of a video frame with no detected face: the whole frame if `missing="whole"`, else none."""
        if self.missing == "whole":
            return [self._create_cropper().crop_whole_image(pyramid)]
        return []

    def make_lenient(self) -> Self:
        return self.model_copy(update={"missing": "whole"})

    def adapt_to(self, samples: Sequence[Any]) -> Self:
        if self.framing or self.detector == "cascade":
            return self
        pyramids = select_cropped_faces(_decode_random_images(samples))
        updates: dict[str, Any] = {"framing": estimate_framing(pyramids)}
        # The detector is unreliable on kinds of image that it was not trained on, such as thermal images.
        rejected_count = sum(not could_be_cropped_face(pyramid) for pyramid in pyramids)
        if rejected_count > len(pyramids) / 4 and "missing" not in self.model_fields_set:
            updates["missing"] = "whole"
        return self.model_copy(update=updates)

    def _create_cropper(self) -> FaceCropper:
        cropper_class = CascadeFaceCropper if self.detector == "cascade" else FaceCropper
        return cropper_class(self.size, self.missing, self.align, self.framing or FER2013_FRAMING)


def _decode_random_images(samples: Sequence[Any]) -> Iterator[ImagePyramid]:
    """Yield a fixed random subset of `samples`, without videos (slow to decode) and bad files (reported elsewhere)."""
    for index in np.random.default_rng(0).permutation(len(samples))[:MAX_FRAMING_SAMPLES]:
        if infer_modality(samples[index]) == FACES:
            with suppress(SampleError):
                yield ImagePyramid(decode_sample(samples[index], FACES))


@register("log")
class LaplacianOfGaussian(Encoder):
    """Edge strength: the magnitude of the Laplacian of Gaussian."""

    modality = "faces"
    sigma: PositiveFloat = 1.5
    """The Gaussian's standard deviation. In pixels."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        return np.abs(ndimage.gaussian_laplace(sample - sample.mean(), self.sigma))


@register("hog")
class Hog(Encoder):
    """Histograms of oriented gradients. With `mirror`, they are averaged with those of the mirror image."""

    modality = "faces"
    cell: PositiveInt = 6
    """The side of a cell. In pixels."""
    orientations: PositiveInt = 9
    """The bins of each cell's histogram."""
    mirror: bool = False
    """Whether to average with the mirror image's histograms."""

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        from skimage.feature import hog

        if min(sample.shape) < 2 * self.cell:
            raise SampleError(f"hog needs two cells of {self.cell} pixels each way, but the shape is {sample.shape}")
        views = [sample, sample[:, ::-1]] if self.mirror else [sample]
        histograms = [
            hog(view, self.orientations, pixels_per_cell=(self.cell, self.cell), cells_per_block=(2, 2))
            for view in views
        ]
        return np.mean(histograms, axis=0)
