"""The Diehl–Cook network in Brian2's language, sharing no equations with emospike.

It gets its cheapest options: float32, only the inputs that a patch covers, one lazy trace an input, inhibition with no
inhibitory layer, and no rescaling of weights between samples.
"""

from tempfile import TemporaryDirectory
from typing import Any

import brian2 as b2
import numpy as np

from emospike.kernels.spec import Dynamics
from emospike_bench.stdp_setup import StdpSetup
from emospike_bench.timing import Run

INPUT_VARIABLES = "x : 1\nlast : second\nchance : 1"
INPUT_SPIKE = "x = x * exp((last - t) / tau_trace) + 1\nlast = t"
NEURON_STEP = """
free = int(timestep(t - last, dt) > refractory_steps)
v += free * ((tau * v + rest + g_e * e_exc + g_i * e_inh) / (tau + 1 + g_e + g_i) - v)
g_e *= g_e_decay
g_i *= g_i_decay
"""
STDP = """
trace = x_pre * exp((last_pre - t) / tau_trace)
w = clip(w + learning_rate * (trace - trace_target) * (w_max - w), 0, w_max)
"""


def build_network(
    setup: StdpSetup, spike_condition: str, learning: bool, **namespace: Any
) -> tuple[Any, Any, Any, Any]:
    """Return the network, its inputs (in `list_covered_inputs` order), its neurons and its plastic synapses."""
    geometry, settings = setup.geometry, setup.settings
    b2.defaultclock.dt = settings.dt * b2.ms
    namespace |= (
        settings.model_dump(include=set(Dynamics.model_fields))
        | settings.compute_constants()._asdict()
        | {"tau_trace": settings.tau_trace * b2.ms}
    )
    sources = np.searchsorted(list_covered_inputs(setup), geometry.receptive_fields)
    inputs = b2.NeuronGroup(
        sources.max() + 1, INPUT_VARIABLES, threshold=spike_condition, reset=INPUT_SPIKE, namespace=namespace
    )
    inputs.resetter["spike"].when = "after_thresholds"
    neuron_indices = np.arange(setup.theta.size).reshape(setup.theta.shape)
    neurons = b2.NeuronGroup(
        neuron_indices.size,
        "v : 1\ng_e : 1\ng_i : 1\ntheta : 1\nlast : second",
        threshold="v > threshold + theta",
        reset="v = reset\nlast = t" + "\ntheta += theta_plus" * learning,
        namespace=namespace,
    )
    neurons.run_regularly(NEURON_STEP, when="groups")
    neurons.v, neurons.theta, neurons.last = settings.rest, setup.theta.ravel(), -b2.second
    synapses = b2.Synapses(
        inputs,
        neurons,
        "w : 1",
        on_pre="g_e_post += w * g_e_share",
        on_post=STDP if learning else None,
        namespace=namespace,
    )
    pre, post = np.broadcast_arrays(sources[:, :, None], neuron_indices[:, None, :])
    synapses.connect(i=pre.ravel(), j=post.ravel())
    synapses.w = setup.weights.ravel()
    if learning:
        synapses.post.order = synapses.pre.order - 1
    lateral = b2.Synapses(
        neurons, neurons, on_pre="g_i_post += inhibition * g_i_share", delay=settings.dt * b2.ms, namespace=namespace
    )
    pre, post = np.broadcast_arrays(neuron_indices[:, :, None], neuron_indices[:, None, :])
    lateral.connect(i=pre[pre != post], j=post[pre != post])
    return b2.Network(inputs, neurons, synapses, lateral), inputs, neurons, synapses


def list_covered_inputs(setup: StdpSetup) -> np.ndarray:
    """Return the sorted indices of the inputs that lie in any patch."""
    return np.unique(setup.geometry.receptive_fields)


def activate_standalone(device: str, threads: int) -> None:
    """Start a new float32 simulation in C++ mode, or for a GPU `device` in Brian2CUDA's."""
    b2.BrianLogger.log_level_error()
    if device != "cpu":
        import brian2cuda  # noqa: F401  (registers the device and its preferences)

        b2.prefs.devices.cuda_standalone.cuda_backend.gpu_id = int(device.partition(":")[2])
    b2.set_device("cpp_standalone" if device == "cpu" else "cuda_standalone", build_on_run=False)
    b2.device.reinit()
    b2.device.activate(build_on_run=False)
    b2.prefs.core.default_float_dtype = np.float32
    b2.prefs.devices.cpp_standalone.openmp_threads = threads if threads > 1 else 0


def build_standalone(setup: StdpSetup, device: str, sample_count: int, learning: bool, threads: int = 1) -> Run:
    """Return a run that is compiled to C++, or by Brian2CUDA for a GPU. Its time excludes building and loading."""
    directory, settings = TemporaryDirectory(), setup.settings
    activate_standalone(device, threads)
    rates = setup.get_rates(sample_count).reshape(sample_count, -1)[:, list_covered_inputs(setup)]
    probabilities = rates * settings.compute_gain(settings.dt, 0)
    stimulus = b2.TimedArray(probabilities.astype(float), settings.time * b2.ms)
    network, inputs, neurons, _ = build_network(setup, "rand() < probability", learning, stimulus=stimulus)
    network.add(monitor := b2.SpikeMonitor(neurons, record=False))
    inputs.run_regularly("probability = stimulus(t, i)\nx = 0", settings.time * b2.ms)
    neurons.run_regularly("v = rest\ng_e = 0\ng_i = 0", settings.time * b2.ms)
    network.run(sample_count * settings.time * b2.ms, namespace={})
    b2.device.build(directory.name, run=False)

    def run() -> dict[str, float]:
        b2.device.run(directory.name, with_output=False)
        return setup.describe_activity(np.sum(monitor.count[:]), sample_count) | {"seconds": b2.device._last_run_time}

    return run
