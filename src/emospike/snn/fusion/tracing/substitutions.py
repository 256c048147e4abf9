"""Equivalents for library code that works on lists of indices, which have no symbolic form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch

from emospike.errors import FusionError
from emospike.snn.fusion.tracing.memory import get_symbolic
from emospike.snn.fusion.tracing.mode import TracingMode
from emospike.snn.fusion.tracing.namespaces import MISSING
from emospike.snn.fusion.tracing.reachability import is_stock_method
from emospike.snn.fusion.tracing.symbolic import SparseProduct
from emospike.snn.wiring import Wiring, get_wiring

# Attributes that stock connections overwrite before they read them. No kernel keeps them.
TEMPORARIES = ("_fold_cache", "s_unfold")


@contextmanager
def override_attributes(instance: Any, values: dict[str, Any]) -> Iterator[None]:
    """Set entries of the `__dict__` of `instance` for the duration of the context."""
    attributes = vars(instance)
    originals = {name: attributes.get(name, MISSING) for name in values}
    attributes.update({name: value for name, value in values.items() if value is not MISSING})
    try:
        yield
    finally:
        for name, value in originals.items():
            if value is MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def get_connection_overrides(connection: Any, mode: TracingMode) -> dict[str, Any]:
    overrides = {name: vars(connection).get(name, MISSING) for name in TEMPORARIES}
    if is_stock_method(connection, "compute", "MulticompartmentConnection.compute"):
        overrides["sparse_compute"] = False
    if is_stock_method(connection, "compute", "Connection.compute") and connection.w.is_sparse:
        overrides["compute"] = partial(_compute_sparse_current, connection, mode)
    delay_methods = ("_advance", "get_delay_steps", "get_history")
    if all(is_stock_method(connection, name, f"DelayConnection.{name}") for name in delay_methods):
        overrides["_advance"] = _create_advance(connection, mode)
        overrides["spikes_in_transit"] = None  # the kernel keeps them in another form, so no other code may read them
    return overrides


def _create_advance(connection: Any, mode: TracingMode) -> Callable[[torch.Tensor], torch.Tensor]:
    call_indices = count()

    def advance(s: torch.Tensor) -> torch.Tensor:
        if next(call_indices):
            raise FusionError("it advances its delayed spikes more than once in a step")
        return _compute_sparse_product(connection, mode, s)

    return advance


def _compute_sparse_current(connection: Any, mode: TracingMode, s: torch.Tensor) -> torch.Tensor:
    current = _compute_sparse_product(connection, mode, s)
    return (current if connection.b is None else current + connection.b).view(s.shape[0], *connection.target.shape)


def _compute_sparse_product(connection: Any, mode: TracingMode, s: torch.Tensor) -> torch.Tensor:
    shape = s.shape[0], connection.target.n
    dtype, device = torch.float32, s.device
    with torch._C.DisableTorchFunction():
        product = SparseProduct(shape, get_symbolic(mode.memory.read(s)), connection)
        return mode.memory.create_tensor(product.read_all(), shape, dtype, device)


def get_rule_overrides(rule: Any, mode: TracingMode) -> dict[str, Any]:
    if is_stock_method(rule, "_compute_change", "SpikeRule._compute_change") and (
        wiring := get_wiring(rule.connection)
    ):
        return {"_compute_change": partial(_compute_dense_change, rule, wiring, mode)}
    return {}


def _compute_dense_change(rule: Any, wiring: Wiring, mode: TracingMode) -> torch.Tensor:
    """`SpikeRule._compute_change` for all synapses, on the axes (sample, bank, position, own neuron, other neuron)."""
    weights = wiring.arrange_by_bank(rule.connection.w)[:, None]
    change = torch.zeros_like(weights[:, 0])
    source, target = (rule.source, wiring.arrange_source), (rule.target, wiring.arrange_target)
    for respond, (layer, arrange), (other, arrange_other) in (
        (rule.on_pre, source, target),
        (rule.on_post, target, source),
    ):
        is_pre = arrange == wiring.arrange_source
        spikes = arrange(layer.s).unflatten(1, (wiring.banks, -1))[..., None]
        trace = arrange_other(other.x).unflatten(1, (wiring.banks, -1))[..., None, :] if other.traces else None
        shape = (*spikes.shape[:-1], wiring.features if is_pre else wiring.inputs)
        own_weights = (weights if is_pre else weights.mT).expand(shape).clone()
        trace = None if trace is None else trace.expand(shape).clone()
        with mode.require_elementwise():
            response = respond(own_weights, trace)
        if response is not None:
            total = (response * spikes).expand(shape).sum(dim=(0, 2))
            change = change + (total if is_pre else total.mT)
    return wiring.from_banks(change, rule.connection.w)
