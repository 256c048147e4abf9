"""The code of operations on neuron state."""

from emospike.kernels.codegen.printer import WINNER_DRAW, print_random_stream
from emospike.kernels.cpu.codegen import spikes
from emospike.kernels.cpu.codegen.indices import Index, divide_index, flatten_index, scale_index
from emospike.kernels.cpu.codegen.spikes import WORD_BITS, SpikeBuffer
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.expressions import Node, collect_details, walk
from emospike.kernels.ir.operations import UpdateNeurons
from emospike.kernels.ir.plan import Array, Layer, Scope, Stage


def write_update(writer: NumbaWriter, operation: UpdateNeurons) -> None:
    """Evaluate the operation's stage for every neuron of its layer."""
    layer, stage = operation.layer, operation.stage
    writer.write_line(f"# {layer.name}")
    if operation.spike_arrays[layer.name] == layer.sent:
        _write_stage(writer, layer, stage, "sent")
    elif operation.only_after_spike:
        fired_count = writer.assign("fired", "to_int64(0)")
        spikes.write_spike_count(writer, layer, fired_count)
        with writer.open_if(f"{fired_count} > 0"):
            _write_stage(writer, layer, stage, "fired")
    elif stage.spikes:  # it overwrites the bits that it reads
        spikes.write_bit_copy(writer, layer, "fired", layer, "chosen")
        _write_stage(writer, layer, stage, "chosen")
    else:
        _write_stage(writer, layer, stage, "fired")


def write_winner_selection(writer: NumbaWriter, layer: Layer) -> None:
    """Keep one of each sample's spikes in `layer`, chosen at random."""
    word_count = layer.rows * spikes.count_row_words(layer)
    with writer.iterate_samples() as batch_index:
        start = spikes.locate_bits(writer, layer, "fired", batch_index, 0)
        stream = _print_stream(writer, layer, batch_index, WINNER_DRAW)
        writer.write_line(f"select_winner({start}, {word_count}, {stream})")


def write_sent_bits(writer: NumbaWriter, layer: Layer) -> None:
    """Copy the layer's `fired` bits to `sent`, if any layer's step reads them."""
    step_nodes = (node for other in writer.plan.layers for node in other.step.get_nodes())
    if layer.name in collect_details(step_nodes, "spiked", "spikes_in_row"):
        spikes.write_bit_copy(writer, layer, "fired", layer, "sent")


def _write_stage(writer: NumbaWriter, layer: Layer, stage: Stage, buffer: SpikeBuffer) -> None:
    """Evaluate `stage`, whose `spiked` leaves read `buffer`."""
    if not stage.writes and stage.spikes and stage.spikes.operation == "spiked":
        spikes.write_bit_copy(writer, _find_layer(writer, stage.spikes.detail), buffer, layer, "fired")
        return
    # An array that several samples or rows share changes in a second pass, after their terms are summed.
    row_count = writer.count_rows(layer)
    has_shared_banks = writer.plan.together or (layer.bank_rows > 1 and row_count > 1)
    bank_writes = {
        array: node for array, node in stage.writes.items() if has_shared_banks and array.scope is Scope.BANK
    }
    neuron_writes = {array: node for array, node in stage.writes.items() if array not in bank_writes}
    sum_nodes = [node for node in walk(bank_writes.values()) if node.operation == "sum"]
    sums = {node: Array(f"sum{index}_{layer.name}", Scope.PRIVATE) for index, node in enumerate(sum_nodes)}
    if neuron_writes or sums or stage.spikes:
        total_nodes = [node for node in walk(stage.get_nodes()) if node.operation == "total"]
        with writer.iterate_samples() as batch_index:
            totals = {node: _write_layer_sum(writer, node.detail, batch_index) for node in total_nodes}
            with writer.open_loop("row", row_count) as row:
                _write_row(writer, layer, Stage(neuron_writes, stage.spikes), sums, totals, buffer, batch_index, row)
    if bank_writes:
        with writer.open_loop("row", row_count, layer.bank_rows) as row:
            _write_bank(writer, layer, bank_writes, sums, row)


