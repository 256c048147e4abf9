"""Record the features that a network passes to its head layers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

# For each layer, the (rows, features) input of each call.
RecordedInputs = dict[nn.Module, list[torch.Tensor]]


@contextmanager
def record_inputs(layers: Sequence[nn.Module]) -> Iterator[RecordedInputs]:
    """Yield a dict to which every call of one of `layers` appends its input."""
    recorded: RecordedInputs = {layer: [] for layer in layers}

    def append_input(layer: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        recorded[layer].append(arguments[0].flatten(0, -2))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(append_input))
        yield recorded


def pop_mean_inputs(recorded: RecordedInputs, row_count: int) -> torch.Tensor:
    """Empty `recorded`, and return the (`row_count`, features) inputs of all its layers, averaged over any steps."""
    means = []
    for inputs in recorded.values():
        means.append(torch.cat(inputs).unflatten(0, (-1, row_count)).mean(dim=0))
        inputs.clear()
    return torch.cat(means, dim=1)
