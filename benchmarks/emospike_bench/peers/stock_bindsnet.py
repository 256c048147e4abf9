"""The face network from stock BindsNET parts.

BindsNET has no conductance neuron, so this is its current-based `DiehlAndCookNodes`, with weights scaled to match.
It gets its cheapest options: inhibition by a 1 × 1 convolution with no inhibitory layer, and only post-synaptic STDP.
"""

import torch
from bindsnet.encoding import bernoulli
from bindsnet.learning import PostPre
from bindsnet.network import Network
from bindsnet.network.monitors import Monitor
from bindsnet.network.nodes import DiehlAndCookNodes, Input
from bindsnet.network.topology import Conv2dConnection, LocalConnection2D

from emospike_bench.stdp_setup import StdpSetup
from emospike_bench.timing import Run

# The millivolts that a spike through a weight of 1, and an inhibitory spike, move a conductance neuron by.
EXCITATION, INHIBITION = 0.57, -10.0
RULE_OPTIONS = {"update_rule": PostPre, "nu": (0, 1e-4), "wmin": 0.0, "wmax": 1.0, "reduction": torch.sum}


def prepare_local_network(setup: StdpSetup, device: str, batch_size: int, learning: bool) -> Run:
    """Return a run of `batch_size` samples, which starts from the setup's weights and thresholds."""
    geometry, settings = setup.geometry, setup.settings
    steps = settings.count_steps(settings.dt)
    network, features = Network(settings.dt), geometry.features
    inputs = Input(shape=geometry.input_shape, traces=learning)
    neurons = DiehlAndCookNodes(
        shape=(features, *geometry.grid), traces=learning, one_spike=False, lbound=settings.e_inh
    )
    rule = RULE_OPTIONS if learning else {}
    norm = EXCITATION * settings.weight_mean * geometry.patch_inputs if learning else None
    synapses = LocalConnection2D(inputs, neurons, geometry.patch, geometry.stride, features, norm=norm, **rule)
    lateral = Conv2dConnection(neurons, neurons, 1, w=INHIBITION * (1 - torch.eye(features))[..., None, None])
    network.add_layer(inputs, "X")
    network.add_layer(neurons, "Y")
    network.add_connection(synapses, "X", "Y")
    network.add_connection(lateral, "Y", "Y")
    network.add_monitor(monitor := Monitor(neurons, ["s"], steps, device=device), "Y")
    network.to(device).train(learning)
    weights = EXCITATION * torch.from_numpy(setup.weights).permute(2, 0, 1).reshape(synapses.w.shape)
    probabilities = torch.from_numpy(setup.get_rates(batch_size) * settings.compute_gain(settings.dt, 0)).to(device)

    @torch.no_grad()
    def run() -> dict[str, float]:
        synapses.w.copy_(weights)
        neurons.theta.copy_(torch.from_numpy(setup.theta.T).reshape(neurons.shape))
        network.reset_state_variables()
        network.run({"X": bernoulli(probabilities, settings.time, settings.dt, device)}, settings.time)
        return setup.describe_activity(monitor.get("s").sum(), batch_size)

    return run
