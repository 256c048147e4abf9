"""`EmotionClassifier`: the fitting, prediction and saving that all models share, and the hooks that each implements."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import ClassifierMixin, TransformerMixin

from emospike.data.labels import find_fractional_label
from emospike.data.modalities import ARRAYS, Modality, as_modality
from emospike.data.samples import as_samples, get_sample_name, infer_modality
from emospike.data.votes import normalize_votes
from emospike.encoders.front_end import FrontEnd
from emospike.errors import EmospikeError, NoDetectionError
from emospike.models import diagnostics, persistence, user_code, warm_start
from emospike.models.calibration import ValidationScores, assign_folds, compute_probabilities, fit_temperature
from emospike.models.estimator import UNSET, Estimator
from emospike.models.presets import (
    InputSettings,
    Presets,
    get_preset,
    list_encoder_params,
    resolve_settings,
    to_dotted_key,
)
from emospike.models.study_context import StudyContext
from emospike.serialization.model_files import write_model
from emospike.serialization.training_record import TrainingRecord
from emospike.utils.cache import Arrays
from emospike.utils.devices import resolve_device
from emospike.utils.threads import limit_blas_threads

# With fewer training samples than this, a warm start keeps what the start model estimated from more.
SMALL_DATASET_SIZE = 200
# The parameters of every model that are not settings.
_COMMON_PARAMS = ("preset", "seed", "device", "start")

logger = logging.getLogger(__name__)


class TrainingSet(NamedTuple):
    """The input of `_fit`.

    `targets` are class indices. `folds` are validation folds, which keep each person's samples together, and are -1
    for samples that are never held out. Both have shape (samples,). `checkpoint` is the argument of `fit`.
    """

    samples: list[Any]
    targets: np.ndarray
    folds: np.ndarray
    checkpoint: Path | None
    # Each sample's fraction of the votes for each class, as (samples, classes).
    vote_fractions: np.ndarray | None = None
    # What a teacher gives for each sample, as (samples, components).
    teacher_targets: np.ndarray | None = None


def scatter_rows(rows: np.ndarray, mask: np.ndarray, fill_value: float | None) -> np.ndarray:
    """Return `len(mask)` rows: `rows` where `mask` is true, and `fill_value` elsewhere."""
    if mask.all():
        return rows
    dtype = object if fill_value is None else rows.dtype
    result = np.full((len(mask), *rows.shape[1:]), fill_value, dtype)
    result[mask] = rows
    return result


def _describe_array(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), "dtype": array.dtype.name}


class EmotionClassifier(ClassifierMixin, TransformerMixin, Estimator):
    """A classifier of paths or arrays. Any keyword is a setting, and overrides the preset for the data's modality.

    An encoder's setting is written `"log-mel.bands"`, or `log_mel__bands` where a Python name is needed.
    `start` names a saved model whose settings, weights and training record are the starting point of `fit`.
    """

    model_name: ClassVar[str]
    spiking: ClassVar[bool] = True
    needs_labels: ClassVar[bool] = True
    savable: ClassVar[bool] = True
    # Whether several fits may share one GPU at once, each in its own thread.
    shares_gpu: ClassVar[bool] = False
    # The names of the parameters that hold user code. They are not settings, and are never saved.
    user_code_params: ClassVar[tuple[str, ...]] = ()
    # Whether the model supports the `start` parameter.
    supports_warm_start: ClassVar[bool] = False
    # Whether `fit` accepts `votes`.
    supports_votes: ClassVar[bool] = False
    settings_class: ClassVar[type[InputSettings]]
    presets: ClassVar[Presets]

    _study_context: StudyContext | None = None

    classes_: np.ndarray
    modality_: Modality
    # An instance of `settings_class`.
    settings_: Any
    front_end_: FrontEnd
    seed_: int
    training_: TrainingRecord | None
    temperature_: float
    # The `shape` and `dtype` of one training sample's encoding. Earlier releases didn't save it.
    encoding_: dict[str, Any] | None

    def __init__(
        self,
        *,
        preset: str = "default",
        seed: int = 0,
        device: str = "auto",
        start: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self.preset = preset
        self.seed = seed
        self.device = device
        self.start = start
        self.set_params(**settings)

    # Settings

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters that have been set. With `deep`, every other setting is listed too, as `UNSET`.

        That includes the settings of the encoders. An `UNSET` setting gets its value in `fit`, from the preset for the
        data's modality.
        """
        params = super().get_params(deep)
        if not deep:
            return params
        presets = self.presets.get(self.preset, {}).values()
        names = [*self.settings_class.model_fields, *list_encoder_params(presets, params)]
        set_keys = set(map(to_dotted_key, params))
        return params | {name: UNSET for name in names if to_dotted_key(name) not in set_keys}

    def list_modalities(self) -> list[Modality]:
        """Return the modalities that this model's preset supports."""
        return list(get_preset(self.model_name, self.presets, self.preset))

    def resolve(self, modality: str) -> tuple[Any, FrontEnd]:
        """Return the validated `settings_class` instance and the front end that `fit` would use for `modality`."""
        modality = as_modality(modality)
        if modality not in self.list_modalities():
            raise EmospikeError(f"{self.model_name} is for {' or '.join(self.list_modalities())}, not {modality}")
        if not isinstance(self.seed, int | np.integer) or not 0 <= self.seed < 2**32:
            raise EmospikeError(f"seed {self.seed!r}: must be a whole number from 0 to 2³² − 1")
        start_model = warm_start.load_start_model(self)
        if start_model:
            preset = warm_start.create_start_preset(start_model, modality)
        else:
            preset = self.presets[self.preset][modality]
        return resolve_settings(self.model_name, self.settings_class, preset, self.get_setting_overrides(), modality)

    def adapt_to(self, samples: Sequence[Any], modality: Modality) -> Self:
        """Return this model, or an unfitted copy with the settings that `samples` imply and the user left unset."""
        return self

    def get_setting_overrides(self) -> dict[str, Any]:
        """Return the settings that the user has set. Other parameters in a subclass's constructor are excluded."""
        constructor = type(self).__init__.__code__
        constructor_params = constructor.co_varnames[: constructor.co_argcount + constructor.co_kwonlyargcount]
        subclass_params = set(constructor_params) - set(self.settings_class.model_fields)
        excluded_names = {*_COMMON_PARAMS, *self.user_code_params, *subclass_params}
        return {name: value for name, value in self.get_params(deep=False).items() if name not in excluded_names}

    def get_subclass_params(self) -> dict[str, Any]:
        """Return the parameters that a subclass adds, which are neither settings nor code."""
        excluded_names = {*_COMMON_PARAMS, *self.user_code_params, *self.get_setting_overrides()}
        return {name: value for name, value in self.get_params(deep=False).items() if name not in excluded_names}

    def get_setting(self, key: str) -> Any:
        """Return the value of the setting `key`. Before `fit`, it must be one that is the same for every modality."""
        if "settings_" in vars(self):
            return getattr(self.settings_, key)
        modality = self.list_modalities()[0]
        start_model = warm_start.load_start_model(self)
        preset = dict(start_model.settings_) if start_model else self.presets[self.preset][modality]
        values = preset | self.get_setting_overrides()
        return values.get(key, self.settings_class.model_fields[key].default)

    def accepts_setting(self, key: str, modality: Modality) -> bool:
        """Return whether `key` names a setting of this model, of one of its encoders for `modality`, or of a subclass.

        It selects the models to which a setting applies when several are configured together.
        """
        settings, _ = self.resolve(modality)
        accepted_names = {*self.settings_class.model_fields, *settings.encoder, *self.get_subclass_params()}
        return key.partition(".")[0] in accepted_names

    # Fitting

    def set_study_context(self, context: StudyContext) -> Self:
        """Make this model and its clones part of the study that `context` describes, and return this model.

        It is not an argument of `fit`, since a subclass's `fit`, a pipeline or a search would not pass that on. In a
        study, predictions write their encodings to the cache, and don't log the samples that get no label.
        """
        self._study_context = context
        if "front_end_" in vars(self):
            self.front_end_ = self.front_end_.with_cache_writes(True)
        return self

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        subjects: Any = None,
        votes: Any = None,
        modality: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Fit to `X`, a sequence of paths or arrays, and to the (samples,) labels `y`. Return this model.

        `subjects` names each sample's person, so that a later evaluation can exclude those people. `modality` is
        inferred from `X` by default. `checkpoint` is a file in which a long fit saves its progress, and from which
        the same fit resumes. `votes` are (samples, sorted classes) counts of annotators' votes, which a gradient model
        learns as soft labels.
        """
        if votes is not None and not self.supports_votes:
            raise EmospikeError(f"{self.model_name} can't learn from votes; lif, seen and cnn can")
        samples = self.convert_samples(X)
        with self.fit_context() as fitted:
            fitted.classes_, targets = self._encode_labels(y, len(samples))
            vote_fractions = None if votes is None else normalize_votes(votes, targets, len(fitted.classes_))
            study_modality = self._study_context.get_modality(X) if self._study_context else None
            fitted.modality_ = as_modality(modality or study_modality or self._infer_modality(samples))
            fitted.settings_, front_end = fitted.adapt_to(samples, fitted.modality_).resolve(fitted.modality_)
            start_model = warm_start.load_start_model(self)
            keeps_start_front_end = start_model and front_end == start_model.front_end_
            fitted.front_end_ = front_end if keeps_start_front_end else front_end.adapt_to(samples)
            fitted.seed_ = int(self.seed)
            fitted.training_ = None
            if self.savable:
                labels = None if y is None else fitted.classes_.astype(str)[targets].tolist()
                fitted.training_ = fitted._create_training_record(X, samples, subjects, labels)

            checkpoint_path = Path(checkpoint) if checkpoint else None
            fitted._fit_and_calibrate(samples, targets, vote_fractions, checkpoint_path, start_model)
            if start_model and fitted.training_:
                fitted.training_ = fitted.training_.merge(start_model.training_)
            if not self._study_context:  # so that predicting stores no faces or voices
                fitted.front_end_ = fitted.front_end_.with_cache_writes(False)
        return self

    def _create_training_record(
        self, X: Any, samples: list[Any], subjects: Any, labels: list[str] | None
    ) -> TrainingRecord | None:
        """Return the record of a fit on `X`, whose converted form is `samples`, or None in a study that saves no model.

        If user code in a study has passed other samples than the study's, the record covers both.
        """
        study = self._study_context
        if study and (study.record is None or X is study.samples):
            return study.record
        record = TrainingRecord.from_samples(samples, self.modality_, subjects, labels)
        return study.record.merge(record) if study and study.record else record

    def _get_people(self, samples: list[Any]) -> np.ndarray:
        """Return the person of each of the training `samples`, or a unique value where that is unknown."""
        if self._study_context and self._study_context.people:
            return self._study_context.get_people(samples)
        if self.training_ and len(self.training_.sample_groups) == len(samples):
            return np.array(self.training_.sample_groups)
        return np.arange(len(samples))

    def _fit_and_calibrate(
        self,
        samples: list[Any],
        targets: np.ndarray,
        vote_fractions: np.ndarray | None,
        checkpoint: Path | None,
        start_model: "EmotionClassifier | None",
    ) -> None:
        """Call `_fit` on the usable samples, and set `encoding_` and `temperature_`."""
        rows = self._find_usable_rows(samples, targets)
        # The start model's temperature was fitted on more data than a few samples, so it is the better estimate.
        start_temperature = start_model.temperature_ if start_model and len(rows) < SMALL_DATASET_SIZE else None
        if getattr(self.settings_, "calibrate", False) and start_temperature is None:
            people = self._get_people(samples)
            folds = assign_folds(people[rows], targets[rows], self.seed_)
        else:
            folds = np.full(len(rows), -1)

        training_set = TrainingSet([samples[row] for row in rows], targets[rows], folds, checkpoint)
        if vote_fractions is not None:
            training_set = training_set._replace(vote_fractions=vote_fractions[rows])
        with self._computation_context():
            validation_scores = self._fit(training_set)

        self.encoding_ = None
        if self.savable or self.front_end_.steps:
            self.encoding_ = _describe_array(self.front_end_.encode_one(training_set.samples[0]))
        self.temperature_ = fit_temperature(validation_scores) if start_temperature is None else start_temperature

    def _encode_labels(self, y: Any, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted classes, and each sample's class index. If `y` is None there are no classes."""
        if y is None and self.needs_labels:
            raise EmospikeError(f"{self.model_name} needs labels to learn from")
        if y is None and sample_count:
            return np.array([], str), np.zeros(sample_count, int)
        labels = np.asarray(y)
        if labels.shape != (sample_count,):
            raise EmospikeError(f"got {sample_count} samples, but labels of shape {labels.shape}")
        for index, label in enumerate(labels.tolist()):
            is_nan = label != label
            if label is None or is_nan:
                raise EmospikeError(f"a label is missing (None or NaN): y[{index}] is {label}")

        classes, targets = np.unique(labels, return_inverse=True)
        fractional_label = find_fractional_label(label for label in classes if not isinstance(label, str))
        if fractional_label:
            raise EmospikeError(
                f"labels such as {fractional_label} are continuous ratings, and {self.model_name} classifies; bin "
                f"them or, if their {len(classes)} values are classes, pass them as strings"
            )
        if len(classes) < 2:
            raise EmospikeError(f"training needs at least two classes, but got {classes.tolist()}")
        return classes, targets

    def _infer_modality(self, samples: Sequence[Any]) -> Modality:
        supported_modalities = self.list_modalities()
        first_sample = samples[0]
        if len(supported_modalities) == 1:
            return supported_modalities[0]
        if isinstance(first_sample, np.ndarray) and first_sample.ndim <= 2 and self._has_empty_encoder_param():
            return ARRAYS
        modality = infer_modality(first_sample)
        if not modality:
            raise EmospikeError(f"{get_sample_name(first_sample, 0)}: no such file, or not an image or recording")
        return modality

    def _has_empty_encoder_param(self) -> bool:
        """Return whether the user has asked for no encoders, so that arrays are to be used unchanged."""
        return hasattr(self, "encoder") and not self.encoder

    def _find_usable_rows(self, samples: list[Any], targets: np.ndarray) -> np.ndarray:
        """Return the indices of the samples in which the encoders detect a face or speech.

        Raise `EmospikeError` if that leaves a class with no sample.
        """
        rows = np.arange(len(samples))
        if not any(step.may_refuse() for step in self.front_end_.steps.values()):
            return rows
        errors = self.front_end_.find_encoding_errors(samples)
        refusals = {row: error for row, error in errors.items() if isinstance(error, NoDetectionError)}
        if not refusals:
            return rows

        rows = np.setdiff1d(rows, list(refusals))
        first_row, reason = next(iter(refusals.items()))
        sample_name = get_sample_name(samples[first_row], first_row)
        if len(set(targets[rows])) < len(set(targets)):
            raise EmospikeError(f"{sample_name}: {reason}")
        logger.warning("Left %d samples out of training, such as %s: %s", len(refusals), sample_name, reason)
        return rows

    # Prediction

    def predict(self, X: Any) -> np.ndarray:
        """Return the (samples,) labels of `X`. A sample with no face or speech gets None, and the reason is logged."""
        return self.scores_to_labels(self.class_scores(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (samples, classes) probabilities of `X`, calibrated on people who were held out within `fit`."""
        return self.scores_to_probabilities(self.class_scores(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on `X` with labels `y`. A sample that gets no label counts as an error."""
        predictions = self.predict(X)
        if np.shape(y) != np.shape(predictions):
            raise EmospikeError(f"got {len(predictions)} samples, but labels of shape {np.shape(y)}")
        return float(np.average(np.asarray(y) == predictions, weights=sample_weight))

    def class_scores(self, X: Any) -> np.ndarray:
        """Return the uncalibrated (samples, classes) scores of `X`, with NaN for a sample with no face or speech.

        No sample's scores depend on the other samples.
        """
        self.require_classes()
        scores, is_detected = self._map_detected(X, self.score_encoded)
        scores = np.zeros((0, len(self.classes_))) if scores is None else scores.astype(float)
        return scatter_rows(scores, is_detected, np.nan)

    def transform(self, X: Any) -> np.ndarray:
        """Return the readout's (samples, features) input for `X`, with NaN for a sample with no face or speech."""
        features, is_detected = self._map_detected(X, self.transform_encoded)
        if not len(is_detected):
            raise EmospikeError("got no samples to transform")
        if features is None:
            return np.full((len(is_detected), len(self.get_feature_names_out())), np.nan, np.float32)
        if is_detected.all():
            return features
        float_features = features.astype(np.result_type(features, np.float32))
        return scatter_rows(float_features, is_detected, np.nan)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a name for each column of `transform`, such as `stdp0`. Samples have no `input_features`."""
        with self.prediction_context():
            encoding = self.encoding_ or _describe_array(self.front_end_.encode_synthetic_sample())
            feature_count = self.transform_encoded([np.ones(encoding["shape"], encoding["dtype"])]).shape[1]
        return np.array([f"{self.model_name}{index}" for index in range(feature_count)], object)

    def timeline(
        self, sample: Any, hop: int | None = None, channel: int | str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield `start`, `end`, `label` and `scores` for each utterance, or for each face in each window of a video.

        `sample` is read incrementally, so it can be of any length. `hop` is the step between windows, in frames.
        `channel` is a number from 1, "each" or "mix". By default, channels that hold different speakers are labelled
        separately, and their rows have `channel`.
        """
        from emospike.inference.timelines import predict_timeline

        return predict_timeline(self, sample, hop, channel)

    def scores_to_labels(self, scores: np.ndarray) -> np.ndarray:
        """Return the class with the highest of each row of (samples, classes) `scores`, or None for a row of NaN."""
        has_scores = ~np.isnan(scores).all(axis=1)
        labels = self.classes_[scores[has_scores].argmax(axis=1)]
        return scatter_rows(labels, has_scores, None)

    def scores_to_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities for (samples, classes) `scores`."""
        return compute_probabilities(scores, getattr(self, "temperature_", 1.0))

    def convert_samples(self, X: Any) -> list[Any]:
        """Return `X` as a list of samples that the front end accepts."""
        # The parameter, not the fitted setting, so that the rate of new arrays can be set on a loaded model.
        return as_samples(X, getattr(self, "sample_rate", None))

    @contextmanager
    def prediction_context(self) -> Iterator[None]:
        """Require that this model is fitted, and enter its computation context."""
        self.require_fitted()
        with self._computation_context():
            yield

    def overrides_prediction(self) -> bool:
        """Return whether a user's subclass replaces a prediction method, which must then get the raw samples."""
        return user_code.overrides_any(self, *user_code.PREDICTION_METHODS)

    def require_classes(self) -> None:
        """Raise an error unless this model was fitted with labels."""
        self.require_fitted()
        if not len(self.classes_):
            raise EmospikeError("this model was fitted without labels, so it can only `transform`")

    def _map_detected(
        self, X: Any, function: Callable[[list[np.ndarray]], np.ndarray]
    ) -> tuple[np.ndarray | None, np.ndarray]:
        """Apply `function` to batches of the encoded samples of `X` in which a face or speech is detected.

        Return the concatenated results (None if there are none), and the (samples,) mask of those samples.
        """
        refusals: dict[int, NoDetectionError] = {}
        with self.prediction_context():
            samples = self.convert_samples(X)
            results = list(map(function, self.front_end_.encode_batches(samples, "Predicting", refusals)))
        if refusals and not self._study_context:
            _log_refusals(samples, refusals)
        is_detected = ~np.isin(np.arange(len(samples)), list(refusals))
        return (np.concatenate(results) if results else None), is_detected

    # Diagnostics and saving

    def cost(self, X: Any) -> dict[str, float]:
        """Return the cost per sample of predicting `X`, with the keys that docs/deploying.md lists.

        `latency_ms` is the median time from file to scores, for one sample and without the cache. `macs`, `acs` and
        `energy_uj` are the network's means.
        """
        with self.prediction_context():
            return diagnostics.measure_cost(self, self.convert_samples(X))

    def lesioned(self, part: str, fraction: float, seed: int = 0) -> Self:
        """Return a copy with a random `fraction` of `part`, "neurons" or "synapses", removed and nothing refitted."""
        self.require_fitted()
        return diagnostics.lesion_model(self, part, fraction, seed)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write JSON and safetensors files to the directory `path`, for `emospike.load` and `emospike predict`.

        An existing model there is replaced only if `overwrite` is true.
        """
        self.require_fitted()
        write_model(Path(path), persistence.serialize_model(self), overwrite)

    # Hooks for subclasses

    def check_noise(self) -> None:
        """Raise `EmospikeError` if this model can't be evaluated on samples with added noise."""

    def get_compute_device(self) -> str:
        """Return the name of the torch device that the `device` parameter selects."""
        return resolve_device(self.device)

    def _computation_context(self) -> AbstractContextManager[Any]:
        """Return the context within which fitting and prediction are reproducible."""
        return limit_blas_threads()

    def _fit(self, training_set: TrainingSet, /) -> ValidationScores | None:
        """Learn from `training_set`, and return the held-out scores for calibration, if there are any."""
        raise NotImplementedError

    def transform_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        """Return the (samples, features) features of a batch of `encoded` samples."""
        raise NotImplementedError

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        """Return the (samples, classes) scores of a batch of `encoded` samples."""
        raise NotImplementedError

    def get_arrays(self) -> Arrays:
        """Return everything that `_fit` learned, as named arrays."""
        raise NotImplementedError

    def set_arrays(self, arrays: Arrays) -> None:
        """Restore the learned state from `arrays`, as `get_arrays` returns them."""
        raise NotImplementedError

    def measure_activity(self, encoded: list[np.ndarray]) -> dict[str, float]:
        """Return the mean operation and spike counts per `encoded` sample, or an empty dict if they are unknown."""
        return {}

    def get_synapses(self, arrays: Arrays) -> Iterable[np.ndarray]:
        """Return writable views of the spiking layers' weights in `arrays`.

        The last axis of each holds the synapses of one neuron, or of one shared kernel.
        """
        raise EmospikeError(f"{self.model_name} doesn't implement get_synapses, so it can't be lesioned")


def _log_refusals(samples: list[Any], refusals: dict[int, NoDetectionError]) -> None:
    first_row, reason = next(iter(refusals.items()))
    sample_names = get_sample_name(samples[first_row], first_row)
    if len(refusals) > 1:
        sample_names += f" and {len(refusals) - 1} more"
    logger.warning("No label for %s: %s", sample_names, reason)
