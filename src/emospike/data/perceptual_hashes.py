"""Perceptual hashes: int8 vectors with nearly the same direction for copies at another gain, rate, codec or size.

A hash is a random projection of the sample's fine detail, and is too short to reconstruct a face or a voice from. An
all-zero hash means that the sample has no detail. Saved models hold hashes, so changing how they are computed needs a
new format version.
"""

import hashlib
from collections.abc import Iterable
from functools import cache
from itertools import islice

import numpy as np
import scipy.fft
from PIL import Image

from emospike.io.audio import iterate_power_spectra
from emospike.io.events.recording import Events, EyeRecording

HASH_LENGTH = 48
# An image is resized to this width and height, and this many of its DCT frequencies are kept on each axis.
IMAGE_SIZE = 32
FREQUENCY_COUNT = 16
# The spectrum bins of the telephone band, which every sample rate and codec preserves.
TELEPHONE_BAND = slice(6, 102)
HOP_LENGTH = 128
TIME_BIN_COUNT = 24
# Only the start of an eye recording is hashed.
MAX_FRAME_COUNT = 32
MAX_EVENT_COUNT = 2**16


def hash_image(image: np.ndarray) -> np.ndarray:
    """Return the hash of a (height, width) `image`.

    Its first half projects the DCT coefficients that mirroring preserves, and its second those that mirroring negates.
    """
    basis, weights, window = _create_dct_filters()
    thumbnail = _create_thumbnail(image)
    mean = (thumbnail * window).sum() / window.sum()
    coefficients = (basis @ ((thumbnail - mean) * window) @ basis.T * weights).ravel()
    projection = create_projection(coefficients.size // 2, HASH_LENGTH // 2)
    return _quantise_to_int8(np.concatenate([coefficients[::2] @ projection, coefficients[1::2] @ projection]))


def mirror_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the hashes of the mirror images, for (samples, `HASH_LENGTH`) `hashes` from `hash_image`."""
    return hashes * np.repeat(np.array([1, -1], np.int8), HASH_LENGTH // 2)


def hash_audio(waveform: np.ndarray) -> np.ndarray:
    """Return the hash of a 16 kHz mono `waveform`.

    Time is measured from the centre of energy, so silence that a codec adds or an editor trims has no effect.
    """
    power = np.concatenate([block[:, TELEPHONE_BAND].copy() for block in iterate_power_spectra(waveform, HOP_LENGTH)])
    energy = power.sum(axis=1, dtype=float) + 1e-30
    frame_indices = np.arange(len(power))
    centre = np.average(frame_indices, weights=energy)
    half_width = 2 * np.sqrt(np.average((frame_indices - centre) ** 2, weights=energy)) + 1
    bin_positions = (frame_indices - centre) / half_width * (TIME_BIN_COUNT / 2) + (TIME_BIN_COUNT - 1) / 2
    bin_weights = np.maximum(1 - np.abs(bin_positions - np.arange(TIME_BIN_COUNT)[:, None]), 0).astype(np.float32)
    # The floor masks the noise that quantisation and codecs leave in quiet bins.
    noise_floor = 0.02 * bin_weights.sum(axis=1).max() * energy.mean() / power.shape[1]
    spectrogram = (bin_weights @ power + noise_floor) ** 0.25
    spectrogram -= spectrogram.mean(axis=0)
    spectrogram -= spectrogram.mean(axis=1, keepdims=True)
    return _quantise_to_int8(spectrogram.ravel() @ create_projection(spectrogram.size, HASH_LENGTH))


def hash_recording(recording: EyeRecording) -> np.ndarray:
    """Return the hash of the motion at the start of `recording`. Still frames of one person's takes all look alike."""
    if recording.events:
        return hash_image(_accumulate_event_motion(recording.events()))
    thumbnails = np.array([_create_thumbnail(image) for image in islice(iterate_images(recording), MAX_FRAME_COUNT)])
    frame_weights = np.cos(np.linspace(0, 3 * np.pi, len(thumbnails)))
    return hash_image(np.tensordot(frame_weights, thumbnails - thumbnails.mean(axis=0), 1))


def hash_array(array: np.ndarray) -> np.ndarray:
    """Return a hash of the bytes of `array`, which only an equal array shares."""
    return np.frombuffer(hashlib.shake_128(array.tobytes()).digest(HASH_LENGTH), np.int8)


def iterate_images(recording: EyeRecording) -> Iterable[np.ndarray]:
    """Return the event frames of `recording` or, if it has none, its intensity frames without their times."""
    if recording.event_frames:
        return recording.event_frames()
    if recording.frames:
        return (image for _, image in recording.frames())
    return ()


@cache
def create_projection(rows: int, columns: int) -> np.ndarray:
    """Return a fixed (rows, columns) float32 matrix of random signs.

    They come from a hash function, since NumPy doesn't guarantee the same random numbers in every release.
    """
    random_bytes = np.frombuffer(hashlib.shake_128(b"emospike").digest(rows * columns), np.uint8)
    return np.where(random_bytes & 1, np.float32(1), np.float32(-1)).reshape(rows, columns)


def _accumulate_event_motion(chunks: Iterable[Events]) -> np.ndarray:
    """Return a 2-D histogram of the first `MAX_EVENT_COUNT` events, weighted by polarity and a random sign."""
    blocks: list[np.ndarray] = [np.zeros((3, 0))]
    event_count = 0
    for chunk in chunks:
        remaining_count = MAX_EVENT_COUNT - event_count
        blocks.append(np.stack([column[:remaining_count] for column in (chunk.y, chunk.x, chunk.p > 0)]))
        event_count += len(chunk.t)
        if event_count >= MAX_EVENT_COUNT:
            break
    y, x, is_on = np.concatenate(blocks, axis=1)
    weights = (2 * is_on - 1) * create_projection(MAX_EVENT_COUNT, 1)[: len(is_on), 0]
    return np.histogram2d(y, x, IMAGE_SIZE, weights=weights)[0]


@cache
def _create_dct_filters() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the DCT basis, a weight for each coefficient, and a window over the image.

    The weights whiten a photograph's spectrum, in which illumination would otherwise dominate detail. The window
    emphasises the centre, where a face's expression is.
    """
    basis = scipy.fft.dct(np.eye(IMAGE_SIZE), norm="ortho", axis=0)[:FREQUENCY_COUNT]
    frequencies = np.arange(FREQUENCY_COUNT)
    sine_window = np.sin(np.pi * (np.arange(IMAGE_SIZE) + 0.5) / IMAGE_SIZE)
    return basis, np.hypot(frequencies, frequencies[:, None]), np.outer(sine_window, sine_window)


def _create_thumbnail(image: np.ndarray) -> np.ndarray:
    resized = Image.fromarray(image.astype(np.float32)).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return np.asarray(resized)


def _quantise_to_int8(values: np.ndarray) -> np.ndarray:
    peak = np.abs(values).max()
    scale = 127 / peak if peak > 1e-6 else 0
    return np.rint(values * scale).astype(np.int8)
