"""Combine a preset and a user's overrides into a model's validated settings and front end."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import Field, PositiveInt, field_validator

from emospike.data.modalities import Modality
from emospike.encoders.front_end import FrontEnd
from emospike.encoders.registry import get_encoder_class
from emospike.errors import EmospikeError
from emospike.utils.settings import Settings, suggest_choice

# Settings by preset name, and then by modality.
Presets = dict[str, dict[Modality, dict[str, Any]]]
# The encoders of the default speech models.
SPEECH_FRONT_END: dict[str, Any] = {
    "encoder": ["speech-crop", "log-mel"],
    "speech-crop.anchor": True,
    "log-mel.anchor": True,
    "log-mel.denoise": 1.5,
    "log-mel.floor": 25,
    "log-mel.trim": 26,
    "log-mel.crowd": 3,
}


class InputSettings(Settings):
    encoder: tuple[str, ...] = ()
    """The chain of encoders that a sample passes through, in order."""
    sample_rate: PositiveInt | None = None
    """The sample rate of waveform arrays that are passed without one. In Hz."""

    @field_validator("encoder", mode="before")
    @classmethod
    def _parse_encoder_names(cls, names: Any) -> Any:
        """Accept None, or one string of names that are separated by `+` or `,`."""
        if isinstance(names, str):
            return [name.strip() for name in names.replace(",", "+").split("+") if name.strip()]
        return () if names is None else names


class ModelSettings(InputSettings):
    noisy_copies: float = Field(0.0, ge=0, le=20)
    """How many copies of each training image or clip are added, each with random noise. It may be a fraction."""
    augment: float = Field(0.0, ge=0, le=3)
    """The strength of random warping in training, where 1 is usual. `stdp` and `svm` warp only noisy copies of
    speech."""
    balance: float = Field(1.0, ge=0, le=1)
    """The class weighting in training, from 0 (all samples weigh the same) to 1 (all classes do)."""
    calibrate: bool = True
    """Whether probabilities are calibrated, by a temperature fitted on held-out training people."""


def get_preset(model_name: str, presets: Presets, preset_name: str) -> dict[Modality, dict[str, Any]]:
    """Return the settings of `presets[preset_name]` by modality. `model_name` is used in the error message."""
    if preset_name not in presets:
        raise EmospikeError(f"{model_name} has no preset '{preset_name}'; {suggest_choice(preset_name, presets)}")
    return presets[preset_name]


def resolve_settings(
    model_name: str,
    settings_class: type[InputSettings],
    preset: Mapping[str, Any],
    overrides: Mapping[str, Any],
    modality: Modality,
) -> tuple[InputSettings, FrontEnd]:
    """Apply `overrides` to `preset`, and return the validated model settings and the front end for `modality`."""
    overrides = {to_dotted_key(key): value for key, value in overrides.items()}
    model_values = {key: value for key, value in {**preset, **overrides}.items() if "." not in key}
    settings = settings_class.from_values(model_name, model_values)
    encoder_settings = _group_encoder_settings(model_name, settings.encoder, preset, overrides)
    return settings, FrontEnd.build(modality, encoder_settings)


def list_encoder_params(presets: Iterable[Mapping[str, Any]], overrides: Mapping[str, Any]) -> list[str]:
    """Return a name such as `log_mel__bands` for each setting of the encoders in `overrides` or else `presets`.

    An invalid encoder is skipped, since `fit` reports it.
    """
    param_names = []
    for preset in presets:
        with suppress(EmospikeError):
            chain = overrides.get("encoder", preset.get("encoder"))
            for encoder_name in InputSettings.from_values("encoder", {"encoder": chain}).encoder:
                fields = get_encoder_class(encoder_name).model_fields
                param_names += [to_param_name(f"{encoder_name}.{name}") for name in fields]
    return param_names


def flatten_encoder_settings(encoders: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Convert settings by encoder, such as `{"log-mel": {"bands": 48}}`, to `{"log-mel.bands": 48}`."""
    return {f"{name}.{key}": value for name, settings in encoders.items() for key, value in settings.items()}


def to_dotted_key(key: str) -> str:
    """Convert a `key` such as `log_mel__bands` to `log-mel.bands`. A key without `__` is returned unchanged."""
    encoder_name, separator, setting_name = key.partition("__")
    if not separator:
        return key
    return f"{encoder_name.replace('_', '-')}.{setting_name}"


def to_param_name(key: str) -> str:
    """Convert a `key` such as `log-mel.bands` to `log_mel__bands`."""
    return key.replace("-", "_").replace(".", "__")


def _group_encoder_settings(
    model_name: str, encoder_names: tuple[str, ...], preset: Mapping[str, Any], overrides: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the settings of each of `encoder_names`. Only `preset`, and not `overrides`, may name other encoders."""
    encoders: dict[str, dict[str, Any]] = {name: {} for name in encoder_names}
    for key, value in {**preset, **overrides}.items():
        encoder_name, _, setting_name = key.partition(".")
        if not setting_name:
            continue
        if encoder_name in encoders:
            encoders[encoder_name][setting_name] = value
        elif key in overrides:
            raise EmospikeError(f"setting '{key}': {model_name}'s encoders are {', '.join(encoders) or 'none'}")
    return encoders
