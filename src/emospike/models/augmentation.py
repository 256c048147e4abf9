"""Add noisy copies of samples to a training set."""

import numpy as np

from emospike.data.modalities import Modality
from emospike.data.samples import NoisySample
from emospike.errors import EmospikeError
from emospike.models.base import TrainingSet
from emospike.preprocessing.noise.registry import Noise


def add_noisy_copies(training_set: TrainingSet, copies: float, modality: Modality, seed: int) -> TrainingSet:
    """Return `training_set` followed by `copies` noisy copies per sample, each in the fold of its original.

    `copies` may be fractional. The copies cycle through the noise types of `modality`, at random levels.
    """
    samples, targets, folds, checkpoint, *optional_arrays = training_set
    copy_count = round(copies * len(samples))
    if copy_count and not modality.training_noise_levels:
        raise EmospikeError(f"noisy_copies doesn't apply to {modality}, but is {copies}")

    rng = np.random.default_rng([seed, 1])
    source_rows = np.resize(rng.permutation(len(samples)), copy_count)
    noisy_samples = []
    for index, row in enumerate(source_rows.tolist()):
        round_index = index // len(samples)
        noise_types = list(modality.training_noise_levels.items())
        noise_type, level_range = noise_types[(index + round_index) % len(noise_types)]
        noise = Noise(noise_type, rng.uniform(*level_range))
        # Test seeds are below 2³², so training never sees test noise. Each round of copies has a different seed.
        noise_seed = seed + 2**32 * (1 + round_index)
        noisy_samples.append(NoisySample.create_for_row(samples, row, noise, noise_seed, copy=True))
    rows = np.append(np.arange(len(samples)), source_rows)
    optional_arrays = [None if array is None else array[rows] for array in optional_arrays]
    return TrainingSet(samples + noisy_samples, targets[rows], folds[rows], checkpoint, *optional_arrays)
