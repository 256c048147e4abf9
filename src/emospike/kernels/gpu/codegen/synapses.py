"""The code that propagates spikes through weights, and that normalises weights."""

from typing import NamedTuple

from emospike.kernels.gpu.codegen import sparse, spikes
from emospike.kernels.gpu.codegen.writer import TritonWriter
from emospike.kernels.gpu.layout import WARP_SIZE, divide_up, round_up_to_power_of_two
from emospike.kernels.gpu.operations import Task
from emospike.kernels.ir.operations import PropagateSpikes, receives_current_step
from emospike.kernels.ir.plan import Synapses


class _Columns(NamedTuple):
    """The variables of each target neuron's position in the unit, and of the offset of its first weight."""

    positions: str
    offsets: str


def print_weight_offsets(writer: TritonWriter, synapses: Synapses, bank: int | str, inputs: str, features: str) -> str:
    """Return the two terms of the offsets of the weights from `inputs` to `features` in the unit's `bank`.

    Added to a pointer from left to right, they cost one multiply-add for each element.
    """
    if synapses.banks > 1:
        bank = writer.print_global_index(bank, divide_up(synapses.banks, writer.layout.groups))
        features = f"tl.cast({bank}, tl.int64) * {synapses.inputs * synapses.features} + {features}"
    return f"({features}) + {_print_row_offsets(synapses, inputs)}"


def write_propagation(writer: TritonWriter, task: Task, operation: PropagateSpikes) -> None:
    """Sum the weights of the source's spikes into the current of this program's neurons."""
    synapses = operation.synapses
    current = writer.assign("current", f"tl.zeros([{writer.layout.get_block(synapses.target)}], tl.float32)")
    if synapses.sparse:
        sparse.write_sums(writer, synapses, current)
    elif synapses.pooling:
        _write_pooling(writer, task, synapses, current)
    elif synapses.spread:
        _write_field_sums(writer, task, synapses, current)
    elif synapses.positions > writer.layout.groups:
        _write_sums_by_position(writer, synapses, current)
    else:
        columns = _write_columns(writer, synapses)
        slot = "step + 1" if receives_current_step(writer.plan, synapses) else "step"
        with spikes.iterate_source_spikes(writer, task, synapses, slot, synapses.amounts) as chunk:
            amounts = chunk.amounts and f"{chunk.amounts}[:, None]"
            rows, mask = f"{chunk.indices}[:, None]", f"{chunk.mask}[:, None]"
            _add_rows(writer, synapses, current, columns, rows, mask, amounts)
    writer.write_line(f"{synapses.destination.name} {'=' if operation.overwrite else '+='} {current}")


def write_normalization(writer: TritonWriter, synapses: Synapses) -> None:
    """Scale each neuron's incoming weights to the sum that `synapses.rescaling` gives."""
    rescaling = synapses.rescaling
    assert rescaling and synapses.weights
    length = synapses.inputs // rescaling.parts
    max_block = WARP_SIZE * (writer.layout.warps if writer.layout.is_resident else 1)
    block = min(round_up_to_power_of_two(synapses.features), max_block)
    chunk, block_count = writer.layout.get_chunk(block, length), divide_up(synapses.features, block)
    bank_count = divide_up(synapses.banks, writer.layout.groups)
    with writer.iterate_tiles(bank_count * rescaling.parts * block_count) as tile:
        features = writer.assign("features", f"({tile} % {block_count} * {block} + tl.arange(0, {block}))[None, :]")
        first = writer.assign("first", f"{tile} // {block_count} % {rescaling.parts} * {length}")
        bank = writer.assign("bank", f"{tile} // {block_count * rescaling.parts}")

        def load_chunk(start: int | str) -> tuple[str, str, str]:
            assert synapses.weights
            rows = writer.assign("rows", f"({start} + tl.arange(0, {chunk}))[:, None]")
            mask = writer.assign("mask", f"({rows} < {length}) & ({features} < {synapses.features})")
            offsets = print_weight_offsets(writer, synapses, bank, f"{first} + {rows}", features)
            pointers = writer.assign("pointers", f"{writer.get_pointer(synapses.weights)} + {offsets}")
            return writer.load(pointers, mask), pointers, mask

        sums = writer.assign("sums", f"tl.zeros([{block}], tl.float32)")
        with writer.open_loop("start", length, chunk) as start:
            weights, _, _ = load_chunk(start)
            writer.write_line(f"{sums} += tl.sum({f'tl.abs({weights})' if rescaling.absolute else weights}, 0)")
        (total,) = writer.evaluate([rescaling.total], str)
        factors = writer.assign("factors", f"({total} / tl.where({sums} == 0, 1.0, {sums}))[None, :]")
        writer.write_line("tl.debug_barrier()")
        with writer.open_loop("start", length, chunk) as start:
            weights, pointers, mask = load_chunk(start)
            writer.write_line(f"tl.store({pointers}, {weights} * {factors}, {mask})")


def _print_row_offsets(synapses: Synapses, rows: str) -> str:
    return f"({rows}).to(tl.int64) * {synapses.features}"


