"""Convert the spike code and `contrast` in an encoder chain to settings, since the `stdp` model applies both itself."""

from collections.abc import Mapping
from types import UnionType
from typing import Any

from emospike import encoders
from emospike.encoders.contrast import Contrast, PatchSettings
from emospike.encoders.spikes import SpikeCode
from emospike.errors import EmospikeError
from emospike.models.presets import InputSettings, to_dotted_key

# The options of a spike code that the model has a setting for.
_SETTING_BY_CODE_OPTION = {"max_rate": "rate", "time": "time", "dt": "dt"}


def convert_encoders_to_settings(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` with `contrast`, a spike code and their options replaced by the model's settings.

    For example, `encoder="face-crop,poisson", poisson__max_rate=90` becomes `encoder=["face-crop"], code="poisson",
    rate=90`.
    """
    settings = {to_dotted_key(key): value for key, value in overrides.items()}
    if "encoder" in settings:
        _convert_chain(settings)
    for key in [key for key in settings if "." in key]:
        _convert_option(settings, key)
    return settings


def _convert_chain(settings: dict[str, Any]) -> None:
    chain = list(InputSettings.from_values("stdp", {"encoder": settings["encoder"]}).encoder)
    if chain and _is_encoder_of_type(chain[-1], SpikeCode):
        code = chain.pop()
        _set_consistently(settings, "code", code, f"the encoder '{code}'")
    if chain and chain[-1] == "contrast":
        chain.pop()
        _set_consistently(settings, "coding", "contrast", "the encoder 'contrast'")
        settings.setdefault("sharing", "rows")
    for name in chain:
        if _is_encoder_of_type(name, SpikeCode | Contrast):
            raise EmospikeError(
                f"stdp: the encoder '{name}' must come last; the chain may end with contrast, a spike code, or both"
            )
    settings["encoder"] = chain


def _convert_option(settings: dict[str, Any], key: str) -> None:
    encoder_name, _, option = key.partition(".")
    if encoder_name == "contrast" and option in PatchSettings.model_fields:
        _set_consistently(settings, "coding", encoder_name, key)
        _set_consistently(settings, option, settings.pop(key), key)
    elif _is_encoder_of_type(encoder_name, SpikeCode):
        _set_consistently(settings, "code", encoder_name, key)
        if option == "seed":
            raise EmospikeError(f"setting '{key}' has no effect: the model's seed determines its input spikes")
        value = settings.pop(key)
        if option in _SETTING_BY_CODE_OPTION:
            _set_consistently(settings, _SETTING_BY_CODE_OPTION[option], value, key)
        else:
            settings["code_settings"] = settings.get("code_settings", {}) | {option: value}


def _set_consistently(settings: dict[str, Any], key: str, value: Any, source: str) -> None:
    """Set `key` to `value`, or raise an error that names `source` if it already has another value."""
    if settings.setdefault(key, value) != value:
        raise EmospikeError(f"stdp: {source} contradicts the setting {key}={settings[key]!r}")


def _is_encoder_of_type(name: str, encoder_type: type | UnionType) -> bool:
    try:
        return isinstance(encoders.create(name), encoder_type)
    except EmospikeError:  # the front end reports this error later
        return False
