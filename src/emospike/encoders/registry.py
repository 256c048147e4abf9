"""The `Encoder` base class, and the registry that maps names to its subclasses."""

from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from typing import Any, ClassVar, Self

import numpy as np

from emospike.errors import EmospikeError
from emospike.utils.settings import Settings, suggest_choice

ENTRY_POINT_GROUP = "emospike.encoders"


class Encoder(Settings):
    """One step of a front end. Its fields are its settings. It has no learned state, so it cannot leak test data."""

    modality: ClassVar[str | None] = None
    # Outputs are cached by the code, the values that it references and the settings. Set this to False if they also
    # depend on anything else.
    repeatable: ClassVar[bool] = True
    # Optional. A saved model rejects an encoder with another version, even if its fingerprint matches.
    version: ClassVar[int | None] = None

    def __call__(self, sample: Any) -> np.ndarray:
        """Return the encoding of `sample`, which is a decoded sample or the previous step's output."""
        raise NotImplementedError

    def make_lenient(self) -> Self:
        """Return the variant that never raises `NoDetectionError`. Noisy training copies must always be encoded."""
        return self

    def may_refuse(self) -> bool:
        """Return whether this encoder can raise `NoDetectionError`."""
        return self.make_lenient() != self

    def adapt_to(self, samples: Sequence[Any]) -> Self:
        """Return the encoder with its corpus-wide settings inferred from the undecoded training `samples`."""
        return self


ENCODER_CLASSES: dict[str, type[Encoder]] = {}


def register[EncoderClass: type[Encoder]](name: str) -> Callable[[EncoderClass], EncoderClass]:
    """Return a class decorator that registers an encoder as `name`.

    An installed package can list its encoders in the entry-point group `emospike.encoders` instead.
    """

    def add_class(encoder_class: EncoderClass) -> EncoderClass:
        registered_name = _get_qualified_name(ENCODER_CLASSES.get(name, encoder_class))
        if registered_name != _get_qualified_name(encoder_class):
            raise EmospikeError(f"the encoder name '{name}' is taken by {registered_name}")
        ENCODER_CLASSES[name] = encoder_class
        return encoder_class

    return add_class


def names() -> list[str]:
    """Return the sorted names of the registered encoders and of those that installed packages provide."""
    return sorted({*ENCODER_CLASSES, *entry_points(group=ENTRY_POINT_GROUP).names})


def create(name: str, /, **settings: Any) -> Encoder:
    """Return the encoder `name` with `settings`. Raises `EmospikeError` for an unknown name or an invalid setting."""
    return get_encoder_class(name).from_values(name, settings)


def get_encoder_class(name: str) -> type[Encoder]:
    """Return the class that is registered as `name`, or that an installed package provides under that name."""
    if name not in ENCODER_CLASSES:
        _register_entry_point(name)
    return ENCODER_CLASSES[name]


def _register_entry_point(name: str) -> None:
    if name not in names():
        raise EmospikeError(f"no encoder is registered as '{name}'; {suggest_choice(name, names())}")
    candidates = entry_points(group=ENTRY_POINT_GROUP, name=name)
    targets = sorted({entry_point.value for entry_point in candidates})
    if len(targets) > 1:
        raise EmospikeError(f"the encoder name '{name}' is taken by both {targets[0]} and {targets[1]}")
    register(name)(candidates[name].load())


def _get_qualified_name(encoder_class: type[Encoder]) -> str:
    return f"{encoder_class.__module__}.{encoder_class.__qualname__}"
