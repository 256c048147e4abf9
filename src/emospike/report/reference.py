"""Generate the manual's page of settings from the code: python -m emospike.report.reference docs/settings.md"""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from emospike.configuration.parameter_grids import format_value
from emospike.data.modalities import Modality
from emospike.encoders.registry import ENCODER_CLASSES
from emospike.errors import EmospikeError
from emospike.models import MODELS, get_model_class
from emospike.models.base import EmotionClassifier
from emospike.models.estimator import is_emospike_code
from emospike.models.sklearn_adapter import EncodedClassifier
from emospike.utils.settings import Settings

INTRODUCTION = """# Settings

Change one with `--set features=128` or `--set log-mel.bands=48`, in Python as `features=128` or `log_mel__bands=48`, or
in a [study file](evaluation.md#studies-as-files). [Models](models.md) explains the networks. A pair is height and
width, and `null` is Python's `None`.

This page is written from the code, by `python -m emospike.report.reference docs/settings.md`."""


def render_settings_page() -> str:
    """Return the Markdown text of docs/settings.md."""
    blocks = [INTRODUCTION]
    for name in MODELS:
        blocks += _render_model_section(f"`{name}`", get_model_class(name))
    blocks += _render_model_section("Your own classifier", EncodedClassifier)
    blocks.append("## Encoders")
    for name, encoder_class in sorted(ENCODER_CLASSES.items()):
        if is_emospike_code(encoder_class):
            blocks += [f"### `{name}`", _render_settings_table(encoder_class, {"": encoder_class()})]
    return "\n\n".join(blocks) + "\n"


def _render_model_section(title: str, model_class: type[EmotionClassifier]) -> list[str]:
    defaults: dict[str, Settings] = {
        modality: _create_preset_settings(model_class, "default", modality)
        for modality in model_class.presets["default"]
    }
    blocks = [f"## {title}", _render_settings_table(model_class.settings_class, defaults)]
    presets = list(model_class.presets) if model_class.savable else ["default"]
    rows = []
    for preset in presets:
        for modality in model_class.presets[preset]:
            changes = _find_preset_changes(model_class, preset, modality, defaults[modality])
            if changes:
                assignments = ", ".join(f"`{key}={_format_setting(value)}`" for key, value in changes.items())
                rows.append([f"`{preset}`", modality, assignments])
    if rows:
        blocks.append(_render_table(["Preset", "Data", "Differs from the defaults here, and from its encoders'"], rows))
    return blocks


def _create_preset_settings(model_class: type[EmotionClassifier], preset: str, modality: Modality) -> Settings:
    """Return the model's settings under `preset`, without its encoders' settings, whose keys have a dot."""
    values = {key: value for key, value in model_class.presets[preset][modality].items() if "." not in key}
    return model_class.settings_class(**values)


def _find_preset_changes(
    model_class: type[EmotionClassifier], preset: str, modality: Modality, defaults: Settings
) -> dict[str, Any]:
    """Return the model settings of `preset` that differ from `defaults`, and all the encoder settings that it sets."""
    settings = _create_preset_settings(model_class, preset, modality)
    changes = {key: value for key, value in settings if value != getattr(defaults, key)}
    for key, value in model_class.presets[preset][modality].items():
        # A None is shown as the preset states it, not as the value that validation converts it to.
        if "." in key or (value is None and key in changes):
            changes[key] = value
    return changes


def _render_settings_table(settings_class: type[Settings], defaults_by_modality: Mapping[str, Settings]) -> str:
    rows = []
    for name, field in sorted(settings_class.model_fields.items()):
        description = settings_class.describe_field(name)
        if not description.text:
            raise EmospikeError(
                f"{settings_class.__name__}.{name} has no description; write one in a string under its field"
            )
        text = description.text
        choices = [f"`{choice}`" for choice in _get_literal_choices(field)]
        if any(choice not in text for choice in choices):
            text += f" One of {', '.join(choices)}."
        rows.append([f"`{name}`", _format_defaults(name, defaults_by_modality), description.unit, text])
    return _render_table(["Setting", "Default", "Unit", "Meaning"], rows)


def _get_literal_choices(field: FieldInfo) -> list[object]:
    """Return the values of the field's `Literal` type, or of the `Literal` members of its union."""
    choices: list[object] = []
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            choices += get_args(annotation)
    return choices


def _format_defaults(name: str, defaults_by_modality: Mapping[str, Settings]) -> str:
    """Return the default of the setting `name`, or a line for each value if the modalities differ."""
    modalities_by_value = defaultdict(list)
    for modality, settings in defaults_by_modality.items():
        modalities_by_value[_format_setting(getattr(settings, name))].append(modality)
    if len(modalities_by_value) == 1:
        (value,) = modalities_by_value
        return f"`{value}`"
    return "<br>".join(f"{', '.join(modalities)}: `{value}`" for value, modalities in modalities_by_value.items())


def _format_setting(value: object) -> str:
    """Format `value` in the syntax of `--set`."""
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, tuple) and value and (len(value) > 1 or isinstance(value[0], str)):
        return ",".join(map(format_value, value))
    return format_value(value)


def _render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    header_line, *row_lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    separator_line = "|---" * len(header) + "|"
    return "\n".join([header_line, separator_line, *row_lines])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render_settings_page(), "utf-8")
