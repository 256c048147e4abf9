"""SEEN's neuron in SpikingJelly."""

from typing import Any

from emospike.kernels.spec import Lif


def create_spikingjelly_neurons(lif: Lif, is_cuda: bool, stores_potentials: bool = False) -> Any:
    """Return a layer in multi-step mode.

    SpikingJelly's Triton kernels lack the rectangular surrogate gradient, and would give way to its slow step loop. So
    on a GPU it gets the cheapest surrogate that they have. The forward pass is the same.
    """
    from spikingjelly.activation_based import neuron, surrogate

    return neuron.LIFNode(
        tau=1 / (1 - lif.decay),
        decay_input=False,
        v_threshold=lif.threshold,
        surrogate_function=surrogate.PiecewiseQuadratic() if is_cuda else surrogate.Rect(),
        step_mode="m",
        store_v_seq=stores_potentials,
    )
