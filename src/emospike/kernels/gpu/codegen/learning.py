"""The code of learning rules: event-driven updates of the rows and columns that fired, or a dense pass over tiles."""

from collections.abc import Callable
from functools import reduce

from emospike.kernels.gpu.codegen import spikes
from emospike.kernels.gpu.codegen.synapses import print_weight_offsets
from emospike.kernels.gpu.codegen.writer import TritonWriter
from emospike.kernels.gpu.layout import clamp, divide_up, round_up_to_power_of_two
from emospike.kernels.gpu.lowering import get_spike_values
from emospike.kernels.gpu.operations import Task
from emospike.kernels.ir.expressions import ONE, ZERO, Node, apply, as_mask, create_leaf, walk
from emospike.kernels.ir.plan import CHANGE, GAIN, Array, Rule, Scope, Synapses

# The tile of weights in a dense pass. A matrix product needs at least `MIN_DOT_SIZE` along each axis.
INPUT_BLOCK = 32
FEATURE_BLOCK = 64
MIN_DOT_SIZE = 16
TERM_CHUNK = 32
# Returns the variable of a `pre` or `post` leaf.
NeuronReader = Callable[[Node], str]


class _SynapseBlock:
    """The synapses at `offsets` where `mask` is true. Each array is stored through the pointers that loaded it."""

    def __init__(
        self, writer: TritonWriter, synapses: Synapses, offsets: str, mask: str, sample: int | str = 0
    ) -> None:
        assert synapses.rule and synapses.weights
        self.writer = writer
        self.synapses = synapses
        self.rule = synapses.rule
        self.weights = synapses.weights
        self.offsets = offsets
        self.mask = writer.assign("mask", mask)
        self._sample = sample
        self._pointers: dict[Array, str] = {}
        self._values: dict[Array, str] = {}

    def load(self, array: Array) -> str:
        if array not in self._values:
            self._values[array] = self.writer.load(self._get_pointers(array), self.mask)
        return self._values[array]

    def load_inputs(self, nodes: list[Node | None]) -> None:
        """Load the per-synapse arrays of `nodes` now, so that a loop that follows doesn't."""
        for node in walk(nodes):
            if node.operation == "array" and node.detail.scope is Scope.SYNAPSE:
                self.load(node.detail)

    def store(self, array: Array, value: str) -> None:
        self.writer.write_line(f"tl.store({self._get_pointers(array)}, {value}, {self.mask})")

    def select_sample(self, sample: int | str) -> "_SynapseBlock":
        """Return the same block, with the arrays that have samples at `sample`."""
        block = _SynapseBlock(self.writer, self.synapses, self.offsets, self.mask, sample)
        block._pointers, block._values = dict(self._pointers), dict(self._values)
        return block

    def evaluate(
        self, roots: list[Node], read_neurons: NeuronReader = str, given: dict[Node, str] | None = None
    ) -> list[str]:
        def read_leaf(node: Node) -> str:
            if node.operation == "array":
                return self.load(node.detail)
            return given[node] if given and node in given else read_neurons(node)

        return self.writer.evaluate(roots, read_leaf)

    def commit(self, change: str) -> None:
        """Apply `change` to the weights, for a rule that has no memory."""
        (gain,) = self.evaluate([self.rule.gain], given={CHANGE: change})
        self.settle(gain)

    def settle(self, gain: str) -> None:
        self.store(self.weights, self.evaluate([self.rule.settled], given={GAIN: gain})[0])

    def _get_pointers(self, array: Array) -> str:
        if array not in self._pointers:
            start = self.writer.get_pointer(array)
            if array.scope is Scope.SAMPLE_SYNAPSE:
                size = self.synapses.banks * self.synapses.inputs * self.synapses.features
                start = f"{start} + tl.cast({self._sample}, tl.int64) * {size}"
            self._pointers[array] = self.writer.assign("pointers", f"{start} + {self.offsets}")
        return self._pointers[array]


