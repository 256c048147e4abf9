"""The weights of a streaming network that convolves along time as well as along frequency.

A layer's spikes in one step are (batch, channels, rows, bands), where the rows are consecutive instants. Each module
takes any number of steps, concatenated along the rows, and a state that carries what it needs of earlier steps.
"""

import math
from collections.abc import Sequence

import torch
from torch import nn

from emospike.snn.modules.conv_model import Shape
from emospike.snn.modules.sparse_conv import SparseConv2d

# Added to a variance of spike counts, so that its square root has a bounded gradient.
VARIANCE_FLOOR = 0.01


class StreamModule(nn.Sequential):
    """Maps (input, state) to (output, next state). Its state has the shape (batch, *`state_shape`), and starts at 0."""

    state_shape: Shape

    def create_state(self, x: torch.Tensor) -> torch.Tensor:
        """Return the initial state for a stream that begins with the input `x`."""
        return x.new_zeros(len(x), *self.state_shape)


class TemporalBlock(StreamModule):
    """A causal convolution, pooling and batch norm. Its state is the last rows of its input: the delay taps.

    `pool` and `stride` reduce the bands, and also the rows as far as they divide those of one step of `input_shape`.
    """

    def __init__(self, input_shape: Shape, channel_count: int, pool: int, stride: int) -> None:
        input_channel_count, row_count, band_count = input_shape
        row_stride = math.gcd(stride, row_count)
        row_pool = math.gcd(pool, row_count // row_stride)
        kernel_size = 5 if input_channel_count == 1 else 3
        kernel_rows = max(kernel_size, row_stride)
        super().__init__(
            SparseConv2d(
                input_channel_count,
                channel_count,
                kernel_size=(kernel_rows, kernel_size),
                stride=(row_stride, stride),
                padding=(0, kernel_size // 2),
            ),
            nn.MaxPool2d((row_pool, pool), ceil_mode=True) if pool > 1 else nn.Identity(),
            nn.BatchNorm2d(channel_count),
        )
        self.state_shape = input_channel_count, kernel_rows - row_stride, band_count
        self.output_shape = channel_count, row_count // (row_stride * row_pool), math.ceil(band_count / (stride * pool))

    def forward(self, x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # type: ignore[override]
        # Concatenating with the channels last keeps them last in memory.
        rows = torch.cat([state.movedim(1, -1), x.movedim(1, -1)], dim=1).movedim(-1, 1)
        return super().forward(rows), rows[:, :, x.shape[2] :]


class StatisticsReadout(StreamModule):
    """A linear readout of each neuron's mean and standard deviation over time. Its output is (steps, batch, classes).

    The features of step t are t · f(t) − (t − 1) · f(t − 1), where f(t) holds the statistics of the first t steps. So
    the mean output of any number of steps is the readout of their statistics. The state has, for each neuron, the step
    count, and the sums over steps of the mean count and of the mean squared count.
    """

    def __init__(self, input_shape: Shape, class_count: int, dropout: float) -> None:
        channel_count, row_count, band_count = input_shape
        super().__init__(nn.Dropout(dropout), nn.Linear(2 * channel_count * band_count, class_count))
        self.row_count = row_count
        self.state_shape = 3, channel_count * band_count

    def forward(self, x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:  # type: ignore[override]
        means, mean_squares = self._compute_moments(x, self.row_count)
        # (batch, 3, steps + 1, neurons): the state, and then the state after each step.
        increments = torch.stack([torch.ones_like(means), means, mean_squares], dim=1)
        totals = torch.cat([state.to(means.dtype)[:, :, None], increments], dim=2).cumsum(dim=2)
        step_counts, sums, square_sums = totals.unbind(dim=1)
        divisors = step_counts.clamp(min=1)
        scaled_deviations = step_counts * _compute_deviations(sums / divisors, square_sums / divisors)
        return self._apply_weights(means, scaled_deviations[:, 1:] - scaled_deviations[:, :-1]), totals[:, :, -1]

    def compute_mean_output(self, x: torch.Tensor) -> torch.Tensor:
        """Return the (1, batch, classes) mean output of the whole stream `x`, without computing that of each step."""
        means, mean_squares = self._compute_moments(x, x.shape[2])
        return self._apply_weights(means, _compute_deviations(means, mean_squares))

    def _compute_moments(self, x: torch.Tensor, row_count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (batch, steps, neurons) means and mean squares of `x`, for steps of `row_count` rows."""
        counts = x.movedim(1, -1).flatten(2).unflatten(1, (-1, row_count))
        dtype = self[-1].weight.dtype
        return counts.sum(dim=2).to(dtype) / row_count, (counts * counts).sum(dim=2).to(dtype) / row_count

    def _apply_weights(self, means: torch.Tensor, deviations: torch.Tensor) -> torch.Tensor:
        return super().forward(torch.cat([means, deviations], dim=2).transpose(0, 1))


def _compute_deviations(means: torch.Tensor, mean_squares: torch.Tensor) -> torch.Tensor:
    return ((mean_squares - means.square()).clamp(min=0) + VARIANCE_FLOOR).sqrt()


class TemporalModel(nn.Module):
    """`TemporalBlock`s and their `StatisticsReadout`s, for steps of (frames, bands) `shape`.

    `channels`, `pooling` and `strides` have an entry for each block. With `read_all`, every block has a readout, and
    the logits are their sum. Otherwise only the last block has one.
    """

    def __init__(
        self,
        shape: Sequence[int],
        channels: Sequence[int],
        class_count: int,
        dropout: float,
        pooling: Sequence[int],
        strides: Sequence[int] | None = None,
        read_all: bool = False,
    ) -> None:
        super().__init__()
        self.class_count = class_count
        # The shape of one step of the input, and then of each block's output.
        self.shapes: list[Shape] = [(1, *shape)]
        self.blocks = nn.ModuleList()
        for channel_count, pool, stride in zip(channels, pooling, strides or [1] * len(pooling), strict=True):
            block = TemporalBlock(self.shapes[-1], channel_count, pool, stride)
            self.blocks.append(block)
            self.shapes.append(block.output_shape)
        read_shapes = self.shapes[1:] if read_all else self.shapes[-1:]
        self.heads = nn.ModuleList(StatisticsReadout(shape, class_count, dropout) for shape in read_shapes)

    def get_heads(self) -> list[nn.Module]:
        """Return the readouts, in the order of their blocks."""
        return list(self.heads)
