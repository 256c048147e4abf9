"""The code of operations on neuron state."""

from emospike.kernels.gpu.codegen import spikes
from emospike.kernels.gpu.codegen.writer import TritonWriter
from emospike.kernels.gpu.layout import WARP_SIZE, clamp, divide_up, round_up_to_power_of_two
from emospike.kernels.gpu.lowering import get_candidates
from emospike.kernels.gpu.operations import AssignNeurons, GatherSource, PublishNeurons, Task, UpdateSharedState
from emospike.kernels.ir.expressions import Node
from emospike.kernels.ir.operations import Record
from emospike.kernels.ir.plan import Array, Layer, Scope

# The elements that one program copies at a time into a recording, and the most programs that share one copy.
COPY_BLOCK = 2048
MAX_COPY_PROGRAMS = 128


def write_register(writer: TritonWriter, array: Array, block: str) -> None:
    """Set the register of `array` to `block`. For spikes, also update their count."""
    writer.write_line(f"{array.name} = {block}")
    if writer.lowered.is_spike_array(array):
        spikes.write_spike_count(writer, array)


def write_load(writer: TritonWriter, arrays: list[Array], reload_pointers: bool = True) -> None:
    """Load this program's tile of each of `arrays` into its register."""
    for array in arrays:
        tile = writer.get_tile(writer.lowered.owners[array])
        pointers = f"{writer.get_pointer(array, reload_pointers)} + ({writer.print_offsets(array, tile.indices)})"
        write_register(writer, array, f"tl.load({pointers}, {tile.mask}, 0).to(tl.float32)")


def write_store(writer: TritonWriter, arrays: list[Array]) -> None:
    """Store this program's tile of each of `arrays` from its register."""
    for array in arrays:
        tile = writer.get_tile(writer.lowered.owners[array])
        start = writer.get_pointer(array, reload=writer.layout.is_resident)
        pointers = f"{start} + ({writer.print_offsets(array, tile.indices)})"
        writer.write_line(f"tl.store({pointers}, {array.name}, {tile.mask})")


def write_assignment(writer: TritonWriter, task: Task, operation: AssignNeurons) -> None:
    """Evaluate the operation's writes for this program's neurons, and then set their registers."""
    layer, tile = operation.layer, writer.get_tile(operation.layer)

    def read_leaf(node: Node) -> str:
        if node.operation == "array":
            return writer.read(node.detail)
        if node.operation == "row_sum":
            return _write_row_sums(writer, task, node.detail)
        if node.operation == "total":
            return _write_layer_sum(writer, task, node.detail)
        if node.operation == "input_spike":
            return spikes.write_input_spikes(writer, next(s for s in writer.plan.synapses if s.name == node.detail))
        assert node.operation == "random", f"a layer cannot read a `{node.operation}` leaf"
        stream = f"scramble(({writer.print_stream(layer, node.detail)}).to(tl.uint32))"
        neurons = writer.print_global_index(tile.indices, writer.layout.get_unit_size(layer))
        return writer.assign("random", f"draw_uniform({stream} + {neurons}.to(tl.uint32))")

    values = writer.evaluate(operation.writes.values(), read_leaf)
    blocks = [writer.assign("value", f"tl.broadcast_to({value}, [{tile.block}])") for value in values]
    for array, block in zip(operation.writes, blocks, strict=True):
        write_register(writer, array, block)


def write_winner_selection(writer: TritonWriter, task: Task, layer: Layer) -> None:
    """Set `layer.fired` to the one spike that is chosen among the layer's candidates."""
    tile = writer.get_tile(layer)
    count = spikes.get_count_name(layer.fired)
    writer.write_line(f"{layer.fired.name} = tl.zeros([{tile.block}], tl.float32)")
    writer.write_line(f"{count} = tl.full([], 0, tl.int32)")
    with spikes.iterate_gathered_spikes(writer, task, get_candidates(layer), tile.block) as winner:
        index = writer.assign("winner", f"tl.sum({winner.indices}, 0)")
        writer.write_line(f"{layer.fired.name} = ({tile.indices} == {index}).to(tl.float32)")
        writer.write_line(f"{count} = tl.where({index} // {tile.block} == tile, 1, 0)")


