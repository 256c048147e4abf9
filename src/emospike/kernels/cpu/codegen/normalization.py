"""The code that scales each neuron's incoming weights to a given sum."""

from emospike.kernels.cpu.codegen.indices import Index, add_indices
from emospike.kernels.cpu.codegen.weights import SynapseSlice, WeightAccess
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.expressions import apply, create_leaf
from emospike.kernels.ir.plan import Synapses


def write_normalization(writer: NumbaWriter, synapses: Synapses) -> None:
    """Apply `synapses.rescaling`. A block stays flagged as modified if that moves a weight out of its bounds."""
    assert synapses.rescaling
    access = WeightAccess(writer, synapses)
    writer.write_line(f"# {synapses.name}: rescale")
    part_length = synapses.inputs // synapses.rescaling.parts
    for bank, first_feature, feature_count in access.iterate_blocks():
        vectors = writer.list_vectors(first_feature, feature_count)
        out_of_bounds = writer.assign("spilled", "to_int64(0)")
        with writer.open_loop("first", synapses.inputs, part_length) as first_input:
            _write_part(access, bank, first_input, part_length, vectors, out_of_bounds)
        if access.tracks_modified_blocks:
            flag = access.locate_modified_flag(bank, first_feature)
            writer.write_line(f"put({flag}, to_int64({out_of_bounds} != 0))")


def _write_part(
    access: WeightAccess,
    bank: Index,
    first_input: Index,
    input_count: int,
    vectors: list[tuple[Index, int]],
    out_of_bounds: str,
) -> None:
    """Normalise `vectors` of features over `input_count` inputs. Sets bits in the variable `out_of_bounds`."""
    writer, rule = access.writer, access.synapses.rule
    weights, rescaling = access.synapses.weights, access.synapses.rescaling
    assert weights and rescaling

    def list_slices(input_offset: Index) -> list[SynapseSlice]:
        row = writer.assign("row", access.get_row_offset(bank, first_input, input_offset))
        return [SynapseSlice(add_indices(row, feature), lanes) for feature, lanes in vectors]

    sums = [writer.assign("sum", "ZERO") for _ in vectors]
    with writer.open_loop("rank", input_count) as input_offset:
        for total, vector in zip(sums, list_slices(input_offset), strict=True):
            weight = access.print_load(weights, vector)
            term = f"absolute({weight})" if rescaling.absolute else weight
            writer.write_line(f"{total} = {total} + {term}")
    (target_sum,) = writer.evaluate([rescaling.total], str)
    factors = [writer.assign("factor", f"{target_sum} / where({total} == ZERO, ONE, {total})") for total in sums]
    with writer.open_loop("rank", input_count) as input_offset:
        for factor, vector in zip(factors, list_slices(input_offset), strict=True):
            access.write_store(weights, vector, f"{access.print_load(weights, vector)} * {factor}")
            if access.tracks_modified_blocks and rule:
                would_change = apply("ne", rule.settled, create_leaf("array", weights))
                (mask,) = access.evaluate([would_change], vector, gain="ZERO")
                writer.write_line(f"{out_of_bounds} = {out_of_bounds} | to_bits({mask})")
