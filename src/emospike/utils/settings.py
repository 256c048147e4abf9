"""The base class of validated settings, whose errors name the setting and its value."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self, get_args, get_origin

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from emospike.errors import EmospikeError

_UNIT_SENTENCE = re.compile(r" In ([^.,]+)\.$")


class SettingDescription(NamedTuple):
    """The `text` that describes a setting, and its `unit`. Either may be empty."""

    text: str
    unit: str


class Settings(BaseModel):
    """Immutable settings. The string under a field describes it, and a last sentence such as `In ms.` is its unit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # pydantic parses a class's source for these, and fails on a user's class that a console or `exec` defined.
        cls.model_config["use_attribute_docstrings"] = cls.__module__.startswith("emospike.")

    @field_validator("*", mode="before")
    @classmethod
    def _coerce_tuple(cls, value: object, info: ValidationInfo) -> object:
        """Let a tuple be written as on the command line, `"3,5,7"`, and a tuple of one number as that number."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        accepts_tuple = any(get_origin(option) is tuple for option in (annotation, *get_args(annotation)))
        if not accepts_tuple:
            return value
        if isinstance(value, str):
            value = _parse_number_list(value)
        is_variable_length = get_args(annotation)[1:] == (...,)
        if is_variable_length and isinstance(value, int | float):
            return (value,)
        return value

    @classmethod
    def from_values(cls, owner: str, values: Mapping[str, Any]) -> Self:
        """Create settings from `values`, or raise an `EmospikeError` that names `owner` and the invalid setting."""
        for name in values:
            if name not in cls.model_fields:
                raise EmospikeError(f"{owner} has no setting '{name}'; {suggest_choice(name, cls.model_fields)}")
        arguments = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
        try:
            return cls(**arguments)
        except ValidationError as error:
            details = error.errors()[0]
            subject = owner
            if details["loc"]:
                name = str(details["loc"][0])
                subject = f"{owner} setting {name}={values.get(name)!r}"
            raise EmospikeError(f"{subject}: {details['msg'].removeprefix('Value error, ')}") from None

    @classmethod
    def from_settings(cls, source: "Settings", **changes: Any) -> Self:
        """Create settings of this class from the same fields of `source`, a subclass's instance, and `changes`."""
        values = {name: getattr(source, name) for name in cls.model_fields}
        return cls(**values | changes)

    @classmethod
    def describe_field(cls, name: str) -> SettingDescription:
        """Return the description of the field `name`. A field that only changes a default inherits its description."""
        fields = (getattr(base, "model_fields", {}).get(name) for base in cls.__mro__)
        docstring = next((field.description for field in fields if field and field.description), "")
        text = " ".join(docstring.split())
        match = _UNIT_SENTENCE.search(text)
        return SettingDescription(text[: match.start()], match[1]) if match else SettingDescription(text, "")


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a hint for an error message: the one of `choices` that resembles `word`, or else all of them."""
    choices = sorted(choices)
    matches = difflib.get_close_matches(word.lower(), choices, 1)
    return f"did you mean '{matches[0]}'?" if matches else f"choose from {', '.join(choices)}"


def _parse_number_list(text: str) -> object:
    """Parse `"3"`, `"3,5"` or `"(3,5),(7,9)"`. Any other text is returned unchanged."""
    if re.fullmatch(r"[-+.,\d\s()\[\]]+", text):
        with suppress(ValueError):
            values = json.loads(f"[{text.replace('(', '[').replace(')', ']')}]")
            return values[0] if len(values) == 1 else values
    return text