def write_publication(writer: TritonWriter, operation: PublishNeurons) -> None:
    """Store this program's tile in the exchange buffer. Spikes are packed into bits."""
    array = operation.array
    tile = writer.get_tile(writer.lowered.owners[array])
    start = writer.print_exchange_start(array, GatherSource(operation.buffer, lag=0))
    if writer.lowered.is_spike_array(array):
        pointers = f"{start} + tile * {tile.block // 32} + tl.arange(0, {tile.block // 32})"
        writer.write_line(f"tl.store({pointers}, pack_bits(({array.name} != 0) & {tile.mask}))")
    else:
        writer.write_line(f"tl.store({start} + {tile.indices}, {array.name}, {tile.mask})")


def write_spike_total(writer: TritonWriter, counts: list[Array]) -> None:
    """Define `spike_total`, and store it at this presentation's row and this program's column of `spike_totals`."""
    tiles = [writer.get_tile(writer.lowered.owners[array]) for array in counts]
    sums = [
        f"tl.sum(tl.where({tile.mask}, {array.name}, 0.0).to(tl.int32), 0)"
        for array, tile in zip(counts, tiles, strict=True)
    ]
    writer.write_line(f"spike_total = {' + '.join(sums) or 'tl.full([], 0, tl.int32)'}")
    totals = writer.print_pointer("spike_totals", "tl.int32")
    column = "group" if writer.layout.is_resident else "tile"
    column_count = writer.layout.groups * writer.layout.tiles
    writer.write_line(f"tl.store({totals} + train * {column_count} + {column}, spike_total)")


def write_shared_update(writer: TritonWriter, task: Task, operation: UpdateSharedState) -> None:
    """Evaluate the writes to arrays that samples or rows share, in tiles of their own."""
    layer = operation.layer
    size = writer.layout.get_unit_size(layer) // layer.bank_rows
    warps = writer.layout.warps if writer.layout.is_resident else 2
    block = clamp(round_up_to_power_of_two(size), WARP_SIZE, WARP_SIZE * warps)
    with writer.iterate_tiles(divide_up(size, block)) as tile:
        indices = writer.assign("indices", f"{tile} * {block} + tl.arange(0, {block})")
        mask = writer.assign("mask", f"{indices} < {size}")
        # The neurons of each bank's first row.
        bank_size = layer.width * layer.bank_rows
        neurons = writer.assign("neurons", f"{indices} // {layer.width} * {bank_size} + {indices} % {layer.width}")
        pointers = {
            array: writer.assign("pointers", f"{writer.get_pointer(array)} + ({writer.print_offsets(array, neurons)})")
            for array in sorted(task.accesses.reads | task.accesses.writes, key=lambda array: array.name)
        }

        def read_leaf(node: Node) -> str:
            if node.operation == "sum":
                return _write_bank_sums(writer, task, operation.summands[node], neurons, mask, block)
            return writer.load(pointers[node.detail], mask)

        values = writer.evaluate(operation.writes.values(), read_leaf, stop="sum")
        for array, value in zip(operation.writes, values, strict=True):
            writer.write_line(f"tl.store({pointers[array]}, {value}, {mask})")


def write_recording(writer: TritonWriter, task: Task, operation: Record) -> None:
    """Copy the operation's array into this step's row of its recording."""
    array, size = operation.array, operation.size
    has_samples = array.scope in (Scope.SAMPLE, Scope.SAMPLE_SYNAPSE)
    frame_size = f"{writer.get_parameter('batch')}.to(tl.int64) * {size}" if has_samples else str(size)
    frame = f"{writer.get_pointer(operation.recording)} + step * ({frame_size})"
    if task.per_neuron:
        tile = writer.get_tile(writer.lowered.owners[array])
        offsets = writer.print_offsets(array, tile.indices)
        writer.write_line(f"tl.store({frame} + ({offsets}), {array.name}, {tile.mask})")
        return
    # Resident programs are the samples, none of which changes what the others copy.
    program_count = 1 if writer.layout.is_resident else min(divide_up(size, COPY_BLOCK), MAX_COPY_PROGRAMS)
    with (
        writer.open_if("sample == 0" if writer.layout.is_resident else None),
        writer.iterate_tiles(program_count) as index,
    ):
        start = writer.create_name("start")
        stride = program_count * COPY_BLOCK
        with writer.open_block(f"for {start} in range({index} * {COPY_BLOCK}, {frame_size}, {stride})"):
            offsets = writer.assign("offsets", f"{start} + tl.arange(0, {COPY_BLOCK})")
            mask = writer.assign("mask", f"{offsets} < {frame_size}")
            values = writer.load(f"{writer.get_pointer(array)} + {offsets}", mask)
            writer.write_line(f"tl.store({frame} + {offsets}, {values}, {mask})")


