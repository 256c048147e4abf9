"""SEEN written layer by layer, on SpikingJelly's or snnTorch's neurons. The temporal path keeps no gradients."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from emospike.snn.modules.scan import LIF
from emospike.snn.seen.model import SeenModel
from emospike_bench.peers.plain_neurons import create_spikingjelly_neurons


class PlainSeen(nn.Module):
    """Takes a copy of `model`'s weights."""

    def __init__(self, model: SeenModel) -> None:
        super().__init__()
        self.weights: Any = copy.deepcopy(model)

    def run_spatial_path(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the current of (batch, 2, size, size) `frames`, and the (batch, scales) attention weights."""
        trunk, mixed = self.weights.trunk, self.weights.mix(frames.repeat_interleave(3, dim=1))
        branches = [scale(mixed) for scale in trunk.scales]
        attention = self.weights.attention(torch.stack([branch.mean(dim=(2, 3)) for branch in branches], dim=1))
        return trunk.conv3(trunk.conv2(trunk.merge(_concatenate_weighted(branches, attention)))), attention

    def run_stem(self, events: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
        """Return the first layer's current for (images, size, size) `events`."""
        trunk, grey = self.weights.trunk, events[:, None].expand(-1, 3, -1, -1)
        branches = [_convolve_without_bias(scale, grey) for scale in trunk.scales]
        return _convolve_without_bias(trunk.merge, _concatenate_weighted(branches, attention))


class SpikingJellySeen(PlainSeen):
    """In multi-step mode."""

    def __init__(self, model: SeenModel) -> None:
        super().__init__(model)
        is_cuda = model.fc1.weight.is_cuda
        self.lif = nn.ModuleList(create_spikingjelly_neurons(LIF, is_cuda, index == 5) for index in range(6))

    def forward(self, frames: torch.Tensor, events: torch.Tensor) -> torch.Tensor:
        lif: Any = self.lif
        for layer in lif:
            layer.reset()
        trunk, step_count = self.weights.trunk, events.shape[1]
        leading_shape = step_count, len(events)
        current, attention = self.run_spatial_path(frames)
        with torch.no_grad():
            x = self.run_stem(events.transpose(0, 1).flatten(0, 1), attention.repeat(step_count, 1))
            x = lif[1](x.unflatten(0, leading_shape))
            x = lif[2](_convolve_without_bias(trunk.conv2, x.flatten(0, 1)).unflatten(0, leading_shape))
            x = lif[3](_convolve_without_bias(trunk.conv3, x.flatten(0, 1)).unflatten(0, leading_shape))
        x = x + lif[0](current[None])
        x = lif[4](self.weights.fc1(x.flatten(2)))
        x = self.weights.fc2(x)
        lif[5](x)
        # It stores potentials after the reset; SEEN reads them before.
        return (x.sum(dim=0) + LIF.decay * lif[5].v_seq[:-1].sum(dim=0)) / step_count


class SnnTorchSeen(PlainSeen):
    """Step by step. snnTorch passes no gradient through the reset, which spares it a little work."""

    def __init__(self, model: SeenModel) -> None:
        import snntorch
        from snntorch import surrogate

        super().__init__(model)
        slope = surrogate.custom_surrogate(lambda v, gradient, spikes: gradient * (v.abs() < LIF.width))
        constants = torch.tensor([LIF.decay, LIF.threshold], dtype=model.fc1.weight.dtype)
        self.lif = nn.ModuleList(snntorch.Leaky(*constants, slope, reset_mechanism="zero") for _ in range(6))

    def forward(self, frames: torch.Tensor, events: torch.Tensor) -> torch.Tensor:
        lif: Any = self.lif
        for layer in lif:
            layer.reset_mem()
        trunk, potentials = self.weights.trunk, []
        current, attention = self.run_spatial_path(frames)
        spatial = lif[0](current)[0]
        for step in events.unbind(1):
            with torch.no_grad():
                x = lif[1](self.run_stem(step, attention))[0].to(step.dtype)
                x = lif[2](_convolve_without_bias(trunk.conv2, x))[0].to(step.dtype)
                x = lif[3](_convolve_without_bias(trunk.conv3, x))[0].to(step.dtype)
            hidden = lif[4](self.weights.fc1((x + spatial).flatten(1)))[0].to(step.dtype)
            potentials.append(lif[5](self.weights.fc2(hidden))[1])
        return torch.stack(potentials).mean(dim=0)


def _convolve_without_bias(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return functional.conv2d(x, layer.weight, None, layer.stride, layer.padding)


def _concatenate_weighted(branches: list[torch.Tensor], attention: torch.Tensor) -> torch.Tensor:
    weighted = [branch * weight[:, None, None, None] for branch, weight in zip(branches, attention.T, strict=True)]
    return torch.cat(weighted, dim=1)
