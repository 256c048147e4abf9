"""The convolutional module that holds the weights of `lif` and `cnn`."""

from collections.abc import Sequence

import torch
from torch import nn

from emospike.snn.modules.sparse_conv import SparseConv2d

# (channels, height, width)
Shape = tuple[int, ...]


class FlattenChannelsLast(nn.Module):
    """Flattens in the memory order of the spikes, so that nothing is copied."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1).flatten(1)


class ConvModel(nn.Module):
    """Blocks of convolution, pooling and batch norm on (height, width) `shape` inputs, and a linear readout.

    `channels`, `pooling` and `strides` have an entry for each block.
    With `along_time`, the readout averages over the input's width, so it is invariant to shifts in time.
    With `stream`, the first block spans the input's height, and the others convolve along its width alone.
    With `read_all`, every block has a readout, and the logits are their sum. Otherwise only the last block has one.
    `ConvLIFNetwork` puts neurons after each block. Called by itself, as the `cnn` baseline is, it has ReLUs there.
    """

    def __init__(
        self,
        shape: Sequence[int],
        channels: Sequence[int],
        class_count: int,
        along_time: bool,
        dropout: float,
        pooling: Sequence[int],
        strides: Sequence[int] | None = None,
        stream: bool = False,
        read_all: bool = False,
    ) -> None:
        super().__init__()
        self.class_count = class_count
        # The shape of the input, and then of each block's output.
        self.shapes: list[Shape] = [(1, *shape)]
        self.blocks = nn.ModuleList()
        for channel_count, pool, stride in zip(channels, pooling, strides or [1] * len(pooling), strict=True):
            block, output_shape = _create_block(self.shapes[-1], channel_count, pool, stride, stream)
            self.blocks.append(block)
            self.shapes.append(output_shape)
        self.head = _create_readout(self.shapes[-1], class_count, dropout, along_time, stream)
        # The readouts of the blocks before the last.
        self.taps = nn.ModuleList()
        if read_all:
            for block_shape in self.shapes[1:-1]:
                self.taps.append(_create_readout(block_shape, class_count, 0, along_time, stream))

    def get_heads(self) -> list[nn.Module]:
        """Return the readouts, in the order of their blocks."""
        return [*self.taps, self.head]

    def forward(self, views: torch.Tensor) -> torch.Tensor:
        """Return (steps, batch, classes) logits for (steps, batch, height, width) `views`."""
        x = flatten_steps(views)
        for block in self.blocks:
            x = block(x).relu()
        return self.head(x).unflatten(0, views.shape[:2])


def flatten_steps(views: torch.Tensor) -> torch.Tensor:
    """Reshape (steps, batch, height, width) `views` to (steps × batch, 1, height, width), with the channel last."""
    return views.flatten(0, 1)[..., None].movedim(-1, 1)


def _create_block(
    input_shape: Shape, channel_count: int, pool: int, stride: int, stream: bool
) -> tuple[nn.Sequential, Shape]:
    """Return a block and the shape of its output."""
    input_channel_count, height, width = input_shape
    kernel_width = 5 if input_channel_count == 1 else 3
    reduction = pool * stride
    if stream:
        kernel_width += 2
        kernel_size = height, kernel_width
        padding = 0, kernel_width // 2
        output_height = 1
    else:
        kernel_size = kernel_width, kernel_width
        padding = kernel_width // 2, kernel_width // 2
        output_height = -(-height // reduction)
    block = nn.Sequential(
        SparseConv2d(input_channel_count, channel_count, kernel_size, stride, padding),
        nn.MaxPool2d(pool, ceil_mode=True) if pool > 1 else nn.Identity(),
        nn.BatchNorm2d(channel_count),
    )
    return block, (channel_count, output_height, -(-width // reduction))


def _create_readout(shape: Shape, class_count: int, dropout: float, along_time: bool, stream: bool) -> nn.Sequential:
    channel_count, height, width = shape
    feature_count = channel_count * height * (1 if along_time else width)
    return nn.Sequential(
        nn.AvgPool2d((1, width)) if along_time else nn.Identity(),
        FlattenChannelsLast() if stream else nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(feature_count, class_count),
    )
