"""The unsupervised stage: whitening, STDP, and setting the thresholds for testing."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from emospike.encoders.front_end import FrontEnd
from emospike.kernels.gpu.shared_launch import share_launches
from emospike.models.batches import send_array, upload_batch
from emospike.models.stdp import k_means, network_builder
from emospike.models.stdp.coding import WHITENING_PATCHES, Coding, ContrastCoding
from emospike.models.stdp.features import map_batches
from emospike.models.stdp.settings import StdpSettings
from emospike.snn.fusion.network import FusedNetwork
from emospike.utils.progress import report_progress
from emospike.utils.threads import split_range

# Patches are drawn from at most this many training samples.
MAX_SOURCE_SAMPLES = 3000
PATCH_BATCH_SIZE = 2048
# Thresholds are set from at most this many patches, or this many whole samples.
THRESHOLD_PATCHES = 4096
THRESHOLD_SAMPLES = 256


class TrainingRates(NamedTuple):
    """Input rates in Hz: the `batches` to learn from, and a `subset` from which thresholds are set."""

    batches: Iterable[torch.Tensor]
    subset: torch.Tensor


def learn_features(
    network: FusedNetwork,
    coding: Coding,
    front_end: FrontEnd,
    samples: list[Any],
    seed: int,
    rng: np.random.Generator,
    learning_device: str,
    device: str,
) -> None:
    """Fit `coding` and `network` to `samples`, and prepare `network` for testing.

    STDP runs on `learning_device`. Everything else runs on `device`, where `network` is left. `seed` determines the
    input spikes, and `rng` the choice and order of samples and patches.
    """
    settings = coding.settings
    rates = prepare_rates(coding, front_end, samples, rng, device)
    if settings.k_means:
        k_means.fit_centroids(coding, rates.batches, rates.subset, seed)
    presentation_count = count_presentations(coding, len(samples))
    if presentation_count:
        learn_from_rates(network.to(learning_device), settings, rates.batches, presentation_count, seed)
    network_builder.prepare_for_testing(network.to(device), settings)
    if settings.active_share:
        network_builder.set_thresholds(network, rates.subset, settings.active_share)


def count_presentations(coding: Coding, sample_count: int) -> int:
    """Return how many samples or patches STDP learns from in all its passes over `sample_count` samples."""
    settings = coding.settings
    if settings.bypass or settings.k_means:
        return 0
    return settings.count_passes() * (settings.patches if isinstance(coding, ContrastCoding) else sample_count)


def learn_from_rates(
    network: FusedNetwork, settings: StdpSettings, batches: Iterable[torch.Tensor], presentation_count: int, seed: int
) -> None:
    """Run STDP on `batches` of rates. `presentation_count` is their total length, for progress reports.

    On a GPU, threads that are in this function at the same time share their kernel launches.
    """
    completed_count = 0
    with share_launches():
        for rates in batches:
            network.learn(rates, settings, seed, completed_count)
            completed_count += len(rates)
            report_progress("Learning by STDP", completed_count, presentation_count)


def prepare_rates(
    coding: Coding, front_end: FrontEnd, samples: list[Any], rng: np.random.Generator, device: str
) -> TrainingRates:
    """Fit `coding`, if it needs fitting, and return its rates for `samples` on `device`."""
    if isinstance(coding, ContrastCoding):
        return _prepare_patch_rates(coding, front_end, samples, rng, device)
    return _prepare_sample_rates(coding, front_end, samples, rng, device)


def _prepare_patch_rates(
    coding: ContrastCoding, front_end: FrontEnd, samples: list[Any], rng: np.random.Generator, device: str
) -> TrainingRates:
    settings = coding.settings
    sources = [samples[row] for row in rng.permutation(len(samples))[:MAX_SOURCE_SAMPLES]]
    patch_count = max(settings.patches, WHITENING_PATCHES)

    def draw_patches(chunk: list[np.ndarray], uniforms: np.ndarray, span: slice) -> torch.Tensor:
        return coding.draw_patches(upload_batch(chunk[span], device), uniforms[span])

    patch_chunks = []
    for chunk in front_end.encode_batches(sources, "Drawing patches"):
        uniforms = rng.random((len(chunk), math.ceil(patch_count / len(sources))))
        patch_chunks.append(map_batches(coding, device, chunk, partial(draw_patches, chunk, uniforms)))
    patches = torch.cat(patch_chunks)
    order = send_array(rng.permutation(len(patches))[:patch_count], device)

    def get_patches(span: slice) -> torch.Tensor:
        return patches[order[span]].transpose(0, 1)

    coding.fit_whitening(get_patches(slice(WHITENING_PATCHES)))
    batch_spans = split_range(settings.patches, PATCH_BATCH_SIZE) * settings.count_passes()
    batches = (coding.convert_patches_to_rates(get_patches(span)[None]) for span in batch_spans)
    return TrainingRates(batches, coding.convert_patches_to_rates(get_patches(slice(THRESHOLD_PATCHES))[None]))


def _prepare_sample_rates(
    coding: Coding, front_end: FrontEnd, samples: list[Any], rng: np.random.Generator, device: str
) -> TrainingRates:
    def compute_rates(chunk: list[np.ndarray]) -> torch.Tensor:
        for array in chunk:
            coding.check_shape(array)
        _, rates = next(coding.rates(upload_batch(chunk, device)))
        return rates

    pass_count = coding.settings.count_passes()
    # The thresholds need a permutation even if there is no pass.
    shuffled = [samples[row] for _ in range(max(pass_count, 1)) for row in rng.permutation(len(samples))]
    batches = map(compute_rates, front_end.encode_batches(shuffled[: pass_count * len(samples)], "Encoding"))
    return TrainingRates(batches, compute_rates(front_end.encode(shuffled[:THRESHOLD_SAMPLES])))
