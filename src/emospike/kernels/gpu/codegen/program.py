"""The functions of a GPU kernel: one for the resident schedule, and one for each launch of the stepped schedule."""

from collections.abc import Iterable
from typing import NamedTuple

from emospike.kernels.gpu import operations, scheduling
from emospike.kernels.gpu.codegen import learning, neurons, sparse, synapses
from emospike.kernels.gpu.codegen.writer import TableLayout, TritonWriter
from emospike.kernels.gpu.layout import Layout
from emospike.kernels.gpu.lowering import LoweredPlan
from emospike.kernels.gpu.operations import Task
from emospike.kernels.ir import operations as ir
from emospike.kernels.ir.plan import Plan, Scope

# The warps of a launch in which no program owns neurons.
TILED_WARPS = 4


class Function(NamedTuple):
    """A generated function. It needs `programs_per_sample` programs for each sample, and `tiled_programs` more."""

    name: str
    warps: int
    programs_per_sample: int
    tiled_programs: int = 0


class Program(NamedTuple):
    """The resident schedule has only one function, in `start`.

    With `defers_work`, a step's function completes the previous step, so it is launched once more after the last.
    """

    source: str
    table: TableLayout
    start: list[Function]
    step: list[Function]
    end: list[Function]
    defers_work: bool = False


def write_program(plan: Plan, layout: Layout) -> Program:
    """Return the source, the table and the functions of `plan` on the schedule of `layout`."""
    lowered, table = LoweredPlan(plan, layout), TableLayout()
    if layout.is_resident:
        source = _write_resident_function(TritonWriter(lowered, table))
        return Program(source, table, [Function("simulate", layout.warps, layout.groups)], [], [])
    schedule = scheduling.schedule_stepped(lowered)
    sources: list[str] = []
    functions: dict[str, list[Function]] = {"start": [], "step": [], "end": []}
    for phase, launches in schedule._asdict().items():
        for index, launch in enumerate(launches):
            writer, name = TritonWriter(lowered, table), f"simulate_{phase}_{index}"
            sources.append(_write_stepped_function(writer, name, phase, launch))
            warps, program_count = (layout.warps, layout.tiles) if launch.per_neuron else (TILED_WARPS, 0)
            functions[phase].append(Function(name, warps, program_count, writer.tiled_program_count))
    defers_work = any(launch.deferred for launch in schedule.step)
    return Program("\n\n".join(sources), table, functions["start"], functions["step"], functions["end"], defers_work)


def _write_resident_function(writer: TritonWriter) -> str:
    schedule, groups = scheduling.schedule_resident(writer.lowered), writer.layout.groups
    for array in scheduling.sort_arrays(writer.lowered.written_registers):  # Triton carries only defined names
        block = writer.layout.get_block(writer.lowered.owners[array])
        neurons.write_register(writer, array, f"tl.zeros([{block}], tl.float32)")
    _write_tasks(writer, schedule.load)
    if writer.plan.task == "learn":
        # It returns to the host after a sample that must be presented again.
        min_spikes, stop = writer.get_parameter("min_spikes"), writer.get_parameter("stop_train")
        writer.write_line(f"train = {writer.get_parameter('first_train', 'tl.int64')}")
        writer.write_line(f"spike_total = {min_spikes}")
        with writer.open_block(f"while (train < {stop}) & (spike_total >= {min_spikes})"):
            writer.write_line(f"key = tl.load({writer.print_pointer('keys', 'tl.int64')} + train)")
            _write_presentation(writer, schedule)
            writer.write_line("train += 1")
    else:
        _write_presentation(writer, schedule)
    _write_tasks(writer, schedule.store)
    if writer.plan.task == "learn":  # each network that shares the launch has a row of the table
        header = [
            f"table = tables + program // {groups} * {len(writer.table.slots)}",
            f"group = program % {groups}",
            "sample = tl.full([], 0, tl.int64)",
        ]
    else:  # consecutive programs read the same weights
        batch = f"tl.load(tables + {writer.table.get_slot('batch')}).to(tl.int32)"
        header = [
            "table = tables",
            f"group = program // {batch}",
            f"sample = (program % {batch}).to(tl.int64)",
            "train = sample",
        ]
    return _join_function(writer, "simulate", [*header, "tile = tl.full([], 0, tl.int32)"])


