"""Your own BindsNET connection and learning rule. `fuse` compiles both from their code, as they are."""

import torch
from bindsnet.learning import LearningRule
from bindsnet.network import Network
from bindsnet.network.monitors import Monitor
from bindsnet.network.nodes import Input, LIFNodes
from bindsnet.network.topology import Connection

import emospike


class DepressingConnection(Connection):
    """Each spike uses up 30% of its input's resources, which recover. The current that it causes decays."""

    def __init__(self, source, target, **options):
        super().__init__(source, target, **options)
        self.register_buffer("resources", torch.ones(1, source.n))
        self.register_buffer("current", torch.zeros(1, target.n))

    def compute(self, s):
        released = 0.3 * self.resources * s
        self.resources = self.resources - released + 0.05 * (1 - self.resources)
        self.current = 0.8 * self.current + released @ self.w
        return self.current


class SoftBounded(LearningRule):
    def update(self, **options):
        correlation = (self.source.x - 0.4).t() @ self.target.s.float()
        self.connection.w += self.nu[1] * correlation * (1 - self.connection.w)
        super().update()


torch.manual_seed(0)
network = Network()
network.add_layer(Input(100, traces=True), "X")
network.add_layer(LIFNodes(20, traces=True), "Y")
connection = DepressingConnection(network.X, network.Y, update_rule=SoftBounded, nu=0.01, wmin=0.0, wmax=1.0)
network.add_connection(connection, "X", "Y")
network.add_monitor(monitor := Monitor(network.Y, ["s"]), "Y")

emospike.fuse(network, strict=True)
network.run({"X": torch.rand(500, 1, 100) < 0.05}, time=500)  # synthetic
print(f"{int(monitor.get('s').sum())} spikes, and a mean weight of {float(connection.w.mean()):.2f}")
