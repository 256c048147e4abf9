"""Run a stock BindsNET model as one compiled kernel."""

import torch
from bindsnet.encoding import poisson
from bindsnet.models import DiehlAndCook2015
from bindsnet.network.monitors import Monitor

import emospike

torch.manual_seed(0)
network = emospike.fuse(DiehlAndCook2015(n_inpt=784, n_neurons=100), strict=True)
network.add_monitor(monitor := Monitor(network.layers["Ae"], ["s"], time=250), "Ae")
rates = 128 * torch.rand(200, 784) * (torch.rand(200, 784) < 0.2)  # synthetic, in Hz

network.run({"X": poisson(rates[0], time=250)}, time=250)  # as ever
print(f"{int(monitor.get('s').sum())} spikes for one sample")

del network.monitors["Ae"]
network.learn(rates)  # many samples in one call
print("counts:", tuple(network.count_spikes(rates).shape))
print(f"the kernel has {len(network.kernel_source().splitlines())} lines")
