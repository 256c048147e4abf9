"""Choose the devices on which `stdp` learns and counts spikes, from trials on copies of its network."""

import copy
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from emospike.encoders.front_end import FrontEnd
from emospike.models.stdp.features import FeatureExtractor
from emospike.models.stdp.learning import count_presentations, learn_features, learn_from_rates, prepare_rates
from emospike.snn import state
from emospike.utils import devices
from emospike.utils.device_selection import Trial, Workload, choose_device

# How many samples and patches the trials are drawn from.
TRIAL_SAMPLES = 16
TRIAL_PATCHES = 1024
LEARNING_TRIAL_SIZES = (16, 128, 1024)
COUNTING_TRIAL_SIZES = (16, 128, 1024)
# With the network's structure, these settings determine the cost of a sample.
COST_SETTINGS = {"coding", "code", "rate", "time", "test_time", "dt", "min_spikes", "mirror", "bypass", "k_means"}


class FitDevices(NamedTuple):
    """The devices for STDP and for counting spikes. `counting` is also the device of the coding and the readout."""

    learning: str
    counting: str


def may_use_gpu(requested: str) -> bool:
    """Return whether the `requested` device leaves a choice between the CPU and a GPU."""
    return devices.is_auto(requested) and devices.count_gpus() > 0


def choose_fit_devices(
    requested: str, untrained: FeatureExtractor, front_end: FrontEnd, samples: list[Any], labelled: bool
) -> FitDevices:
    """Choose the devices for fitting `untrained` to `samples`. Only a `labelled` fit counts spikes."""
    if not may_use_gpu(requested):
        device = devices.resolve_device(requested)
        return FitDevices(device, device)
    trial_samples = select_trial_samples(samples)

    def copy_for_short_fit() -> FeatureExtractor:
        extractor = _copy_extractor(untrained, "cpu")
        settings = extractor.coding.settings
        changes = {"epochs": 1, "patches": max(TRIAL_PATCHES, settings.features)}
        extractor.coding.settings = settings.model_copy(update=changes)
        return extractor

    @cache
    def get_trial_rates() -> torch.Tensor:
        coding = copy_for_short_fit().coding
        return prepare_rates(coding, front_end, trial_samples, np.random.default_rng(0), "cpu").subset

    def prepare_learning_trial(device: str) -> Trial:
        extractor = _copy_extractor(untrained, device)
        rates = get_trial_rates().to(device)

        def run_trial(size: int) -> None:
            batch = rates[torch.arange(size, device=device) % len(rates)]
            learn_from_rates(extractor.network, extractor.coding.settings, [batch], size, extractor.seed)

        return run_trial

    @cache
    def get_trial_fit() -> FeatureExtractor:
        extractor = copy_for_short_fit()
        rng = np.random.default_rng(0)
        learn_features(extractor.network, extractor.coding, front_end, trial_samples, extractor.seed, rng, "cpu", "cpu")
        return extractor

    presentation_count = count_presentations(untrained.coding, len(samples))
    learning = Workload(
        "STDP learning", _get_signature(untrained), presentation_count, prepare_learning_trial, LEARNING_TRIAL_SIZES
    )
    learning_device = choose_device(requested, learning) if presentation_count else "cpu"
    if not labelled:
        return FitDevices(learning_device, learning_device)
    encoded = front_end.encode(trial_samples)
    counting = _create_counting_workload(
        untrained, get_trial_fit, encoded, len(samples), front_end.modality.max_batch_size
    )
    return FitDevices(learning_device, choose_device(requested, counting))


def choose_counting_device(
    trained: FeatureExtractor, encoded: list[np.ndarray], sample_count: int, batch_size: int
) -> str:
    """Choose the device for `sample_count` samples like those in `encoded`, in batches of `batch_size`."""
    return choose_device("auto", _create_counting_workload(trained, lambda: trained, encoded, sample_count, batch_size))


def select_trial_samples(samples: list[Any]) -> list[Any]:
    """Return at most `TRIAL_SAMPLES` of `samples`, evenly spaced."""
    return samples[:: math.ceil(len(samples) / TRIAL_SAMPLES)]


def _create_counting_workload(
    extractor: FeatureExtractor,
    get_trained: Callable[[], FeatureExtractor],
    encoded: list[np.ndarray],
    sample_count: int,
    batch_size: int,
) -> Workload:
    def prepare_trial(device: str) -> Trial:
        copied = _copy_extractor(get_trained(), device)
        return lambda size: copied([encoded[index % len(encoded)] for index in range(size)])

    # Recordings vary in length, so their mean size counts only to the nearest power of 2.
    size_exponent = round(math.log2(np.mean([array.size for array in encoded])))
    signature = _get_signature(extractor), size_exponent
    trial_sizes = tuple(size for size in COUNTING_TRIAL_SIZES if size <= batch_size)
    return Workload("Spike counting", signature, sample_count, prepare_trial, trial_sizes)


def _copy_extractor(extractor: FeatureExtractor, device: str) -> FeatureExtractor:
    """Return a copy on `device`, without the network's monitors."""
    network = copy.deepcopy(extractor.network, {id(extractor.network.monitors): {}})
    return FeatureExtractor(network.to(device), copy.deepcopy(extractor.coding).to(device), extractor.seed)


def _get_signature(extractor: FeatureExtractor) -> tuple[Any, ...]:
    layer_sizes = {name: int(layer.n) for name, layer in extractor.network.layers.items()}
    settings = extractor.coding.settings.model_dump(mode="json", include=COST_SETTINGS)
    return state.describe_structure(extractor.network), layer_sizes, repr(extractor.coding.geometry), settings
