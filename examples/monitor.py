"""Record a trained network's spikes and voltages with a stock BindsNET Monitor."""

from bindsnet.network.monitors import Monitor

import emospike

data = emospike.load_dataset("demo-faces")  # synthetic
model = emospike.STDPClassifier(preset="paper").fit(data.samples[:100], data.labels[:100])

network = model.network_
monitor = Monitor(network.layers["Ae"], ["s", "v"], time=350)
network.add_monitor(monitor, "excitatory")
network.run(model.spike_inputs(data.samples[-1]), time=350)

voltages = monitor.get("v")  # steps, batch, positions, features
print(f"{int(monitor.get('s').sum())} spikes; voltages {tuple(voltages.shape)}, up to {voltages.max():.1f} mV")
