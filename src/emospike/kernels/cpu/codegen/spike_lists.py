"""For each position of a connection, the list of its inputs that fired."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from emospike.kernels.cpu.codegen.indices import Index, Location, add_indices, divide_index, flatten_index, scale_index
from emospike.kernels.cpu.codegen.spikes import iterate_fired
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.plan import Array, Scope, Synapses


class SpikeLists:
    """The code that accesses the spike lists of `synapses`. A `position` counts within this program's group.

    A source layer's lists hold its latest step. Drawn inputs' lists hold a whole presentation: slot 0 is empty, and
    slot t + 1 is step t's. A spike's `rank` is its index in its list.
    """

    def __init__(self, writer: NumbaWriter, synapses: Synapses) -> None:
        self.writer = writer
        self.synapses = synapses
        self.position_count = synapses.positions // writer.plan.groups
        self._is_drawn = synapses.source is None
        if self._is_drawn:
            self._slot_count = writer.plan.steps + 1
            self._counts_per_position = math.ceil(self._slot_count / writer.lanes) * writer.lanes
            # An odd number of cache lines, with space for a vector that is appended to a full list.
            capacity = ((synapses.inputs + writer.lanes) // 16 * 16 + 16) | 16
        else:
            self._slot_count = 1
            self._counts_per_position = 1
            capacity = synapses.inputs
        self._entries_per_position = self._slot_count * capacity
        if self._is_drawn and not writer.plan.regular:  # Poisson trains use few ranks, which are kept adjacent
            self._slot_stride, self._rank_stride = 1, self._slot_count
        else:  # regular trains are written a vector of ranks at a time
            self._slot_stride, self._rank_stride = capacity, 1

    def locate_count(self, batch_index: Index, position: Index, slot: Index = 0) -> Location:
        """Return the location of a list's length."""
        size = self.position_count * self._counts_per_position
        start = self.writer.locate_private(f"{self.synapses.name}_counts", "ints", size, batch_index)
        return start.advance(scale_index(position, self._counts_per_position), slot if self._is_drawn else 0)

    def locate_field(self, position: Index, input_index: Index = 0) -> Location:
        """Return the location that holds the source neuron of a position's input."""
        assert self.synapses.fields
        offset = flatten_index(self._get_global_position(position), self.synapses.field_stride, input_index)
        return Location(self.writer.get_pointer(self.synapses.fields), offset)

    def locate_features(
        self, array: Array, batch_index: Index, position: Index, feature: Index
    ) -> tuple[Location, int]:
        """Return the location of a position's `feature` in the target's `array`, and the stride between features."""
        synapses = self.synapses
        if synapses.features_first:
            stride = synapses.positions
            neuron = add_indices(position, scale_index(feature, stride))
        else:
            stride = 1
            neuron = flatten_index(position, synapses.features, feature)
        return self.writer.locate_neuron(array, synapses.target, batch_index, 0, neuron), stride

    def get_bank_index(self, position: Index) -> Index:
        """Return the index of the bank of weights that `position` uses."""
        if self.synapses.banks == 1:
            return 0
        return divide_index(self._get_global_position(position), self.synapses.positions // self.synapses.banks)

    def print_trains(self, position: Index) -> str:
        """Return the source of the `trains` tuple that describes a position's lists to `cpu.routines`."""
        lists = self._locate_input(0, position, 0, 0)
        counts = self.locate_count(0, position)
        layout = f"{self._slot_count}, {self._slot_stride}, {self._rank_stride}"
        return f"({lists.pointer}, {counts.pointer}, {lists.offset}, {counts.offset}, {layout})"

    @contextmanager
    def iterate_spikes(
        self, batch_index: Index, position: Index, slot: Index, count: str, amounts: Array | None = None
    ) -> Iterator[tuple[str, str]]:
        """Open a loop over a list of `count` spikes. `amounts` replaces the source's spike sizes.

        Yields the variable of the input's index, and the suffix ` * size`, which is empty if all sizes are 1.
        """
        writer, source = self.writer, self.synapses.source
        rank = writer.assign("rank", "to_int64(0)")
        with writer.open_block(f"while {rank} < {count}"):
            input_index = writer.assign("input", f"get({self._locate_input(batch_index, position, slot, rank)})")
            location = None
            if source and amounts:
                neuron = f"get({self.locate_field(position, input_index)})" if self.synapses.spread else input_index
                location = writer.locate_neuron(amounts, source, batch_index, 0, neuron)
            elif source and source.amounts:
                location = self._locate_amount(batch_index, position, rank)
            scaling = " * " + writer.assign("amount", f"get({location})") if location else ""
            yield input_index, scaling
            writer.write_line(f"{rank} = increment_opaquely({rank})")

    def write_input_generation(self) -> None:
        """Draw a presentation's input spikes from the sample's rates."""
        writer, synapses = self.writer, self.synapses
        rates = writer.get_pointer(Array("rates", Scope.TABLE))
        if writer.plan.regular:
            routine, scratch_size = "draw_regular", synapses.inputs + 2 * writer.lanes
        else:
            routine, scratch_size = "draw_poisson", (self._slot_count + 1) * writer.lanes
        writer.write_line(f"# {synapses.name}: draw the inputs' spikes")
        with writer.open_loop("position", self.position_count) as position:
            first_rate = Location(rates, scale_index("sample", writer.get_parameter("rate_count")))
            source_rates = f"({first_rate}, {self.locate_field(position)}, {synapses.inputs}, gain, key)"
            scratch = ", ".join(
                writer.locate_private(f"{synapses.name}_room{index}", "ints", scratch_size).pointer for index in (1, 2)
            )
            writer.write_line(f"{routine}({self.print_trains(position)}, {source_rates}, {scratch})")

    def write_listing(self) -> None:
        """Replace the lists by the spikes that the source has just fired."""
        self.writer.write_line(f"# {self.synapses.name}: list the spikes")
        with self.writer.iterate_samples() as batch_index:
            if self.synapses.spread:
                self._write_lists_by_position(batch_index)
            else:
                self._write_single_list(batch_index)

    def _write_single_list(self, batch_index: Index) -> None:
        writer, source = self.writer, self.synapses.source
        assert source
        count = writer.assign("count", "to_int64(0)")
        with iterate_fired(writer, source, batch_index) as neuron:
            self._write_entry(batch_index, 0, count, neuron, neuron)
            writer.write_line(f"{count} += 1")
        writer.write_line(f"put({self.locate_count(batch_index, 0)}, {count})")

    def _write_lists_by_position(self, batch_index: Index) -> None:
        """Append each spike to the list of every position whose field contains its neuron."""
        writer, source = self.writer, self.synapses.source
        assert source and self.synapses.spread
        starts, entries = map(writer.get_pointer, self.synapses.spread)
        with writer.open_loop("position", self.position_count) as position:
            writer.write_line(f"put({self.locate_count(batch_index, position)}, 0)")
        with iterate_fired(writer, source, batch_index) as neuron:
            first = writer.assign("first", f"get({starts}, {neuron})")
            with writer.open_loop("entry", f"get({starts}, {neuron} + 1) - {first}") as entry:
                pair_offset = f"2 * ({first} + {entry})"
                position = writer.assign("position", f"get({entries}, {pair_offset})")
                count_location = self.locate_count(batch_index, position)
                count = writer.assign("count", f"get({count_location})")
                self._write_entry(batch_index, position, count, neuron, f"get({entries}, {pair_offset} + 1)")
                writer.write_line(f"put({count_location}, {count} + 1)")

    def _write_entry(self, batch_index: Index, position: Index, rank: str, neuron: str, input_index: str) -> None:
        writer, source = self.writer, self.synapses.source
        writer.write_line(f"put({self._locate_input(batch_index, position, 0, rank)}, {input_index})")
        if source and source.amounts:
            amount = writer.locate_neuron(source.amounts, source, batch_index, 0, neuron)
            writer.write_line(f"put({self._locate_amount(batch_index, position, rank)}, get({amount}))")

    def _get_global_position(self, position: Index) -> Index:
        return flatten_index(self.writer.group, self.position_count, position)

    def _locate_input(self, batch_index: Index, position: Index, slot: Index, rank: Index) -> Location:
        return self._locate_entry("lists", "ints", batch_index, position, slot, rank)

    def _locate_amount(self, batch_index: Index, position: Index, rank: Index) -> Location:
        return self._locate_entry("sizes", "floats", batch_index, position, 0, rank)

    def _locate_entry(
        self, name: str, kind: str, batch_index: Index, position: Index, slot: Index, rank: Index
    ) -> Location:
        size = self.position_count * self._entries_per_position
        start = self.writer.locate_private(f"{self.synapses.name}_{name}", kind, size, batch_index)
        position_offset = scale_index(position, self._entries_per_position)
        slot_offset = scale_index(slot, self._slot_stride) if self._is_drawn else 0
        return start.advance(position_offset, slot_offset, scale_index(rank, self._rank_stride))
