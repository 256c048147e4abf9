"""Class weights for imbalanced data."""

import numpy as np


def compute_class_weights(targets: np.ndarray, balance: float) -> np.ndarray:
    """Return a weight for each class in `targets`, proportional to its sample count to the power −`balance`.

    The weights average 1 over the samples. With `balance` 1, all classes have the same total weight.
    """
    weights = np.bincount(targets) ** -float(balance)
    return (weights / weights[targets].mean()).astype(np.float32)
