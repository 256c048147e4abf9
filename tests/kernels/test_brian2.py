import copy

import numpy as np
import pytest
import torch
from bindsnet.network.monitors import Monitor

from emospike.kernels.spec import Geometry
from emospike.models.stdp.settings import StdpSettings
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike_bench.stdp_setup import StdpSetup


@pytest.mark.parametrize("learning", [False, True])
def test_kernel_agrees_with_brian2(learning):
    b2 = pytest.importorskip("brian2")
    from emospike_bench.peers import brian

    b2.prefs.codegen.target = "numpy"
    geometry, settings, rng = (
        Geometry((1, 4, 6), (4, 4), (2, 2), 6),
        StdpSettings(weight_mean=0.8, w_max=2),
        np.random.default_rng(0),
    )
    torch.manual_seed(0)
    spikes = rng.random((300, 24)) < 0.2
    network = DiehlCookNetwork(geometry, settings).train(learning)
    setup = StdpSetup(geometry, settings, copy.deepcopy(network), None)
    network.add_monitor(actual := Monitor(network.Ae, ["v", "s"], 300), "Ae")
    network.run({"X": torch.from_numpy(spikes)}, 300)

    stimulus = b2.TimedArray(spikes.astype(float), b2.ms)
    peer, _, neurons, synapses = brian.build_network(setup, "stimulus(t, i) > 0", learning, stimulus=stimulus)
    peer.add(voltages := b2.StateMonitor(neurons, "v", True, when="end"), fired := b2.SpikeMonitor(neurons))
    peer.run(300 * b2.ms, namespace={})

    assert actual.get("s").sum(dim=0).ravel().tolist() == list(fired.count)
    assert sum(fired.count) > 20
    np.testing.assert_allclose(actual.get("v").flatten(1), voltages.v.T, atol=0.01)
    expected = np.reshape(synapses.w, setup.weights.shape)
    np.testing.assert_allclose(network.X_to_Ae.w, expected * 0.8 / expected.mean(axis=1, keepdims=True), atol=1e-4)
