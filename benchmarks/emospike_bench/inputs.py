"""Inputs for the workloads: a corpus, or a real photograph and digits, and synthetic speech and eye clips."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from emospike.data.demo import eyes, speech
from emospike.data.loading import load_dataset
from emospike.data.modalities import ARRAYS, EYES, SPEECH, Modality
from emospike.data.samples import decode_sample
from emospike.encoders.front_end import FrontEnd
from emospike.errors import EmospikeError
from emospike.io.audio import SAMPLE_RATE
from emospike.io.images import convert_image_array, resize_image

SAMPLE_COUNT = 256
# The rows and columns of the face in the photograph.
FACE_BOX = slice(59, 167), slice(171, 279)
_GENERATORS: dict[Modality, Any] = {SPEECH: speech, EYES: eyes}


@cache
def create_raw_sample(modality: Modality) -> Any:
    """Return one decoded sample of `modality`: generated speech or events, or else a portrait."""
    if (generator := _GENERATORS.get(modality)) is None:
        from skimage.data import astronaut  # NASA's public-domain portrait of Eileen Collins

        return convert_image_array(astronaut())
    rng = np.random.default_rng(0)
    with TemporaryDirectory() as directory:
        path = Path(directory, f"sample{generator.SUFFIX}")
        generator.write(path, generator.draw_person(rng), "anger", rng)
        return decode_sample(str(path), modality)


def find_corpus(modality: Modality, corpora: tuple[str, ...]) -> str | None:
    """Return the first of `corpora` with `modality`, or None."""
    return next((corpus for corpus in corpora if _get_corpus_modality(corpus) == modality), None)


def encode_samples(front_end: FrontEnd, corpus: str | None) -> list[np.ndarray]:
    """Return up to `SAMPLE_COUNT` random encoded samples of `corpus` or, without one, shifted copies of one sample."""
    if corpus:
        samples = load_dataset(corpus).samples
        selected = list(samples[np.random.default_rng(0).permutation(len(samples))[: 2 * SAMPLE_COUNT]])
        refused = front_end.find_encoding_errors(selected)
        return front_end.encode([sample for row, sample in enumerate(selected) if row not in refused][:SAMPLE_COUNT])
    raw = create_raw_sample(front_end.modality)
    if front_end.modality.along_time:
        encoded = front_end.encode_one((raw, SAMPLE_RATE))
    else:  # the face's position is known, so no detector is needed
        face_crop: Any = front_end.steps["face-crop"]
        encoded = resize_image(raw[FACE_BOX], face_crop.size, face_crop.size)
        for step in front_end.steps.values():
            encoded = encoded if step is face_crop else step(encoded)
    return [np.roll(encoded, shift, axis=-1) for shift in range(8)]


def load_enlarged_digits(count: int) -> np.ndarray:
    """Return scikit-learn's digits (Alpaydin and Kaynak), enlarged to MNIST's layout: (count, 28, 28) on 0..1."""
    from sklearn.datasets import load_digits

    small = load_digits().images[:count].astype(np.float32) / 16
    return np.stack([np.pad(resize_image(digit, 20, 20), 4) for digit in small])


def load_digit_images(count: int, corpora: tuple[str, ...]) -> np.ndarray:
    """Return (count, 28, 28) images on 0..1, from a corpus of plain arrays such as MNIST, or else from scikit-learn."""
    corpus = find_corpus(ARRAYS, corpora)
    if corpus is None:
        return load_enlarged_digits(count)
    images = [np.asarray(decode_sample(sample, ARRAYS), np.float32) for sample in load_dataset(corpus).samples[:count]]
    if len(images) < count or images[0].shape != (28, 28):
        raise EmospikeError(
            f"{corpus}: needs {count} arrays of shape (28, 28), but has {len(images)} of shape {images[0].shape}"
        )
    return np.stack(images)


@cache
def _get_corpus_modality(corpus: str) -> Modality:
    return load_dataset(corpus).modality
