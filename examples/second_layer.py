"""A second STDP layer of stock BindsNET parts, which combines the first one's scales. The readout sees both.

emospike eval DATA --model stdp --model examples/second_layer.py:model
"""

from bindsnet.learning import PostPre
from bindsnet.network.nodes import AdaptiveLIFNodes
from bindsnet.network.topology import Connection

import emospike
from emospike.snn.diehl_cook import DiehlCookNetwork


def make_network(geometry, dynamics):
    network = DiehlCookNetwork(geometry, dynamics)
    first, second = network.layers["Ae"], AdaptiveLIFNodes(n=32, traces=True, refrac=0, theta_plus=0.01)
    network.add_layer(second, "second")
    synapses = Connection(first, second, update_rule=PostPre, nu=(0.01, 0.05), wmin=0.0, wmax=15.0, norm=2.0 * first.n)
    network.add_connection(synapses, "Ae", "second")
    return network


model = emospike.STDPClassifier(network=make_network)

if __name__ == "__main__":
    print(emospike.evaluate("demo-faces", {"stdp": emospike.STDPClassifier(), "two layers": model}, folds=2).table)