def _write_row_sums(writer: TritonWriter, task: Task, array: Array) -> str:
    """Return the variable of the sum of `array` over the row of each of this program's neurons."""
    layer = writer.lowered.owners[array]
    tile, row_count = writer.get_tile(layer), layer.rows // writer.layout.groups
    if row_count == 1 and not task.sources[array].buffer:
        return writer.assign("row_sum", f"{spikes.get_count_name(array)}.to(tl.float32)")
    row_block = round_up_to_power_of_two(min(row_count, tile.block // layer.width + 2))
    column_block = writer.layout.get_chunk(row_block, layer.width)
    first_row = writer.assign("first_row", f"tile * {tile.block} // {layer.width}")
    rows = writer.assign("rows", f"({first_row} + tl.arange(0, {row_block}))[:, None]")
    sums = writer.assign("sums", f"tl.zeros([{row_block}], tl.float32)")
    with writer.open_loop("start", layer.width, column_block) as start:
        columns = writer.assign("columns", f"({start} + tl.arange(0, {column_block}))[None, :]")
        mask = writer.assign("mask", f"({rows} < {row_count}) & ({columns} < {layer.width})")
        indices = writer.assign("indices", f"{rows} * {layer.width} + {columns}")
        writer.write_line(f"{sums} += tl.sum({writer.gather(task, array, indices, mask)}, 1)")
    if row_block == 1:
        return writer.assign("row_sum", f"tl.sum({sums}, 0)")
    return writer.assign("row_sum", f"gather_block({sums}, {tile.indices} // {layer.width} - {first_row}, {tile.mask})")


def _write_layer_sum(writer: TritonWriter, task: Task, array: Array) -> str:
    """Return the variable of the sum of `array` over all of this sample's neurons in its layer."""
    size = writer.lowered.owners[array].size
    block = clamp(round_up_to_power_of_two(size), WARP_SIZE, COPY_BLOCK)
    sums = writer.assign("sums", f"tl.zeros([{block}], tl.float32)")
    with writer.open_loop("start", size, block) as start:
        indices = writer.assign("indices", f"{start} + tl.arange(0, {block})")
        mask = writer.assign("mask", f"{indices} < {size}")
        writer.write_line(f"{sums} += {writer.gather(task, array, indices, mask)}")
    return writer.assign("total", f"tl.sum({sums}, 0)")


def _write_bank_sums(writer: TritonWriter, task: Task, summand: Array, neurons: str, mask: str, block: int) -> str:
    """Return the variable of `summand` summed over the samples and the rows of the banks starting at `neurons`."""
    layer = writer.lowered.owners[summand]
    chunk = writer.layout.get_chunk(block, 32 if writer.plan.together else layer.bank_rows)
    term_count = writer.assign("term_count", f"{writer.get_sample_count()} * {layer.bank_rows}")
    sums = writer.assign("sums", f"tl.zeros([{block}], tl.float32)")
    with writer.open_loop("start", term_count, chunk) as start:
        terms = writer.assign("terms", f"({start} + tl.arange(0, {chunk}))[:, None]")
        indices = writer.assign("indices", f"{neurons}[None, :] + {terms} % {layer.bank_rows} * {layer.width}")
        term_mask = writer.assign("mask", f"({terms} < {term_count}) & {mask}[None, :]")
        samples = f"({terms} // {layer.bank_rows}).to(tl.int64)"
        writer.write_line(f"{sums} += tl.sum({writer.gather(task, summand, indices, term_mask, samples)}, 0)")
    return sums
