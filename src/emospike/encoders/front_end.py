"""A pipeline of encoders, applied to many samples in parallel and cached."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emospike.data.modalities import ARRAYS, Modality, as_modality
from emospike.data.samples import NoisySample, WaveformCache, compute_content_key, decode_sample, get_sample_name
from emospike.encoders import Encoder, create
from emospike.encoders.fingerprints import compute_fingerprints, fingerprints_match
from emospike.errors import EmospikeError, NoDetectionError, SampleError
from emospike.preprocessing.noise.registry import Noise
from emospike.utils.cache import cached_stream, hash_json
from emospike.utils.code_digest import compute_code_digest, get_file_stamp
from emospike.utils.progress import report_progress, track_progress
from emospike.utils.threads import limit_blas_threads

MAX_ENCODED_BATCH_BYTES = 2**25
# Encoding fewer samples than this is faster than hashing the encoders' code for a cache lookup.
MIN_SAMPLES_FOR_LOOKUP = 8


@dataclass(frozen=True)
class FrontEnd:
    """Decodes samples of `modality`, and applies `steps` to them in order. `steps` is keyed by encoder name."""

    modality: Modality
    steps: dict[str, Encoder]
    # Whether new encodings are written to the cache. Existing entries are read either way.
    writes_cache: bool = field(default=True, compare=False)

    @classmethod
    def build(cls, modality: str, settings: Mapping[str, Mapping[str, Any]]) -> "FrontEnd":
        """Create a front end for `modality` from `settings`, which maps each encoder's name to its settings."""
        steps = {name: create(name, **step_settings) for name, step_settings in settings.items()}
        for name, step in steps.items():
            if step.modality not in (None, modality) and modality != ARRAYS:
                raise EmospikeError(f"the encoder '{name}' is for {step.modality}, but the data is {modality}")
        return cls(as_modality(modality), steps)

    def describe(self) -> dict[str, dict[str, Any]]:
        """Return each encoder's settings as JSON values, in the form that `build` accepts."""
        return {name: step.model_dump(mode="json") for name, step in self.steps.items()}

    def adapt_to(self, samples: Sequence[Any]) -> "FrontEnd":
        """Return a copy with corpus-wide settings, such as a sensor's size, inferred from the training `samples`."""
        return replace(self, steps={name: step.adapt_to(samples) for name, step in self.steps.items()})

    def with_cache_writes(self, enabled: bool) -> "FrontEnd":
        """Return a copy whose `writes_cache` is `enabled`."""
        return replace(self, writes_cache=enabled)

    def compute_digest(self) -> str | None:
        """Return a digest of everything but the sample that determines an encoding, or None if it can't be cached."""
        steps = list(self.steps.values())
        if not all(step.repeatable for step in steps):
            return None
        settings = [(dict(step), step.__pydantic_private__) for step in steps]
        file_stamps = [get_file_stamp(value) for step in steps for _, value in step if isinstance(value, str)]
        return compute_code_digest(
            FrontEnd.encode_one, Noise.apply, self.modality, *map(type, steps), settings, file_stamps
        )

    def describe_versions(self) -> dict[str, Any]:
        """Return each encoder's `version` and fingerprint (`answer`), as the JSON values that a saved model stores.

        Compare them with `require_versions`, because another machine may round the fingerprints' floats differently.
        """
        with limit_blas_threads():
            first_run = list(compute_fingerprints(self.steps.values(), self.modality.create_synthetic_sample()))
            second_run = list(compute_fingerprints(self.steps.values(), self.modality.create_synthetic_sample()))
        versions = {}
        for (name, step), first, second in zip(self.steps.items(), first_run, second_run, strict=True):
            is_deterministic = fingerprints_match(first, second)
            versions[name] = {"version": step.version, "answer": first if is_deterministic else None}
        return versions

    def require_versions(self, recorded: Mapping[str, Any]) -> None:
        """Raise `EmospikeError` if an encoder differs from `recorded`, an earlier result of `describe_versions`."""
        for name, actual in self.describe_versions().items():
            expected = recorded.get(name, actual)
            has_same_output = not expected["answer"] or fingerprints_match(expected["answer"], actual["answer"])
            if expected["version"] != actual["version"] or not has_same_output:
                raise EmospikeError(
                    f"the encoder '{name}' is not the one that this model was trained with: its version or its output "
                    "has changed; restore the earlier encoder, or train again"
                )

    def encode(self, samples: Sequence[Any], stage: str = "Encoding") -> list[np.ndarray]:
        """Return the encodings of `samples`, reporting progress as `stage`."""
        return [array for batch in self.encode_batches(samples, stage) for array in batch]

    def encode_batches(
        self, samples: Sequence[Any], stage: str, refused: dict[int, NoDetectionError] | None = None
    ) -> Iterator[list[np.ndarray]]:
        """Yield the encodings of `samples` in lists of bounded length and size in bytes.

        Progress is reported as `stage`, and includes the caller's work on each list. A sample that cannot be encoded
        raises `EmospikeError`. If `refused` is given, a sample without a face or speech is skipped instead, and its
        error is stored there under its index.
        """
        completed_count = 0
        report_progress(stage, 0, len(samples))
        for results in self.try_encode_batches(samples):
            for index, result in enumerate(results, completed_count):
                if isinstance(result, NoDetectionError) and refused is not None:
                    refused[index] = result
                elif isinstance(result, SampleError):
                    raise EmospikeError(f"{get_sample_name(samples[index], index)}: {result}")
            batch = [result for result in results if isinstance(result, np.ndarray)]
            if batch:
                yield batch
            completed_count += len(results)
            report_progress(stage, completed_count, len(samples))

    def try_encode_batches(
        self, samples: Sequence[Any], use_cache: bool = True
    ) -> Iterator[list[np.ndarray | SampleError]]:
        """Yield the encoding or the error of each of `samples`, in lists of bounded length and size in bytes.

        `use_cache=False` bypasses the cache.
        """
        results: list[np.ndarray | SampleError] = []
        byte_count = 0
        for completed_count, result in enumerate(self._iterate_results(samples, use_cache), 1):
            results.append(result)
            if isinstance(result, np.ndarray):
                byte_count += result.nbytes
            is_full = len(results) == self.modality.max_batch_size or byte_count >= MAX_ENCODED_BATCH_BYTES
            if is_full or completed_count == len(samples):
                yield results
                results = []
                byte_count = 0

    def find_encoding_errors(self, samples: Sequence[Any]) -> dict[int, SampleError]:
        """Return the error of each of `samples` that cannot be encoded, keyed by its index."""
        results = track_progress(self._iterate_results(samples), "Encoding", len(samples))
        return {index: result for index, result in enumerate(results) if isinstance(result, SampleError)}

    def encode_one(self, sample: Any, waveforms: WaveformCache | None = None) -> np.ndarray:
        """Return the encoding of `sample`, without using the cache. `waveforms` is as for `decode_sample`."""
        is_training_copy = isinstance(sample, NoisySample) and sample.copy
        return self._apply_steps(decode_sample(sample, self.modality, waveforms), lenient=is_training_copy)

    def encode_synthetic_sample(self) -> np.ndarray:
        """Return the encoding of the modality's synthetic sample."""
        return self._apply_steps(self.modality.create_synthetic_sample(), lenient=True)

    def _iterate_results(self, samples: Sequence[Any], use_cache: bool = True) -> Iterator[np.ndarray | SampleError]:
        # Without encoders, a cache lookup would take longer than decoding the sample.
        is_cache_useful = self.steps and (self.writes_cache or len(samples) >= MIN_SAMPLES_FOR_LOOKUP)
        digest = self.compute_digest() if use_cache and is_cache_useful else None
        waveforms = WaveformCache()

        def compute_key(sample: Any) -> str:
            return hash_json(digest, compute_content_key(sample))

        def compute_arrays(sample: Any) -> dict[str, np.ndarray]:
            return {"x": self.encode_one(sample, waveforms)}

        key = compute_key if digest else None
        for result in cached_stream(compute_arrays, samples, key, read_only=not self.writes_cache):
            yield result["x"] if isinstance(result, dict) else result

    def _apply_steps(self, value: Any, lenient: bool) -> np.ndarray:
        for step in self.steps.values():
            encoder = step.make_lenient() if lenient else step
            value = encoder(value)
        array = np.asarray(value)
        if array.dtype.kind not in "buif" or not array.size or not np.isfinite(array).all():
            raise SampleError(
                f"the encoders ({', '.join(self.steps)}) gave no array of finite numbers: "
                f"their output has dtype {array.dtype} and shape {array.shape}"
            )
        return np.ascontiguousarray(array, np.uint8 if array.dtype == np.uint8 else np.float32)
