"""The operations that GPU lowering and scheduling add to the IR's, and the task that wraps each one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from emospike.kernels.ir.expressions import Node, collect_details
from emospike.kernels.ir.operations import Accesses, Operation, create_accesses
from emospike.kernels.ir.plan import Array, Layer


@dataclass(eq=False)
class AssignNeurons(Operation):
    """Give arrays of `layer` new values, all computed from the old ones. Spikes are arrays of zeros and ones.

    Two kinds of leaf are added: `row_sum` of an array, and `input_spike` of the named synapses' drawn inputs.
    """

    layer: Layer
    writes: dict[Array, Node]

    def get_accesses(self) -> Accesses:
        nodes = self.writes.values()
        return create_accesses(collect_details(nodes, "array"), collect_details(nodes, "row_sum", "total"), self.writes)


@dataclass(eq=False)
class UpdateSharedState(Operation):
    """Update arrays that several samples or rows share. `summands` has the array that each `sum` node adds up."""

    layer: Layer
    writes: dict[Array, Node]
    summands: dict[Node, Array]

    def get_accesses(self) -> Accesses:
        reads = collect_details(self.writes.values(), "array", stop="sum")
        return create_accesses(reads, self.summands.values(), self.writes)


@dataclass(eq=False)
class StoreSpikeTotal(Operation):
    """Store the sum of the spike `counts` of this program's neurons, at the end of a presentation."""

    counts: list[Array]

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=self.counts)


@dataclass(eq=False)
class PublishNeurons(Operation):
    """Store a program's tile of `array` in this step's half of `buffer`, for other programs to gather."""

    array: Array
    buffer: Array

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=[self.array])


@dataclass(eq=False)
class LoadState(Operation):
    """Load `arrays` into registers."""

    arrays: list[Array]

    def get_accesses(self) -> Accesses:
        return create_accesses(reads=self.arrays)


@dataclass(eq=False)
class StoreState(Operation):
    """Store the registers of `arrays`."""

    arrays: list[Array]

    def get_accesses(self) -> Accesses:
        return create_accesses(writes=self.arrays)


class Barrier(Operation):
    """Order the memory accesses of one program's threads."""

    def get_accesses(self) -> Accesses:
        return Accesses()


class GatherSource(NamedTuple):
    """Where a task finds an array that it gathers: in `buffer`, or without one in the program's own registers.

    `lag` is 1 if the value was written in the previous step, 0 if in this one, and None if before the first.
    """

    buffer: Array | None
    lag: int | None


@dataclass(eq=False)
class Task:
    """An operation, with the arrays that its GPU code accesses.

    One that is not `per_neuron` has tiles of its own, such as tiles of weights. Scheduling fills in `sources`.
    """

    operation: Operation
    accesses: Accesses
    per_neuron: bool = True
    sources: dict[Array, GatherSource] = field(default_factory=dict)


def create_task(operation: Operation, per_neuron: bool = True) -> Task:
    """Return the task of `operation`, with the accesses that it declares."""
    return Task(operation, operation.get_accesses(), per_neuron)
