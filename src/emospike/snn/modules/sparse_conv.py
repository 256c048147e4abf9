"""A convolution whose time on a CPU is proportional to the number of its input spikes."""

from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from emospike.kernels.cpu import sparse_conv
from emospike.kernels.cpu.blocks import LANES
from emospike.utils.threads import map_threads, split_range

# If more than this fraction of the inputs are non-zero, the dense convolution is faster.
MAX_DENSITY = 0.35
# Fewer inputs than this don't repay starting a thread.
MIN_INPUTS_PER_THREAD = 2**18


class _Events(NamedTuple):
    """A batch's non-zero inputs."""

    # (samples, positions × channels): all inputs.
    values: np.ndarray
    # The index of each non-zero input within its sample, for one sample after another.
    indices: np.ndarray
    # (samples, positions + 1): where each position's entries begin in `indices`.
    starts: np.ndarray


class SparseConv2d(nn.Conv2d):
    """A `Conv2d` without bias, dilation or groups, which is event-driven where that is possible and faster."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int],
        padding: int | tuple[int, int],
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        self._set_weight_layout()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        was_cuda = self.weight.is_cuda
        super()._apply(fn, recurse)
        if self.weight.is_cuda != was_cuda:
            self._set_weight_layout()
        return self

    def _set_weight_layout(self) -> None:
        """cuDNN reads channels-last weights without a copy. The CPU's kernel reads an input's weights as one row."""
        weight = self.weight.data
        if weight.is_cuda:
            self.weight.data = weight.contiguous(memory_format=torch.channels_last)
        else:
            self.weight.data = weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        events = _list_events(input) if self._supports_events(input) else None
        if events is None:
            return super().forward(input)
        return _ConvolveByEvents.apply(input, self.weight, events, self.stride, self.padding)

    def _supports_events(self, x: torch.Tensor) -> bool:
        # Operation counters and tracers disable oneDNN, and must see this convolution as a torch operator.
        if not torch.backends.mkldnn.enabled or type(x) is not torch.Tensor:
            return False
        is_plain = self.bias is None and (self.groups, self.dilation, self.padding_mode) == (1, (1, 1), "zeros")
        has_supported_shape = x.ndim == 4 and 0 < x.numel() < 2**32 and self.out_channels % LANES == 0
        has_supported_dtype = x.dtype == self.weight.dtype and x.dtype.itemsize >= 4
        return x.is_cpu and is_plain and has_supported_shape and has_supported_dtype


def _list_events(x: torch.Tensor) -> _Events | None:
    """Return the non-zero inputs of (samples, channels, height, width) `x`, or None above `MAX_DENSITY`."""
    sample_count, _, height, width = x.shape
    values = x.detach().movedim(1, -1).reshape(sample_count, -1).numpy()
    indices = np.empty(values.size + 1, np.uint32)
    starts = np.empty((sample_count, height * width + 1), np.uint32)
    event_count = sparse_conv.list_nonzero_inputs(values, indices, starts)
    return _Events(values, indices, starts) if event_count <= MAX_DENSITY * values.size else None


class _ConvolveByEvents(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        events: _Events,
        stride: tuple[int, int],
        padding: tuple[int, int],
    ) -> torch.Tensor:
        input_ranges, output_size = _compute_input_ranges(x.shape[1:], weight.shape[2:], stride, padding)
        weight_rows = weight.detach().permute(2, 3, 1, 0).contiguous()
        output = x.new_empty(len(x), *output_size, len(weight))
        _run_kernel(events, input_ranges, weight_rows, output, backward=False)
        ctx.save_for_backward(x, weight)
        ctx.events = events
        ctx.input_ranges = input_ranges
        ctx.stride = stride
        ctx.padding = padding
        ctx.gradient_dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return output.movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        grad_channels_last = grad_output.movedim(1, -1).contiguous()
        partial_gradients = _run_kernel(
            ctx.events, ctx.input_ranges, weight.permute(2, 3, 1, 0), grad_channels_last, backward=True
        )
        grad_weight = reduce(torch.add, partial_gradients).permute(3, 2, 0, 1)
        # Silent neurons get a gradient too, so this one is dense. It depends only on the shape and layout of `x`.
        grad_input, _, _ = torch.ops.aten.convolution_backward(
            grad_output.to(ctx.gradient_dtype),
            torch.empty_like(x, dtype=ctx.gradient_dtype),
            weight.to(ctx.gradient_dtype, memory_format=torch.channels_last),
            bias_sizes=None,
            stride=ctx.stride,
            padding=ctx.padding,
            dilation=(1, 1),
            transposed=False,
            output_padding=(0, 0),
            groups=1,
            output_mask=(ctx.needs_input_grad[0], False, False),
        )
        return grad_input, grad_weight, None, None, None


def _run_kernel(
    events: _Events, input_ranges: np.ndarray, weight_rows: torch.Tensor, output: torch.Tensor, backward: bool
) -> list[torch.Tensor]:
    """Fill `output` or, with `backward`, read its gradient and return each thread's part of the weights' gradient."""
    values, indices, starts = events
    block_shape = output.shape[-1] // LANES, LANES
    output_blocks = output.view(len(output), -1, *block_shape).numpy()

    def convolve_samples(span: slice) -> torch.Tensor:
        rows = weight_rows.new_zeros(weight_rows.shape) if backward else weight_rows
        blocks = rows.view(-1, *block_shape).numpy()
        sparse_conv.convolve(values[span], indices, starts[span], input_ranges, blocks, output_blocks[span], backward)
        return rows

    thread_count = max(1, min(torch.get_num_threads(), values.size // MIN_INPUTS_PER_THREAD))
    samples_per_thread = -(-len(values) // thread_count)
    return list(map_threads(convolve_samples, split_range(len(values), samples_per_thread)))


@lru_cache(maxsize=64)
def _compute_input_ranges(
    input_shape: tuple[int, ...], kernel_size: tuple[int, ...], stride: tuple[int, int], padding: tuple[int, int]
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return the (output positions, kernel rows, 3) table that the kernel reads, and the output's height and width.

    An entry has the range of input positions that a kernel row covers, and the offset that is subtracted from an
    input's index to get its row of weights.
    """
    channel_count, height, width = input_shape
    kernel_height, kernel_width = kernel_size
    tops = np.arange(-padding[0], height + padding[0] - kernel_height + 1, stride[0])
    lefts = np.arange(-padding[1], width + padding[1] - kernel_width + 1, stride[1])
    top, left, kernel_row = np.meshgrid(tops, lefts, np.arange(kernel_height), indexing="ij")
    input_row = top + kernel_row
    row_start = input_row * width
    is_inside = (input_row >= 0) & (input_row < height)
    start = np.where(is_inside, row_start + np.clip(left, 0, width), 0)
    stop = np.where(is_inside, row_start + np.clip(left + kernel_width, 0, width), 0)
    weight_offset = (row_start + left - kernel_row * kernel_width) * channel_count
    table = np.stack([start, stop, weight_offset], axis=-1).reshape(-1, kernel_height, 3)
    return table, (len(tops), len(lefts))
