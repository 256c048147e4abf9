"""Event-driven propagation: each position adds up the rows of weights of its inputs that fired."""

import math

from emospike.kernels.cpu.codegen.indices import Index, Location, flatten_index, scale_index
from emospike.kernels.cpu.codegen.spike_lists import SpikeLists
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.plan import Array, Synapses

# Propagation keeps at most this many vectors of sums: AVX2 has 16 registers. Each pass over a spike list mispredicts.
MAX_SUM_VECTORS = 13


def write_propagation(writer: NumbaWriter, synapses: Synapses, overwrite: bool) -> None:
    """Add the weights of the listed spikes to the target's current, or with `overwrite` replace it."""
    lists, target = SpikeLists(writer, synapses), synapses.target
    writer.write_line(f"# {synapses.name}: deliver")
    with writer.iterate_samples() as batch_index:
        if overwrite and (synapses.features_first or synapses.pooling):  # most positions can then be skipped
            for neuron, lanes in writer.iterate_chunks(writer.count_rows(target) * target.width):
                location = writer.locate_neuron(synapses.destination, target, batch_index, 0, neuron)
                writer.write_store(location, "ZERO", lanes)
            overwrite = False
        with writer.open_loop("position", lists.position_count) as position:
            count = writer.assign("count", f"get({lists.locate_count(batch_index, position, 'step')})")
            with writer.open_if(None if overwrite else f"{count} > 0"):
                if synapses.pooling:
                    _write_pooling(lists, batch_index, position, synapses.pooling[0])
                else:
                    _write_row_sums(lists, batch_index, position, count, overwrite)


def _write_row_sums(lists: SpikeLists, batch_index: Index, position: Index, count: str, overwrite: bool) -> None:
    """Sum the rows of weights of a position's `count` spikes, in as few passes over the list as the registers allow."""
    writer, synapses = lists.writer, lists.synapses
    assert synapses.weights
    vector_count = math.ceil(synapses.features / writer.lanes)
    pass_count = math.ceil(vector_count / MAX_SUM_VECTORS)
    features_per_pass = math.ceil(vector_count / pass_count) * writer.lanes
    for first_feature, feature_count in writer.iterate_chunks(synapses.features, features_per_pass):
        vectors = writer.list_vectors(first_feature, feature_count)
        currents = [
            lists.locate_features(synapses.destination, batch_index, position, feature) for feature, _ in vectors
        ]
        sums = [writer.assign("sum", "ZERO") for _ in vectors]
        with lists.iterate_spikes(batch_index, position, "step", count, synapses.amounts) as (input_index, scaling):
            row_index = flatten_index(lists.get_bank_index(position), synapses.inputs, input_index)
            row_offset = writer.assign("row", scale_index(row_index, synapses.features))
            row = Location(writer.get_pointer(synapses.weights), row_offset)
            for total, (feature, lanes) in zip(sums, vectors, strict=True):
                weights = writer.print_load(row.advance(feature), lanes)
                writer.write_line(f"{total} = {total} + {weights}{scaling}")
        for total, (location, stride), (_, lanes) in zip(sums, currents, vectors, strict=True):
            current = total if overwrite else f"{writer.print_load(location, lanes, stride)} + {total}"
            writer.write_store(location, current, lanes, stride)


def _write_pooling(lists: SpikeLists, batch_index: Index, position: Index, rates: Array) -> None:
    """Add to a position's current the spike of the input of its window with the highest of `rates`."""
    writer, synapses = lists.writer, lists.synapses
    assert synapses.source
    first_rate = writer.locate_neuron(rates, synapses.source, batch_index, 0, 0)
    best = writer.assign("best", f"find_most_active({first_rate}, {lists.locate_field(position)}, {synapses.inputs})")
    current = writer.locate_neuron(synapses.destination, synapses.target, batch_index, 0, position)
    count = writer.assign("count", f"get({lists.locate_count(batch_index, position)})")
    with lists.iterate_spikes(batch_index, position, 0, count, synapses.amounts) as (input_index, scaling):
        source = writer.assign("source", f"get({lists.locate_field(position, input_index)})")
        with writer.open_if(f"{source} == {best}"):
            writer.write_line(f"put({current}, get({current}) + 1.0{scaling})")
