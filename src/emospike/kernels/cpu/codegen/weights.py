"""Loops over a connection's synapses: all of them, or the rows and columns of weights whose neurons fired."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from emospike.kernels.cpu.codegen.indices import Index, Location, add_indices, divide_index, flatten_index, scale_index
from emospike.kernels.cpu.codegen.spike_lists import SpikeLists
from emospike.kernels.cpu.codegen.spikes import iterate_fired
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.expressions import Node, walk
from emospike.kernels.ir.plan import CHANGE, GAIN, TRACE, Array, Scope, Synapses

# The features whose sums fit in registers. Each such block of a bank has one flag that marks it as modified.
FEATURE_BLOCK = 64


class SynapseSlice(NamedTuple):
    """A vector of `lanes` synapses that are `stride` apart, from the flat index `start` on."""

    start: Index
    lanes: int
    stride: int = 1
    batch_index: Index = 0
    # The variable of each `pre` and `post` leaf.
    neuron_values: Mapping[Node, str] = {}
    # The suffix ` * size` for the spike that selected these synapses, or nothing if its size is 1.
    scaling: str = ""
    # Within a row of weights: the position and the first feature.
    position: Index = 0
    feature: Index = 0


class WeightAccess:
    """The code that accesses the (banks, inputs, features) arrays of `synapses`.

    With `tracks_modified_blocks`, a pass over all synapses skips the blocks of features that have not fired since they
    were last normalised: only the others can need their bounds or their sum restored.
    """

    def __init__(self, writer: NumbaWriter, synapses: Synapses) -> None:
        self.writer = writer
        self.synapses = synapses
        self.lists = SpikeLists(writer, synapses)
        rule = synapses.rule
        is_postsynaptic = bool(rule and not rule.on_pre and not rule.everywhere)
        self.tracks_modified_blocks = writer.plan.task == "learn" and is_postsynaptic
        self._bank_count = max(1, synapses.banks // writer.plan.groups)

    def print_load(self, array: Array, vector: SynapseSlice) -> str:
        """Return the source of the values of `array` at `vector`."""
        return self.writer.print_load(self._locate_slice(array, vector), vector.lanes, vector.stride)

    def write_store(self, array: Array, vector: SynapseSlice, value: str) -> None:
        """Store `value` in `array` at `vector`."""
        self.writer.write_store(self._locate_slice(array, vector), value, vector.lanes, vector.stride)

    def evaluate(self, roots: list[Node], vector: SynapseSlice, gain: str = "") -> list[str]:
        """Write the arithmetic of `roots` at `vector`, and return their variables. `gain` is the source of `GAIN`."""
        rule = self.synapses.rule

        def read_leaf(node: Node) -> str:
            if node is GAIN:
                return gain
            if node in vector.neuron_values:
                return vector.neuron_values[node]
            if node is CHANGE:
                assert rule and rule.change
                return self.print_load(rule.change, vector)
            return self.print_load(node.detail, vector)

        return self.writer.evaluate(roots, read_leaf)

    def get_row_offset(self, bank: Index, *input_offsets: Index) -> Index:
        """Return the flat index of the first weight of the input at the sum of `input_offsets` in `bank`."""
        return scale_index(flatten_index(bank, self.synapses.inputs, *input_offsets), self.synapses.features)

    def locate_modified_flag(self, bank: Index, feature: Index) -> Location:
        """Return the location of the flag of the block that contains `feature`."""
        flags = self.writer.get_pointer(Array(f"{self.synapses.name}_touched", Scope.TABLE, "ints"))
        block_count = math.ceil(self.synapses.features / FEATURE_BLOCK)
        return Location(flags, flatten_index(bank, block_count, divide_index(feature, FEATURE_BLOCK)))

    def iterate_blocks(self) -> Iterator[tuple[Index, Index, int]]:
        """Yield the bank, first feature and feature count of each block of this group that may be modified."""
        writer = self.writer
        with writer.open_loop("bank", self._bank_count) as bank_offset:
            bank = add_indices(self.lists.get_bank_index(0), bank_offset)
            for first_feature, feature_count in writer.iterate_chunks(self.synapses.features, FEATURE_BLOCK):
                is_modified = None
                if self.tracks_modified_blocks:
                    is_modified = f"get({self.locate_modified_flag(bank, first_feature)}) != 0"
                with writer.open_if(is_modified):
                    yield bank, first_feature, feature_count

    def iterate_synapses(self) -> Iterator[SynapseSlice]:
        """Yield each synapse of this group that may be modified, once."""
        writer, synapses = self.writer, self.synapses
        if self.tracks_modified_blocks:
            for bank, first_feature, feature_count in self.iterate_blocks():
                with writer.open_loop("rank", synapses.inputs) as input_index:
                    row = writer.assign("row", add_indices(self.get_row_offset(bank, input_index), first_feature))
                    for offset, lanes in writer.iterate_chunks(feature_count):
                        yield SynapseSlice(add_indices(row, offset), lanes)
        else:
            bank_size = synapses.inputs * synapses.features
            for offset, lanes in writer.iterate_chunks(self._bank_count * bank_size):
                yield SynapseSlice(flatten_index(self.lists.get_bank_index(0), bank_size, offset), lanes)

    def iterate_all_rows(self, term: Node) -> Iterator[SynapseSlice]:
        """Yield the synapses of every input, for each sample and position, with the neuron values that `term` reads."""
        writer, synapses = self.writer, self.synapses
        with (
            writer.iterate_samples() as batch_index,
            writer.open_loop("position", self.lists.position_count) as position,
            writer.open_loop("input", synapses.inputs) as input_index,
        ):
            pre_values = self._read_inputs([term], batch_index, position, input_index)
            for feature, lanes in writer.iterate_chunks(synapses.features):
                values = pre_values | self._read_features([term], batch_index, position, feature, lanes)
                start = self._write_synapse_index(position, input_index, feature)
                yield SynapseSlice(start, lanes, 1, batch_index, values)

    def iterate_fired_rows(self, *terms: Node, nonzero: Node | None = None) -> Iterator[SynapseSlice]:
        """Yield the synapses of each input that has just fired, with the neuron values that `terms` read.

        Vectors of features in which the postsynaptic expression `nonzero` is all zero are skipped.
        """
        writer, lists = self.writer, self.lists
        with writer.iterate_samples() as batch_index, writer.open_loop("position", lists.position_count) as position:
            count = writer.assign("count", f"get({lists.locate_count(batch_index, position, 'step + 1')})")
            with writer.open_if(f"{count} > 0" if lists.position_count > 1 else None):
                if TRACE in walk(terms):
                    self._write_trace_update(position)
                for feature, lanes in writer.iterate_chunks(self.synapses.features):
                    post_values = self._read_features(terms, batch_index, position, feature, lanes)
                    has_nonzero = None
                    if nonzero:
                        (value,) = writer.evaluate([nonzero], post_values.__getitem__)
                        has_nonzero = f"to_bits(invert({value} == ZERO)) != 0"
                    with (
                        writer.open_if(has_nonzero),
                        lists.iterate_spikes(batch_index, position, "step + 1", count) as (input_index, scaling),
                    ):
                        values = post_values | self._read_inputs(terms, batch_index, position, input_index)
                        start = self._write_synapse_index(position, input_index, feature)
                        yield SynapseSlice(start, lanes, 1, batch_index, values, scaling, position, feature)

    def iterate_changed_rows(self, term: Node) -> Iterator[SynapseSlice]:
        """As `iterate_fired_rows`, without the vectors of features where `term` is zero for every input.

        That is most of them for STDP under inhibition, since a neuron's trace is zero until it fires.
        """
        leaves = (node for node in walk([term]) if not node.arguments)
        is_postsynaptic = all(node.is_constant or node.operation in ("scalar", "post") for node in leaves)
        return self.iterate_fired_rows(term, nonzero=term if is_postsynaptic else None)

    def iterate_fired_columns(self, *terms: Node) -> Iterator[SynapseSlice]:
        """Yield the synapses of each target neuron that has just fired, with the neuron values that `terms` read."""
        writer, synapses, target = self.writer, self.synapses, self.synapses.target
        with writer.iterate_samples() as batch_index, iterate_fired(writer, target, batch_index) as neuron:
            position, feature = self._write_position_and_feature(neuron)

            def read_target(array: Array) -> str:
                return f"get({writer.locate_neuron(array, target, batch_index, 0, neuron)})"

            scaling = " * " + writer.assign("amount", read_target(target.amounts)) if target.amounts else ""
            if self.tracks_modified_blocks:
                flag = self.locate_modified_flag(self.lists.get_bank_index(position), feature)
                writer.write_line(f"put({flag}, 1)")
            if TRACE in walk(terms):
                self._write_trace_update(position)
            post_values = {
                node: writer.assign("post", f"splat({read_target(node.detail)})") for node in _list_post_leaves(terms)
            }
            for input_index, lanes in writer.iterate_chunks(synapses.inputs):
                values = post_values | self._read_inputs(terms, batch_index, position, input_index, lanes)
                start = self._write_synapse_index(position, input_index, feature)
                yield SynapseSlice(start, lanes, synapses.features, batch_index, values, scaling)

    def write_trace_reset(self) -> None:
        """Zero the traces of drawn inputs, before a presentation."""
        writer, rule = self.writer, self.synapses.rule
        if not rule or not rule.pre_trace:
            return
        for offset, lanes in writer.iterate_chunks(self.lists.position_count * self.synapses.field_stride):
            writer.write_store(self._locate_trace(0, offset), "ZERO", lanes)
        with writer.open_loop("position", self.lists.position_count) as position:
            writer.write_line(f"put({self._locate_trace_slot(position)}, 0)")

    def _write_trace_update(self, position: Index) -> None:
        """Advance the traces of a position's drawn inputs to the current step."""
        writer, rule = self.writer, self.synapses.rule
        if not rule or not rule.pre_trace:
            return
        decay, height, is_additive = rule.pre_trace
        slot = self._locate_trace_slot(position)
        traces = f"{self._locate_trace(position, 0)}, {self.synapses.inputs}"
        shape = f"({writer.get_scalar(decay)}, {writer.get_scalar(height)}, {is_additive})"
        with writer.open_if(f"get({slot}) <= step"):
            trains = self.lists.print_trains(position)
            writer.write_line(f"update_traces({trains}, {traces}, get({slot}), step + 1, {shape})")
            writer.write_line(f"put({slot}, step + 1)")

    def _locate_trace(self, position: Index, input_index: Index) -> Location:
        stride = self.synapses.field_stride
        start = self.writer.locate_private(f"{self.synapses.name}_traces", "floats", self.lists.position_count * stride)
        return start.advance(scale_index(position, stride), input_index)

    def _locate_trace_slot(self, position: Index) -> Location:
        """Return the location of the slot up to which a position's traces are updated."""
        start = self.writer.locate_private(f"{self.synapses.name}_caught_up", "ints", self.lists.position_count)
        return start.advance(position)

    def _locate_slice(self, array: Array, vector: SynapseSlice) -> Location:
        synapses = self.synapses
        sample = self.writer.get_sample_index(vector.batch_index) if array.scope is Scope.SAMPLE_SYNAPSE else 0
        synapse_count = synapses.banks * synapses.inputs * synapses.features
        return Location(self.writer.get_pointer(array), flatten_index(sample, synapse_count, vector.start))

    def _write_position_and_feature(self, neuron: str) -> tuple[str, str]:
        synapses = self.synapses
        inner_size = synapses.positions if synapses.features_first else synapses.features
        outer = self.writer.assign("outer", divide_index(neuron, inner_size))
        inner = self.writer.assign("inner", f"{neuron} % {inner_size}")
        return (inner, outer) if synapses.features_first else (outer, inner)

    def _write_synapse_index(self, position: Index, input_index: Index, feature: Index) -> str:
        """Return the variable of the flat index of the weight from a position's input to its `feature`."""
        row_offset = self.get_row_offset(self.lists.get_bank_index(position), input_index)
        return self.writer.assign("synapse", add_indices(row_offset, feature))

    def _read_features(
        self, terms: Iterable[Node], batch_index: Index, position: Index, feature: Index, lanes: int
    ) -> dict[Node, str]:
        """Return the variable of each `post` leaf, for `lanes` of a position's features from `feature` on."""
        values = {}
        for node in _list_post_leaves(terms):
            location, stride = self.lists.locate_features(node.detail, batch_index, position, feature)
            values[node] = self.writer.assign("post", self.writer.print_load(location, lanes, stride))
        return values

    def _read_inputs(
        self, terms: Iterable[Node], batch_index: Index, position: Index, input_index: Index, lanes: int | None = None
    ) -> dict[Node, str]:
        """Return the variable of each `pre` leaf, for `lanes` of a position's inputs from `input_index` on.

        Without `lanes`, every lane holds the value of that one input.
        """
        writer, synapses = self.writer, self.synapses
        values = {}
        for node in walk(terms):
            if node is TRACE:
                value = self._print_contiguous(self._locate_trace(position, input_index), lanes)
            elif node.operation != "pre" or not synapses.source:
                continue
            elif synapses.spread:
                start = writer.locate_neuron(node.detail, synapses.source, batch_index, 0, 0)
                value = self._print_through_field(start, self.lists.locate_field(position, input_index), lanes)
            else:
                location = writer.locate_neuron(node.detail, synapses.source, batch_index, 0, input_index)
                value = self._print_contiguous(location, lanes)
            values[node] = writer.assign("pre", value)
        return values

    def _print_contiguous(self, location: Location, lanes: int | None) -> str:
        return self.writer.print_load(location, lanes) if lanes else f"splat(get({location}))"

    def _print_through_field(self, start: Location, field: Location, lanes: int | None) -> str:
        """Return the source of the elements after `start` whose indices are at `field`, and 0 for the padding −1."""
        if lanes:
            return f"gather_indexed({start}, {self.writer.print_load(field, self.writer.lanes)})"
        source = self.writer.assign("source", f"get({field})")
        return f"splat(get({start.advance(source)})) if {source} >= 0 else ZERO"


def _list_post_leaves(terms: Iterable[Node]) -> list[Node]:
    return [node for node in walk(terms) if node.operation == "post"]
