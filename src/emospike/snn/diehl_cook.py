"""The Diehl–Cook `Network`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from bindsnet.network.nodes import Nodes

from emospike.errors import EmospikeError
from emospike.kernels.spec import Dynamics, Geometry
from emospike.snn.base_classes import Stimulus
from emospike.snn.conductance import (
    ConductanceNodes,
    LateralInhibition,
    OneToOneConnection,
    PatchConnection,
    RelayNodes,
)
from emospike.snn.fusion.network import FusedNetwork


class DiehlCookNetwork(FusedNetwork):
    """Layers `X` (input), `Ae` (excitatory) and `Ai` (inhibitory), named as in BindsNET's own Diehl–Cook model.

    `neurons` is the class of `Ae`: a subclass of `ConductanceNodes`, any BindsNET `Nodes`, or a `partial` of one.
    `weights` (banks, inputs, features) and `theta` (banks, features) are initial values. `options` are passed to the
    `PatchConnection` from `X`, as in `update_rule=PostPre, nu=(1e-4, 1e-2)`.
    """

    def __init__(
        self,
        geometry: Geometry,
        dynamics: Dynamics | None = None,
        weights: torch.Tensor | np.ndarray | None = None,
        theta: torch.Tensor | np.ndarray | None = None,
        neurons: Callable[..., Nodes] = ConductanceNodes,
        **options: Any,
    ) -> None:
        dynamics = dynamics or Dynamics()
        super().__init__(dt=dynamics.dt)
        self.geometry = geometry
        shape = [geometry.positions, geometry.features]
        inputs = Stimulus(shape=geometry.input_shape, traces=True, traces_additive=True, tc_trace=dynamics.tau_trace)
        neuron_class = getattr(neurons, "func", neurons)  # unwraps a `partial`
        is_conductance = isinstance(neuron_class, type) and issubclass(neuron_class, ConductanceNodes)
        excitatory = neurons(geometry, dynamics, theta) if is_conductance else neurons(shape=shape, traces=True)
        inhibitory = RelayNodes(dynamics.inhibition_delay, shape=shape, traces=True)
        self.add_layer(inputs, "X")
        self.add_layer(excitatory, "Ae")
        self.add_layer(inhibitory, "Ai")
        self.add_connection(PatchConnection(inputs, excitatory, weights, geometry, dynamics, **options), "X", "Ae")
        self.add_connection(OneToOneConnection(excitatory, inhibitory), "Ae", "Ai")
        self.add_connection(LateralInhibition(inhibitory, excitatory, dynamics.inhibition), "Ai", "Ae")

    def _prepare_inputs(self, inputs: dict[str, torch.Tensor], step_count: int) -> dict[str, torch.Tensor]:
        """Reshape the spikes for `X`, which may be flat and may lack the batch axis."""
        if "X" in inputs:
            spikes = inputs["X"]
            shape = self.geometry.input_shape
            has_all_steps = spikes.ndim >= 2 and len(spikes) >= step_count
            if not has_all_steps or self.X.n not in (spikes[0].numel(), spikes[0, 0].numel()):
                raise EmospikeError(f"input X is {tuple(spikes.shape)}, not ({step_count}, batch, *{shape})")
            inputs = inputs | {"X": spikes.reshape(len(spikes), -1, *shape).to(self.X.s.device)}
        return super()._prepare_inputs(inputs, step_count)
