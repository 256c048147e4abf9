"""SEEN as a BindsNET network, layer by layer as in the paper. This is the reference for `SeenModel.forward`."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from emospike.kernels.spec import Lif
from emospike.snn.base_classes import Stimulus
from emospike.snn.seen.layers import CONV2_CHANNELS, CONV3_CHANNELS, HIDDEN_WIDTH, STEM_CHANNELS, compute_layer_sizes
from emospike.snn.seen.model import SeenModel
from emospike.snn.surrogate import FeedforwardNetwork, ModuleConnection, SurrogateLIFNodes


class SpatialPath(ModuleConnection):
    """Passes the intensity frames through `mix`, the multiscale block, conv2 and conv3.

    The frames are the same in every step, so the result is computed once for each run.
    """

    module: SeenModel

    def __init__(self, source: Stimulus, target: SurrogateLIFNodes, model: SeenModel) -> None:
        super().__init__(source, target, model)
        self.current: torch.Tensor | None = None

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        if self.current is None:
            self.current, self.omega = _compute_spatial_current(self.module, s)
        return self.current

    def normalize(self) -> None:  # BindsNET calls this at the end of each run
        self.current = None


class SeenNetwork(FeedforwardNetwork):
    """Inputs `frames` and `events`; LIF layers `spatial`, `lif1`, `lif2`, `lif3`, `hidden` and `output`."""

    def __init__(self, model: SeenModel | None = None) -> None:
        model = model or SeenModel()
        super().__init__(model)
        stem_size, conv2_size, conv3_size = compute_layer_sizes(model.size)
        stem_shape = STEM_CHANNELS, stem_size, stem_size
        conv2_shape = CONV2_CHANNELS, conv2_size, conv2_size
        conv3_shape = CONV3_CHANNELS, conv3_size, conv3_size
        frame_count = model.mix.in_channels // 3
        self.add_layer(Stimulus(shape=(frame_count, model.size, model.size)), "frames")
        self.add_layer(Stimulus(shape=(1, model.size, model.size)), "events")
        # With a decay of 0, this layer gives the same spikes in every step.
        self.add_layer(SurrogateLIFNodes(conv3_shape, Lif(decay=0)).to(model.mix.weight), "spatial")
        self.add_connection(SpatialPath(self.frames, self.spatial, model), "frames", "spatial")
        self._connect_layer("events", "lif1", stem_shape, self._multiscale)
        self._connect_layer("lif1", "lif2", conv2_shape, partial(_apply_temporal_convolution, model, "conv2"))
        self._connect_layer("lif2", "lif3", conv3_shape, partial(_apply_temporal_convolution, model, "conv3"))
        self._connect_layer("lif3", "hidden", (HIDDEN_WIDTH,), nn.Sequential(nn.Flatten(), model.fc1))
        self._connect_layer("spatial", "hidden", (HIDDEN_WIDTH,), self._spatial_to_hidden)
        self._connect_layer("hidden", "output", (model.fc2.out_features,), model.fc2)
        self._initial_structure = self._snapshot_structure()

    def forward(self, frames: torch.Tensor, events: torch.Tensor) -> torch.Tensor:
        """Return (batch, classes) logits.

        `frames` is (batch, frames, size, size), `events` is (batch, steps, size, size), and both are standardised.
        """
        return self.inference_graphs.run(self, self._compute_logits, frames, events)

    @staticmethod
    def create_layer_inputs(frames: torch.Tensor, events: torch.Tensor) -> dict[str, torch.Tensor]:
        """Convert the `frames` and `events` of `forward` to the `inputs` of `run`."""
        step_count = events.shape[1]
        return {"frames": frames.expand(step_count, *frames.shape), "events": events.transpose(0, 1)[:, :, None]}

    def _compute_logits(self, frames: torch.Tensor, events: torch.Tensor) -> torch.Tensor:
        if self.monitors or self.is_modified():  # the fast path skips neurons that no later layer reads
            return self.model.read_out(*self.record_step_loop(self.create_layer_inputs(frames, events)))
        return self.model(frames, events)

    def _snapshot_structure(self) -> list[Any]:
        neuron_parameters = [getattr(layer, "lif", None) for layer in self.layers.values()]
        return super()._snapshot_structure() + neuron_parameters

    def _multiscale(self, events: torch.Tensor) -> torch.Tensor:
        return _apply_temporal_stem(self.model, events, self.frames_to_spatial.omega)

    def _spatial_to_hidden(self, spikes: torch.Tensor) -> torch.Tensor:
        return functional.linear(spikes.flatten(1), self.model.fc1.weight)


class SpikelessNetwork(FeedforwardNetwork):
    """Holds a SEEN that has no spiking neurons, and so no layers to step through or to monitor."""

    def __init__(self, model: SeenModel) -> None:
        super().__init__(model)
        self._initial_structure = self._snapshot_structure()

    def forward(self, frames: torch.Tensor, events: torch.Tensor) -> torch.Tensor:
        model = self.model
        if not self.monitors:
            return model(frames, events)
        # Layer by layer, as a monitored `SeenNetwork` runs, so that their operation counts are comparable.
        spatial_current, omega = _compute_spatial_current(model, frames)
        temporal_outputs = []
        for step_events in events.split(1, dim=1):
            x = _apply_temporal_stem(model, step_events, omega).relu()
            x = _apply_temporal_convolution(model, "conv2", x).relu()
            temporal_outputs.append(_apply_temporal_convolution(model, "conv3", x).relu())
        features = torch.stack(temporal_outputs) + spatial_current.relu()
        return model.classify_features(features.flatten(3).mT)


def _compute_spatial_current(model: SeenModel, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the spatial neurons' input current, and the attention weights ω."""
    trunk = model.trunk
    mixed = model.mix(frames.repeat_interleave(3, dim=1))
    branches = torch.stack([scale(mixed) for scale in trunk.scales], dim=1)
    omega = model.attention(branches.mean(dim=(3, 4)))
    return trunk.conv3(trunk.conv2(trunk.merge(_weight_branches(branches, omega)))), omega


def _apply_temporal_convolution(model: SeenModel, name: str, x: torch.Tensor) -> torch.Tensor:
    """Apply the trunk's convolution `name` with the temporal path's weight, and without a bias."""
    convolution: Any = model.trunk.get_submodule(name)
    return functional.conv2d(x, model.get_temporal_weight(name), None, convolution.stride, convolution.padding)


def _apply_temporal_stem(model: SeenModel, events: torch.Tensor, spatial_omega: torch.Tensor) -> torch.Tensor:
    images = events.expand(-1, 3, -1, -1)
    names = [f"scales.{index}" for index in range(len(model.design.scales))]
    branches = torch.stack([_apply_temporal_convolution(model, name, images) for name in names], dim=1)
    omega = model.own_attention(branches.mean(dim=(3, 4))) if model.own_attention else spatial_omega.detach()
    return _apply_temporal_convolution(model, "merge", _weight_branches(branches, omega))


def _weight_branches(branches: torch.Tensor, omega: torch.Tensor) -> torch.Tensor:
    """Scale (batch, scales, channels, height, width) `branches` by `omega`, and concatenate their channels."""
    return (branches * omega[..., None, None, None]).flatten(1, 2)