def write_weight_update(writer: TritonWriter, task: Task, synapses: Synapses) -> None:
    """Apply one step of the rule of `synapses`: event-driven if `task` is per neuron, and otherwise as a dense pass."""
    rule = synapses.rule
    assert rule
    if not task.per_neuron:
        _DensePass(writer, task, synapses, rule).write()
        return
    # Rows skip the columns that fired, and columns apply both terms, so no synapse is visited twice.
    if rule.on_pre:
        _write_row_updates(writer, task, synapses, rule.on_pre, skip_fired=rule.on_post is not None)
    if rule.on_post:
        _write_column_updates(writer, task, synapses)
    with writer.open_if("step == 0"):  # the bounds and the mask also hold for weights that no spike reaches
        if rule.on_pre or rule.on_post:
            writer.write_line("tl.debug_barrier()")
        tile = writer.get_tile(synapses.target)
        chunk = writer.layout.get_chunk(2 * tile.block, synapses.inputs)
        with writer.open_loop("start", synapses.inputs, chunk) as start:
            rows = writer.assign("rows", f"({start} + tl.arange(0, {chunk}))[:, None]")
            offsets = print_weight_offsets(writer, synapses, 0, rows, f"{tile.indices}[None, :]")
            block = _SynapseBlock(writer, synapses, offsets, f"({rows} < {synapses.inputs}) & {tile.mask}[None, :]")
            block.settle(block.evaluate([ZERO])[0])


def _get_terms(writer: TritonWriter, synapses: Synapses) -> list[tuple[Node, Node]]:
    """Return each term of the rule as the size of the spike that triggers it, and the expression that this scales."""
    rule, source, target = synapses.rule, writer.lowered.get_source_layer(synapses), synapses.target
    assert rule
    triggers = [create_leaf("pre", get_spike_values(source)), create_leaf("post", target.amounts or target.fired), ONE]
    return [(trigger, term) for trigger, term in zip(triggers, rule.get_terms(), strict=True) if term]


def _sum_terms(terms: list[tuple[Node, Node]]) -> Node:
    products = [apply("where", as_mask(trigger), apply("mul", trigger, term), ZERO) for trigger, term in terms]
    return reduce(lambda total, product: apply("add", total, product), products, ZERO)


def _write_row_updates(writer: TritonWriter, task: Task, synapses: Synapses, on_pre: Node, skip_fired: bool) -> None:
    tile = writer.get_tile(synapses.target)
    column_mask = tile.mask
    if skip_fired:
        column_mask = writer.assign("mask", f"{tile.mask} & ({synapses.target.fired.name} == 0)")
    with spikes.iterate_source_spikes(writer, task, synapses, "step + 1") as chunk:

        def read_neurons(node: Node) -> str:
            if node.operation == "pre":
                return f"{writer.gather(task, node.detail, chunk.indices, chunk.mask)}[:, None]"
            return f"{writer.read(node.detail)}[None, :]"

        offsets = print_weight_offsets(writer, synapses, 0, f"{chunk.indices}[:, None]", f"{tile.indices}[None, :]")
        block = _SynapseBlock(writer, synapses, offsets, f"{chunk.mask}[:, None] & {column_mask}[None, :]")
        (change,) = block.evaluate([on_pre], read_neurons)
        block.commit(writer.assign("change", f"{change} * {chunk.amounts}[:, None]") if chunk.amounts else change)


def _write_column_updates(writer: TritonWriter, task: Task, synapses: Synapses) -> None:
    tile = writer.get_tile(synapses.target)
    source_block = writer.layout.get_block(writer.lowered.get_source_layer(synapses))
    chunk = source_block if writer.layout.tiles == 1 else writer.layout.get_chunk(2, synapses.inputs)
    with (
        spikes.iterate_own_spikes(writer, synapses.target.fired) as neuron,
        writer.open_loop("start", synapses.inputs, chunk) as start,
    ):
        inputs = writer.assign("inputs", f"{start} + tl.arange(0, {chunk})")
        offsets = print_weight_offsets(writer, synapses, 0, inputs, neuron)
        block = _SynapseBlock(writer, synapses, offsets, f"{inputs} < {synapses.inputs}")

        def read_neurons(node: Node) -> str:
            array = node.detail
            if node.operation == "post":
                selected = f"tl.where({tile.indices} == {neuron}, {writer.read(array)}, 0.0)"
                return writer.assign("post", f"tl.sum({selected}, 0)")
            if array in task.sources and not task.sources[array].buffer:
                return array.name  # `inputs` are the whole of this program's tile
            return writer.gather(task, array, inputs, block.mask)

        block.commit(block.evaluate([_sum_terms(_get_terms(writer, synapses))], read_neurons)[0])


