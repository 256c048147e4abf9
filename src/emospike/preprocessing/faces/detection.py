"""Detect faces with MTCNN's three stages, normalising each candidate's rotation and illumination."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from emospike.preprocessing.faces.geometry import ImagePyramid, Square, fit_square
from emospike.preprocessing.faces.mtcnn import OUTPUT_NETWORK, PROPOSAL_NETWORK, REFINEMENT_NETWORK, Network
from emospike.utils.threads import split_range

MIN_FACE_SIZE = 20
# At scale k, a face's size is the image's longer edge divided by √2^k. Large faces are searched for first, because
# that takes a tenth of the time.
LARGE_SCALES = range(7)
SMALL_SCALES = range(7, 11)
TINY_SCALES = range(11, 13)
# The rotations at which each proposal is scored, in degrees.
PROPOSAL_ANGLES = (0, -30, 30)

# The log odds that a candidate must exceed after each stage.
PROPOSAL_THRESHOLD = -0.5
REFINEMENT_THRESHOLD = 0.0
FIRST_OUTPUT_THRESHOLD = -1.0
DETECTION_THRESHOLD = 2.5
# All but 0.6% of FER2013's training faces exceed these log odds.
CROPPED_FACE_THRESHOLD = -2.6

MAX_PROPOSALS = 800
BATCH_SIZE = 16
# The median positions of the eyes, nose and mouth corners in FER2013's training faces, on the unit square.
REFERENCE_LANDMARKS = np.array([0.31 + 0.382j, 0.69 + 0.382j, 0.5 + 0.6j, 0.339 + 0.778j, 0.661 + 0.778j])


class Face(NamedTuple):
    """A face candidate. `landmarks` holds five image points after the output network, and none before it."""

    square: Square
    log_odds: float
    landmarks: np.ndarray = np.zeros(0, complex)


def find_faces(pyramid: ImagePyramid) -> Iterator[Face]:
    """Yield the faces in `pyramid`, largest first. Smaller scales are searched only when the iterator reaches them."""
    known_faces: list[Face] = []
    for scales in (LARGE_SCALES, SMALL_SCALES, TINY_SCALES):
        new_faces = search_faces(pyramid, scales, known_faces)
        known_faces += new_faces
        yield from new_faces


def search_faces(pyramid: ImagePyramid, scales: range, known_faces: Sequence[Face]) -> list[Face]:
    """Return the faces at `scales` that do not overlap `known_faces`, largest first."""
    proposals = [face for face in _propose_faces(pyramid, scales) if is_distinct(face, known_faces)]
    squares = [face.square.rotate(angle) for face in proposals for angle in PROPOSAL_ANGLES]
    candidates = _score_squares(REFINEMENT_NETWORK, pyramid, squares)
    candidates = _suppress_non_maxima(candidates, REFINEMENT_THRESHOLD, max_overlap=0.9)

    first_pass = _suppress_non_maxima(refine_faces(pyramid, candidates), FIRST_OUTPUT_THRESHOLD, max_overlap=0.85)
    # Landmarks are most accurate on a face that is already upright and centred, so two more passes refine them.
    second_pass = refine_faces(pyramid, first_pass)
    third_pass = refine_faces(pyramid, second_pass)
    faces = [
        third._replace(log_odds=(third.log_odds + max(first.log_odds, second.log_odds)) / 2)
        for first, second, third in zip(first_pass, second_pass, third_pass, strict=True)
    ]

    faces = _suppress_non_maxima(faces, DETECTION_THRESHOLD, max_overlap=0.6)
    new_faces = [face for face in faces if is_distinct(face, known_faces)]
    return sorted(new_faces, key=lambda face: -face.square.size)


def refine_faces(pyramid: ImagePyramid, faces: Sequence[Face]) -> list[Face]:
    """Return the output network's new estimate of each of `faces`, whose squares need only be approximate."""
    return _score_squares(OUTPUT_NETWORK, pyramid, [face.square for face in faces])


def fit_cropped_face(pyramid: ImagePyramid, iterations: int = 1) -> Face | None:
    """Fit one face to the whole image, with no search, in `iterations` passes of the output network.

    The result's `log_odds` says whether the image is a face. Returns None if the image is far from square.
    """
    if not is_nearly_square(pyramid.shape):
        return None
    faces = [Face(pyramid.get_bounding_square(), 0)]
    for _ in range(iterations):
        faces = refine_faces(pyramid, faces)
    return faces[0]


def could_be_cropped_face(pyramid: ImagePyramid) -> bool:
    """Return whether the whole image could be a face.

    The threshold is low, because cropped corpora also contain profiles, drawings and occluded faces.
    """
    if not is_nearly_square(pyramid.shape):
        return False
    bounds = pyramid.get_bounding_square()
    for zoom, angle in ((1, 0), (1.25, 0), (1.1, -25), (1.1, 25)):
        square = Square(bounds.centre, bounds.x_axis * zoom).rotate(angle)
        (face,) = _score_squares(REFINEMENT_NETWORK, pyramid, [square])
        if face.log_odds > CROPPED_FACE_THRESHOLD:
            return True
    return False


