"""The support vector baseline."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
import scipy.fft
from pydantic import PositiveFloat, PositiveInt

from emospike.data.modalities import ARRAYS, FACES, SPEECH
from emospike.errors import EmospikeError
from emospike.models.augmentation import add_noisy_copies
from emospike.models.base import Arrays, EmotionClassifier, TrainingSet
from emospike.models.baselines.centres import move_to_random_centres
from emospike.models.calibration import ValidationScores
from emospike.models.presets import SPEECH_FRONT_END, ModelSettings, Presets
from emospike.models.readouts.weighting import compute_class_weights
from emospike.utils.progress import track_progress
from emospike.utils.threads import map_threads

# Each fold that is held out for calibration costs a whole fit, so cross-validation stops at this many scored samples.
SUFFICIENT_VALIDATION_COUNT = 400


class SvmSettings(ModelSettings):
    summary: Literal["flat", "statistics"] = "flat"
    """The features are all of an encoding's values (`flat`), or each row's mean and deviation (`statistics`)."""
    cepstra: PositiveInt | None = None
    """How many coefficients to keep of each frame's cosine transform; `null` takes no transform."""
    kernel: Literal["linear", "rbf"] = "linear"
    """The SVM's kernel."""
    c: PositiveFloat = 1.0
    """The cost of a sample on the wrong side of the margin."""
    gamma: PositiveFloat = 1.0
    """The `rbf` kernel's sharpness, on features scaled to a mean length of 1."""
    centres: PositiveInt | None = None
    """How many random points an `rbf` machine is re-expressed on. `null` keeps its support vectors, which are training
    samples' features."""


_FACES: dict[str, Any] = {"encoder": ["face-crop", "hog"], "c": 0.3, "balance": 0}
_SPEECH: dict[str, Any] = SPEECH_FRONT_END | {
    "cepstra": 40,
    "summary": "statistics",
    "kernel": "rbf",
    "c": 3.0,
    "centres": 1024,
}
PRESETS: Presets = {
    "default": {FACES: _FACES, SPEECH: _SPEECH, ARRAYS: {"kernel": "rbf"}},
    "paper": {
        FACES: _FACES | {"face-crop.size": 100, "hog.cell": 8},
        SPEECH: {"encoder": ["mfcc"], "mfcc.frames": 388},
    },
    # With the denoising and augmentation that the spiking models get.
    "matched": {
        FACES: _FACES | {"encoder": ["despeckle", "face-crop", "hog"], "hog.mirror": True, "noisy_copies": 0.4},
        # Random centres cost this preset 2 points on RAVDESS, and a baseline gets its best settings.
        SPEECH: _SPEECH | {"noisy_copies": 3, "augment": 1.3, "centres": None},
    },
}


