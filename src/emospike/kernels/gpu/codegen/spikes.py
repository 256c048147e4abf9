"""Loops over the neurons that have fired, a chunk of indices at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from emospike.kernels.codegen.printer import WINNER_DRAW
from emospike.kernels.gpu.codegen.writer import TritonWriter
from emospike.kernels.gpu.layout import FULL_REGISTER_WARPS, divide_up, round_up_to_power_of_two
from emospike.kernels.gpu.lowering import get_candidates, is_precomputed, sends_winner
from emospike.kernels.gpu.operations import Task
from emospike.kernels.ir.plan import Array, Synapses

# The most spikes in a chunk of a hidden layer's spikes, which are rarer than input spikes and cost more to locate.
MAX_SEARCHED_CHUNK = 4


class SpikeChunk(NamedTuple):
    """The variables of a block of neuron indices, its mask, and the spikes' sizes unless all are 1."""

    indices: str
    mask: str
    amounts: str | None = None


def write_list_frame(writer: TritonWriter, synapses: Synapses, position: int | str, slot: str) -> str:
    """Return the variable that indexes the listed spikes of the unit's `position`. Slot t + 1 holds step t's."""
    position = writer.print_global_index(position, synapses.positions // writer.layout.groups)
    slot_count = f"({writer.get_parameter('steps')} + 1)"
    return writer.assign("frame", f"(train * {synapses.positions} + {position}) * {slot_count} + {slot}")


def print_list_pointer(writer: TritonWriter, synapses: Synapses, contents: str, frame: str) -> str:
    """Return the pointer to the `indices` or the `amounts` of the spikes that are listed at `frame`."""
    element_type = "tl.int32" if contents == "indices" else "tl.float32"
    lists = writer.get_named_pointer(f"spike_{contents}_{synapses.name}", element_type)
    return f"{lists} + {frame} * {writer.get_parameter(f'list_capacity_{synapses.name}')}"


def print_count_pointer(writer: TritonWriter, synapses: Synapses, frame: str) -> str:
    """Return the pointer to the number of spikes that are listed at `frame`."""
    return f"{writer.get_named_pointer(f'spike_counts_{synapses.name}', 'tl.int32')} + {frame}"


def write_spike_count(writer: TritonWriter, spikes: Array) -> None:
    """Count the spikes of this program's tile, after `spikes` has changed. The compiler removes unused counts."""
    writer.write_line(f"{get_count_name(spikes)} = tl.sum({_write_flags(writer, spikes)}, 0)")


def get_count_name(spikes: Array) -> str:
    """Return the variable that `write_spike_count` defines for `spikes`."""
    return f"count_of_{spikes.name}"


def write_input_spikes(writer: TritonWriter, synapses: Synapses) -> str:
    """Return the variable of this step's drawn spikes, at this program's tile of the (positions, inputs) layer."""
    tile = writer.get_tile(writer.lowered.input_layers[synapses.name])
    position, inputs = "0", tile.indices
    if synapses.positions > writer.layout.groups:
        position, inputs = f"{tile.indices} // {synapses.inputs}", f"{tile.indices} % {synapses.inputs}"
    frame = write_list_frame(writer, synapses, position, "step + 1")
    words = writer.get_named_pointer(f"spike_bits_{synapses.name}", "tl.int32")
    start = f"{words} + {frame} * {divide_up(synapses.inputs, 32)}"
    return writer.assign("spikes", f"load_bits({start}, {inputs}, {tile.mask})")


@contextmanager
def iterate_source_spikes(
    writer: TritonWriter, task: Task, synapses: Synapses, slot: str, amounts: Array | None = None
) -> Iterator[SpikeChunk]:
    """Loop over the spikes that reach a unit's only position. `amounts` replaces the source's own.

    `slot` says which listed spikes those are. Other spikes are those that the source last sent.
    """
    source, target_block = synapses.source, writer.layout.get_block(synapses.target)
    if source and not is_precomputed(synapses):
        amounts = amounts or source.amounts
        spikes = get_candidates(source) if sends_winner(source) else source.sent
        iteration = iterate_gathered_spikes(writer, task, spikes, target_block)
    else:
        iteration = _iterate_listed_spikes(writer, synapses, slot, target_block)
    with iteration as chunk:
        if amounts:
            chunk = chunk._replace(amounts=writer.gather(task, amounts, chunk.indices, chunk.mask))
        yield chunk


@contextmanager
def iterate_gathered_spikes(writer: TritonWriter, task: Task, spikes: Array, width: int) -> Iterator[SpikeChunk]:
    """Loop over a whole layer's `spikes`, for a body that works on blocks of `width` columns.

    Of a layer's candidates, only the winner is visited. Before the first step they are its spikes, so all are visited.
    """
    layer, source = writer.lowered.owners[spikes], task.sources[spikes]
    words = None
    if source.buffer:
        word_count = writer.get_exchange_length(spikes)
        length = round_up_to_power_of_two(word_count)
        indices = writer.assign("indices", f"tl.arange(0, {length})")
        start = writer.print_exchange_start(spikes, source)
        words = writer.assign("words", f"tl.load({start} + {indices}, {indices} < {word_count}, 0)")
        counts = writer.assign("counts", f"count_bits({words})")
        stop = writer.assign("stop", f"tl.sum({counts}, 0)")
    else:
        length = writer.layout.get_block(layer)
        counts = _write_flags(writer, spikes)
        stop = writer.assign("stop", get_count_name(spikes))
    with writer.open_if(f"{stop} > 0"):
        first = writer.assign("first", f"{stop} * 0")
        chunk_size = writer.layout.get_chunk(2 * max(length, width), MAX_SEARCHED_CHUNK)
        if spikes == get_candidates(layer):
            chunk_size, lag = 1, source.lag or 0
            with writer.open_if(f"({stop} > 1) & (step >= {lag})"):
                stream = writer.print_stream(layer, WINNER_DRAW, lag)
                writer.write_line(f"{first} = select_rank({stream}, {stop}.to(tl.int64)).to(tl.int32)")
                writer.write_line(f"{stop} = {first} + 1")
        prefix_sums = writer.assign("prefix_sums", f"tl.cumsum({counts}, 0)")
        with _iterate_chunks(writer, first, stop, chunk_size) as (start, mask):
            ranks = f"{start} + tl.arange(0, {chunk_size})"
            search = f"find_bits({words}, " if words else "find_elements("
            yield SpikeChunk(writer.assign("spikes", f"{search}{prefix_sums}, {ranks})"), mask)


@contextmanager
def iterate_own_spikes(writer: TritonWriter, spikes: Array) -> Iterator[str]:
    """Loop over the neurons of this program's tile at which `spikes` is set, and yield each one's index in the unit."""
    tile = writer.get_tile(writer.lowered.owners[spikes])
    flags = _write_flags(writer, spikes)
    neuron = writer.assign("neuron", "tl.full([], -1, tl.int32)")
    with writer.open_loop("rank", get_count_name(spikes)):
        is_later = f"({flags} != 0) & ({tile.indices} > {neuron})"
        writer.write_line(f"{neuron} = tl.min(tl.where({is_later}, {tile.indices}, 2**30), 0)")
        yield neuron


def _write_flags(writer: TritonWriter, spikes: Array) -> str:
    tile = writer.get_tile(writer.lowered.owners[spikes])
    return writer.assign("flags", f"(({spikes.name} != 0) & {tile.mask}).to(tl.int32)")


@contextmanager
def _iterate_listed_spikes(writer: TritonWriter, synapses: Synapses, slot: str, width: int) -> Iterator[SpikeChunk]:
    frame = write_list_frame(writer, synapses, 0, slot)
    count = writer.assign("count", f"tl.load({print_count_pointer(writer, synapses, frame)})")
    # One pass over most steps' spikes is worth a block of twice the usual size, where the registers allow it.
    width = width // 2 if writer.layout.warps <= FULL_REGISTER_WARPS else width
    chunk_size = writer.layout.get_chunk(width, min(synapses.inputs, writer.layout.max_spike_chunk))
    with _iterate_chunks(writer, "0", count, chunk_size) as (start, mask):

        def load_chunk(contents: str) -> str:
            # A list's capacity is a multiple of every chunk size, so a whole chunk is one aligned, unmasked load.
            pointer = (
                f"tl.multiple_of({print_list_pointer(writer, synapses, contents, frame)} + {start}, {4 * chunk_size})"
            )
            return writer.assign(contents, f"tl.load({pointer} + tl.arange(0, {chunk_size}))")

        amounts = None
        if synapses.source and synapses.source.amounts:
            amounts = writer.assign("amounts", f"tl.where({mask}, {load_chunk('amounts')}, 0.0)")
        yield SpikeChunk(load_chunk("indices"), mask, amounts)


@contextmanager
def _iterate_chunks(writer: TritonWriter, first: str, stop: str, chunk_size: int) -> Iterator[tuple[str, str]]:
    """Loop over `first` to `stop`, and yield the variables of each chunk's start and mask."""
    start = writer.create_name("start")
    with writer.open_block(f"for {start} in range({first}, {stop}, {chunk_size})"):
        yield start, writer.assign("mask", f"tl.arange(0, {chunk_size}) < {stop} - {start}")