def is_nearly_square(shape: tuple[int, ...]) -> bool:
    """Return whether the aspect ratio of `shape` is at most 1.3."""
    return max(shape) <= 1.3 * min(shape)


def is_distinct(face: Face, others: Iterable[Face], max_overlap: float = 0.6) -> bool:
    """Return whether the overlap of `face` with each of `others` is below `max_overlap`."""
    return all(face.square.compute_overlap(other.square) < max_overlap for other in others)


def _propose_faces(pyramid: ImagePyramid, scales: range) -> list[Face]:
    proposals = []
    for scale in scales:
        face_size = max(pyramid.shape) / 2 ** (scale / 2)
        if MIN_FACE_SIZE <= face_size <= 1.25 * min(pyramid.shape):
            proposals += _propose_faces_of_size(pyramid, face_size)
    return sorted(proposals, key=lambda face: -face.log_odds)[:MAX_PROPOSALS]


def _propose_faces_of_size(pyramid: ImagePyramid, face_size: float) -> list[Face]:
    downscaled = pyramid.downscale(face_size / PROPOSAL_NETWORK.input_size)
    padded = np.pad(_normalise_local_contrast(downscaled), 2, "edge")
    log_odds, offsets = (output[0] for output in PROPOSAL_NETWORK(padded[None]))
    is_peak = (log_odds > PROPOSAL_THRESHOLD) & (log_odds == ndimage.maximum_filter(log_odds, 3))

    factor = max(pyramid.shape) / max(downscaled.shape)
    proposals = []
    for row, column in np.argwhere(is_peak):
        window = Square(complex(2 * column + 4, 2 * row + 4) * factor, PROPOSAL_NETWORK.input_size * factor)
        proposals.append(Face(_apply_box_offsets(window, offsets[row, column]), log_odds[row, column]))
    return proposals


def _normalise_local_contrast(image: np.ndarray) -> np.ndarray:
    """Equalise the local mean and deviation, so that a face in shadow scores like any other."""
    mean = ndimage.uniform_filter(image, 17)
    deviation = np.sqrt(ndimage.uniform_filter((image - mean) ** 2, 17).clip(0))
    return 0.5 + (image - mean) * (0.2 / (deviation + 0.1 * mean + 0.004))


def _score_squares(network: Network, pyramid: ImagePyramid, squares: Sequence[Square]) -> list[Face]:
    """Return a face for each square, with the position, and any landmarks and rotation, that `network` predicts."""
    faces = []
    for span in split_range(len(squares), BATCH_SIZE):
        crops = np.stack([pyramid.resample_square(square, network.input_size) for square in squares[span]])
        outputs = network(_normalise_illumination(crops))
        for square, log_odds, offsets, *landmark_outputs in zip(squares[span], *outputs, strict=True):
            face = Face(_apply_box_offsets(square, offsets), float(log_odds))
            if landmark_outputs:
                (coordinates,) = landmark_outputs
                landmarks = square.transform_points(coordinates[:5] + 1j * coordinates[5:])
                rotation = fit_square(REFERENCE_LANDMARKS, landmarks).angle - face.square.angle
                face = Face(face.square.rotate(rotation), face.log_odds, landmarks)
            faces.append(face)
    return faces


def _normalise_illumination(crops: np.ndarray) -> np.ndarray:
    """Remove the horizontal brightness gradient of (batch, height, width) `crops`, and equalise their contrast."""
    column_means = crops.mean(axis=1, keepdims=True)
    illumination = ndimage.gaussian_filter1d(column_means, crops.shape[2] / 24, mode="nearest")
    ratios = (crops + 0.02) / (illumination + 0.02)
    return 0.5 + (ratios - 1) * (0.2 / (ratios.std(axis=(1, 2), keepdims=True) + 0.02))


def _apply_box_offsets(square: Square, offsets: np.ndarray) -> Square:
    left, top, right, bottom = (offsets + np.array([0, 0, 1, 1])).tolist()
    centre = complex(square.transform_points(complex(left + right, top + bottom) / 2))
    zoom = max(0.52 * (right - left + bottom - top), 0.1)
    return Square(centre, square.x_axis * zoom)


def _suppress_non_maxima(faces: Iterable[Face], threshold: float, max_overlap: float) -> list[Face]:
    kept: list[Face] = []
    for face in sorted(faces, key=lambda face: -face.log_odds):
        if face.log_odds > threshold and is_distinct(face, kept, max_overlap):
            kept.append(face)
    return kept
