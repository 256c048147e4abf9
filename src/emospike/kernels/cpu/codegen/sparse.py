"""Sparse synapses with delays. Each slot of the ring has a list of its spikes, so a step visits only their synapses."""

import torch

from emospike.kernels.cpu.codegen.indices import Index, Location, flatten_index, scale_index
from emospike.kernels.cpu.codegen.spikes import iterate_fired
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.plan import Array, Scope, Synapses
from emospike.kernels.ir.sparse import sort_synapses


def create_index_arrays(synapses: Synapses) -> dict[str, torch.Tensor]:
    """Return the arrays that hold `synapses` in the order of their source and then their delay."""
    sparse = synapses.sparse
    assert sparse
    delay_count = sparse.max_delay + 1
    order, bounds = sort_synapses(sparse.sources * delay_count + sparse.delays, synapses.inputs * delay_count)
    entries = torch.stack([sparse.targets[order], order], dim=1)
    return {f"bounds_{synapses.name}": bounds.int(), f"entries_{synapses.name}": entries.int()}


class Ring:
    """The code that accesses one connection's ring of spikes."""

    def __init__(self, writer: NumbaWriter, synapses: Synapses) -> None:
        assert synapses.sparse and synapses.source
        self.writer = writer
        self.synapses = synapses
        self.source = synapses.source
        self.max_delay = synapses.sparse.max_delay
        self.slot_count = synapses.sparse.slot_count

    def write_listing(self) -> None:
        """List the spikes that are in transit when a run starts."""
        writer = self.writer
        with writer.iterate_samples() as batch_index, writer.open_loop("slot", self.slot_count) as slot:
            count = writer.assign("count", "to_int64(0)")
            with (
                writer.open_loop("neuron", self.source.size) as neuron,
                writer.open_if(f"get({self._locate_amount(batch_index, slot, neuron)}) != 0"),
            ):
                writer.write_line(f"put({self._locate_entry(batch_index, slot, count)}, {neuron})")
                writer.write_line(f"{count} += 1")
            writer.write_line(f"put({self._locate_count(batch_index, slot)}, {count})")

    def write_enqueueing(self, step: str) -> None:
        """Replace the oldest slot's spikes by the source's latest, which arrive without delay in `step`."""
        writer = self.writer
        slot = writer.assign("slot", f"({step}) % {self.slot_count}")
        with writer.iterate_samples() as batch_index:
            with writer.open_loop("rank", f"get({self._locate_count(batch_index, slot)})") as rank:
                neuron = writer.assign("neuron", f"get({self._locate_entry(batch_index, slot, rank)})")
                writer.write_line(f"put({self._locate_amount(batch_index, slot, neuron)}, 0.0)")
            count = writer.assign("count", "to_int64(0)")
            with iterate_fired(writer, self.source, batch_index) as neuron:
                amount = "1.0"
                if self.source.amounts:
                    amount = f"get({writer.locate_neuron(self.source.amounts, self.source, batch_index, 0, neuron)})"
                writer.write_line(f"put({self._locate_amount(batch_index, slot, neuron)}, {amount})")
                writer.write_line(f"put({self._locate_entry(batch_index, slot, count)}, {neuron})")
                writer.write_line(f"{count} += 1")
            writer.write_line(f"put({self._locate_count(batch_index, slot)}, {count})")

    def write_propagation(self, overwrite: bool) -> None:
        """Add the weights of the spikes that arrive in this step to the current, or with `overwrite` replace it."""
        writer, synapses, target = self.writer, self.synapses, self.synapses.target
        assert synapses.weights
        bounds = writer.get_pointer(Array(f"bounds_{synapses.name}", Scope.TABLE, "ints"))
        entries = writer.get_pointer(Array(f"entries_{synapses.name}", Scope.TABLE, "ints"))
        with writer.iterate_samples() as batch_index:
            if overwrite:
                for start, lanes in writer.iterate_chunks(target.size):
                    location = writer.locate_neuron(synapses.destination, target, batch_index, 0, start)
                    writer.write_store(location, "ZERO", lanes)
            with writer.open_loop("delay", self.max_delay + 1) as delay:
                slot = writer.assign("slot", f"(step + {self.slot_count} - {delay}) % {self.slot_count}")
                with writer.open_loop("rank", f"get({self._locate_count(batch_index, slot)})") as rank:
                    neuron = writer.assign("neuron", f"get({self._locate_entry(batch_index, slot, rank)})")
                    amount = writer.assign("amount", f"get({self._locate_amount(batch_index, slot, neuron)})")
                    key = writer.assign("key", flatten_index(neuron, self.max_delay + 1, delay))
                    entry = writer.create_name("entry")
                    with writer.open_block(f"for {entry} in range(get({bounds}, {key}), get({bounds}, {key} + 1))"):
                        receiver = writer.assign("receiver", f"get({entries}, 2 * {entry})")
                        weight = f"get({writer.get_pointer(synapses.weights)}, get({entries}, 2 * {entry} + 1))"
                        current = writer.locate_neuron(synapses.destination, target, batch_index, 0, receiver)
                        writer.write_line(f"put({current}, get({current}) + {weight} * {amount})")

    def _locate_amount(self, batch_index: Index, slot: Index, neuron: Index) -> Location:
        row = flatten_index(self.writer.get_sample_index(batch_index), self.slot_count, slot)
        return Location(self.writer.get_pointer(self.synapses.ring), flatten_index(row, self.source.size, neuron))

    def _locate_entry(self, batch_index: Index, slot: Index, rank: Index) -> Location:
        size = self.slot_count * self.source.size
        start = self.writer.locate_private(f"ring_lists_{self.synapses.name}", "ints", size, batch_index)
        return start.advance(scale_index(slot, self.source.size), rank)

    def _locate_count(self, batch_index: Index, slot: Index) -> Location:
        start = self.writer.locate_private(f"ring_counts_{self.synapses.name}", "ints", self.slot_count, batch_index)
        return start.advance(slot)