def _write_row(
    writer: NumbaWriter,
    layer: Layer,
    stage: Stage,
    sums: dict[Node, Array],
    totals: dict[Node, str],
    buffer: SpikeBuffer,
    batch_index: Index,
    row: Index,
) -> None:
    """Evaluate `stage` for one row, and add the row's terms to the arrays of `sums`.

    `totals` has the variable of each `total` leaf.
    """
    roots = [*stage.writes.values(), *(node.arguments[0] for node in sums)]
    if stage.spikes:
        roots.append(stage.spikes)
    row_spike_counts = {
        name: spikes.write_row_spike_count(writer, _find_layer(writer, name), batch_index, row)
        for name in sorted(collect_details(roots, "spikes_in_row"))
    }
    bits = writer.assign("bits", "to_int64(0)") if stage.spikes else ""
    for column, lanes in writer.iterate_chunks(layer.width):
        word = divide_index(column, WORD_BITS)
        shift = column % WORD_BITS if isinstance(column, int) else f"({column} & {WORD_BITS - 1})"

        def read_leaf(
            node: Node, column: Index = column, lanes: int = lanes, word: Index = word, shift: Index = shift
        ) -> str:
            match node.operation:
                case "array":
                    return writer.print_load(writer.locate_neuron(node.detail, layer, batch_index, row, column), lanes)
                case "spiked":
                    source = _find_layer(writer, node.detail)
                    location = spikes.locate_bits(writer, source, buffer, batch_index, row, word)
                    return f"from_bits(get({location}) >> {shift})"
                case "random":
                    global_row = flatten_index(writer.group, writer.count_rows(layer), row)
                    neuron = flatten_index(global_row, layer.width, column)
                    stream = _print_stream(writer, layer, batch_index, node.detail)
                    return f"draw_uniform(scramble(splat_uints({stream})) + arange_from({neuron}))"
                case "total":
                    return totals[node]
            return row_spike_counts[node.detail]

        values = writer.evaluate(roots, read_leaf)
        for array, value in zip(stage.writes, values, strict=False):
            writer.write_store(writer.locate_neuron(array, layer, batch_index, row, column), value, lanes)
        for array, term in zip(sums.values(), values[len(stage.writes) :], strict=False):
            first_bank_row = scale_index(divide_index(row, layer.bank_rows), layer.bank_rows)
            location = writer.locate_neuron(array, layer, 0, first_bank_row, column)
            is_first_term = f"splat({batch_index} + {row} % {layer.bank_rows}) == ZERO"
            previous_sum = f"where({is_first_term}, ZERO, {writer.print_load(location, lanes)})"
            writer.write_store(location, f"{previous_sum} + {term}", lanes)
        if stage.spikes:
            new_bits = f"to_bits({values[-1]})"
            if lanes < writer.lanes:
                new_bits += f" & {2**lanes - 1}"
            earlier_bits = f"{bits} & -to_int64({shift} != 0)"  # none at the start of a word
            writer.write_line(f"{bits} = ({earlier_bits}) | ({new_bits}) << {shift}")
            location = spikes.locate_bits(writer, layer, "fired", batch_index, row, word)
            writer.write_line(f"put({location}, {bits})")


def _write_bank(
    writer: NumbaWriter, layer: Layer, writes: dict[Array, Node], sums: dict[Node, Array], row: Index
) -> None:
    """Evaluate `writes` for the bank that starts at `row`. `sums` has the array of each `sum` operation."""
    for column, lanes in writer.iterate_chunks(layer.width):

        def read_leaf(node: Node, column: Index = column, lanes: int = lanes) -> str:
            array = sums.get(node) or node.detail
            return writer.print_load(writer.locate_neuron(array, layer, 0, row, column), lanes)

        values = writer.evaluate(writes.values(), read_leaf, stop="sum")
        for array, value in zip(writes, values, strict=True):
            writer.write_store(writer.locate_neuron(array, layer, 0, row, column), value, lanes)


def _write_layer_sum(writer: NumbaWriter, array: Array, batch_index: Index) -> str:
    """Return the variable of a vector whose lanes all hold the sum of `array` over a sample's neurons."""
    layer = writer.plan.summed_layers[array]
    start = writer.locate_neuron(array, layer, batch_index, 0, 0)
    total = writer.assign("total", f"get({start})")
    if layer.size > 1:
        with writer.open_loop("neuron", layer.size - 1) as neuron:
            writer.write_line(f"{total} += get({start.advance(neuron, 1)})")
    return writer.assign("total", f"splat({total})")


def _find_layer(writer: NumbaWriter, name: str) -> Layer:
    return next(layer for layer in writer.plan.layers if layer.name == name)


def _print_stream(writer: NumbaWriter, layer: Layer, batch_index: Index, draw: int) -> str:
    key = writer.get_parameter("key") if writer.plan.task == "run" else "key"
    return print_random_stream(writer.plan, layer, draw, key, writer.get_sample_index(batch_index), "step")
