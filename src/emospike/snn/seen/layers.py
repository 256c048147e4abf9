"""SEEN's convolutions and attention, and the geometry of its layers."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn

from emospike.snn.modules.cuda_graphs import run_concurrently

STEM_CHANNELS = 64
CONV2_CHANNELS = 256
CONV3_CHANNELS = 512
HIDDEN_WIDTH = 256
ATTENTION_WIDTH = 8


class Attention(nn.ModuleList):
    """Maps the (batch, scales, channels) global means to ω: a softmax over one score for each scale."""

    def __init__(self, scale_count: int) -> None:
        super().__init__(_create_attention_block() for _ in range(scale_count))

    def forward(self, means: torch.Tensor) -> torch.Tensor:
        branches = [partial(_score_scale, block, mean) for block, mean in zip(self, means.unbind(1), strict=True)]
        scores = run_concurrently(branches, enabled=not torch.is_grad_enabled())
        return torch.cat(scores, dim=1).softmax(dim=1)


def _create_attention_block() -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        reduce=nn.Linear(STEM_CHANNELS, ATTENTION_WIDTH),
        norm=nn.BatchNorm1d(ATTENTION_WIDTH),
        relu=nn.ReLU(),
        score=nn.Linear(ATTENTION_WIDTH, 1),
    )
    return nn.Sequential(layers)


def _score_scale(block: nn.Module, mean: torch.Tensor) -> torch.Tensor:
    norm = block.get_submodule("norm")
    was_training = norm.training
    norm.training = was_training and len(mean) > 1  # one clip has no batch statistics
    score = block(mean)
    norm.training = was_training
    return score


class EvenWeights(nn.Module):
    """Replaces `Attention` with equal weights for all scales."""

    def forward(self, means: torch.Tensor) -> torch.Tensor:
        return means.new_full(means.shape[:2], 1 / means.shape[1])


class Trunk(nn.Module):
    """The convolutions that the temporal path copies from the spatial one. `scales` are the stem's kernel sizes."""

    def __init__(self, scales: Sequence[int], bias: bool) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            nn.Conv2d(3, STEM_CHANNELS, size, stride=2, padding=size // 2, bias=bias) for size in scales
        )
        self.merge = nn.Conv2d(STEM_CHANNELS * len(scales), STEM_CHANNELS, 1, bias=bias)
        self.conv2 = nn.Conv2d(STEM_CHANNELS, CONV2_CHANNELS, 3, stride=2, padding=1, bias=bias)
        self.conv3 = nn.Conv2d(CONV2_CHANNELS, CONV3_CHANNELS, 3, stride=4, padding=1, bias=bias)
        # Channels last, so that each weight is a matrix over (tap, channel) without a copy.
        self.conv2.to(memory_format=torch.channels_last)
        self.conv3.to(memory_format=torch.channels_last)


def compute_layer_sizes(size: int) -> tuple[int, int, int]:
    """Return the height of the stem's, conv2's and conv3's square outputs: 45, 23 and 6 for a `size` of 90."""
    return -(-size // 2), -(-size // 4), -(-size // 16)


def create_tap_tables(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (output positions, 9) input indices of conv2 and of conv3, for images of `size` × `size` pixels.

    The index after the last input position stands for the padding. conv3's stride skips a quarter of conv2's rows
    and columns, so conv2's table omits them.
    """
    stem_size, conv2_size, _ = compute_layer_sizes(size)
    used_positions, conv3_taps = np.unique(_create_tap_table(conv2_size, stride=4), return_inverse=True)
    conv2_taps = _create_tap_table(stem_size, stride=2)[used_positions[:-1]]
    return conv2_taps, conv3_taps.reshape(-1, 9)


def _create_tap_table(input_size: int, stride: int) -> np.ndarray:
    position_count = input_size**2
    positions = np.pad(np.arange(position_count).reshape(input_size, input_size), 1, constant_values=position_count)
    return sliding_window_view(positions, (3, 3))[::stride, ::stride].reshape(-1, 9)


def gather_patches(x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
    """Return the (..., output positions, 9 × channels) patches that `taps` selects from (..., positions, channels)."""
    padded = nn.functional.pad(x, (0, 0, 0, 1))
    image_starts = torch.arange(0, padded.shape[:-1].numel(), padded.shape[-2], device=x.device)
    rows = padded.flatten(0, -2).index_select(0, (image_starts[:, None, None] + taps).flatten())
    return rows.view(*x.shape[:-2], len(taps), -1)
