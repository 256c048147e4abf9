"""The whole CPU kernel: the presentations that a program takes, and the code of each IR operation."""

from contextlib import nullcontext
from typing import NamedTuple

from emospike.kernels.cpu.codegen import neurons, sparse, spikes, synapses
from emospike.kernels.cpu.codegen.indices import Location, flatten_index, scale_index
from emospike.kernels.cpu.codegen.learning import RuleWriter
from emospike.kernels.cpu.codegen.normalization import write_normalization
from emospike.kernels.cpu.codegen.spike_lists import SpikeLists
from emospike.kernels.cpu.codegen.weights import WeightAccess
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir import operations as ir
from emospike.kernels.ir.expressions import Node
from emospike.kernels.ir.plan import Array, Plan, Scope


class Program(NamedTuple):
    """A kernel's source. `NumbaWriter` describes `slots`, `numbers` and `private_bytes`."""

    source: str
    slots: list[str]
    numbers: list[Node]
    private_bytes: int


def write_program(plan: Plan, lanes: int) -> Program:
    """Return the kernel of `plan` for vectors of `lanes` numbers. Its one function is `simulate`."""
    writer = NumbaWriter(plan, lanes)
    writer.get_parameter("programs")
    match plan.task:
        case "run":
            _write_run_loop(writer)
        case "count":
            _write_count_loop(writer)
        case "learn":
            _write_learning_loop(writer)
    writer.slots.append("private")
    header = [
        "@entry",
        "def simulate(address, first):",
        "    table, program = as_words(address), first",
        "    ZERO, ONE = splat(0.0), splat(1.0)",
        f"    stride = {writer.private_bytes}",
        f"    private = get(table, {writer.slots.index('private')}) + program * stride",
    ]
    source = "\n".join([*header, *writer.declarations, *writer.lines, ""])
    return Program(source, writer.slots, writer.numbers, writer.private_bytes)


def _write_run_loop(writer: NumbaWriter) -> None:
    if writer.plan.together:
        _write_presentation(writer)
        return
    with writer.open_block(f"for sample in range(program, {writer.get_parameter('batch')}, programs)"):
        _write_presentation(writer)


def _write_count_loop(writer: NumbaWriter) -> None:
    """Take the samples of one group after another, so that each group's weights stay in cache."""
    samples = writer.get_parameter("samples")
    _write_key_and_gain(writer, "0", "0")
    with writer.open_block(f"for job in range(program, {scale_index(samples, writer.plan.groups)}, programs)"):
        writer.write_line(f"group, sample = job // {samples}, job % {samples}")
        _write_presentation(writer)


def _write_learning_loop(writer: NumbaWriter) -> None:
    """Whether a sample is shown again depends on the whole network, so programs add their spikes to a tally.

    One that has polled an incomplete tally `max_polls` times saves its cursor and exits, to be launched again. So
    none waits for ever on a program that has not been started.
    """
    samples = writer.get_parameter("samples")
    attempts = writer.get_parameter("attempts")
    min_spikes = writer.get_parameter("min_spikes")
    max_polls = writer.get_parameter("max_polls")
    cursors, tallies = (writer.get_pointer(Array(name, Scope.TABLE, "words")) for name in ("cursors", "tallies"))
    writer.write_line(f"cursor, polls = get({cursors}, program), to_int64(0)")
    with writer.open_block(f"while (cursor < 2 * {attempts} * {samples}) & (polls <= {max_polls})"):
        with writer.open_if("cursor % 2 == 0"):
            writer.write_line(f"sample, fired = cursor // 2 // {attempts}, to_int64(0)")
            _write_key_and_gain(writer, "cursor // 2", f"cursor // 2 % {attempts}")
            with writer.open_block(f"for group in range(program, {writer.plan.groups}, programs)"):
                _write_presentation(writer)
            writer.write_line(f"add_atomic({tallies}, cursor // 2, fired * SPIKE + 1)")
            writer.write_line("cursor, polls = cursor + 1, to_int64(0)")
        next_cursor = f"advance_cursor({tallies}, cursor, {attempts}, {min_spikes}, programs)"
        writer.write_line(f"cursor, polls = {next_cursor}, polls + 1")
    writer.write_line(f"put({cursors}, program, cursor)")


