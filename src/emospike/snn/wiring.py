"""A common description of all connection types: positions that each read some inputs and drive some features."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from bindsnet.network import topology
from torch.nn import functional

View = Callable[[torch.Tensor], torch.Tensor]
_CONVOLUTIONS = (topology.Conv1dConnection, topology.Conv2dConnection, topology.Conv3dConnection)
_LOCAL_CONNECTIONS = (topology.LocalConnection1D, topology.LocalConnection2D, topology.LocalConnection3D)
_POOLINGS = (topology.MaxPool1dConnection, topology.MaxPool2dConnection, topology.MaxPoo3dConnection)


class Wiring(NamedTuple):
    """The layout of a connection's synapses. Consecutive positions share one of `banks` (inputs, features) matrices.

    `view` returns a view of a tensor of the weights' shape, with its elements in the order (banks, inputs, features).
    `fields` is (positions, inputs): each input's index in the flattened source, or −1 for padding. Without it, there is
    one position, which reads the whole source. With `features_first`, the target's layout is (features, positions).
    """

    inputs: int
    features: int
    view: View
    banks: int = 1
    fields: torch.Tensor | None = None
    features_first: bool = False

    @property
    def positions(self) -> int:
        return 1 if self.fields is None else len(self.fields)

    def arrange_by_bank(self, weights: torch.Tensor) -> torch.Tensor:
        """Return `weights` as (banks, inputs, features). The result may be a copy."""
        return self.view(weights).reshape(self.banks, self.inputs, -1)

    def from_banks(self, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return (banks, inputs, features) `values` in the shape of `weights`. This inverts `arrange_by_bank`."""
        result = torch.zeros_like(weights)
        ordered = self.view(result)
        ordered.copy_(values.reshape(ordered.shape))
        return result

    def arrange_source(self, values: torch.Tensor) -> torch.Tensor:
        """Return the source layer's `values` as (batch, positions, inputs) floats, with 0 for padding."""
        flat = values.flatten(1).float()
        if self.fields is None:
            return flat[:, None]
        return functional.pad(flat, (0, 1))[:, self.fields.to(flat.device)]

    def arrange_target(self, values: torch.Tensor) -> torch.Tensor:
        """Return the target layer's `values` as (batch, positions, features) floats."""
        if self.features_first:
            return values.reshape(len(values), self.features, -1).mT.float()
        return values.reshape(len(values), -1, self.features).float()


def identity(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _move_filters_last(weights: torch.Tensor) -> torch.Tensor:
    return weights.movedim(0, -1)


def get_wiring(connection: Any) -> Wiring | None:
    """Return the `wiring` attribute of `connection` or the wiring of its BindsNET class, or None if it has neither."""
    if hasattr(connection, "wiring"):
        return connection.wiring
    if isinstance(connection, topology.Connection | topology.LocalConnection | topology.MulticompartmentConnection):
        return Wiring(connection.source.n, connection.target.n, identity)
    if isinstance(connection, _CONVOLUTIONS):
        fields = _list_connection_windows(connection).flatten(0, 1).T
        return Wiring(fields.shape[1], len(connection.w), _move_filters_last, fields=fields, features_first=True)
    if isinstance(connection, _LOCAL_CONNECTIONS):
        fields = _list_connection_windows(connection).flatten(0, 1).T
        filter_count = connection.n_filters

        def view_by_position(weights: torch.Tensor) -> torch.Tensor:
            return weights.unflatten(1, (filter_count, -1)).permute(2, 0, 3, 1)

        return Wiring(fields.shape[1], filter_count, view_by_position, len(fields), fields, features_first=True)
    if isinstance(connection, _POOLINGS):
        fields = _list_connection_windows(connection).mT.flatten(0, 1)
        return Wiring(fields.shape[1], 1, identity, fields=fields)
    return None


def list_windows(
    shape: Sequence[int], kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> tuple[torch.Tensor, tuple[int, ...]]:
    """Return the (channels, taps, positions) indices of sliding windows, and the spatial shape of the positions.

    `shape` is (channels, *spatial). The indices are into a flattened tensor of that shape, and −1 for padding.
    """
    rank = len(shape) - 1
    sizes, strides, paddings, dilations = (
        np.broadcast_to(value, rank).tolist() for value in (kernel_size, stride, padding, dilation)
    )
    windows = torch.arange(math.prod(shape), device="cpu").view(*shape)
    # `pad` takes a width for both ends of each axis, starting from the last axis.
    windows = functional.pad(windows, np.repeat(paddings[::-1], 2).tolist(), value=-1)
    for axis in range(rank):
        span = dilations[axis] * (sizes[axis] - 1) + 1
        windows = windows.unfold(axis + 1, span, strides[axis])[..., :: dilations[axis]]
    grid = tuple(windows.shape[1 : rank + 1])
    return windows.reshape(shape[0], math.prod(grid), -1).mT, grid


def _list_connection_windows(connection: Any) -> torch.Tensor:
    padding = getattr(connection, "padding", 0)
    dilation = getattr(connection, "dilation", 1)
    windows, _ = list_windows(connection.source.shape, connection.kernel_size, connection.stride, padding, dilation)
    return windows
