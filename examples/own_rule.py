"""Your own learning rule, as arithmetic at a spike. It is compiled into the network's kernel.

emospike eval DATA --model stdp --model examples/own_rule.py:model
"""

import emospike
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.snn.rules import SpikeRule


class Instar(SpikeRule):
    """A neuron that fires moves its weights toward what it has just seen."""

    def on_post(self, w, pre_trace):
        return self.nu[1] * (pre_trace - 20 * w)


def make_network(geometry, dynamics):
    return DiehlCookNetwork(geometry, dynamics, update_rule=Instar, nu=0.002)


model = emospike.STDPClassifier(network=make_network)

if __name__ == "__main__":
    print(emospike.evaluate("demo-faces", {"stdp": emospike.STDPClassifier(), "instar": model}, folds=2).table)
