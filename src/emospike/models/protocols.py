"""What `user_code`, `persistence`, `warm_start` and `diagnostics` need of a model.

`EmotionClassifier` implements all of these protocols and documents their members. It imports those modules, so they
depend on the protocols and not on the class. Class attributes are declared as read-only properties here, so that a
subclass may narrow their types.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import numpy as np

from emospike.data.modalities import Modality
from emospike.encoders.front_end import FrontEnd
from emospike.models.presets import InputSettings
from emospike.serialization.training_record import TrainingRecord
from emospike.utils.cache import Arrays


class CustomizableModel(Protocol):
    """A model that a user may subclass, or pass code to."""

    @property
    def model_name(self) -> str: ...

    @property
    def user_code_params(self) -> tuple[str, ...]: ...

    def get_subclass_params(self) -> dict[str, Any]: ...


class SerializableModel(CustomizableModel, Protocol):
    """A model that can be converted to and from a `SavedModel`."""

    preset: str
    classes_: np.ndarray
    encoding_: dict[str, Any] | None
    front_end_: FrontEnd
    modality_: Modality
    seed_: int
    settings_: Any
    temperature_: float
    training_: TrainingRecord | None

    @property
    def settings_class(self) -> type[InputSettings]: ...

    @property
    def supports_warm_start(self) -> bool: ...

    def set_params(self, **params: Any) -> Self: ...

    def get_subclass_state(self) -> dict[str, Any]: ...

    def fit_context(self) -> AbstractContextManager[Self]: ...

    def get_arrays(self) -> Arrays: ...

    def set_arrays(self, arrays: Arrays) -> None: ...

    def __sklearn_clone__(self) -> Self: ...


class MeasurableModel(Protocol):
    """A fitted model whose prediction cost can be measured."""

    front_end_: FrontEnd

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray: ...

    def measure_activity(self, encoded: list[np.ndarray]) -> dict[str, float]: ...


class LesionableModel(Protocol):
    """A fitted model whose weights can be set to zero."""

    @property
    def model_name(self) -> str: ...

    @property
    def spiking(self) -> bool: ...

    def get_arrays(self) -> Arrays: ...

    def set_arrays(self, arrays: Arrays) -> None: ...

    def get_synapses(self, arrays: Arrays) -> Iterable[np.ndarray]: ...
