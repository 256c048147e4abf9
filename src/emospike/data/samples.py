"""Name, hash and decode samples. A sample is a path, an array, a `(waveform, rate)` pair or a `NoisySample`."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from emospike.data.modalities import ARRAYS, EYES, FACES, MODALITIES, SPEECH, Modality, as_modality
from emospike.errors import EmospikeError, SampleError
from emospike.io.events.inivation import read_chip_file
from emospike.io.events.reading import list_sequence_files
from emospike.io.events.recording import EyeRecording
from emospike.io.files import compute_file_digest, get_file_kind, get_suffix
from emospike.io.images import could_be_image
from emospike.preprocessing.noise.registry import Noise
from emospike.utils.cache import Arrays, cached_map, hash_json
from emospike.utils.code_digest import compute_code_digest

DecodedSample = np.ndarray | EyeRecording
MAX_CACHED_WAVEFORM_BYTES = 2**30
MAX_BABBLE_VOICES = 6


@dataclass(frozen=True)
class NoisySample:
    """A sample with added noise, which depends only on the decoded sample and `seed`, so every model gets the same."""

    sample: Any
    noise: Noise
    seed: int = 0
    # The samples that are mixed to make babble noise.
    voices: tuple[Any, ...] = ()
    # Whether it is an augmented training sample. Those are always encoded, whereas a test sample may be rejected.
    copy: bool = False

    @classmethod
    def create_for_row(
        cls, samples: Sequence[Any], row: int, noise: Noise, seed: int, copy: bool = False
    ) -> "NoisySample":
        """Return `samples[row]` with `noise`.

        Babble voices are drawn from the rest of `samples`, so that nothing leaks between training and test.
        """
        other_count = len(samples) - 1
        voices: tuple[Any, ...] = ()
        if noise.needs_voices and other_count:
            rng = np.random.default_rng([seed, row])
            indices = rng.choice(other_count, min(other_count, MAX_BABBLE_VOICES), replace=False)
            voices = tuple(samples[index if index < row else index + 1] for index in indices)
        return cls(samples[row], noise, seed, voices, copy)


class WaveformCache:
    """Decoded audio files by path, up to `MAX_CACHED_WAVEFORM_BYTES`. Babble reads each file many times.

    Files are read in random order, so no eviction policy would do better than keeping the first ones.
    """

    def __init__(self) -> None:
        self.waveforms: dict[str, np.ndarray] = {}
        self.byte_count = 0

    def decode(self, sample: Any) -> np.ndarray:
        """Return the waveform of `sample`, as an array that the caller may modify."""
        if isinstance(sample, str) and sample in self.waveforms:
            return self.waveforms[sample].copy()
        waveform = decode_sample(sample, SPEECH)
        if isinstance(sample, str) and self.byte_count + waveform.nbytes <= MAX_CACHED_WAVEFORM_BYTES:
            self.byte_count += waveform.nbytes
            self.waveforms[sample] = waveform.copy()
        return waveform


def as_samples(samples: Any, sample_rate: float | None = None) -> list[Any]:
    """Return an estimator's argument `X` as a list. With `sample_rate`, each bare array is a waveform at that rate."""
    if isinstance(samples, str | os.PathLike):
        raise EmospikeError(f"expected a list of samples; put '{samples}' in one")
    if get_waveform_and_rate(samples):
        raise EmospikeError("expected a list of samples; put (waveform, rate) in one")
    rows = samples.to_numpy() if hasattr(samples, "to_numpy") else samples
    if getattr(rows, "shape", ())[1:] == (1,):  # a column of paths
        rows = rows[:, 0]
    sample_list = [os.fspath(sample) if isinstance(sample, os.PathLike) else sample for sample in rows]
    if sample_rate is None:
        return sample_list
    return [(sample, sample_rate) if _is_bare_array(sample) else sample for sample in sample_list]


def get_waveform_and_rate(sample: Any) -> tuple[Any, float] | None:
    """Return `(waveform, rate)` if `sample` is such a pair in librosa's order or in SciPy's, and otherwise None."""
    is_sequence = isinstance(sample, tuple | list) or getattr(sample, "dtype", None) == np.dtype(object)
    if not is_sequence or len(sample) != 2:
        return None
    for waveform, rate in (sample, sample[::-1]):
        if isinstance(rate, Real) and hasattr(waveform, "__len__") and not isinstance(waveform, str):
            return waveform, float(rate)
    return None


def get_sample_name(sample: Any, index: int) -> str:
    """Return the path of `sample`, or "sample `index`" if it is not a file."""
    if isinstance(sample, NoisySample):
        return get_sample_name(sample.sample, index)
    return sample if isinstance(sample, str) else f"sample {index}"