def _write_columns(writer: TritonWriter, synapses: Synapses) -> _Columns:
    neurons = writer.get_tile(synapses.target).indices
    position_count = synapses.positions // writer.layout.groups
    if position_count == 1:
        positions, features = "0", neurons
    elif synapses.features_first:
        positions, features = f"{neurons} % {position_count}", f"{neurons} // {position_count}"
    else:
        positions, features = f"{neurons} // {synapses.features}", f"{neurons} % {synapses.features}"
    offsets = features
    if synapses.banks > 1:
        banks = f"{writer.print_global_index(positions, position_count)} // {synapses.positions // synapses.banks}"
        offsets = f"tl.cast({banks}, tl.int64) * {synapses.inputs * synapses.features} + {features}"
    return _Columns(writer.assign("positions", positions), writer.assign("columns", offsets))


def _add_rows(
    writer: TritonWriter, synapses: Synapses, current: str, columns: _Columns, rows: str, mask: str, amounts: str | None
) -> None:
    """Add to `current` the weights of the two-dimensional blocks `rows` where `mask` is true, times `amounts`."""
    assert synapses.weights
    offsets = f"{columns.offsets}[None, :] + {_print_row_offsets(synapses, rows)}"
    mask = f"{mask} & {writer.get_tile(synapses.target).mask}[None, :]"
    weights = writer.load(f"{writer.get_pointer(synapses.weights)} + {offsets}", mask)
    writer.write_line(f"{current} += tl.sum({weights}{f' * {amounts}' if amounts else ''}, 0)")


def _write_sums_by_position(writer: TritonWriter, synapses: Synapses, current: str) -> None:
    """Drawn inputs of several positions: each neuron follows its own position's list."""
    tile, columns = writer.get_tile(synapses.target), _write_columns(writer, synapses)
    frames = spikes.write_list_frame(writer, synapses, columns.positions, "step")
    counts = writer.assign("counts", f"tl.load({spikes.print_count_pointer(writer, synapses, frames)}, {tile.mask}, 0)")
    lists = writer.assign("lists", spikes.print_list_pointer(writer, synapses, "indices", frames))
    chunk = writer.layout.get_chunk(2 * tile.block, spikes.MAX_SEARCHED_CHUNK)
    with writer.open_loop("start", f"tl.max({counts}, 0)", chunk) as start:
        ranks = writer.assign("ranks", f"({start} + tl.arange(0, {chunk}))[:, None]")
        mask = writer.assign("mask", f"{ranks} < {counts}[None, :]")
        rows = writer.assign("rows", f"tl.load({lists}[None, :] + {ranks}, {mask}, 0)")
        _add_rows(writer, synapses, current, columns, rows, mask, None)


def _write_spike_values(writer: TritonWriter, task: Task, synapses: Synapses, sources: str) -> str:
    """Return the variable of the size of the spike of each of `sources`: 0 for none, and for the padding index −1."""
    assert synapses.source
    values = writer.gather(task, synapses.source.sent, sources, f"{sources} >= 0")
    if amounts := synapses.amounts or synapses.source.amounts:
        return writer.gather(task, amounts, sources, f"{values} != 0")
    return values


def _write_field_sums(writer: TritonWriter, task: Task, synapses: Synapses, current: str) -> None:
    """Each neuron scans its receptive field, and loads the weights of the inputs that fired."""
    assert synapses.fields
    tile, columns = writer.get_tile(synapses.target), _write_columns(writer, synapses)
    first_field = writer.get_pointer(synapses.fields)
    fields = writer.assign("fields", f"{first_field} + {columns.positions} * {synapses.field_stride}")
    fields = writer.assign("fields", f"tl.broadcast_to({fields}, [{tile.block}])[None, :]")
    chunk = writer.layout.get_chunk(2 * tile.block, synapses.inputs)
    with writer.open_loop("start", synapses.inputs, chunk) as start:
        rows = writer.assign("rows", f"({start} + tl.arange(0, {chunk}))[:, None]")
        mask = f"({rows} < {synapses.inputs}) & {tile.mask}[None, :]"
        sources = writer.assign("sources", f"tl.load({fields} + {rows}, {mask}, -1)")
        values = _write_spike_values(writer, task, synapses, sources)
        _add_rows(writer, synapses, current, columns, rows, f"({values} != 0)", values)


def _write_pooling(writer: TritonWriter, task: Task, synapses: Synapses, current: str) -> None:
    """Each neuron takes the spike of the first input of its window whose firing rate no other exceeds."""
    assert synapses.fields and synapses.pooling
    tile = writer.get_tile(synapses.target)
    first_field = writer.get_pointer(synapses.fields)
    fields = writer.assign("fields", f"{first_field} + {tile.indices} * {synapses.field_stride}")
    best_sources = writer.assign("best_sources", f"tl.full([{tile.block}], -1, tl.int32)")
    best_rates = writer.assign("best_rates", f"tl.zeros([{tile.block}], tl.float32)")
    with writer.open_loop("rank", synapses.inputs) as rank:
        sources = writer.assign("sources", f"tl.load({fields} + {rank}, {tile.mask}, -1)")
        rates = writer.gather(task, synapses.pooling[0], sources, f"{sources} >= 0")
        is_best = writer.assign("is_best", f"({sources} >= 0) & (({best_sources} < 0) | ({rates} > {best_rates}))")
        writer.write_line(f"{best_sources} = tl.where({is_best}, {sources}, {best_sources})")
        writer.write_line(f"{best_rates} = tl.where({is_best}, {rates}, {best_rates})")
    writer.write_line(f"{current} += {_write_spike_values(writer, task, synapses, best_sources)}")
