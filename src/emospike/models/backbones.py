"""Frozen Hugging Face encoders, which map a waveform or an image to pooled features at each layer.

Only safetensors weights are read, and no code from a model's repository is run. `transformers` is an optional
dependency, and is imported on first use.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from emospike.data.modalities import FACES, SPEECH, Modality
from emospike.errors import EmospikeError, SampleError
from emospike.io.audio import SAMPLE_RATE
from emospike.utils.cache import Arrays, cached_stream, hash_json
from emospike.utils.code_digest import compute_code_digest, get_file_stamp
from emospike.utils.devices import use_deterministic_algorithms
from emospike.utils.progress import track_progress
from emospike.utils.threads import limit_blas_threads

# Whisper's position embeddings cover 30 s. A longer waveform is encoded in equal segments.
MAX_SEGMENT_SAMPLES = 30 * SAMPLE_RATE
# A waveform is scaled to this root mean square, so that its features do not depend on the recording's gain.
TARGET_RMS = 0.1
_MODALITY_BY_INPUT_NAME = {"input_features": SPEECH, "input_values": SPEECH, "pixel_values": FACES}
# Parameters that no hidden state depends on at inference, so that a checkpoint may lack them.
_UNUSED_PARAMETER_NAMES = ("masked_spec_embed", "mask_token", "pooler")


def extract_layer_features(
    name: str, inputs: Sequence[np.ndarray], modality: Modality, device: str = "cpu"
) -> list[np.ndarray]:
    """Return, for each layer of the backbone `name`, the float32 (inputs, features) features of `inputs`.

    `name` is a model on the Hugging Face hub, or a directory. `inputs` are mono 16 kHz waveforms, or grey images on
    0..1. The features are each channel's mean over time or position, followed by each channel's standard deviation.
    Layer 0 is the input of the first block. Results are cached by the content of each input.
    """
    return load_backbone(name, modality, device).extract_features(inputs, stage="Running the backbone")


class Backbone:
    """A `transformers` encoder and its preprocessor. A subclass implements `_compute_hidden_states`."""

    modality: Modality

    def __init__(self, model: Any, preprocessor: Any, device: str) -> None:
        self.model = model.eval().requires_grad_(False).to(device)
        self.preprocessor = preprocessor
        self.device = device

    @cached_property
    def fingerprint(self) -> list[np.ndarray]:
        """Each layer's features of a synthetic sample. They change with the weights and with the preprocessing."""
        with limit_blas_threads():
            return self.pool_layers(self.modality.create_synthetic_sample())

    def extract_features(
        self, inputs: Sequence[np.ndarray], use_cache: bool = True, stage: str | None = None, read_only: bool = False
    ) -> list[np.ndarray]:
        """Return the (inputs, features) features of `inputs` at each layer. Progress is reported as `stage`, if set.

        With `read_only`, new features are not written to the cache.
        """
        digest = compute_code_digest(type(self), self.fingerprint) if use_cache else None

        def compute_key(array: np.ndarray) -> str:
            return hash_json(digest, array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest())

        def compute_arrays(array: np.ndarray) -> Arrays:
            return {str(index): features for index, features in enumerate(self.pool_layers(array))}

        layers = [np.empty((len(inputs), len(features)), np.float32) for features in self.fingerprint]
        results = cached_stream(compute_arrays, inputs, compute_key if digest else None, read_only=read_only)
        for row, result in enumerate(track_progress(results, stage, len(inputs)) if stage else results):
            if isinstance(result, SampleError):
                raise result
            for index, layer in enumerate(layers):
                layer[row] = result[str(index)]
        return layers

    def pool_layers(self, array: np.ndarray) -> list[np.ndarray]:
        """Return the (features,) means and standard deviations of each layer's output for one input."""
        with torch.inference_mode(), use_deterministic_algorithms(self.device):
            return [
                torch.cat([states.mean(dim=0), states.std(dim=0, correction=0)]).numpy(force=True)
                for states in self._compute_hidden_states(array)
            ]

    def _compute_hidden_states(self, array: np.ndarray) -> list[torch.Tensor]:
        """Return each layer's (positions, channels) output for one input."""
        raise NotImplementedError


class SpeechBackbone(Backbone):
    """An encoder that accepts speech of any length, such as wav2vec 2.0, HuBERT or WavLM."""

    modality = SPEECH

    def _compute_hidden_states(self, array: np.ndarray) -> list[torch.Tensor]:
        if array.ndim != 1:
            raise EmospikeError(f"a speech backbone takes a waveform, but the encoders gave shape {array.shape}")
        waveform = (array - array.mean()) * (TARGET_RMS / (array.std(dtype=float) or 1))
        segments = np.array_split(waveform.astype(np.float32), math.ceil(len(waveform) / MAX_SEGMENT_SAMPLES))
        segment_states = [self._encode_segment(segment) for segment in segments]
        return [torch.cat(states, dim=1)[0] for states in zip(*segment_states, strict=True)]

    def _preprocess(self, waveform: np.ndarray) -> Any:
        inputs = self.preprocessor(waveform, sampling_rate=SAMPLE_RATE, padding="longest", return_tensors="pt")
        return inputs.to(self.device)

    def _encode_segment(self, waveform: np.ndarray) -> Sequence[torch.Tensor]:
        return self.model(**self._preprocess(waveform), output_hidden_states=True).hidden_states


