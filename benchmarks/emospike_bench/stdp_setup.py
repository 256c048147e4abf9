"""The briefly trained Diehl–Cook network and the input rates that every engine of an STDP workload gets."""

import copy
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from emospike.data.modalities import ARRAYS, Modality
from emospike.kernels.spec import Geometry
from emospike.models.batches import upload_batch
from emospike.models.stdp.classifier import STDPClassifier
from emospike.models.stdp.coding import IntensityCoding
from emospike.models.stdp.network_builder import build_network
from emospike.models.stdp.settings import StdpSettings
from emospike_bench.inputs import SAMPLE_COUNT, encode_samples, load_enlarged_digits


@dataclass(frozen=True)
class StdpSetup:
    """The `network` that every engine starts from, and (samples, channels, height, width) `samples` of rates in Hz."""

    geometry: Geometry
    settings: StdpSettings
    network: Any
    samples: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """The (banks, patch inputs, features) input weights."""
        return self.network.X_to_Ae.w.numpy()

    @property
    def theta(self) -> np.ndarray:
        """The (banks, features) threshold offsets, in mV."""
        return self.network.Ae.theta.numpy()

    @cached_property
    def mean_rates(self) -> np.ndarray:
        """Each sample's mean input rate, in Hz."""
        return self.samples.reshape(len(self.samples), -1).mean(axis=1)

    def get_rates(self, count: int) -> np.ndarray:
        """Return the rates of `count` samples, which repeat if there are fewer."""
        return self.samples[np.arange(count) % len(self.samples)]

    def copy_network(self, device: str, learning: bool) -> Any:
        """Return a copy of the network on `device`, in training mode if `learning`."""
        return copy.deepcopy(self.network).to(device).train(learning)

    def describe_activity(self, spike_count: float, sample_count: int) -> dict[str, float]:
        """Return the mean input and firing rates in Hz, given the `spike_count` of the first `sample_count` samples."""
        neuron_seconds = sample_count * self.geometry.positions * self.geometry.features * self.settings.time / 1000
        input_hz = np.resize(self.mean_rates, sample_count).mean()
        return {"input_hz": float(input_hz), "firing_hz": float(spike_count) / neuron_seconds}

    def count_total_spikes(self, device: str, sample_count: int, learning: bool) -> float:
        """Return the spikes that a copy of the network fires for the first `sample_count` samples."""
        network = self.copy_network(device, learning)
        present = network.learn if learning else network.count_spikes
        return float(present(self.get_rates(sample_count), self.settings).sum())


@cache
def create_setup(modality: Modality, corpus: str | None) -> StdpSetup:
    """Return the `paper` preset's network for `modality`, with samples of `corpus` or else generated ones."""
    settings, front_end = STDPClassifier(preset="paper").resolve(modality)
    return _create_setup(settings, modality.along_time, encode_samples(front_end, corpus), SAMPLE_COUNT)


@lru_cache(1)
def create_digit_setup(neuron_count: int) -> StdpSetup:
    """Return the `diehl-cook` preset's network with `neuron_count` excitatory neurons, on handwritten digits."""
    settings = STDPClassifier(preset="diehl-cook").resolve(ARRAYS)[0].model_copy(update={"features": neuron_count})
    return _create_setup(settings, along_time=False, encoded=list(load_enlarged_digits(64)), training_count=16)


def _create_setup(
    settings: StdpSettings, along_time: bool, encoded: list[np.ndarray], training_count: int
) -> StdpSetup:
    coding = IntensityCoding(settings, along_time, (encoded[0].shape[0], encoded[0].shape[1]))
    _, flat_rates = next(coding.rates(upload_batch(encoded, "cpu")))
    rates = flat_rates.numpy().reshape(-1, *coding.geometry.input_shape)
    setup = StdpSetup(coding.geometry, settings, build_network(None, coding.geometry, settings, 0), rates)
    setup.network.learn(setup.get_rates(training_count), settings, seed=1)
    return setup
