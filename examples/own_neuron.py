"""Your own neuron, with a variable of its own. The kernel is written from its `forward`.

emospike eval DATA --model stdp --model examples/own_neuron.py:model
"""

import emospike
from emospike.snn.conductance import ConductanceNodes
from emospike.snn.diehl_cook import DiehlCookNetwork


class TiringNodes(ConductanceNodes):
    """Each spike raises the threshold by 2 mV, which wears off within a few steps."""

    variables = ("fatigue",)

    def threshold(self):
        return super().threshold() + self.fatigue

    def forward(self, x):
        super().forward(x)
        self.fatigue = 0.7 * self.fatigue + 2.0 * self.s


def make_network(geometry, dynamics):
    return DiehlCookNetwork(geometry, dynamics, neurons=TiringNodes)


model = emospike.STDPClassifier(network=make_network)

if __name__ == "__main__":
    print(emospike.evaluate("demo-faces", {"stdp": emospike.STDPClassifier(), "tiring": model}, folds=2).table)