def infer_modality(sample: Any) -> Modality | None:
    """Return the modality that the file kind or array shape of `sample` implies, or None for an unknown file kind."""
    if isinstance(sample, NoisySample):
        return infer_modality(sample.sample)
    if isinstance(sample, str):
        kind = get_file_kind(sample)
        if kind is None and list_sequence_files(sample):
            return EYES
        return next((modality for modality in MODALITIES if kind in modality.file_kinds), None)
    if get_waveform_and_rate(sample):
        return SPEECH
    array = np.asarray(sample)
    if array.dtype.names or array.ndim == 4:
        return EYES
    if array.ndim == 1 or (array.ndim == 2 and array.shape[1] <= 2):
        return SPEECH
    if array.ndim == 2 and not could_be_image(array):
        return ARRAYS
    return FACES


def compute_content_key(sample: Any) -> str:
    """Return a cache key for the content of `sample`, without decoding it."""
    if isinstance(sample, NoisySample):
        keys = list(map(compute_content_key, (sample.sample, *sample.voices)))
        return hash_json(keys, sample.noise.kind, sample.noise.level, sample.seed, sample.copy)
    if audio := get_waveform_and_rate(sample):
        waveform, rate = audio
        return hash_json(compute_array_digest(_as_numeric_array(waveform)), rate)
    if not isinstance(sample, str):
        return compute_array_digest(_as_numeric_array(sample))
    if get_file_kind(sample) is None and (files := list_sequence_files(sample)):
        return hash_json(*map(compute_file_digest, files))
    # The suffix can select the reader, and a sidecar file can select the camera of an AEDAT recording.
    suffix = get_suffix(sample)
    chip_name = read_chip_file(sample) if suffix.startswith(".aedat") else None
    return compute_file_digest(sample) + suffix + (chip_name or "")


def compute_sample_digest(decoded: DecodedSample) -> str:
    """Return a hexadecimal digest of `decoded`, which does not depend on the format that it was stored in."""
    return decoded.compute_digest() if isinstance(decoded, EyeRecording) else compute_array_digest(decoded)


def compute_array_digest(array: np.ndarray) -> str:
    """Return the hexadecimal SHA-256 digest of the dtype, shape and values of `array`."""
    dtype = array.dtype.descr if array.dtype.names else array.dtype.str
    digest = hashlib.sha256(f"{dtype}{array.shape}".encode())
    digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()


def decode_sample(sample: Any, modality: str, waveforms: WaveformCache | None = None) -> Any:
    """Return `sample` as the image, waveform or `EyeRecording` that `modality` uses, or raise `SampleError`.

    A `NoisySample` that mixes several files reads them through `waveforms`, if that is given.
    """
    modality = as_modality(modality)
    if isinstance(sample, NoisySample):
        return _decode_noisy_sample(sample, modality, waveforms)
    if audio := get_waveform_and_rate(sample):
        waveform, rate = audio
        return modality.decode_waveform(_as_numeric_array(waveform), rate)
    if not isinstance(sample, str):
        return modality.decode_array(_as_numeric_array(sample))
    kind = get_file_kind(sample)
    if kind is not None and kind not in modality.file_kinds:
        raise SampleError(
            f"holds {kind} data, but a model for {modality} reads {' or '.join(modality.file_kinds)} files"
        )
    try:
        return modality.decode_file(sample)
    except SampleError:
        compute_content_key(sample)  # raises a more specific error if the file holds no data
        raise


def measure_samples(
    measure: Callable[[Any], Arrays], samples: Sequence[Any], modality: Modality, stage: str
) -> list[Arrays | SampleError]:
    """Return `measure(decode_sample(sample, modality))`, or the `SampleError` that it raises, for each of `samples`.

    Results are cached by the sample's content and by the code of both functions. `stage` labels the progress display.
    """
    code_digest = compute_code_digest(decode_sample, measure, modality)

    def compute_cache_key(sample: Any) -> str:
        return hash_json(code_digest, compute_content_key(sample))

    def decode_and_measure(sample: Any) -> Arrays:
        return measure(decode_sample(sample, modality))

    # Measuring a 1-D or 2-D array is faster than a cache lookup.
    are_plain_arrays = all(isinstance(sample, np.ndarray) and sample.ndim <= 2 for sample in samples)
    use_cache = code_digest is not None and (modality.is_image_sequence or not are_plain_arrays)
    return cached_map(decode_and_measure, list(samples), compute_cache_key if use_cache else None, stage)


def _decode_noisy_sample(sample: NoisySample, modality: Modality, waveforms: WaveformCache | None) -> Any:
    modality.check_noise(sample.noise.kind)
    decode = waveforms.decode if waveforms and sample.voices else partial(decode_sample, modality=modality)
    decoded = decode(sample.sample)
    voices = map(decode, sample.voices) if sample.voices else ()
    rng = np.random.default_rng([int(compute_sample_digest(decoded), 16), sample.seed])
    return sample.noise.apply(decoded, rng, voices)


def _is_bare_array(sample: Any) -> bool:
    return not isinstance(sample, str | NoisySample) and not get_waveform_and_rate(sample)


def _as_numeric_array(sample: Any) -> np.ndarray:
    array = np.asarray(sample)
    if array.dtype.kind not in "buifV" or array.dtype.hasobject or not array.size or not array.ndim:
        raise SampleError("neither a path nor an array of numbers")
    return array
