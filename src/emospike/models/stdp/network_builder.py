"""Build the model's network, stock or user-defined, and switch it from learning to testing."""

import copy
import inspect
import math
from collections.abc import Callable

import numpy as np
import torch

from emospike.errors import EmospikeError
from emospike.kernels.spec import Dynamics, Geometry
from emospike.models.stdp.settings import TEST_NEURON_SETTINGS, StdpSettings
from emospike.snn.conductance import ConductanceNodes, PatchConnection
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.snn.fusion.network import FusedNetwork, Network, fuse
from emospike.snn.fusion.presentation import get_input_layers, get_output_layers

# None for the stock network, a network to copy, or a function that takes no arguments or `(geometry, dynamics)`.
type NetworkSource = Network | Callable[..., Network] | None


def draw_initial_weights(geometry: Geometry, weight_mean: float, rng: np.random.Generator) -> np.ndarray:
    """Return positive (banks, inputs, features) weights, which average `weight_mean` for each neuron."""
    weights = rng.random(geometry.weight_shape, np.float32) + np.float32(0.01)
    weights *= np.float32(weight_mean) / weights.mean(axis=1, keepdims=True)
    return weights


def build_network(
    source: NetworkSource, geometry: Geometry, settings: StdpSettings, seed: int, weights: np.ndarray | None = None
) -> FusedNetwork:
    """Create a network from `source` with torch's generator set to `seed`, check it against `geometry`, and fuse it.

    `weights` are the initial weights of the stock network, and are ignored for any other.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = _create_network(source, geometry, Dynamics.from_settings(settings), weights)
    if not isinstance(network, Network):
        raise EmospikeError(f"network: needs a bindsnet Network, or a function that makes one, not {network!r:.60}")
    input_sizes = [network.layers[name].n for name in get_input_layers(network)]
    if input_sizes != [math.prod(geometry.input_shape)]:
        raise EmospikeError(
            f"network: needs one Input layer of shape {geometry.input_shape}, but its inputs have {input_sizes} neurons"
        )
    get_output_layers(network, settings.layers)  # raises an error for an unknown layer name
    return fuse(network, getattr(network, "strict", False))


def _create_network(
    source: NetworkSource, geometry: Geometry, dynamics: Dynamics, weights: np.ndarray | None
) -> object:
    if source is None:
        return DiehlCookNetwork(geometry, dynamics, weights)
    if isinstance(source, Network):
        return copy.deepcopy(source)
    if not callable(source):
        return source
    return source(geometry, dynamics) if inspect.signature(source).parameters else source()


def prepare_for_testing(network: Network, settings: StdpSettings) -> None:
    """Stop learning in `network`, and apply the `test_*` values of `settings` to its conductance neurons.

    A layer keeps any value that already differs from the one in `settings`.
    """
    network.train(False)
    test_settings = settings.get_test_presentation()
    for layer in network.layers.values():
        if isinstance(layer, ConductanceNodes):
            inherited = [key for key in TEST_NEURON_SETTINGS if getattr(layer.dynamics, key) == getattr(settings, key)]
            layer.dynamics = layer.dynamics.model_copy(update={key: getattr(test_settings, key) for key in inherited})


def set_thresholds(network: Network, rates: torch.Tensor, active_share: float) -> None:
    """Set each neuron's threshold so that its steady-state voltage exceeds it for `active_share` of `rates`.

    This is homeostasis in closed form. `rates` is (presentations, inputs), in Hz. Only conductance neurons with a
    `PatchConnection` from the input layer are changed.
    """
    input_layers = get_input_layers(network)
    for (source, _), connection in network.connections.items():
        is_patch_input = source in input_layers and isinstance(connection, PatchConnection)
        if is_patch_input and isinstance(connection.target, ConductanceNodes):
            _set_layer_thresholds(connection.target, connection, rates, active_share)


def _set_layer_thresholds(
    layer: ConductanceNodes, connection: PatchConnection, rates: torch.Tensor, active_share: float
) -> None:
    dynamics = layer.dynamics
    constants = dynamics.compute_constants()
    spike_probabilities = (rates * (dynamics.dt / 1000)).clamp(max=1)
    conductance_per_weight = spike_probabilities * (constants.g_e_share / (1 - constants.g_e_decay))
    min_threshold = max(dynamics.rest, dynamics.reset) + 0.1
    for bank, fields in enumerate(connection.fields.unflatten(0, (len(connection.w), -1))):
        g_e = conductance_per_weight[:, fields].flatten(0, 1) @ connection.w[bank]
        steady_voltages = (dynamics.rest + g_e * dynamics.e_exc) / (1 + g_e)
        rank = round((1 - active_share) * (len(g_e) - 1))
        thresholds = steady_voltages.sort(dim=0).values[rank].clamp(min=min_threshold)
        layer.theta[bank] = thresholds - dynamics.threshold
