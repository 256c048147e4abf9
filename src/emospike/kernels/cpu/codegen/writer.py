"""Loops over vectors, and the names of a CPU kernel's arrays and numbers."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from emospike.kernels.codegen.printer import FUNCTIONS, print_expressions
from emospike.kernels.codegen.source import SourceWriter
from emospike.kernels.cpu.codegen.indices import Index, Location, add_indices, divide_index, flatten_index, scale_index
from emospike.kernels.ir.expressions import ONE, ZERO, Node
from emospike.kernels.ir.plan import Array, Layer, Plan, Scope

CACHE_LINE_BYTES = 64
_ELEMENT_BYTES = {"bytes": 1, "floats": 4, "ints": 4, "words": 8}
_FUNCTION_NAMES = {name: name for name in FUNCTIONS}


class NumbaWriter(SourceWriter):
    """Writes the CPU kernel of `plan`, for vectors of `lanes` numbers.

    The kernel's argument is one table of addresses and integers, whose entries `slots` names. `numbers` has the node of
    each element of its array of floats. Each program (a thread's call) has `private_bytes` of memory for each sample.
    A `batch_index` counts among the samples that one program simulates together.
    """

    def __init__(self, plan: Plan, lanes: int) -> None:
        super().__init__()
        self.plan = plan
        self.lanes = lanes
        self.slots: list[str] = []
        self.numbers: list[Node] = []
        self.private_bytes = 0
        self.group: Index = "group" if plan.groups > 1 else 0

    def iterate_chunks(self, size: int, width: int = 0) -> Iterator[tuple[Index, int]]:
        """Yield the start and length of the chunks of `size` elements: the full ones in a loop, then the remainder.

        A full chunk has `width` elements, by default one vector.
        """
        width = width or self.lanes
        remainder = size % width
        if size >= width:
            with self.open_loop("at", size - remainder, width) as start:
                yield start, width
        if remainder:
            yield size - remainder, remainder

    def list_vectors(self, start: Index, size: int) -> list[tuple[Index, int]]:
        """Return the start and length of each vector of `size` elements, unrolled so that each can have a register."""
        return [(add_indices(start, offset), min(self.lanes, size - offset)) for offset in range(0, size, self.lanes)]

    @contextmanager
    def iterate_samples(self) -> Iterator[Index]:
        """Open a loop over the samples that this program simulates together, and yield the `batch_index`."""
        sample_count = self.get_parameter("batch") if self.plan.together else 1
        with self.open_loop("member", sample_count) as batch_index:
            yield batch_index

    def get_sample_index(self, batch_index: Index) -> Index:
        """Return the sample's index in the whole batch."""
        return batch_index if self.plan.together else "sample"

    def count_rows(self, layer: Layer) -> int:
        """Return the number of rows of `layer` in one group."""
        return layer.rows // self.plan.groups

    def get_parameter(self, name: str) -> str:
        """Return the variable that holds the table's integer `name`."""
        if not self.is_declared(name):
            self.declare(name, f"get(table, {self._add_slot(name)})")
        return name

    def get_pointer(self, array: Array) -> str:
        """Return the variable that points to the caller's `array`."""
        if not self.is_declared(array.name):
            self.declare(array.name, f"as_{array.kind}(get(table, {self._add_slot(array.name)}))")
        return array.name

    def get_scalar(self, node: Node) -> str:
        """Return the variable of a `number` or `scalar` leaf. It is an argument, so a new value compiles nothing."""
        if node not in self.numbers:
            self.numbers.append(node)
        index = self.numbers.index(node)
        numbers = self.get_pointer(Array("numbers", Scope.TABLE))
        return self.declare(f"number{index}", f"get({numbers}, {index})")

    def locate_private(self, name: str, kind: str, size: int, batch_index: Index = 0) -> Location:
        """Return the start of a sample's `size` elements in the program's array `name`, allocated on first use."""
        element_bytes = _ELEMENT_BYTES[kind]
        if not self.is_declared(name):
            self.declare(name, f"as_{kind}(private + {self.private_bytes})")
            self.private_bytes += math.ceil(size * element_bytes / CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return Location(name, scale_index(batch_index, f"stride // {element_bytes}"))

    def locate_neuron(self, array: Array, layer: Layer, batch_index: Index, row: Index, column: Index) -> Location:
        """Return the location in `array` of the neuron at `column` in `row` of this program's group."""
        row_count = self.count_rows(layer)
        if array.scope is Scope.PRIVATE:
            start = self.locate_private(array.name, array.kind, row_count * layer.width, batch_index)
            return start.advance(scale_index(row, layer.width), column)
        frame = self._get_frame_index(array, batch_index)
        row = flatten_index(self.group, row_count, row)
        if array.scope is Scope.BANK:
            row = divide_index(row, layer.bank_rows)
        offset = flatten_index(frame, layer.size, scale_index(row, layer.width), column)
        return Location(self.get_pointer(array), offset)

    def print_load(self, location: Location, lanes: int, stride: int = 1) -> str:
        """Return the source of a vector of `lanes` elements that are `stride` apart."""
        if stride == 1:
            return f"load({location}, {lanes})"
        return f"gather({location}, {stride}, {lanes})"

    def write_store(self, location: Location, value: str, lanes: int, stride: int = 1) -> None:
        """Store the first `lanes` elements of the vector `value`, `stride` apart."""
        if stride == 1:
            self.write_line(f"store({location}, {value}, {lanes})")
        else:
            self.write_line(f"scatter({location}, {stride}, {value}, {lanes})")

    def evaluate(self, roots: Iterable[Node], read_leaf: Callable[[Node], str], stop: str = "") -> list[str]:
        """Write the arithmetic of `roots`, and return their variables.

        `read_leaf` returns the source of each leaf that is not a scalar, and of each operation of the kind `stop`.
        """

        def print_leaf(node: Node) -> str:
            if node.is_constant or node.operation == "scalar":
                return self._print_uniform_vector(node)
            return self.assign("t", read_leaf(node))

        return print_expressions(self, roots, print_leaf, _FUNCTION_NAMES, stop)

    def _get_frame_index(self, array: Array, batch_index: Index) -> Index:
        """Return the flat index over the step and sample axes of `array`."""
        match array.scope:
            case Scope.STEP:
                return flatten_index("step", self.get_parameter("batch"), self.get_sample_index(batch_index))
            case Scope.SAMPLE:
                return self.get_sample_index(batch_index)
            case Scope.TIMED:
                return "step"
        return 0

    def _print_uniform_vector(self, node: Node) -> str:
        if node.is_mask:
            return "(ZERO == ZERO)" if node.detail else "(ZERO != ZERO)"
        if node is ZERO:
            return "ZERO"
        if node is ONE:
            return "ONE"
        scalar = self.get_scalar(node)
        name = node.detail if node.operation == "scalar" else f"{scalar}s"
        return self.declare(name, f"splat({scalar})")

    def _add_slot(self, name: str) -> int:
        self.slots.append(name)
        return len(self.slots) - 1