class WhisperBackbone(SpeechBackbone):
    """Whisper's encoder on unpadded speech. Its own `forward` needs 30 s, and padding would dominate the features."""

    def _encode_segment(self, waveform: np.ndarray) -> Sequence[torch.Tensor]:
        encoder = self.model
        spectrogram = self._preprocess(waveform)["input_features"]
        frames = functional.gelu(encoder.conv2(functional.gelu(encoder.conv1(spectrogram)))).transpose(1, 2)
        states = [frames + encoder.embed_positions.weight[: frames.shape[1]]]
        for layer in encoder.layers:
            states.append(layer(states[-1], None))
        states[-1] = encoder.layer_norm(states[-1])
        return states


class ImageBackbone(Backbone):
    """A vision transformer or a convolutional network. An image is resized to its input size, and not cropped."""

    modality = FACES

    def _compute_hidden_states(self, array: np.ndarray) -> list[torch.Tensor]:
        if array.ndim != 2:
            raise EmospikeError(f"an image backbone takes a grey image, but the encoders gave shape {array.shape}")
        image = torch.tensor(array, dtype=torch.float32)[None, None]
        image = functional.interpolate(image, self._get_input_size(), mode="bicubic", antialias=True).clamp(0, 1)
        inputs = self.preprocessor(
            image.expand(-1, 3, -1, -1), do_resize=False, do_center_crop=False, do_rescale=False, return_tensors="pt"
        )
        outputs = self.model(pixel_values=inputs["pixel_values"].to(self.device), output_hidden_states=True)
        return [states[0].flatten(1).T if states.ndim == 4 else states[0] for states in outputs.hidden_states]

    def _get_input_size(self) -> int:
        is_cropped = getattr(self.preprocessor, "do_center_crop", False)
        size = self.preprocessor.crop_size if is_cropped else self.preprocessor.size
        return size.get("height") or size["shortest_edge"]


def load_backbone(name: str, modality: Modality, device: str = "cpu") -> Backbone:
    """Return the backbone `name` on `device`, or raise `EmospikeError` if it is unavailable or not for `modality`."""
    paths = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    return _load_backbone(name, modality, device, tuple(map(get_file_stamp, paths)))


def _import_transformers() -> ModuleType:
    """Return the `transformers` module, or raise an `EmospikeError` that names the extra which installs it."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise EmospikeError(f"a pretrained backbone needs {error.name}; emospike's `probe` extra has it") from None
    return transformers


@lru_cache(maxsize=2)
def _load_backbone(name: str, modality: Modality, device: str, _file_stamps: tuple[str | None, ...]) -> Backbone:
    """`_file_stamps` is part of the cache key, so that an edited directory is loaded again."""
    transformers = _import_transformers()
    preprocessor_class = transformers.AutoFeatureExtractor if modality == SPEECH else transformers.AutoImageProcessor
    try:
        with _silence_transformers(transformers):
            model = _load_encoder(transformers, name, modality)
            preprocessor = _load_pretrained(preprocessor_class, name)
    except EmospikeError:
        raise
    except Exception as error:  # the hub client, safetensors and transformers each raise their own exception types
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise EmospikeError(
            f"backbone '{name}' can't be loaded; it must be a Hugging Face model or a directory, with safetensors "
            f"weights and no custom code ({reason})"
        ) from None
    if modality == FACES:
        return ImageBackbone(model, preprocessor, device)
    if model.config.model_type == "whisper":
        return WhisperBackbone(model, preprocessor, device)
    return SpeechBackbone(model, preprocessor, device)


def _load_encoder(transformers: ModuleType, name: str, modality: Modality) -> Any:
    # An explicit `attn_implementation` overrides a configuration that names a kernel to download.
    model, loading_info = _load_pretrained(
        transformers.AutoModel,
        name,
        use_safetensors=True,
        attn_implementation="eager",
        dtype=torch.float32,
        output_loading_info=True,
    )
    if _MODALITY_BY_INPUT_NAME.get(model.main_input_name) != modality:
        raise EmospikeError(f"backbone '{name}' takes {model.main_input_name}, so it is not an encoder of {modality}")
    missing_keys = sorted(
        key for key in loading_info["missing_keys"] if not any(part in key for part in _UNUSED_PARAMETER_NAMES)
    )
    if missing_keys:
        raise EmospikeError(f"backbone '{name}' lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}")
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Prefer the downloaded copy, so that prediction needs no network and an update on the hub changes no model."""
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, local_files_only=True, **options)
    except OSError:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)


@contextmanager
def _silence_transformers(transformers: ModuleType) -> Iterator[None]:
    """Hide the progress bar and the report of unused task heads that loading a model prints."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
