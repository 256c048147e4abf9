"""Decide whether two samples with close perceptual hashes have the same content: the face, the speech or the motion.

A hash is dominated by whatever is loudest or largest, such as a cue tone or a background. These comparisons are
local, so a part that two samples share can't outweigh the part in which they differ. Each `extract_*` function also
returns a `summary`: a vector of fixed length that is close for copies.
"""

from itertools import islice

import numpy as np
from PIL import Image
from scipy import ndimage

from emospike.data.perceptual_hashes import TELEPHONE_BAND, iterate_images
from emospike.io.audio import SAMPLE_RATE, iterate_power_spectra
from emospike.io.events.recording import EyeRecording
from emospike.io.images import resize_image, to_uint8
from emospike.preprocessing.faces.cascade import THUMBNAIL_SIZE
from emospike.preprocessing.faces.detection import find_faces
from emospike.preprocessing.faces.geometry import ImagePyramid
from emospike.utils.cache import Arrays

# Widths and heights, in pixels.
MAX_STORED_SIZE = 256
COMPARISON_SIZE = 24
# The largest local difference between copies of a face, in standard deviations of its pixels.
MAX_FACE_DIFFERENCE = 0.45

SPEECH_HOP_LENGTH = 128
MAX_SPEECH_SECONDS = 30
# A frame is audible at this many times the background's energy.
AUDIBLE_RATIO = 20
# Two frames match at this cosine similarity between their magnitude spectra.
MIN_FRAME_COSINE = 0.85
MAX_MISMATCHED_FRACTION = 0.15

MAX_VIDEO_FRAMES = 1800
COMPARED_FRAME_COUNT = 32
MIN_MOTION_COSINE = 0.9


def extract_face_content(image: np.ndarray) -> Arrays:
    """Return downscaled `pixels`, and the largest face's `box` as fractions of `image`: left, top, right, bottom."""
    height, width = image.shape
    box = _find_face_box(image)
    pixels = to_uint8(resize_image(image, min(width, MAX_STORED_SIZE), min(height, MAX_STORED_SIZE)))
    crop = _crop_and_standardise(pixels, box)
    return {"pixels": pixels, "box": box, "summary": (crop + crop[:, ::-1]).ravel()}


def is_same_face(first: Arrays, second: Arrays) -> bool:
    """Return whether two results of `extract_face_content` are from copies of one image."""
    return compute_face_difference(first, second) <= MAX_FACE_DIFFERENCE


def compute_face_difference(first: Arrays, second: Arrays) -> float:
    """Return the largest local difference within the smaller of the two face boxes, with or without mirroring."""
    smaller, larger = sorted([first, second], key=lambda content: np.prod(content["box"][2:] - content["box"][:2]))
    face = _crop_and_standardise(smaller["pixels"], smaller["box"])
    differences = []
    for pixels in (larger["pixels"], larger["pixels"][:, ::-1]):
        residual = face - _crop_and_standardise(pixels, smaller["box"])
        differences.append(ndimage.uniform_filter(residual**2, 5).max())
    return float(np.sqrt(min(differences)))


def _find_face_box(image: np.ndarray) -> np.ndarray:
    """Return the largest face's relative box, or the full image's if it is a thumbnail or has no face."""
    height, width = image.shape
    face = next(find_faces(ImagePyramid(image)), None) if max(height, width) > THUMBNAIL_SIZE else None
    if not face:
        return np.array([0.0, 0.0, 1.0, 1.0])
    left, top, box_width, box_height = face.square.box(image.shape)
    return np.array([left, top, left + box_width, top + box_height]) / [width, height, width, height]


def _crop_and_standardise(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels.astype(np.float32))
    left, top, right, bottom = (box * np.tile(image.size, 2)).tolist()
    region = image.resize((COMPARISON_SIZE, COMPARISON_SIZE), Image.Resampling.BILINEAR, (left, top, right, bottom))
    values = np.asarray(region)
    return (values - values.mean()) / (values.std() + 1e-3)


def extract_speech_content(waveform: np.ndarray) -> Arrays:
    """Return each frame's magnitude spectrum in the telephone band, as uint8 `spectra`, and whether it is `audible`."""
    start = int(np.argmax(waveform != 0))
    blocks = iterate_power_spectra(waveform[start : start + MAX_SPEECH_SECONDS * SAMPLE_RATE], SPEECH_HOP_LENGTH)
    power = np.concatenate([block[:, TELEPHONE_BAND] for block in blocks])
    energy = power.sum(axis=1)
    background = np.quantile(energy[energy >= 1e-9 * energy.max()], 0.1)
    # In audio with no pause, the background estimate is the signal itself, so the threshold needs an upper bound.
    threshold = np.clip(AUDIBLE_RATIO * background, 1e-6 * energy.max(), np.quantile(energy, 0.8))
    spectra = np.sqrt(power / (power.max(axis=1, keepdims=True) + 1e-30))
    audible = energy >= threshold
    summary = _normalise_rows(spectra[audible]).mean(axis=0)
    return {"spectra": to_uint8(spectra), "audible": audible, "summary": summary}


def is_same_speech(first: Arrays, second: Arrays) -> bool:
    """Return whether two results of `extract_speech_content` are from copies of one recording."""
    return compute_speech_mismatch(first, second) <= MAX_MISMATCHED_FRACTION


def compute_speech_mismatch(first: Arrays, second: Arrays) -> float:
    """Return the fraction of the noisier recording's audible frames that the other lacks, at the best time offset."""
    noisier, cleaner = sorted([first, second], key=lambda content: content["audible"].sum())
    frame_indices = np.flatnonzero(noisier["audible"])
    cosines = _normalise_rows(noisier["spectra"][frame_indices]) @ _normalise_rows(cleaner["spectra"]).T
    rows, columns = np.nonzero(cosines >= MIN_FRAME_COSINE)
    matches_by_offset = np.bincount(columns - frame_indices[rows] + len(noisier["audible"]), minlength=1)
    return float(1 - matches_by_offset.max() / len(frame_indices))


def extract_motion_content(recording: EyeRecording) -> Arrays:
    """Return the `counts` of off and on events or, without events, evenly spaced frames less their mean as `motion`."""
    counts = np.zeros(2, np.int64)
    motion = np.zeros((0, COMPARISON_SIZE, COMPARISON_SIZE), np.float32)
    if recording.events:
        for chunk in recording.events():
            counts += np.bincount(chunk.p > 0, minlength=2)
    else:
        images = islice(iterate_images(recording), MAX_VIDEO_FRAMES)
        thumbnails = [resize_image(image, COMPARISON_SIZE, COMPARISON_SIZE) for image in images]
        frame_indices = np.linspace(0, len(thumbnails) - 1, COMPARED_FRAME_COUNT).astype(int)
        motion = np.array(thumbnails, np.float32)[frame_indices]
        motion -= motion.mean(axis=0)
    return {"counts": counts, "motion": motion, "summary": np.append(counts, np.abs(motion).sum())}


def is_same_motion(first: Arrays, second: Arrays) -> bool:
    """Return whether two results of `extract_motion_content` are from copies of one clip, mirrored or not."""
    if first["counts"].any() or second["counts"].any():
        return np.array_equal(first["counts"], second["counts"])
    motions = np.stack([first["motion"], second["motion"], second["motion"][:, :, ::-1]])
    reference, unmirrored, mirrored = _normalise_rows(motions.reshape(3, -1))
    return bool(max(reference @ unmirrored, reference @ mirrored) >= MIN_MOTION_COSINE)


def _normalise_rows(rows: np.ndarray) -> np.ndarray:
    values = rows.astype(np.float32)
    return values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-9)
