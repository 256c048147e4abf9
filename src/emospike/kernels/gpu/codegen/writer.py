"""Names and addresses in a generated Triton function: its table, its registers and its tiles."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from emospike.kernels.codegen.printer import FUNCTIONS, print_expressions, print_random_stream
from emospike.kernels.codegen.source import SourceWriter
from emospike.kernels.gpu.lowering import LoweredPlan
from emospike.kernels.gpu.operations import GatherSource, Task
from emospike.kernels.ir.expressions import Node
from emospike.kernels.ir.plan import Array, Layer, Scope

_ELEMENT_TYPES = {"floats": "tl.float32", "bytes": "tl.uint8", "ints": "tl.int32", "words": "tl.int64"}
_FUNCTION_NAMES = {name: f"tl.{name}" for name in FUNCTIONS} | {"absolute": "tl.abs", "invert": "0 == "}


@dataclass
class TableLayout:
    """What all the functions of a kernel read from its table of 64-bit slots.

    `numbers` has the node of each slot that holds a float. `scratch_bytes` has the size, for each sample, of the arrays
    that the launcher allocates. `sample_arrays` are the caller's arrays whose first axis is the sample.
    """

    slots: list[str] = field(default_factory=list)
    numbers: dict[Node, str] = field(default_factory=dict)
    scratch_bytes: dict[str, int] = field(default_factory=dict)
    sample_arrays: set[str] = field(default_factory=set)

    def get_slot(self, name: str) -> int:
        """Return the index of the slot `name`, which is added on first use."""
        if name not in self.slots:
            self.slots.append(name)
        return self.slots.index(name)


class Tile(NamedTuple):
    """A program's neurons of one layer: the variables of their indices in the unit and their mask, and their count."""

    indices: str
    mask: str
    block: int


