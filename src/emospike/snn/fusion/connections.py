"""Locate the weights of a connection."""

from typing import Any

from bindsnet.network import topology


def locate_weights(connection: Any) -> tuple[Any, str]:
    """Return the object that holds the weights of `connection`, and the name of that attribute."""
    if isinstance(connection, topology.MulticompartmentConnection):
        return connection.pipeline[0], "value"
    return connection, "w"
