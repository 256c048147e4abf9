"""`lif` written layer by layer, on SpikingJelly's or snnTorch's neurons."""

import copy
from typing import Any

import torch
from torch import nn

from emospike.kernels.spec import Lif
from emospike.snn.modules.conv_model import ConvModel
from emospike_bench.peers.plain_neurons import create_spikingjelly_neurons


class PlainLif(nn.Module):
    """Takes a copy of `model`'s weights. A block gets all steps as one batch. For inference, norms are folded in."""

    def __init__(self, model: ConvModel, neurons: list[Lif]) -> None:
        super().__init__()
        self.weights = copy.deepcopy(model)
        blocks: Any = self.weights.blocks
        for block in blocks:
            own = block[0]
            block[0] = nn.Conv2d(
                own.in_channels, own.out_channels, own.kernel_size, own.stride, own.padding, bias=False
            )
            block[0].weight.data = own.weight.data.contiguous()
        if not model.training:
            for block in blocks:
                block[0], block[2] = nn.utils.fuse_conv_bn_eval(block[0].eval(), block[2]), nn.Identity()
        self.layers = nn.ModuleList(self.neurons(lif, next(model.parameters()).dtype) for lif in neurons)

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        steps, spikes = views.shape[:2], [views.flatten(0, 1)[:, None]]
        for block, layer in zip(self.weights.blocks, self.layers, strict=True):
            current = block(spikes[-1])
            # Neurons treat all places alike, so they can take them in the order in which they lie in memory.
            last = -1 if current.is_contiguous(memory_format=torch.channels_last) else 1
            spikes.append(self.fire(layer, current.movedim(1, last).unflatten(0, steps)).flatten(0, 1).movedim(last, 1))
        heads = self.weights.get_heads()
        return (
            torch.stack([head(x) for head, x in zip(heads, spikes[-len(heads) :], strict=True)])
            .sum(0)
            .unflatten(0, steps)
        )

    def neurons(self, lif: Lif, dtype: torch.dtype) -> nn.Module:
        raise NotImplementedError

    def fire(self, layer: Any, current: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class SpikingJellyLif(PlainLif):
    """In multi-step mode."""

    def neurons(self, lif: Lif, dtype: torch.dtype) -> nn.Module:
        return create_spikingjelly_neurons(lif, next(self.weights.parameters()).is_cuda)

    def fire(self, layer: Any, current: torch.Tensor) -> torch.Tensor:
        layer.reset()
        return layer(current)


class SnnTorchLif(PlainLif):
    """Its neurons go step by step, and pass no gradient through the reset, which spares it a little work."""

    def neurons(self, lif: Lif, dtype: torch.dtype) -> nn.Module:
        import snntorch
        from snntorch import surrogate

        slope = surrogate.custom_surrogate(lambda v, gradient, _: gradient * (v.abs() < lif.width))
        return snntorch.Leaky(*torch.tensor([lif.decay, lif.threshold], dtype=dtype), slope, reset_mechanism="zero")

    def fire(self, layer: Any, current: torch.Tensor) -> torch.Tensor:
        layer.reset_mem()
        return torch.stack([layer(step)[0].to(step.dtype) for step in current])