class TritonWriter(SourceWriter):
    """The function's header defines `table`, `sample`, `group` and `tile`, and its caller `step`, `train` and `key`.

    `sample`, `step`, `train` and `key` have 64 bits. `train` indexes the listed input spikes.
    """

    def __init__(self, lowered: LoweredPlan, table: TableLayout) -> None:
        super().__init__()
        self.lowered = lowered
        self.plan = lowered.plan
        self.layout = lowered.layout
        self.table = table
        # In the stepped schedule: the programs that tiled tasks have taken, and the first one's index.
        self.tiled_program_count = 0
        self.first_tiled_program = "0"

    def get_parameter(self, name: str, element_type: str = "tl.int32") -> str:
        """Return the variable that holds the table's integer `name`."""
        return self.declare(name, f"tl.load(table + {self.table.get_slot(name)}).to({element_type})")

    def print_pointer(self, name: str, element_type: str) -> str:
        """Return the source that loads the pointer in the slot `name`."""
        return f"tl.load(table + {self.table.get_slot(name)}).to(tl.pointer_type({element_type}))"

    def get_named_pointer(self, name: str, element_type: str) -> str:
        """Return the variable that holds the pointer in the slot `name`."""
        return self.declare(f"pointer_{name}", self.print_pointer(name, element_type))

    def get_pointer(self, array: Array, reload: bool = False) -> str:
        """Return the pointer to `array`. With `reload`, it is read where it is used, and holds no register before."""
        element_type = _ELEMENT_TYPES[array.kind]
        if array.scope is Scope.PRIVATE:
            self.table.scratch_bytes[array.name] = 4 * self.lowered.owners[array].size
        elif array.scope is Scope.SAMPLE:
            self.table.sample_arrays.add(array.name)
        return (self.print_pointer if reload else self.get_named_pointer)(array.name, element_type)

    def get_sample_count(self) -> int | str:
        """Return the number of samples that contribute to shared weights and state."""
        return self.get_parameter("batch") if self.plan.together else 1

    def get_tile(self, layer: Layer) -> Tile:
        """Return this program's neurons of `layer`."""
        block, size = self.layout.get_block(layer), self.layout.get_unit_size(layer)
        first = f"tile * {block} + " if self.layout.tiles > 1 else ""
        indices = self.declare(f"neurons{block}", f"{first}tl.arange(0, {block})")
        return Tile(indices, self.declare(f"mask{block}_{size}", f"{indices} < {size}"), block)

    def print_global_index(self, index: int | str, unit_size: int) -> str:
        """Return the source of `index` among all groups, each of which has `unit_size` elements."""
        return f"(group * {unit_size} + {index})" if self.layout.groups > 1 else f"({index})"

    def print_offsets(self, array: Array, indices: str, sample: int | str = "sample") -> str:
        """Return the offsets in `array` of the neurons of this unit at `indices`."""
        layer = self.lowered.owners[array]
        neurons = self.print_global_index(indices, self.layout.get_unit_size(layer))
        match array.scope:
            case Scope.PRIVATE | Scope.SAMPLE:
                return f"{sample} * {layer.size} + {neurons}"
            case Scope.STEP:
                return f"(step * {self.get_parameter('batch')} + {sample}) * {layer.size} + {neurons}"
            case Scope.TIMED:
                return f"step * {layer.size} + {neurons}"
            case Scope.BANK if layer.bank_rows > 1:
                return f"{neurons} // {layer.width * layer.bank_rows} * {layer.width} + {neurons} % {layer.width}"
        return neurons

    def load(self, pointers: str, mask: str) -> str:
        """Return the variable of the float32 values at `pointers`, which are 0 where `mask` is false."""
        return self.assign("loaded", f"tl.load({pointers}, {mask}, 0).to(tl.float32)")

    def read(self, array: Array) -> str:
        """Return the variable that holds `array` at this program's neurons."""
        if self.lowered.is_register(array) or array.scope in (Scope.STEP, Scope.TIMED):
            return array.name
        tile = self.get_tile(self.lowered.owners[array])
        return self.load(f"{self.get_pointer(array)} + ({self.print_offsets(array, tile.indices)})", tile.mask)

    def gather(self, task: Task, array: Array, indices: str, mask: str, sample: int | str = "sample") -> str:
        """Return the variable that holds `array` at the unit's neurons `indices`, and 0 where `mask` is false."""
        assert array in task.accesses.gathers, f"{task.operation} does not declare that it gathers {array.name}"
        source = task.sources.get(array)
        if source is None:
            return self.load(f"{self.get_pointer(array)} + ({self.print_offsets(array, indices, sample)})", mask)
        if source.buffer is None:
            return self.assign("gathered", f"gather_block({array.name}, {indices}, {mask})")
        start = self.print_exchange_start(array, source, sample)
        if self.lowered.is_spike_array(array):
            return self.assign("gathered", f"load_bits({start}, {indices}, {mask})")
        return self.load(f"{start} + {indices}", mask)

    def get_exchange_length(self, array: Array) -> int:
        """Return the 32-bit elements of one sample and step in an exchange buffer. Spikes take one bit each."""
        length = self.layout.tiles * self.layout.get_block(self.lowered.owners[array])
        return length // 32 if self.lowered.is_spike_array(array) else length

    def print_exchange_start(self, array: Array, source: GatherSource, sample: int | str = "sample") -> str:
        """Return the source of the pointer to the half of `source.buffer` that holds the sample's `array`."""
        assert source.buffer
        length = self.get_exchange_length(array)
        self.table.scratch_bytes[source.buffer.name] = 2 * 4 * length
        element_type = "tl.int32" if self.lowered.is_spike_array(array) else "tl.float32"
        pointer = self.get_named_pointer(source.buffer.name, element_type)
        half = "1" if source.lag is None else f"((step - {source.lag}) & 1)"  # the start phase is step -1
        return f"{pointer} + ({sample} * 2 + {half}) * {length}"

    def print_stream(self, layer: Layer, draw: int, lag: int = 0) -> str:
        """Return the source of the random stream of the layer's `draw`, as it was `lag` steps ago."""
        if self.plan.task != "learn":
            self.get_parameter("key", "tl.int64")
        return print_random_stream(self.plan, layer, draw, "key", "sample", f"(step - {lag})")

    def evaluate(self, roots: Iterable[Node], read_leaf: Callable[[Node], str], stop: str = "") -> list[str]:
        """Write the arithmetic of `roots`. `read_leaf` returns the variable of each leaf that is not a scalar."""

        def print_leaf(node: Node) -> str:
            if node.operation == "truth":
                return self.declare(f"constant_{node.detail}", f"tl.full([], {int(node.detail)}, tl.int1)")
            if node.operation == "number" and node.detail in (0, 1):
                return self.declare(f"constant_{int(node.detail)}", f"tl.full([], {node.detail}, tl.float32)")
            if node.operation in ("number", "scalar"):
                name = self.table.numbers.setdefault(node, f"number{len(self.table.numbers)}")
                slot = self.table.get_slot(name)
                return self.declare(name, f"tl.load((table + {slot}).to(tl.pointer_type(tl.float32)))")
            return read_leaf(node)

        return print_expressions(self, roots, print_leaf, _FUNCTION_NAMES, stop)

    @contextmanager
    def iterate_tiles(self, tile_count: int) -> Iterator[str]:
        """Yield the index of a tiled task's tile: in a loop if resident, and otherwise in one program for each."""
        if self.layout.is_resident:
            with self.open_loop("index", tile_count) as index:
                yield self.assign("tile", f"tl.cast({index}, tl.int32)")
            return
        tile = self.assign("tile", f"program - {self.first_tiled_program} - {self.tiled_program_count}")
        self.tiled_program_count += tile_count
        with self.open_if(f"({tile} >= 0) & ({tile} < {tile_count})"):
            yield tile
