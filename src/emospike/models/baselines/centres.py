"""Re-express an RBF machine on random centres, so that a saved model holds no training sample's features."""

import numpy as np
import scipy.linalg

from emospike.utils.threads import split_range

# The centres' mean length, where the samples' is 1.
CENTRE_LENGTH = 0.5
# The weight of the error in the kernel's own norm, which constrains the fit between the samples.
SMOOTHING = 0.03
BLOCK_ROWS = 1024


def move_to_random_centres(
    samples: np.ndarray, coefficients: np.ndarray, gamma: float, centre_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (centres, features) points that depend only on `seed`, and their (classes, centres) coefficients.

    Those fit, by least squares at `samples`, the scores that the (classes, samples) `coefficients` give.
    """
    from sklearn.metrics.pairwise import rbf_kernel

    feature_count = samples.shape[1]
    centres = np.random.default_rng(seed).normal(0, CENTRE_LENGTH / feature_count**0.5, (centre_count, feature_count))
    is_support = coefficients.any(axis=0)
    support_vectors = samples[is_support]
    dual_coefficients = coefficients[:, is_support].T
    normal_matrix = SMOOTHING * rbf_kernel(centres, gamma=gamma) + 1e-6 * np.eye(centre_count)
    right_hand_side = SMOOTHING * rbf_kernel(centres, support_vectors, gamma) @ dual_coefficients
    for span in split_range(len(samples), BLOCK_ROWS):
        responses = rbf_kernel(samples[span], centres, gamma)
        normal_matrix += responses.T @ responses
        right_hand_side += responses.T @ (rbf_kernel(samples[span], support_vectors, gamma) @ dual_coefficients)
    return centres, scipy.linalg.cho_solve(scipy.linalg.cho_factor(normal_matrix), right_hand_side).T
