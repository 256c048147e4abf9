"""Lower a connection whose weights are sparse, or whose spikes are delayed, to a list of synapses."""

from typing import Any

import torch

from emospike.errors import FusionError
from emospike.kernels.ir.plan import Array, Layer, Scope, Synapses
from emospike.kernels.ir.sparse import SynapseList
from emospike.snn.connections import DelayConnection, get_synapse_indices, get_synapse_values
from emospike.snn.fusion.bindings import KernelBindings
from emospike.snn.fusion.lowering.context import Context


def create_sparse_synapses(context: Context, connection: Any, name: str, source: Layer, target: Layer) -> Synapses:
    """Return the synapses of `connection`, and bind their weights and their ring of spikes."""
    bindings = context.bindings
    if context.is_from_rest:
        raise FusionError("its weights are sparse or delayed, which only `run` compiles")
    for monitor in context.network.monitors.values():
        if getattr(monitor, "obj", None) is connection and "spikes_in_transit" in monitor.state_vars:
            raise FusionError("no kernel records `spikes_in_transit`")
    form = bindings.guards.add_check(lambda: (connection.w.dtype, connection.w.shape, connection.w.device))
    if form != (torch.float32, (source.size, target.size), bindings.device):
        raise FusionError(f"`w` is not a float32 tensor of shape ({source.size}, {target.size}) on {bindings.device}")
    weights = bindings.add_array(f"{name}_w", Scope.TABLE, lambda: get_synapse_values(connection.w).contiguous())
    current = Array(f"current_{name}", Scope.PRIVATE)
    synapses = Synapses(name, source, target, 1, source.size, target.size, weights=weights, current=current)
    synapses.sparse = _list_synapses(bindings, connection)
    bind_ring(context, connection, synapses)
    return synapses


def _list_synapses(bindings: KernelBindings, connection: Any) -> SynapseList:
    """Return the connection's structure, and guard that it stays the same."""
    source_indices, target_indices = get_synapse_indices(connection.w)

    def describe_indices() -> tuple[int, int] | None:
        # `source_indices` keeps these indices alive, so no other tensor can get their address.
        return (connection.w._indices().data_ptr(), connection.w._nnz()) if connection.w.is_sparse else None

    bindings.guards.add_check(describe_indices)
    delays = torch.zeros((), dtype=torch.int64, device=bindings.device)
    if isinstance(connection, DelayConnection):
        delays, delay = connection.get_delay_steps(), connection.delay.clone()
        bindings.guards.add_check(lambda: connection.delay.equal(delay))
    return SynapseList(source_indices, target_indices, delays.flatten().expand(len(source_indices)), int(delays.max()))


def bind_ring(context: Context, connection: Any, synapses: Synapses) -> None:
    assert synapses.sparse
    bindings, call, batch_size = context.bindings, context.call, context.batch_size
    max_delay, slot_count = synapses.sparse.max_delay, synapses.sparse.slot_count
    is_delayed = isinstance(connection, DelayConnection)

    def create_ring() -> torch.Tensor:
        current = torch.zeros(batch_size, slot_count - max_delay, synapses.inputs, device=bindings.device)
        return (
            torch.cat([current, connection.get_history(batch_size, max_delay).flip(1)], dim=1)
            if is_delayed
            else current
        )

    def keep_spikes_in_transit(tensors: dict[str, Any]) -> None:
        steps = call.step_count - 1 - torch.arange(max_delay, device=bindings.device)
        connection.spikes_in_transit = tensors[synapses.ring.name][:, steps % slot_count]

    bindings.tensors[synapses.ring.name] = create_ring
    if is_delayed:
        bindings.finalizers.append(keep_spikes_in_transit)
