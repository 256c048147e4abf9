"""Order a lowered plan's tasks: within one program by barriers, and between programs by launch boundaries.

In the stepped schedule, a program gathers other programs' neurons from an *exchange buffer*. Each has two halves, for
even and odd steps, so that one launch can publish a step's values while it gathers those of the previous step.

A program that owns a tile of neurons also owns their columns of weights, so event-driven learning needs no launch
of its own.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from emospike.kernels.gpu.lowering import LoweredPlan
from emospike.kernels.gpu.operations import (
    Barrier,
    GatherSource,
    LoadState,
    PublishNeurons,
    StoreState,
    Task,
    create_task,
)
from emospike.kernels.ir.operations import EnqueueSpikes
from emospike.kernels.ir.plan import Array, Scope


class MemoryAccesses(NamedTuple):
    """The arrays that are read and written in global memory."""

    reads: frozenset[Array] = frozenset()
    writes: frozenset[Array] = frozenset()

    def merge(self, other: "MemoryAccesses") -> "MemoryAccesses":
        return MemoryAccesses(self.reads | other.reads, self.writes | other.writes)

    def conflicts_with(self, other: "MemoryAccesses") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


class ResidentSchedule(NamedTuple):
    """One program's tasks. `start`, the loop over `step`, and `end` make one presentation."""

    load: list[Task]
    start: list[Task]
    step: list[Task]
    end: list[Task]
    store: list[Task]


@dataclass
class Launch:
    """One kernel of the stepped schedule.

    The programs that own neurons run `load`, `deferred`, `per_neuron` and `store`. `deferred` completes the previous
    step. Each of the `tiled` tasks has programs of its own.
    """

    per_neuron: list[Task] = field(default_factory=list)
    tiled: list[Task] = field(default_factory=list)
    deferred: list[Task] = field(default_factory=list)
    load: list[Task] = field(default_factory=list)
    store: list[Task] = field(default_factory=list)


class SteppedSchedule(NamedTuple):
    """The launches before the first step, in each step, and after the last step."""

    start: list[Launch]
    step: list[Launch]
    end: list[Launch]


def schedule_resident(lowered: LoweredPlan) -> ResidentSchedule:
    """Return the tasks of one resident program, with the barriers that they need."""
    _resolve_gathers(lowered)
    loaded = [array for array in _find_live_in(lowered, lowered.get_tasks()) if array.scope is not Scope.PRIVATE]
    stored = [array for array in sort_arrays(lowered.written_registers) if array.scope is not Scope.PRIVATE]
    inserter = _BarrierInserter(lowered)
    load = inserter.insert([create_task(LoadState(loaded))])

    def insert_in_presentation() -> list[list[Task]]:
        start = inserter.insert(lowered.start)
        step = inserter.repeat(lambda: inserter.insert(lowered.step))
        return [start, step, inserter.insert(lowered.end)]

    start, step, end = (
        inserter.repeat(insert_in_presentation) if lowered.plan.task == "learn" else insert_in_presentation()
    )
    return ResidentSchedule(load, start, step, end, inserter.insert([create_task(StoreState(stored))]))


def schedule_stepped(lowered: LoweredPlan) -> SteppedSchedule:
    """Return the tasks grouped into as few launches as their accesses allow."""
    _resolve_gathers(lowered)
    start, step, end = (_split_into_launches(lowered, tasks) for tasks in (lowered.start, lowered.step, lowered.end))
    if len(step) == 2 and _can_defer(*step):
        step = [Launch(step[0].per_neuron, deferred=step[1].per_neuron)]
    launches = [*start, *step, *end]
    sections = [tasks for launch in launches for tasks in (launch.deferred, launch.per_neuron)]
    persistent = {array for tasks in sections for array in _find_live_in(lowered, tasks)}
    for launch in launches:
        _add_state_transfers(lowered, launch, persistent)
    return SteppedSchedule(start, step, end)


def sort_arrays(arrays: Iterable[Array]) -> list[Array]:
    """Return `arrays` in an order that is the same in every process, as the generated source must be."""
    return sorted(set(arrays), key=lambda array: array.name)


def _resolve_gathers(lowered: LoweredPlan) -> None:
    """Fill in each task's `sources`, and insert the tasks that publish what other programs gather."""
    publications: dict[tuple[Task | None, Array], PublishNeurons] = {}
    initial: dict[Array, PublishNeurons] = {}
    for phase in (lowered.start, lowered.step, lowered.end):
        for index, task in enumerate(phase):
            for array in sort_arrays(task.accesses.gathers & lowered.written_registers):
                writer, lag = _find_writer(phase, index, array)
                buffer = None
                if not lowered.layout.is_resident and (lowered.layout.tiles > 1 or not task.per_neuron):
                    new_buffer = Array(f"exchange{len(publications)}_{array.name}", Scope.TABLE)
                    publication = publications.setdefault((writer, array), PublishNeurons(array, new_buffer))
                    buffer = publication.buffer
                    if lag != 0:
                        initial[buffer] = publication
                task.sources[array] = GatherSource(buffer, lag)
    for phase in (lowered.start, lowered.step, lowered.end):
        for (writer, _), publication in publications.items():
            if writer in phase:
                phase.insert(phase.index(writer) + 1, create_task(publication))
    lowered.start += map(create_task, initial.values())


def _find_writer(phase: list[Task], index: int, array: Array) -> tuple[Task | None, int | None]:
    """Return the task whose write of `array` reaches `phase[index]`, and the number of steps between the two."""
    for lag, tasks in enumerate([phase[:index], phase[index:]]):
        for task in reversed(tasks):
            if array in task.accesses.writes:
                return task, lag
    return None, None


