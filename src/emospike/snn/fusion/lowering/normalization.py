"""A connection's `normalize`: inside the kernel if it is a stock one, and otherwise called after the kernel."""

from typing import Any, NamedTuple

import torch
from bindsnet.network.topology_features import AbstractFeature

from emospike.snn import base_classes
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.tracing.reachability import is_library_function, is_stock_method

# Stock methods that scale each neuron's weights, or each input channel's, to the sum `norm`.
_SCALING_CLASSES = (
    "Connection", "LocalConnection", "PatchConnection", "Conv1dConnection", "Conv2dConnection", "Conv3dConnection",
    "LocalConnection1D", "LocalConnection2D", "LocalConnection3D",
)  # fmt: skip
_IDLE_CLASSES = ("MaxPool1dConnection", "MaxPool2dConnection", "MaxPoo3dConnection")
_EMPTY_NORMALIZE = base_classes.Connection.normalize


class Normalization(NamedTuple):
    """Each of `parts` runs of a neuron's weights, which are `owner`'s `attribute`, is scaled to `owner.norm`."""

    owner: Any
    attribute: str
    is_absolute: bool
    parts: int


def is_idle(connection: Any) -> bool:
    """Return whether `connection.normalize` is known to change nothing."""
    if getattr(getattr(connection, "normalize", None), "__func__", None) is _EMPTY_NORMALIZE:
        return True
    if any(is_stock_method(connection, "normalize", f"{name}.normalize") for name in _IDLE_CLASSES):
        return True
    owners = _list_stock_owners(connection)
    return owners is not None and all(owner.norm is None for owner in owners)


def find_normalization(connection: Any) -> Normalization | None:
    """Return what `connection.normalize` does, if a kernel can do it."""
    owners = [owner for owner in _list_stock_owners(connection) or () if owner.norm is not None]
    if len(owners) != 1 or torch.as_tensor(owners[0].norm).numel() != 1:
        return None
    if owners[0] is not connection:
        is_per_sample = getattr(owners[0], "norm_frequency", "sample") == "sample"
        return Normalization(owners[0], "value", False, 1) if is_per_sample else None
    is_absolute = is_stock_method(connection, "normalize", "Connection.normalize")
    return Normalization(connection, "w", is_absolute, getattr(connection, "in_channels", 1))


def _list_stock_owners(connection: Any) -> list[Any] | None:
    """Return the objects whose `norm` the stock `normalize` applies, or None if other code runs."""
    if is_stock_method(connection, "normalize", "MulticompartmentConnection.normalize"):
        features = connection.pipeline
        names = ("Weight.normalize", "AbstractFeature.normalize")
        is_stock = all(any(is_stock_method(each, "normalize", name) for name in names) for each in features)
        return features if is_stock and is_library_function(AbstractFeature.normalize) else None
    if is_stock_method(connection, "normalize", "PatchConnection.normalize") and not connection.training:
        return []
    is_stock = any(is_stock_method(connection, "normalize", f"{name}.normalize") for name in _SCALING_CLASSES)
    return [connection] if is_stock else None


def guard_normalization(guards: Guards, connection: Any) -> None:
    guards.add_value(vars(connection), "training")
    guards.add_attribute(AbstractFeature, "normalize")
    for owner in (connection, *getattr(connection, "pipeline", ())):
        for name in ("normalize", "norm_frequency"):
            if hasattr(owner, name):
                guards.add_attribute(owner, name)
        if isinstance(getattr(owner, "norm", None), torch.Tensor):
            guards.add_check(lambda owner=owner: owner.norm.numel())  # type: ignore[misc]
        elif "norm" in vars(owner):
            guards.add_type(vars(owner), "norm")