def _write_presentation(writer: TritonWriter, schedule: scheduling.ResidentSchedule) -> None:
    steps = writer.get_parameter("steps")
    writer.write_line("step = tl.full([], -1, tl.int64)")
    _write_tasks(writer, schedule.start)
    with writer.open_loop("index", steps) as index:
        writer.write_line(f"step = tl.cast({index}, tl.int64)")
        _write_tasks(writer, schedule.step)
    writer.write_line(f"step = {steps}.to(tl.int64)")
    _write_tasks(writer, schedule.end)


def _write_stepped_function(writer: TritonWriter, name: str, phase: str, launch: scheduling.Launch) -> str:
    tiles = writer.layout.tiles
    header = ["table = tables", f"tile = program % {tiles}", f"sample = (program // {tiles}).to(tl.int64)"]
    if writer.plan.task == "learn":
        writer.write_line(f"train = {writer.get_parameter('first_train', 'tl.int64')}")
        writer.write_line(f"key = tl.load({writer.print_pointer('keys', 'tl.int64')} + train)")
    else:
        writer.write_line("train = sample")
    if phase == "step":
        writer.write_line(f"step = {writer.get_parameter('first_step', 'tl.int64')} + step_offset")
    elif phase == "start":
        writer.write_line("step = tl.full([], -1, tl.int64)")
    else:
        writer.write_line(f"step = {writer.get_parameter('steps')}.to(tl.int64)")
    if launch.per_neuron:
        writer.first_tiled_program = f"{writer.get_parameter('batch')} * {tiles}" if launch.tiled else "0"
        with writer.open_if(f"program < {writer.first_tiled_program}" if launch.tiled else None):
            _write_neuron_programs(writer, launch)
    _write_tasks(writer, launch.tiled)
    return _join_function(writer, name, header)


def _write_neuron_programs(writer: TritonWriter, launch: scheduling.Launch) -> None:
    _write_tasks(writer, launch.load)
    if launch.deferred:
        with writer.open_if("step > 0"):
            writer.write_line("step -= 1")
            _write_tasks(writer, launch.deferred)
            writer.write_line("step += 1")
    with writer.open_if(f"step < {writer.get_parameter('steps')}" if launch.deferred else None):
        _write_tasks(writer, launch.per_neuron)
    _write_tasks(writer, launch.store)


def _join_function(writer: TritonWriter, name: str, header: list[str]) -> str:
    lines = [
        '@triton.jit(do_not_specialize=["step_offset"])',
        f"def {name}(tables, step_offset):",
        *(f"    {line}" for line in ["program = tl.program_id(0)", *header]),
    ]
    return "\n".join([*lines, *writer.declarations, *writer.lines, ""])


def _write_tasks(writer: TritonWriter, tasks: Iterable[Task]) -> None:
    tasks = list(tasks)
    # A step's given inputs are loaded first, so that their latency overlaps other work.
    reads = (array for task in tasks if task.per_neuron for array in task.accesses.reads)
    inputs = scheduling.sort_arrays(array for array in reads if array.scope in (Scope.STEP, Scope.TIMED))
    neurons.write_load(writer, inputs, reload_pointers=False)
    for task in tasks:
        _write_task(writer, task)


def _write_task(writer: TritonWriter, task: Task) -> None:
    operation = task.operation
    subject = getattr(operation, "layer", None) or getattr(operation, "synapses", None)
    if subject:
        writer.write_line(f"# {type(operation).__name__}: {subject.name}")
    match operation:
        case operations.Barrier():
            writer.write_line("tl.debug_barrier()")
        case operations.LoadState(arrays):
            neurons.write_load(writer, arrays, reload_pointers=writer.layout.is_resident)
        case operations.StoreState(arrays):
            neurons.write_store(writer, arrays)
        case operations.AssignNeurons():
            neurons.write_assignment(writer, task, operation)
        case operations.UpdateSharedState():
            neurons.write_shared_update(writer, task, operation)
        case operations.PublishNeurons():
            neurons.write_publication(writer, operation)
        case operations.StoreSpikeTotal(counts):
            neurons.write_spike_total(writer, counts)
        case ir.SelectWinner(layer):
            neurons.write_winner_selection(writer, task, layer)
        case ir.Record():
            neurons.write_recording(writer, task, operation)
        case ir.PropagateSpikes():
            synapses.write_propagation(writer, task, operation)
        case ir.EnqueueSpikes():
            sparse.write_enqueueing(writer, operation)
        case ir.NormalizeWeights():
            synapses.write_normalization(writer, operation.synapses)
        case ir.UpdateWeights():
            learning.write_weight_update(writer, task, operation.synapses)
        case _:
            raise NotImplementedError(f"the GPU back end has no code for {type(operation).__name__}")