def _write_key_and_gain(writer: NumbaWriter, key_index: str, gain_index: str) -> None:
    keys = writer.get_pointer(Array("keys", Scope.TABLE, "words"))
    gains = writer.get_pointer(Array("gains", Scope.TABLE))
    writer.write_line(f"key, gain = get({keys}, {key_index}), get({gains}, {gain_index})")


def _write_presentation(writer: NumbaWriter) -> None:
    phases = ir.lower_plan(writer.plan)
    propagations = [operation for operation in phases.step if isinstance(operation, ir.PropagateSpikes)]
    for each in writer.plan.synapses:
        if each.sparse:
            sparse.Ring(writer, each).write_listing()
            writer.write_line("step = to_int64(-1)")
    for operation in phases.start:
        _write_operation(writer, operation)
    step_count = writer.plan.steps or writer.get_parameter("steps")
    with writer.open_block(f"for step in range(to_int64({step_count}))"):
        for operation in phases.step:
            _write_operation(writer, operation)
            if propagations and operation is propagations[-1]:
                # A late rule's pending change is applied here, while the spikes that caused it are still listed.
                for each in writer.plan.synapses:
                    if each.rule:
                        RuleWriter(writer, each).write_pending_change()
    for operation in phases.end:
        _write_operation(writer, operation)


def _write_operation(writer: NumbaWriter, operation: ir.Operation) -> None:
    match operation:
        case ir.GenerateInputSpikes():
            SpikeLists(writer, operation.synapses).write_input_generation()
            WeightAccess(writer, operation.synapses).write_trace_reset()
        case ir.EnqueueSpikes():
            sparse.Ring(writer, operation.synapses).write_enqueueing(f"step + {operation.lead}")
        case ir.PropagateSpikes() if operation.synapses.sparse:
            sparse.Ring(writer, operation.synapses).write_propagation(operation.overwrite)
        case ir.PropagateSpikes():
            synapses.write_propagation(writer, operation.synapses, operation.overwrite)
        case ir.UpdateNeurons():
            neurons.write_update(writer, operation)
        case ir.SelectWinner():
            neurons.write_winner_selection(writer, operation.layer)
        case ir.SendSpikes():
            neurons.write_sent_bits(writer, operation.layer)
            for outgoing in writer.plan.synapses:
                if outgoing.source is operation.layer and not outgoing.sparse:
                    SpikeLists(writer, outgoing).write_listing()
        case ir.CountSpikes():
            spikes.write_spike_count(writer, operation.layer, "fired")
        case ir.UpdateWeights():
            RuleWriter(writer, operation.synapses).write_update()
        case ir.NormalizeWeights():
            write_normalization(writer, operation.synapses)
        case ir.Record():
            _write_recording(writer, operation.array, operation.size, operation.recording)
        case _:
            raise NotImplementedError(f"the CPU back end has no code for {type(operation).__name__}")


def _write_recording(writer: NumbaWriter, array: Array, size: int, recording: Array) -> None:
    """Copy `array`, of `size` elements for each sample if it has samples, into this step's row of `recording`."""
    has_samples = array.scope in (Scope.SAMPLE, Scope.SAMPLE_SYNAPSE)
    with writer.iterate_samples() if has_samples else nullcontext(0) as batch_index:
        sample = writer.get_sample_index(batch_index) if has_samples else 0
        frame = flatten_index("step", writer.get_parameter("batch") if has_samples else 1, sample)
        for offset, lanes in writer.iterate_chunks(size):
            source = Location(writer.get_pointer(array), flatten_index(sample, size, offset))
            target = Location(writer.get_pointer(recording), flatten_index(frame, size, offset))
            writer.write_store(target, writer.print_load(source, lanes), lanes)