def _get_memory_accesses(lowered: LoweredPlan, task: Task) -> MemoryAccesses:
    reads, gathers, writes = task.accesses
    if isinstance(task.operation, LoadState | StoreState):
        return MemoryAccesses(reads, writes)
    return MemoryAccesses((reads | gathers) - lowered.written_registers, writes - lowered.written_registers)


def _get_register_reads(lowered: LoweredPlan, task: Task) -> set[Array]:
    reads = {array for array in task.accesses.reads if task.per_neuron and lowered.is_register(array)}
    return reads | {array for array, source in task.sources.items() if not source.buffer}


def _get_gathered_buffers(tasks: Iterable[Task], lag: int) -> set[Array | None]:
    return {source.buffer for task in tasks for source in task.sources.values() if source.lag == lag}


def _get_published_buffers(tasks: Iterable[Task]) -> set[Array]:
    return {task.operation.buffer for task in tasks if isinstance(task.operation, PublishNeurons)}


def _get_written_rings(tasks: Iterable[Task]) -> set[Array]:
    """Like an exchange buffer, a ring is read by other programs, in slots that no earlier task of the step needs."""
    return {task.operation.synapses.ring for task in tasks if isinstance(task.operation, EnqueueSpikes)}


def _find_live_in(lowered: LoweredPlan, tasks: list[Task]) -> list[Array]:
    """Return the registers that `tasks` read before they write them."""
    live: set[Array] = set()
    for task in reversed(tasks):
        live = (live - task.accesses.writes) | _get_register_reads(lowered, task)
    return sort_arrays(live)


def _get_launch_distance(lowered: LoweredPlan, earlier: Task, later: Task) -> int | None:
    """Return 1 if `later` needs a later launch than `earlier`, 0 if it must only follow it, and otherwise None."""
    if _get_published_buffers([earlier]) & _get_gathered_buffers([later], lag=0):
        return 1
    if _get_written_rings([earlier]) & later.accesses.reads:
        return 1
    if _get_memory_accesses(lowered, earlier).conflicts_with(_get_memory_accesses(lowered, later)):
        # Per-neuron tasks write only the weights of their own neurons.
        return 0 if earlier.per_neuron and later.per_neuron else 1
    if earlier.accesses.writes & (_get_register_reads(lowered, later) | later.accesses.writes):
        return 0
    return 0 if _get_register_reads(lowered, earlier) & later.accesses.writes else None


def _split_into_launches(lowered: LoweredPlan, tasks: list[Task]) -> list[Launch]:
    """Put each task in the earliest launch that its dependencies allow."""
    launches: list[Launch] = []
    indices: dict[Task, int] = {}
    for task in tasks:
        distances = {earlier: _get_launch_distance(lowered, earlier, task) for earlier in indices}
        bounds = [indices[earlier] + distance for earlier, distance in distances.items() if distance is not None]
        index = indices[task] = max(bounds, default=0)
        if index == len(launches):
            launches.append(Launch())
        (launches[index].per_neuron if task.per_neuron else launches[index].tiled).append(task)
    return launches


def _can_defer(first: Launch, second: Launch) -> bool:
    """Return whether a step's `second` launch can run inside the next step's `first`."""
    if first.tiled or second.tiled or any(_get_written_rings(launch.per_neuron) for launch in (first, second)):
        return False
    return not any(
        _get_published_buffers(writer.per_neuron) & _get_gathered_buffers(reader.per_neuron, lag=1)
        for writer, reader in [(first, second), (second, first)]
    )


def _add_state_transfers(lowered: LoweredPlan, launch: Launch, persistent: set[Array]) -> None:
    """Add the loads and stores of registers, and the barriers. Private arrays are stored only if `persistent`."""
    written = {array for task in launch.deferred + launch.per_neuron for array in task.accesses.writes}
    stored = [
        array
        for array in written & lowered.written_registers
        if array.scope is not Scope.PRIVATE or array in persistent
    ]
    loaded = _find_live_in(lowered, launch.per_neuron)
    if launch.deferred:  # the first launch skips `deferred`, and the last one `per_neuron`
        loaded += _find_live_in(lowered, launch.deferred) + stored
    inserter = _BarrierInserter(lowered)
    insert = inserter.insert_conditional if launch.deferred else inserter.insert
    launch.load = inserter.insert([create_task(LoadState(sort_arrays(loaded)))])
    launch.deferred = insert(launch.deferred)
    launch.per_neuron = insert(launch.per_neuron)
    launch.store = inserter.insert([create_task(StoreState(sort_arrays(stored)))])


class _BarrierInserter:
    """Inserts a barrier before each task whose memory accesses conflict with those since the last barrier.

    Even storing a loaded register needs one: several warps load a block that is shorter than the program.
    """

    def __init__(self, lowered: LoweredPlan) -> None:
        self._lowered = lowered
        self._pending = MemoryAccesses()

    def insert(self, tasks: list[Task]) -> list[Task]:
        result = []
        for task in tasks:
            accesses = _get_memory_accesses(self._lowered, task)
            if self._pending.conflicts_with(accesses):
                result.append(create_task(Barrier()))
                self._pending = MemoryAccesses()
            result.append(task)
            self._pending = self._pending.merge(accesses)
        return result

    def insert_conditional(self, tasks: list[Task]) -> list[Task]:
        """Like `insert`, for tasks that may be skipped."""
        pending_if_skipped = self._pending
        result = self.insert(tasks)
        self._pending = self._pending.merge(pending_if_skipped)
        return result

    def repeat[Result](self, insert_in_body: Callable[[], Result]) -> Result:
        """Return the result of `insert_in_body` for the body of a loop, which also follows its own last iteration."""
        while True:
            on_entry = self._pending
            result = insert_in_body()
            if on_entry.merge(self._pending) == on_entry:
                return result
            self._pending = on_entry.merge(self._pending)
