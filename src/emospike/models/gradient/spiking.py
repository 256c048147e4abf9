"""The base estimator of `lif` and `seen`, which train and predict by calling their BindsNET network."""

from collections import Counter
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import torch

from emospike.models.base import Arrays
from emospike.models.gradient.classifier import GradientClassifier
from emospike.snn.fusion.presentation import get_input_layers
from emospike.snn.surrogate import FeedforwardNetwork


class SurrogateClassifier(GradientClassifier):
    """Wraps `module_`, which holds the weights, in the BindsNET network `network_`."""

    def _create_network(self) -> FeedforwardNetwork:
        """Return a new network around `module_`."""
        raise NotImplementedError

    def _get_layer_inputs(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Convert the arguments of `network_(...)` to the `inputs` of `network_.run`."""
        raise NotImplementedError

    def _can_lesion(self, weight_name: str) -> bool:
        raise NotImplementedError

    def _get_network(self) -> torch.nn.Module:
        return self.network_

    def _initialize_module(self, shape: tuple[int, ...], device: str) -> None:
        if self._copy_network():
            self.module_ = self.network_.model
        else:
            super()._initialize_module(shape, device)
            self._set_network(self._create_network().to(device))

    def _copy_module(self) -> None:
        self._copy_network()
        self.module_ = self.network_.model

    def _create_spike_inputs(self, encoded: np.ndarray) -> dict[str, torch.Tensor]:
        inputs, _ = next(self.create_test_inputs([encoded]))
        return self._get_layer_inputs(*inputs)

    def measure_activity(self, encoded: list[np.ndarray]) -> dict[str, float]:
        """Add the hidden layers' mean spike count, and the sparsity of their spikes."""
        network = self.network_
        excluded_names = {"output", *get_input_layers(network)}
        hidden_layers = [layer for name, layer in network.layers.items() if name not in excluded_names]
        counts = Counter[str]()

        def count_spikes() -> None:
            for layer in hidden_layers:
                counts.update(
                    spikes=int(layer.s.sum()), active=int(layer.s.count_nonzero()), neuron_steps=layer.s.numel()
                )

        user_monitors = network.monitors
        network.monitors = {"spike_counter": SimpleNamespace(record=count_spikes, reset_state_variables=lambda: None)}
        try:
            cost = super().measure_activity(encoded)
        finally:
            network.monitors = user_monitors
        if not self.spiking:
            return cost
        return cost | {
            "spikes": counts["spikes"] / len(encoded),
            "activation_sparsity": 1 - counts["active"] / counts["neuron_steps"],
        }

    def get_synapses(self, arrays: Arrays) -> Iterable[np.ndarray]:
        weights = [array for name, array in arrays.items() if array.ndim > 1 and self._can_lesion(name)]
        return [weight.reshape(len(weight), -1) for weight in weights]

    def get_arrays(self) -> Arrays:
        return super().get_arrays() | self._encode_network_description()

    def set_arrays(self, arrays: Arrays) -> None:
        super().set_arrays({name: array for name, array in arrays.items() if name != "described"})
        self._restore_constants(arrays)
