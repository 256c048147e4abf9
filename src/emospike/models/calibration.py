"""Convert scores to probabilities by temperature scaling, fitted on people who are held out of training."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

FOLD_COUNT = 6
# A larger fold would not improve the temperature's estimate, so further samples are used for training.
MAX_FOLD_SIZE = 2000
# The temperature is searched for within this factor of the scores' standard deviation.
_SEARCH_RANGE = 1000
_BISECTION_STEPS = 30


class ValidationScores(NamedTuple):
    """(samples, classes) scores and (samples,) class indices. No sample's person was in its scorer's training data."""

    scores: np.ndarray
    targets: np.ndarray


def compute_probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Return the float64 softmax of each row of `scores / temperature`."""
    return softmax((scores / temperature).astype(float), axis=1)


def assign_folds(people: np.ndarray, targets: np.ndarray, seed: int) -> np.ndarray:
    """Return each sample's validation fold, or -1 for a sample that is never held out.

    `people` and `targets` have shape (samples,). All samples of a person are in one fold, unless there are fewer than
    three people: then samples are assigned individually.
    """
    _, first_rows, groups = np.unique(people, return_index=True, return_inverse=True)
    # People are numbered by first appearance, so that the spelling of their names does not affect the folds.
    appearance_ranks = first_rows.argsort().argsort()
    groups = appearance_ranks[groups] if len(first_rows) > 2 else np.arange(len(targets))
    folds = np.random.default_rng([seed, 5]).permutation(groups.max() + 1)[groups]
    folds %= max(FOLD_COUNT, len(targets) // MAX_FOLD_SIZE)

    # A fold with every sample of a class would be scored by a model that was not trained on that class.
    class_count = len(set(targets))
    required_folds = [fold for fold in np.unique(folds) if len(set(targets[folds != fold])) < class_count]
    validation_folds = np.setdiff1d(folds, required_folds)[:FOLD_COUNT]
    return np.where(np.isin(folds, validation_folds), np.searchsorted(validation_folds, folds), -1)


def fit_temperature(validation: ValidationScores | None) -> float:
    """Return the temperature that maximises the likelihood of `validation`, or 1 if it has no varying scores."""
    if validation is None or not len(validation.targets):
        return 1.0
    scores, targets = validation
    score_std = float(scores.std(axis=1).mean())
    if score_std == 0 or np.isnan(score_std):
        return 1.0

    sample_count, class_count = scores.shape
    # Label smoothing by one uniform pseudo-sample keeps probabilities below 1 when validation has no errors.
    smoothed_targets = (np.eye(class_count)[targets] * sample_count + 1 / class_count) / (sample_count + 1)
    low = score_std / _SEARCH_RANGE
    high = score_std * _SEARCH_RANGE
    for _ in range(_BISECTION_STEPS):
        temperature = (low * high) ** 0.5
        # The derivative of the cross-entropy with respect to 1 / temperature.
        gradient = ((compute_probabilities(scores, temperature) - smoothed_targets) * scores).sum()
        if gradient > 0:
            low = temperature
        else:
            high = temperature
    return temperature
