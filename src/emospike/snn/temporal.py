"""The BindsNET network of a `TemporalModel`, whose connections carry state from one step to the next."""

from typing import Any

import torch
from bindsnet.network.nodes import Nodes

from emospike.snn.modules.temporal_model import StreamModule
from emospike.snn.surrogate import ConvLIFNetwork, ModuleConnection


class StreamConnection(ModuleConnection):
    """Synapses computed by a `StreamModule`, whose state lasts until the network is reset."""

    module: Any

    def __init__(self, source: Nodes, target: Nodes, module: Any) -> None:
        super().__init__(source, target, module)
        self._state: torch.Tensor | None = None

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        s = s.to(self.target.v.dtype)
        if self._state is None or len(self._state) != len(s):
            self._state = self.module.create_state(s)
        current, self._state = self.step(s, self._state)
        return current

    def step(self, s: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the target's (batch, *shape) input current for one step of spikes `s`, and the state after `state`."""
        current, state = self.module(s, state)
        return current.reshape(len(s), *self.target.shape), state

    def reset_state_variables(self) -> None:
        self._state = None


class TemporalLIFNetwork(ConvLIFNetwork):
    """A `ConvLIFNetwork` for a `TemporalModel`. A layer's shape is (channels, rows, bands), with a row an instant.

    The loss needs only the mean of the output over the steps. So in training mode, unless the network is monitored or
    modified, a call returns that mean as a single step, in half the time.
    """

    connection_class = StreamConnection

    def _run_layer_by_layer(self, views: torch.Tensor) -> torch.Tensor:
        """Run each layer on the whole stream, with the steps concatenated along the rows."""
        step_count, batch_size = views.shape[:2]
        states = {"X": (views[:, :, None], views[:, :, None])}
        # Each layer's spikes, as (batch, channels, steps × rows, bands).
        streams = {"X": views.transpose(0, 1).flatten(1, 2)[:, None]}
        readouts = []
        for (source, target), connection in self.connections.items():
            if target == "output":
                readouts.append((connection.module, streams[source]))
                continue
            current = _run_stream(connection.module, streams[source])
            # (steps, batch, rows, bands, channels)
            current = current.movedim(1, -1).unflatten(1, (step_count, -1)).transpose(0, 1)
            spikes, potentials = connection.target.scan(current)
            states[target] = spikes.movedim(-1, 2), potentials.movedim(-1, 2)
            streams[target] = spikes.transpose(0, 1).flatten(1, 2).movedim(-1, 1)

        if self.training and not self.monitors and not self.output.lif.decay:
            return torch.stack([readout.compute_mean_output(stream) for readout, stream in readouts]).sum(dim=0)
        currents = torch.stack([_run_stream(readout, stream) for readout, stream in readouts])
        states["output"] = self.output.scan(currents.sum(dim=0))
        if self.monitors:
            self._replay_to_monitors(states, step_count, batch_size)
        return states["output"][1]


def _run_stream(module: StreamModule, stream: torch.Tensor) -> torch.Tensor:
    output, _ = module(stream, module.create_state(stream))
    return output
