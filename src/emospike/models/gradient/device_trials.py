"""Choose the device on which a gradient model trains or predicts, from trials on copies of it."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from emospike.utils.device_selection import Trial, Workload, choose_device
from emospike.utils.devices import use_deterministic_algorithms

if TYPE_CHECKING:
    from emospike.models.gradient.classifier import GradientClassifier

# A trial reads at most this many samples, so that it uploads little.
TRIAL_SAMPLE_COUNT = 64
PREDICTION_TRIAL_SIZES = (8, 32, 128)
# These settings do not change the cost of a step or of a prediction.
COST_FREE_SETTINGS = {"epochs", "presentations", "learning_rate", "rate_decay", "weight_decay", "noisy_copies"}


def choose_training_device(
    model: "GradientClassifier", encoded: list[np.ndarray], batch_size: int, step_count: int
) -> str:
    """Return the faster device for `step_count` steps on batches of `batch_size` samples from `encoded`."""
    samples = encoded[:TRIAL_SAMPLE_COUNT]
    rows = np.arange(batch_size) % len(samples)
    classes = np.arange(len(model.classes_))

    def prepare_trial(device: str) -> Trial:
        step = model.copy_to_device(device).create_trainer().create_step(samples, classes)
        step.module.train()
        rng = np.random.default_rng(0)

        def run_trial(size: int) -> None:
            with use_deterministic_algorithms(device):
                for _ in range(size):
                    step.run(step.sampler.draw_batch(rows, rng), rows % len(classes), learning_rate=0.0)

        return run_trial

    signature = _get_signature(model, samples), batch_size
    return choose_device("auto", Workload(f"Training {model.model_name}", signature, step_count, prepare_trial))


def choose_prediction_device(model: "GradientClassifier", encoded: list[np.ndarray], sample_count: int) -> str:
    """Return the faster device for scoring `sample_count` samples like those in `encoded`."""

    def prepare_trial(device: str) -> Trial:
        model_copy = model.copy_to_device(device)

        def run_trial(size: int) -> None:
            with use_deterministic_algorithms(device):
                model_copy.score_encoded([encoded[index % len(encoded)] for index in range(size)])

        return run_trial

    name = f"Predicting with {model.model_name}"
    signature = _get_signature(model, encoded)
    return choose_device("auto", Workload(name, signature, sample_count, prepare_trial, PREDICTION_TRIAL_SIZES))


def _get_signature(model: "GradientClassifier", samples: list[np.ndarray]) -> tuple[str, dict[str, Any], int]:
    # Recordings vary in length, so their mean size counts only to the nearest power of 2.
    size_exponent = round(math.log2(np.mean([sample.size for sample in samples])))
    return repr(model.module_), model.settings_.model_dump(mode="json", exclude=COST_FREE_SETTINGS), size_exponent
