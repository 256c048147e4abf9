"""SEEN without spikes: rows H to K of the paper's ablations.

The convolutions and the weight copy stay, with ReLUs in place of LIF neurons. A head replaces `fc1`, `fc2` and their
neurons. The paper gives no sizes, so each head gets the width whose parameter count is nearest to theirs.

Every head is built from its `input_size` and `width`, and maps (steps, batch, channels, input_size, input_size) to
(steps, batch, feature_count).
"""

from bisect import bisect
from collections.abc import Callable
from functools import cache

import torch
from torch import nn

from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.layers import CONV3_CHANNELS, HIDDEN_WIDTH, compute_layer_sizes
from emospike.snn.seen.model import SeenModel

ATTENTION_HEAD_COUNT = 4
MAX_HEAD_WIDTH = 4096


class PerStep(nn.Module):
    """`cnn`: a dense layer that is applied to each step independently."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.feature_count = width
        self.dense = nn.Linear(CONV3_CHANNELS * input_size**2, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.dense(x.flatten(2)).relu()

    def _embed(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise the dense layer's output, which starts far smaller than an LSTM's biases or a position code."""
        return nn.functional.layer_norm(self.dense(x.flatten(2)), [self.feature_count]).relu()


class Recurrent(PerStep):
    """`lstm`: the dense layer, and then one LSTM layer along the steps."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__(input_size, width)
        self.lstm = nn.LSTM(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(self._embed(x))[0]


class Attending(PerStep):
    """`transformer`: the dense layer with sinusoidal position codes, and then one encoder layer over the steps."""

    def __init__(self, input_size: int, width: int) -> None:
        width += -width % ATTENTION_HEAD_COUNT  # round up to a multiple
        super().__init__(input_size, width)
        self.encoder = nn.TransformerEncoderLayer(width, ATTENTION_HEAD_COUNT, 2 * width, dropout=0, norm_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        steps = torch.arange(len(x), device=x.device).to(x.dtype)
        frequency_indices = torch.arange(self.feature_count // 2, device=x.device).to(x.dtype)
        angles = steps[:, None, None] / 10_000 ** (frequency_indices / len(frequency_indices))
        return self.encoder(self._embed(x) + torch.cat([angles.sin(), angles.cos()], dim=2))


class Volumetric(nn.Module):
    """`cnn3d`: a 3 × 3 × 3 convolution over steps, rows and columns."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        self.feature_count = width * input_size**2
        self.convolution = nn.Conv3d(CONV3_CHANNELS, width, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.convolution(x.movedim(0, 2)).relu().movedim(2, 0).flatten(2)


HEADS: dict[str, Callable[[int, int], PerStep | Volumetric]] = {
    "cnn": PerStep,
    "lstm": Recurrent,
    "transformer": Attending,
    "cnn3d": Volumetric,
}


class ConventionalSeen(SeenModel):
    """`fc1` is the head that `design.temporal` names, and the logits are read from `fc2`'s output at each step."""

    def __init__(self, class_count: int, design: SeenDesign, frame_count: int = 2, size: int = 90) -> None:
        super().__init__(class_count, design, frame_count, size)
        self.event_driven = None

    def classify_features(self, features: torch.Tensor) -> torch.Tensor:
        _, _, conv3_size = compute_layer_sizes(self.size)
        scores = self.fc2(self.fc1(features.mT.unflatten(3, (conv3_size, -1))))
        return self.read_out(scores, scores)

    def _create_readout_layers(self, class_count: int) -> tuple[nn.Module, nn.Linear]:
        head_name = self.design.temporal
        _, _, conv3_size = compute_layer_sizes(self.size)
        width = _find_matching_width(head_name, conv3_size, class_count)
        return _create_head_layers(head_name, conv3_size, class_count, width)

    def _activate_sequence(self, currents: torch.Tensor) -> torch.Tensor:
        return currents.relu()

    def _activate_step(self, currents: torch.Tensor) -> torch.Tensor:
        return currents.relu()


def _create_head_layers(head_name: str, input_size: int, class_count: int, width: int) -> tuple[nn.Module, nn.Linear]:
    head = HEADS[head_name](input_size, width)
    return head, nn.Linear(head.feature_count, class_count)


@cache
def _find_matching_width(head_name: str, input_size: int, class_count: int) -> int:
    """Return the width at which the head's parameter count is nearest to that of the spiking `fc1` and `fc2`."""

    def count_parameters(width: int, name: str = head_name) -> int:
        with torch.device("meta"):
            layers = nn.ModuleList(_create_head_layers(name, input_size, class_count, width))
        return sum(parameter.numel() for parameter in layers.parameters())

    target_count = count_parameters(HIDDEN_WIDTH, "cnn")
    widths = range(1, MAX_HEAD_WIDTH + 1)
    index = bisect(widths, target_count, key=count_parameters)
    candidates = widths[max(index - 1, 0) : index + 1]
    return min(candidates, key=lambda width: abs(count_parameters(width) - target_count))
