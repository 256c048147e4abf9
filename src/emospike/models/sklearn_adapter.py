"""Wrap any scikit-learn classifier as an emospike model."""

import os
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import clone

from emospike.data.modalities import ARRAYS, EYES, FACES, MODALITIES, SPEECH, Modality
from emospike.errors import EmospikeError
from emospike.models import diagnostics
from emospike.models.base import EmotionClassifier, TrainingSet, scatter_rows
from emospike.models.estimator import UNSET, get_package_name, is_parameter_name
from emospike.models.presets import InputSettings, Presets
from emospike.models.study_context import StudyContext
from emospike.models.user_code import is_json_value
from emospike.utils.settings import suggest_choice
from emospike.utils.user_errors import wrap_user_errors

UNSAVABLE_MESSAGE = "can't be saved, since only a pickle could hold it, and emospike writes none"
_ENCODER_ADVICE = "to give it features, use --set encoder=NAME or EncodedClassifier(estimator, encoder=NAME)"
# Parameters that always belong to the wrapper, even if the wrapped estimator has one of the same name.
_WRAPPER_PARAMS = ("estimator", "preset", "seed")


class EncodedSettings(InputSettings):
    summary: Literal["flat", "statistics"] = "flat"
    """The features are all of an encoding's values (`flat`), or their mean and deviation over time (`statistics`)."""


PRESETS: Presets = {
    "default": {
        FACES: {"encoder": ["face-crop", "hog"]},
        SPEECH: {"encoder": ["mfcc"], "summary": "statistics"},
        EYES: {"encoder": ["eye-clip"], "eye-clip.size": 32, "eye-clip.frames": False, "summary": "statistics"},
        ARRAYS: {},
    },
    # Unless an encoder is set, the estimator gets the samples unchanged, which usually means as paths.
    "raw": {
        modality: {"summary": "statistics" if modality.along_time or modality.is_image_sequence else "flat"}
        for modality in MODALITIES
    },
}