class SVMClassifier(EmotionClassifier):
    """A one-vs-rest SVM on standardised features, scaled to a mean length of 1. It always runs on the CPU."""

    model_name = "svm"
    settings_class = SvmSettings
    presets = PRESETS
    spiking = False
    settings_: SvmSettings

    def _fit(self, training_set: TrainingSet) -> ValidationScores | None:
        self.get_compute_device()  # validates `device`, although it is unused
        clean_count = len(training_set.samples)
        training_set = add_noisy_copies(training_set, self.settings_.noisy_copies, self.modality_, self.seed_)
        samples = training_set.samples
        encoded: Iterable[np.ndarray] = chain.from_iterable(self.front_end_.encode_batches(samples, "Encoding"))
        if self.settings_.augment:
            encoded = self._warp_copies(samples, encoded)
        features = self._extract_features(encoded)
        self.mean_ = features.mean(axis=0)
        self.scale_ = (features.std(axis=0) + np.float32(1e-6)) * features.shape[1] ** 0.5
        features = ((features - self.mean_) / self.scale_).astype(float)
        validation = self._cross_validate(features, training_set.targets, training_set.folds, clean_count)
        self._fit_machines(features, training_set.targets)
        return validation

    def _cross_validate(
        self, features: np.ndarray, targets: np.ndarray, folds: np.ndarray, clean_count: int
    ) -> ValidationScores | None:
        """Hold out each fold in turn, and return the scores of its samples among the first `clean_count`."""
        fold_scores: list[np.ndarray] = []
        fold_targets = []
        for fold in range(folds.max() + 1):
            if sum(map(len, fold_scores)) >= SUFFICIENT_VALIDATION_COUNT:
                break
            self._fit_machines(features[folds != fold], targets[folds != fold])
            rows = np.flatnonzero(folds[:clean_count] == fold)
            fold_scores.append(self._compute_scores(features[rows]))
            fold_targets.append(targets[rows])
        if not fold_scores:
            return None
        return ValidationScores(np.concatenate(fold_scores), np.concatenate(fold_targets))

    def _fit_machines(self, features: np.ndarray, targets: np.ndarray) -> None:
        """Fit a binary SVM for each class, and set `centres_`, `weights_` and `bias_`."""
        from sklearn.svm import SVC, LinearSVC

        settings = self.settings_
        class_count = len(self.classes_)
        sample_weights = compute_class_weights(targets, settings.balance)[targets]

        def fit_machine(target: int) -> tuple[np.ndarray, float]:
            """Return the coefficients, of the features (`linear`) or of the samples (`rbf`), and the intercept."""
            if settings.kernel == "linear":  # the primal solver, which draws nothing from liblinear's global generator
                machine = LinearSVC(C=settings.c, dual=False, tol=1e-3).fit(features, targets == target, sample_weights)
                return machine.coef_[0], machine.intercept_[0]
            machine = SVC(C=settings.c, gamma=settings.gamma).fit(features, targets == target, sample_weights)
            return np.bincount(machine.support_, machine.dual_coef_[0], len(features)), machine.intercept_[0]

        machines = track_progress(map_threads(fit_machine, range(class_count)), "Fitting the SVM", class_count)
        coefficients, self.bias_ = map(np.array, zip(*machines, strict=True))
        if settings.kernel == "linear":
            self.centres_ = np.zeros((0, features.shape[1]))
        elif settings.centres:
            self.centres_, coefficients = move_to_random_centres(
                features, coefficients, settings.gamma, settings.centres, self.seed_
            )
        else:
            is_support = coefficients.any(axis=0)
            self.centres_ = features[is_support]
            coefficients = coefficients[:, is_support]
        self.weights_ = np.ascontiguousarray(coefficients)

    def _warp_copies(self, samples: list[Any], encoded: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        from emospike.models.batches import upload_batch
        from emospike.models.warping import draw_copy_warps, warp_clips

        warps = draw_copy_warps(self.front_end_, samples, self.settings_.augment, self.seed_)
        for array, warp in zip(encoded, warps, strict=True):
            yield warp_clips(upload_batch([array], "cpu"), warp[None]).columns[0].T.numpy()

    def _extract_features(self, encoded: Iterable[np.ndarray]) -> np.ndarray:
        settings = self.settings_
        rows = []
        for array in encoded:
            if settings.cepstra:
                array = scipy.fft.dct(array, axis=0, norm="ortho")[: settings.cepstra]
            if settings.summary == "statistics":
                array = np.array([array.mean(axis=-1), array.std(axis=-1)])
            rows.append(np.ravel(array))
            if len(rows[-1]) != len(rows[0]):
                raise EmospikeError(
                    "svm needs encodings of one size; set mfcc.frames, or summary=statistics "
                    f"(got {len(rows[0])} and {len(rows[-1])} features)"
                )
        return np.array(rows, np.float32)

    def transform_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        return (self._extract_features(encoded) - self.mean_) / self.scale_

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        return self._compute_scores(self.transform_encoded(encoded).astype(float))

    def _compute_scores(self, features: np.ndarray) -> np.ndarray:
        if self.settings_.kernel == "rbf":
            squared_distances = np.array([((self.centres_ - row) ** 2).sum(axis=1) for row in features])
            features = np.exp(-self.settings_.gamma * squared_distances)
        # Row by row, because a matrix product rounds differently in batches of different sizes.
        return np.array([self.weights_ @ row for row in features]) + self.bias_

    def measure_activity(self, encoded: list[np.ndarray]) -> dict[str, float]:
        """Count the SVM as the network: one MAC for each non-zero weight, since a feature is seldom zero."""
        weights = [self.centres_, self.weights_]
        nonzero_count = int(sum(map(np.count_nonzero, weights)))
        return {
            "macs": nonzero_count,
            "acs": 0,
            "readout_macs": 0,
            "activation_sparsity": 0,
            "footprint_bytes": sum(array.nbytes for array in self.get_arrays().values()),
            "connection_sparsity": 1 - nonzero_count / sum(array.size for array in weights),
        }

    def get_arrays(self) -> Arrays:
        return {
            "mean": self.mean_,
            "scale": self.scale_,
            "centres": self.centres_,
            "weights": self.weights_,
            "bias": self.bias_,
        }

    def set_arrays(self, arrays: Arrays) -> None:
        self.mean_ = arrays["mean"]
        self.scale_ = arrays["scale"]
        self.centres_ = arrays["centres"] if "centres" in arrays else arrays["support"]  # the key in earlier releases
        self.weights_ = arrays["weights"]
        self.bias_ = arrays["bias"]
