"""Sparse synapses with delays. Each neuron sums its own synapses in order: atomic additions would not be repeatable."""

import torch

from emospike.kernels.gpu.codegen.writer import TritonWriter
from emospike.kernels.ir.operations import EnqueueSpikes
from emospike.kernels.ir.plan import Synapses
from emospike.kernels.ir.sparse import sort_synapses

MAX_SYNAPSE_CHUNK = 32


def create_index_arrays(synapses: Synapses) -> dict[str, torch.Tensor]:
    """Return the arrays that hold `synapses` in the order of their target."""
    sparse = synapses.sparse
    assert sparse
    order, bounds = sort_synapses(sparse.targets, synapses.target.size)
    arrays = {"bounds": bounds, "sources": sparse.sources[order], "delays": sparse.delays[order], "order": order}
    return {f"{name}_{synapses.name}": array.int() for name, array in arrays.items()}


def write_enqueueing(writer: TritonWriter, operation: EnqueueSpikes) -> None:
    """Store this program's tile of the source's spikes in the ring."""
    synapses, source = operation.synapses, operation.synapses.source
    assert source
    tile = writer.get_tile(source)
    start = _print_slot_start(writer, synapses, f"step + {operation.lead}")
    writer.write_line(f"tl.store({start} + {tile.indices}, {writer.read(source.amounts or source.sent)}, {tile.mask})")


def write_sums(writer: TritonWriter, synapses: Synapses, current: str) -> None:
    """Add to `current` the weights of the synapses whose spikes arrive in this step."""
    assert synapses.weights
    bounds, sources, delays, order = (
        writer.get_named_pointer(f"{name}_{synapses.name}", "tl.int32")
        for name in ("bounds", "sources", "delays", "order")
    )
    tile = writer.get_tile(synapses.target)
    first = writer.assign("first", f"tl.load({bounds} + {tile.indices}, {tile.mask}, 0)")
    counts = writer.assign("counts", f"tl.load({bounds} + {tile.indices} + 1, {tile.mask}, 0) - {first}")
    chunk = writer.layout.get_chunk(2 * tile.block, MAX_SYNAPSE_CHUNK)
    with writer.open_loop("start", f"tl.max({counts}, 0)", chunk) as start:
        ranks = writer.assign("ranks", f"({start} + tl.arange(0, {chunk}))[None, :]")
        mask = writer.assign("mask", f"{ranks} < {counts}[:, None]")
        entries = writer.assign("entries", f"{first}[:, None] + {ranks}")
        slots = _print_slot_start(writer, synapses, f"step.to(tl.int32) - tl.load({delays} + {entries}, {mask}, 0)")
        amounts = writer.load(f"{slots} + tl.load({sources} + {entries}, {mask}, 0)", mask)
        has_spike = writer.assign("has_spike", f"{amounts} != 0")
        weight_indices = f"tl.load({order} + {entries}, {has_spike}, 0)"
        weights = writer.load(f"{writer.get_pointer(synapses.weights)} + {weight_indices}", has_spike)
        writer.write_line(f"{current} += tl.sum({weights} * {amounts}, 1)")


def _print_slot_start(writer: TritonWriter, synapses: Synapses, step: str) -> str:
    assert synapses.sparse
    slot_count = synapses.sparse.slot_count
    slot = f"({step} + {slot_count}) % {slot_count}"
    return f"{writer.get_pointer(synapses.ring)} + (sample * {slot_count} + {slot}) * {synapses.inputs}"
