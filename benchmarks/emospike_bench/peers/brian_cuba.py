"""The CUBA network in Brian2's C++ mode, in float32 and with exact integration."""

from tempfile import TemporaryDirectory

import brian2 as b2
import numpy as np

from emospike_bench.peers.brian import activate_standalone
from emospike_bench.timing import Run
from emospike_bench.workloads import cuba

EQUATIONS = """
dv/dt = (excitatory + inhibitory + rest - v) / membrane_tau : 1 (unless refractory)
dexcitatory/dt = -excitatory / excitatory_tau : 1
dinhibitory/dt = -inhibitory / inhibitory_tau : 1
"""


def build_standalone(model: cuba.Model, threads: int) -> Run:
    """The time is Brian2's own figure for the simulation, without building or loading."""
    directory = TemporaryDirectory()
    activate_standalone("cpu", threads)
    b2.defaultclock.dt = cuba.DT * b2.ms
    populations = {"excitatory": model.excitatory, "inhibitory": model.inhibitory}
    constants = {"rest": cuba.REST, "membrane_tau": cuba.MEMBRANE_TAU * b2.ms}
    constants |= {f"{name}_tau": population.tau * b2.ms for name, population in populations.items()}
    neurons = b2.NeuronGroup(
        len(model.voltages),
        EQUATIONS,
        threshold=f"v > {cuba.THRESHOLD}",
        reset=f"v = {cuba.RESET}",
        refractory=cuba.REFRACTORY_PERIOD * b2.ms,
        method="exact",
        namespace=constants,
    )
    neurons.v = model.voltages
    monitor = b2.SpikeMonitor(neurons, record=False)
    network = b2.Network(neurons, monitor)
    for name, population in populations.items():
        synapses = b2.Synapses(neurons, neurons, on_pre=f"{name}_post += {population.weight}")
        synapses.connect(i=population.sources, j=population.targets)
        synapses.delay = population.delays * b2.ms
        network.add(synapses)
    network.run(cuba.DURATION * b2.ms, namespace={})
    b2.device.build(directory.name, run=False)

    def run() -> dict[str, float]:
        b2.device.run(directory.name, with_output=False)
        firing_hz = float(np.mean(monitor.count[:])) * 1000 / cuba.DURATION
        return {"firing_hz": firing_hz, "seconds": b2.device._last_run_time}

    return run
