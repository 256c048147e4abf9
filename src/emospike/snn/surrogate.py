"""BindsNET parts for networks that train by backpropagation through SEEN's LIF neurons."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
from bindsnet.network import Network
from bindsnet.network.nodes import Nodes

from emospike.kernels.equations import lif_charge
from emospike.kernels.spec import Lif
from emospike.snn.base_classes import Connection, Stimulus
from emospike.snn.modules.conv_model import ConvModel, flatten_steps
from emospike.snn.modules.cuda_graphs import InferenceGraphs, run_concurrently
from emospike.snn.modules.normed_scan import ends_in_plain_norm, run_normed_scan
from emospike.snn.modules.scan import LIF, compute_spikes, lif_scan, promote_to_float32
from emospike.snn.modules.temporal_model import TemporalModel

# The attributes of a network, layer or connection that a user can replace to change what it computes.
PATCHABLE_ATTRIBUTES = "run", "forward", "step", "compute", "update", "normalize", "module"
UNREACHABLE_THRESHOLD = 1e30


class SurrogateLIFNodes(Nodes):
    """V ← decay · V · (1 − P) + X, then P = [V ≥ threshold]. Both `v` and `s` carry gradients."""

    s: torch.Tensor
    v: torch.Tensor

    def __init__(self, shape: Sequence[int], lif: Lif = LIF, **options: Any) -> None:
        super().__init__(shape=tuple(shape), **options)
        self.lif = lif
        self.register_buffer("v", torch.empty(0))

    def forward(self, x: torch.Tensor) -> None:
        self.s, self.v = self.step(self.s, self.v, x)
        super().forward(x)

    def step(self, s: torch.Tensor, v: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the spikes and potentials that follow spikes `s` and potentials `v`, given the input current `x`."""
        v = lif_charge(v, s, x, self.lif.decay)
        return compute_spikes(v, self.lif), v

    def scan(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the spikes and potentials of all steps for the (steps, ...) input currents `x`, starting at rest."""
        return lif_scan(x, self.lif)

    def set_batch_size(self, batch_size: int) -> None:
        super().set_batch_size(batch_size)
        self.v = self.v.new_zeros(batch_size, *self.shape)

    def reset_state_variables(self) -> None:
        self.set_batch_size(self.batch_size)  # allocates new tensors, because autograd may still need the old ones


# Creates a layer from its shape and its neurons' parameters.
NodesFactory = Callable[[Sequence[int], Lif], SurrogateLIFNodes]


class LeakyReluNodes(SurrogateLIFNodes):
    """The non-spiking control: V ← decay · V + X, and `s` is max(V, 0)."""

    def step(self, s: torch.Tensor, v: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        v = lif_charge(v, 0, x, self.lif.decay)
        return v.relu(), v

    def scan(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.lif.decay:  # the steps are independent
            return x.relu(), x
        _, v = lif_scan(x, self.lif._replace(threshold=UNREACHABLE_THRESHOLD))
        return v.relu(), v


class ModuleConnection(Connection):
    """Synapses computed by a torch module or function."""

    def __init__(self, source: Nodes, target: Nodes, module: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__(source, target)
        self.module = module

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        return self.module(s.to(self.target.v.dtype))


class FeedforwardNetwork(Network):
    """A network whose `run` passes each step's spikes through every layer. `model` holds the weights.

    Calling the network runs a batch from rest, and returns class scores. The call takes a fast path to the same
    result unless the network `is_modified`, and BindsNET's step loop otherwise.
    """

    fuses_itself = True
    connection_class = ModuleConnection
    batch_size: int
    monitors: dict[str, Any]

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(learning=model.training)
        self.model: Any = model
        self.inference_graphs = InferenceGraphs()
        # A subclass sets this at the end of its constructor.
        self._initial_structure: list[Any] = []

    def run(self, inputs: dict[str, torch.Tensor], time: float, one_step: bool = True, **options: Any) -> None:
        super().run(inputs, time, one_step, **options)

    def is_modified(self) -> bool:
        """Return whether a layer or connection was added, removed or patched since the network was built."""
        return self._snapshot_structure() != self._initial_structure

    def record_step_loop(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the step loop from rest on `inputs`, which are (steps, batch, *layer shape) for each input layer.

        Return the output layer's (steps, batch, classes) spikes and potentials, with their gradients.
        """
        step_count, batch_size = next(iter(inputs.values())).shape[:2]
        user_monitors = self.monitors
        spikes = []
        potentials = []

        def record_step() -> None:
            spikes.append(self.output.s.float() if self.output.s.dtype == torch.bool else self.output.s)
            potentials.append(self.output.v.clone())
            _record_monitors(user_monitors.values())

        self._reset_to_rest(batch_size)
        self.monitors = {"all": SimpleNamespace(record=record_step)}
        try:
            self.run(inputs, (step_count + 0.5) * self.dt)  # BindsNET rounds time / dt down
        finally:
            self.monitors = user_monitors
            self._reset_to_rest(batch_size)
        return torch.stack(spikes), torch.stack(potentials)

    def _connect_layer(
        self,
        source: str,
        target: str,
        shape: Sequence[int],
        module: Callable[[torch.Tensor], torch.Tensor],
        lif: Lif = LIF,
        nodes_class: NodesFactory = SurrogateLIFNodes,
    ) -> None:
        """Connect `source` to `target` through `module`. `target` is added, with `shape` and `lif`, if it is new."""
        if target not in self.layers:
            weight = next(self.model.parameters())
            self.add_layer(nodes_class(shape, lif).to(weight.device, weight.dtype), target)
        self.add_connection(self.connection_class(self.layers[source], self.layers[target], module), source, target)

    def _snapshot_structure(self) -> list[Any]:
        """Return what the fast path relies on: each part, its class, and any method or module that was set on it."""
        structure = []
        for part in (self, *self.layers.values(), *self.connections.values()):
            attributes = vars(part) | part._modules
            structure.append((part, type(part), [attributes.get(name) for name in PATCHABLE_ATTRIBUTES]))
        return structure

    def _reset_to_rest(self, batch_size: int) -> None:
        if batch_size != self.batch_size:  # as in `run`, a new batch size clears the monitors
            for monitor in self.monitors.values():
                monitor.reset_state_variables()
        self.batch_size = batch_size
        for layer in self.layers.values():
            layer.set_batch_size(batch_size)
        for connection in self.connections.values():
            connection.reset_state_variables()

    def _get_inputs(self, layers: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        # BindsNET's method sums in float32, whatever the network's dtype.
        inputs: dict[str, Any] = {}
        for (_, target), connection in self.connections.items():
            if layers is None or target in layers:
                inputs[target] = inputs.get(target, 0) + connection.compute(connection.source.s)
        return inputs


class ConvLIFNetwork(FeedforwardNetwork):
    """Layers `X`, `lif1`, `lif2`, … and `output`, whose `v` is each step's class scores.

    `neurons` holds the neuron parameters for each block of `model`, and defaults to SEEN's.
    """

    def __init__(
        self,
        model: ConvModel | TemporalModel,
        neurons: Sequence[Lif] = (),
        nodes_class: NodesFactory = SurrogateLIFNodes,
    ) -> None:
        super().__init__(model)
        input_shape, *block_shapes = model.shapes
        self.add_layer(Stimulus(shape=input_shape), "X")
        names = ["X"]
        for block, shape, lif in zip(model.blocks, block_shapes, neurons or [LIF] * len(model.blocks), strict=True):
            names.append(f"lif{len(names)}")
            self._connect_layer(names[-2], names[-1], shape, block, lif, nodes_class)
        heads = model.get_heads()
        for name, head in zip(names[-len(heads) :], heads, strict=True):
            self._connect_layer(name, "output", (model.class_count,), head, Lif(decay=0))
        self._initial_structure = self._snapshot_structure()

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        """Return the output layer's (steps, batch, classes) potentials for (steps, batch, height, width) `views`."""
        return self.inference_graphs.run(self, self._compute_potentials, views)

    def _compute_potentials(self, views: torch.Tensor) -> torch.Tensor:
        if self.is_modified():
            return self.record_step_loop({"X": views[:, :, None]})[1]
        return self._run_layer_by_layer(views)

    def _run_layer_by_layer(self, views: torch.Tensor) -> torch.Tensor:
        """Run each layer for all steps at once, with the channels last in memory."""
        step_count, batch_size = views.shape[:2]
        layer_input = views[:, :, None]
        # Each layer's (steps, batch, *shape) spikes and potentials, and its spikes as (steps × batch, *shape).
        states = {"X": (layer_input, layer_input)}
        flat_spikes = {"X": flatten_steps(views)}
        for name, layer in list(self.layers.items())[1:]:
            incoming = [
                (connection.module, flat_spikes[source])
                for (source, target), connection in self.connections.items()
                if target == name
            ]
            block, block_input = incoming[0]
            # Only a monitor reads a hidden layer's potentials, or the output layer's spikes.
            is_unobserved = not self.monitors and type(layer) is SurrogateLIFNodes
            if is_unobserved and ends_in_plain_norm(block):
                spikes = potentials = run_normed_scan(block, block_input, step_count, layer.lif)
            else:
                branches = [partial(module, module_input) for module, module_input in incoming]
                current = reduce(torch.add, run_concurrently(branches, enabled=not torch.is_grad_enabled()))
                current = current.movedim(1, -1).unflatten(0, (step_count, batch_size))
                if is_unobserved and name == "output" and layer.lif.decay == 0:
                    return promote_to_float32(current)  # with a decay of 0, the potential equals the input
                spikes, potentials = layer.scan(current)
            states[name] = spikes.movedim(-1, 2), potentials.movedim(-1, 2)
            flat_spikes[name] = states[name][0].flatten(0, 1)
        if self.monitors:
            self._replay_to_monitors(states, step_count, batch_size)
        return states["output"][1]

    def _replay_to_monitors(
        self, states: dict[str, tuple[torch.Tensor, torch.Tensor]], step_count: int, batch_size: int
    ) -> None:
        self._reset_to_rest(batch_size)
        for step in range(step_count):
            for name, (spikes, potentials) in states.items():
                layer = self.layers[name]
                layer.s = spikes[step].detach()
                if isinstance(layer, SurrogateLIFNodes):
                    layer.v = potentials[step].detach()
            _record_monitors(self.monitors.values())
        self._reset_to_rest(batch_size)


@torch.no_grad()
def _record_monitors(monitors: Iterable[Any]) -> None:
    for monitor in monitors:
        monitor.record()
