"""A layer's spikes as bits in 64-bit words.

A layer has up to three buffers of them: `fired` in this step, `sent` to other layers, and `chosen`, a copy of `fired`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from emospike.kernels.cpu.codegen.indices import Index, Location, flatten_index, scale_index
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.plan import Layer

WORD_BITS = 64
SpikeBuffer = Literal["fired", "sent", "chosen"]


def count_row_words(layer: Layer) -> int:
    """Return the number of words that hold the spikes of one row."""
    return math.ceil(layer.width / WORD_BITS)


def count_group_words(writer: NumbaWriter, layer: Layer) -> int:
    """Return the number of words that hold the spikes of one group's rows."""
    return writer.count_rows(layer) * count_row_words(layer)


def locate_bits(
    writer: NumbaWriter, layer: Layer, buffer: SpikeBuffer, batch_index: Index, row: Index, word: Index = 0
) -> Location:
    """Return the location of `word` in `row` of the layer's `buffer`."""
    start = writer.locate_private(f"{buffer}_{layer.name}", "words", count_group_words(writer, layer), batch_index)
    return start.advance(scale_index(row, count_row_words(layer)), word)


def write_bit_copy(
    writer: NumbaWriter, source: Layer, source_buffer: SpikeBuffer, target: Layer, target_buffer: SpikeBuffer
) -> None:
    """Copy the spikes of `source` to `target`, which has the same shape."""
    with writer.iterate_samples() as batch_index, writer.open_loop("word", count_group_words(writer, source)) as word:
        target_word = locate_bits(writer, target, target_buffer, batch_index, 0, word)
        source_word = locate_bits(writer, source, source_buffer, batch_index, 0, word)
        writer.write_line(f"put({target_word}, get({source_word}))")


def write_spike_count(writer: NumbaWriter, layer: Layer, total: str) -> None:
    """Add to the variable `total` the number of neurons of `layer` that have just fired."""
    with writer.iterate_samples() as batch_index, writer.open_loop("word", count_group_words(writer, layer)) as word:
        location = locate_bits(writer, layer, "fired", batch_index, 0, word)
        writer.write_line(f"{total} += count_bits(get({location}))")


def write_row_spike_count(writer: NumbaWriter, layer: Layer, batch_index: Index, row: Index) -> str:
    """Return the variable of a vector whose lanes all hold the number of spikes that `row` has sent."""
    total = writer.assign("spikes", "to_int64(0)")
    with writer.open_loop("word", count_row_words(layer)) as word:
        location = locate_bits(writer, layer, "sent", batch_index, row, word)
        writer.write_line(f"{total} += count_bits(get({location}))")
    return writer.assign("spikes", f"splat({total})")


@contextmanager
def iterate_fired(writer: NumbaWriter, layer: Layer, batch_index: Index) -> Iterator[str]:
    """Open a loop over the neurons that have just fired, and yield each one's index in this program's group."""
    with (
        writer.open_loop("row", writer.count_rows(layer)) as row,
        writer.open_loop("word", count_row_words(layer)) as word,
    ):
        location = locate_bits(writer, layer, "fired", batch_index, row, word)
        bits = writer.assign("bits", f"get({location})")
        with writer.open_block(f"while {bits} != 0"):
            index = flatten_index(row, layer.width, scale_index(word, WORD_BITS), f"lowest_bit({bits})")
            neuron = writer.assign("neuron", index)
            writer.write_line(f"{bits} = {bits} & ({bits} - 1)")
            yield neuron