class EncodedClassifier(EmotionClassifier):
    """Apply `estimator` to one row of features per sample, which the registry's encoders compute.

    The parameters of `estimator` can be set through this model. `seed` is added to every `random_state` and `seed`
    within `estimator`, where None counts as 0.
    """

    model_name = "encoded"
    settings_class = EncodedSettings
    presets = PRESETS
    spiking = False
    savable = False
    user_code_params = ("estimator",)
    settings_: EncodedSettings

    def __init__(self, estimator: Any, **settings: Any) -> None:
        _require_classifier(estimator)
        self.estimator = estimator
        # In the constructor, `encoder` is the wrapper's even if the estimator has a parameter or step of that name.
        for name in self.settings_class.model_fields:
            if name in settings:
                setattr(self, name, settings.pop(name))
        super().__init__(**settings)

    def set_params(self, **params: Any) -> Self:
        """Set each of `params` on the wrapped estimator if that has it, and otherwise on this model."""
        setting_names = self.settings_class.model_fields
        wrapper_names = {*_WRAPPER_PARAMS, "device", "start", *setting_names}
        for key, value in params.items():
            estimator_key = self._find_estimator_param(key) or self._find_estimator_param(
                key.removeprefix("estimator__")
            )
            is_encoder_setting = "." in key or "__" in key
            is_wrapper_param = key in _WRAPPER_PARAMS or (value is UNSET and not key.startswith("estimator__"))
            if estimator_key and not is_wrapper_param:
                with self._wrap_estimator_errors():
                    self.estimator = _clone_with_params(self.estimator, {estimator_key: value})
            elif key in wrapper_names or is_encoder_setting:
                super().set_params(**{key: value})
            else:
                suggestion = suggest_choice(key, {*_get_params(self.estimator), *setting_names})
                raise EmospikeError(f"{self._get_estimator_name()} has no setting '{key}'; {suggestion}")
        return self

    def set_study_context(self, context: StudyContext) -> Self:
        """Pass `context` on to the emospike models in the wrapped estimator too, such as a pipeline's steps."""
        self.estimator = clone(self.estimator, safe=False)
        for part in (self.estimator, *_get_params(self.estimator).values()):
            if isinstance(part, EmotionClassifier):
                part.set_study_context(context)
        return super().set_study_context(context)

    def accepts_setting(self, key: str, modality: Modality) -> bool:
        return super().accepts_setting(key, modality) or self._find_estimator_param(key) is not None

    def get_subclass_params(self) -> dict[str, Any]:
        """Return the parameters of the wrapped estimator that are JSON values."""
        return {key: value for key, value in _get_params(self.estimator).items() if is_json_value(value)}

    def predict(self, X: Any) -> np.ndarray:
        return self._call_estimator("predict", X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the wrapped estimator's (samples, classes) probabilities for `X`, without further calibration."""
        return self._call_estimator("predict_proba", X)

    def class_scores(self, X: Any) -> np.ndarray:
        """Return the wrapped estimator's `predict_proba` of `X` or, if it has none, its `decision_function`."""
        method_name = "predict_proba" if hasattr(self.estimator, "predict_proba") else "decision_function"
        return self._call_estimator(method_name, X)

    def cost(self, X: Any) -> dict[str, float]:
        """Return only `latency_ms` for `X`, since the wrapped estimator's operations can't be counted."""

        def predict_sample(sample: Any) -> object:
            if self._takes_raw_samples():
                return self.estimator_.predict(_stack_samples([sample]))
            return self.estimator_.predict(self.transform_encoded([self.front_end_.encode_one(sample)]))

        with self.prediction_context(), self._wrap_estimator_errors():
            return diagnostics.measure_latency(predict_sample, self.convert_samples(X))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Raise `EmospikeError`, since an arbitrary estimator could only be pickled."""
        raise EmospikeError(f"{self._get_estimator_name()} {UNSAVABLE_MESSAGE}")

    def check_noise(self) -> None:
        if self._takes_raw_samples() and not _decodes_with_emospike(self.estimator):
            raise EmospikeError(
                f"{self._get_estimator_name()} reads its samples itself, so no noise can be added to them; "
                f"{_ENCODER_ADVICE}"
            )

    def transform_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        if self.settings_.summary == "statistics":
            time_axis = 0 if self.modality_.is_image_sequence else -1
            encoded = [np.array([array.mean(axis=time_axis), array.std(axis=time_axis)]) for array in encoded]
        return _stack_features([array.ravel() for array in encoded])

    def _fit(self, training_set: TrainingSet) -> None:
        self.estimator_ = _clone_with_params(self.estimator, self._get_seed_and_device_params())
        if self._takes_raw_samples():
            inputs = _stack_samples(training_set.samples)
            advice = f". It was given the samples as they are; {_ENCODER_ADVICE}"
        else:
            chunks = self.front_end_.encode_batches(training_set.samples, "Encoding")
            inputs = _stack_features([row for chunk in chunks for row in self.transform_encoded(chunk)])
            advice = ""
        with self._wrap_estimator_errors(advice):
            self.estimator_.fit(inputs, self.classes_[training_set.targets])

    def _call_estimator(self, method_name: str, X: Any) -> np.ndarray:
        """Call a prediction method of the fitted estimator. A sample with no face or speech gets None or NaN."""
        with self.prediction_context(), self._wrap_estimator_errors():
            if self._takes_raw_samples():
                method = getattr(self.estimator_, method_name)
                return np.asarray(method(_stack_samples(self.convert_samples(X))))

            returns_labels = method_name == "predict"
            features, is_detected = self._map_detected(X, self.transform_encoded)
            if features is None:
                results = np.zeros((0,) if returns_labels else (0, len(self.classes_)))
            else:
                results = np.asarray(getattr(self.estimator_, method_name)(features))
            return scatter_rows(results, is_detected, None if returns_labels else np.nan)

    def _get_seed_and_device_params(self) -> dict[str, Any]:
        """Return the parameters of the wrapped estimator that this model's `seed` and `device` change."""
        params: dict[str, Any] = {}
        for key, value in _get_params(self.estimator).items():
            if key.rpartition("__")[2] in ("random_state", "seed"):
                if value is None or isinstance(value, int | np.integer):
                    params[key] = (int(value or 0) + self.seed_) % 2**32
                elif self.seed_:
                    params[key] = self.seed_
            elif isinstance(value, EmotionClassifier) and self.device != "auto":
                params[f"{key}__device"] = self.device
        return params

    def _find_estimator_param(self, key: str) -> str | None:
        """Return the wrapped estimator's name for `key`, which the command line writes in lower case, or None."""
        params = _get_params(self.estimator)
        step = params.get(key.partition("__")[0])
        # Any key under an emospike model is accepted, since its `fit` validates it.
        if key in params or isinstance(step, EmotionClassifier):
            return key
        return next((name for name in params if name.lower() == key), None)

    def _takes_raw_samples(self) -> bool:
        return self.preset == "raw" and not getattr(self, "encoder", None)

    def _get_estimator_name(self) -> str:
        return type(self.estimator).__name__

    def _wrap_estimator_errors(self, advice: str = "") -> AbstractContextManager[None]:
        return wrap_user_errors(self._get_estimator_name(), ValueError, TypeError, advice=advice)


def wrap_estimator(estimator: Any) -> EmotionClassifier:
    """Return `estimator` if it is an emospike model, and otherwise an `EncodedClassifier` of it.

    An estimator that consists only of scikit-learn's classes can't read files, so it gets the default features. Any
    other estimator gets the raw samples.
    """
    if isinstance(estimator, EmotionClassifier):
        return estimator
    _require_classifier(estimator)
    steps = [part for part in (estimator, *_get_params(estimator).values()) if hasattr(part, "fit")]
    # A `FunctionTransformer` is scikit-learn's, but its `func` may be the user's.
    functions = [step.func for step in steps if getattr(step, "func", None) and not isinstance(step.func, np.ufunc)]
    may_read_files = any(get_package_name(part) != "sklearn" for part in (*steps, *functions))
    return EncodedClassifier(estimator, preset="raw" if may_read_files else "default")


def _require_classifier(estimator: object) -> None:
    # The class is inspected, since an ensemble may hide `predict` until it is fitted.
    if not {"fit", "predict"} <= set(dir(type(estimator))):
        raise EmospikeError(f"{estimator!r:.80} is not a classifier: an object with `fit` and `predict`")


def _get_params(estimator: Any) -> dict[str, Any]:
    """Return the parameters of `estimator` that are set or, if it has no `get_params`, its public attributes."""
    if hasattr(estimator, "get_params"):
        return {name: value for name, value in estimator.get_params().items() if value is not UNSET}
    return {name: value for name, value in getattr(estimator, "__dict__", {}).items() if is_parameter_name(name)}


def _clone_with_params(estimator: Any, params: dict[str, Any]) -> Any:
    cloned = clone(estimator, safe=False)
    if hasattr(cloned, "set_params"):
        cloned.set_params(**params)
    else:
        vars(cloned).update(params)
    return cloned


def _decodes_with_emospike(estimator: Any) -> bool:
    """Return whether a pipeline, search or ensemble passes its samples directly and only to emospike's front ends."""
    if isinstance(estimator, EncodedClassifier):
        return not estimator._takes_raw_samples()
    if isinstance(estimator, EmotionClassifier):
        return True
    if get_package_name(estimator) != "sklearn":
        return False
    named_steps = getattr(estimator, "steps", [])[:1] or getattr(estimator, "estimators", [])
    input_estimators = [step[1] for step in named_steps] or [getattr(estimator, "estimator", None)]
    return all(map(_decodes_with_emospike, input_estimators))


def _stack_samples(samples: list[Any]) -> np.ndarray:
    """Stack `samples` if they are arrays of one shape, and otherwise return them as a 1-D object array."""
    if all(isinstance(sample, np.ndarray) and sample.shape == samples[0].shape for sample in samples):
        return np.array(samples)
    return np.fromiter(samples, object, len(samples))


def _stack_features(rows: list[np.ndarray]) -> np.ndarray:
    sizes = {len(row) for row in rows}
    if len(sizes) > 1:
        raise EmospikeError(
            f"the encodings differ in size, from {min(sizes)} to {max(sizes)} values; use encoders that fix it, or "
            "for clips summary=statistics"
        )
    return np.array(rows, np.float32)
