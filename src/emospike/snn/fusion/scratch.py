"""Give a network disposable copies of its tensors, and restore its state afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from bindsnet.network import Network

from emospike.snn.fusion.tracing.memory import get_memory_key
from emospike.snn.fusion.tracing.namespaces import Namespace, get_attribute_mappings, restore_snapshot, take_snapshot
from emospike.snn.fusion.tracing.reachability import ReachableState
from emospike.snn.state import iterate_parts


@contextmanager
def use_scratch_state(network: Network, reachable: ReachableState) -> Iterator[None]:
    """Replace every tensor by a copy, empty the monitors, and restore all Python state on exit.

    The parts keep their identity, so kernel bindings and user closures that refer to them see the copies.
    """
    namespaces = {id(namespace.mapping): namespace for namespace in reachable.namespaces}
    for part in [network, *network.monitors.values(), *(part for _, part in iterate_parts(network))]:
        for mapping in get_attribute_mappings(part):
            namespaces.setdefault(id(mapping), Namespace(mapping, "", ""))
    snapshot = take_snapshot(list(namespaces.values()))
    copies: dict[Any, torch.Tensor] = {}
    try:
        for namespace, entries in snapshot.items():
            for name, value in entries.items():
                if isinstance(value, torch.Tensor) and namespace.is_mutable:
                    namespace.write(name, _copy_tensor(value, copies))
        for monitor in network.monitors.values():
            monitor.reset_state_variables()
        yield
    finally:
        restore_snapshot(snapshot)


def _copy_tensor(tensor: torch.Tensor, copies: dict[Any, torch.Tensor]) -> torch.Tensor:
    """Tensors that are the same view of the same memory get one copy."""
    key = get_memory_key(tensor)
    if key not in copies:
        copy = tensor.detach().clone()
        copies[key] = torch.nn.Parameter(copy, False) if isinstance(tensor, torch.nn.Parameter) else copy
    return copies[key]
