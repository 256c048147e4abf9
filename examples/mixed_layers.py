"""Put stock BindsNET parts on top of a Diehl–Cook network. They become part of its kernel."""

import torch
from bindsnet.network.monitors import Monitor
from bindsnet.network.nodes import LIFNodes
from bindsnet.network.topology import Connection

from emospike.kernels.spec import Geometry
from emospike.snn.diehl_cook import DiehlCookNetwork

torch.manual_seed(0)
network = DiehlCookNetwork(Geometry(input_shape=(1, 28, 28), patch=(14, 14), stride=(14, 14), features=10))
excitatory, readout = network.layers["Ae"], LIFNodes(n=5)
network.add_layer(readout, "readout")
network.add_connection(Connection(excitatory, readout, w=10 * torch.rand(excitatory.n, readout.n)), "Ae", "readout")
network.add_monitor(Monitor(readout, ["s"], time=200), "readout")

network.run({"X": torch.rand(200, 1, 1, 28, 28) < 0.06}, time=200)
print(f"{int(network.monitors['readout'].get('s').sum())} spikes in the readout")