class _DensePass:
    """Visits every synapse, in (inputs, features) tiles. A *contribution* is one sample at one position of a bank."""

    def __init__(self, writer: TritonWriter, task: Task, synapses: Synapses, rule: Rule) -> None:
        self.writer = writer
        self.task = task
        self.synapses = synapses
        self.rule = rule
        self.bank_positions = synapses.positions // synapses.banks
        self.input_block = clamp(round_up_to_power_of_two(synapses.inputs), MIN_DOT_SIZE, INPUT_BLOCK)
        self.feature_block = clamp(round_up_to_power_of_two(synapses.features), MIN_DOT_SIZE, FEATURE_BLOCK)

    def write(self) -> None:
        writer, synapses, rule = self.writer, self.synapses, self.rule
        row_count = divide_up(synapses.inputs, self.input_block)
        column_count = divide_up(synapses.features, self.feature_block)
        bank_count = divide_up(synapses.banks, writer.layout.groups)
        with writer.iterate_tiles(bank_count * row_count * column_count) as tile:
            self.bank = writer.assign("bank", f"{tile} // {row_count * column_count}")
            first_input = f"{tile} // {column_count} % {row_count} * {self.input_block}"
            first_feature = f"{tile} % {column_count} * {self.feature_block}"
            self.inputs = writer.assign("inputs", f"({first_input} + tl.arange(0, {self.input_block}))[:, None]")
            features = f"({first_feature} + tl.arange(0, {self.feature_block}))[None, :]"
            self.features = writer.assign("features", features)
            offsets = print_weight_offsets(writer, synapses, self.bank, self.inputs, self.features)
            mask = f"({self.inputs} < {synapses.inputs}) & ({self.features} < {synapses.features})"
            block = _SynapseBlock(writer, synapses, offsets, mask)
            block.load_inputs([*rule.get_terms(), rule.settled])
            if rule.change and rule.change.scope is Scope.SAMPLE_SYNAPSE:
                gain = self._write_zeros("gain")
                with writer.open_loop("sample", writer.get_sample_count()) as sample:
                    writer.write_line(f"{gain} += {self._write_gain(block.select_sample(sample), sample, 1)}")
            else:
                gain = self._write_gain(block, 0, writer.get_sample_count())
            block.settle(gain)

    def _write_zeros(self, prefix: str) -> str:
        return self.writer.assign(prefix, f"tl.zeros([{self.input_block}, {self.feature_block}], tl.float32)")

    def _write_gain(self, block: _SynapseBlock, first_sample: int | str, sample_count: int | str) -> str:
        """Update the rule's memory from the change of `sample_count` samples, and return what the weights gain."""
        rule = self.rule
        new_change = change = self._write_change(block, first_sample, sample_count)
        if rule.timing == "late" and rule.change:
            change = block.load(rule.change)
        *memory, gain = block.evaluate([*rule.memory.values(), rule.gain], given={CHANGE: change})
        for array, value in zip(rule.memory, memory, strict=True):
            block.store(array, value)
        if rule.timing != "now" and rule.change:
            block.store(rule.change, new_change)
        return gain

    def _write_change(self, block: _SynapseBlock, first_sample: int | str, sample_count: int | str) -> str:
        writer = self.writer
        count = self.bank_positions if sample_count == 1 else f"{sample_count} * {self.bank_positions}"
        change = self._write_zeros("change")
        remaining_terms = []
        for trigger, term in _get_terms(writer, self.synapses):
            factors = _separate_factors(apply("mul", trigger, term))
            if factors and not (isinstance(count, int) and count < MIN_DOT_SIZE // 2):
                writer.write_line(f"{change} += {self._write_product(block, factors, first_sample, count)}")
            else:
                remaining_terms.append((trigger, term))
        if remaining_terms:
            with writer.open_loop("index", count) as index:
                contribution = writer.assign("contribution", f"tl.cast({index}, tl.int32)")
                read_neurons = self._create_reader(first_sample, contribution, contribution, None)
                writer.write_line(f"{change} += {block.evaluate([_sum_terms(remaining_terms)], read_neurons)[0]}")
        return change

    def _write_product(
        self, block: _SynapseBlock, factors: dict[str, Node], first_sample: int | str, count: int | str
    ) -> str:
        """Return the variable of a separable term's sum over the contributions, computed as a matrix product."""
        writer = self.writer
        sums = self._write_zeros("sums")
        with writer.open_loop("start", count, TERM_CHUNK) as start:
            indices = writer.assign("contributions", f"{start} + tl.arange(0, {TERM_CHUNK})")
            columns, rows = f"{indices}[None, :]", f"{indices}[:, None]"
            read_neurons = self._create_reader(first_sample, columns, rows, count)
            pre, post = block.evaluate([factors["pre"], factors["post"]], read_neurons)
            left = f"tl.broadcast_to(tl.where({columns} < {count}, {pre}, 0.0), [{self.input_block}, {TERM_CHUNK}])"
            right = f"tl.broadcast_to(tl.where({rows} < {count}, {post}, 0.0), [{TERM_CHUNK}, {self.feature_block}])"
            # Three passes through the tensor cores keep float32's precision.
            writer.write_line(f'{sums} = tl.dot({left}, {right}, {sums}, input_precision="tf32x3")')
        return writer.assign("product", f"{sums} * {block.evaluate([factors['synapse']])[0]}")

    def _create_reader(
        self, first_sample: int | str, pre_index: str, post_index: str, count: int | str | None
    ) -> NeuronReader:
        """Return the reader of `pre` leaves at the contributions `pre_index`, and of `post` leaves at `post_index`.

        If the indices are blocks, those from `count` on are masked.
        """
        writer, synapses = self.writer, self.synapses

        def read_neurons(node: Node) -> str:
            index = pre_index if node.operation == "pre" else post_index
            in_range = f" & ({index} < {count})" if count else ""
            sample = f"({first_sample} + {index} // {self.bank_positions}).to(tl.int64)"
            position = f"({self.bank} * {self.bank_positions} + {index} % {self.bank_positions})"
            if node.operation == "post":
                mask = writer.assign("mask", f"({self.features} < {synapses.features}){in_range}")
                neurons = f"{position} * {synapses.features} + {self.features}"
                if synapses.features_first:
                    neurons = f"{self.features} * {synapses.positions} + {position}"
            else:
                mask = writer.assign("mask", f"({self.inputs} < {synapses.inputs}){in_range}")
                neurons = f"{position} * {synapses.inputs} + {self.inputs}"
                if synapses.spread and synapses.fields:
                    fields = f"{writer.get_pointer(synapses.fields)} + {position} * {synapses.field_stride}"
                    neurons = writer.assign("neurons", f"tl.load({fields} + {self.inputs}, {mask}, -1)")
                    mask = writer.assign("mask", f"{neurons} >= 0")
            return writer.gather(self.task, node.detail, writer.assign("neurons", neurons), mask, sample)

        return read_neurons


def _separate_factors(term: Node) -> dict[str, Node] | None:
    """Return `term` as the product of a `pre`, a `post` and a `synapse` factor, or None if it is no such product."""
    factors = dict.fromkeys(("pre", "post", "synapse"), ONE)
    pending = [term]
    while pending:
        node = pending.pop()
        kinds = {each.operation for each in walk([node])} & {"pre", "post", "array"}
        if len(kinds) <= 1:
            kind = kinds.pop() if kinds & {"pre", "post"} else "synapse"
            factors[kind] = apply("mul", factors[kind], node)
        elif node.operation == "mul":
            pending += node.arguments
        else:
            return None
    return factors
