"""The code of learning rules. Where it can, a step visits only the rows and columns of weights whose neurons fired."""

from collections.abc import Iterator

from emospike.kernels.cpu.codegen.indices import Index
from emospike.kernels.cpu.codegen.spikes import write_spike_count
from emospike.kernels.cpu.codegen.weights import SynapseSlice, WeightAccess
from emospike.kernels.cpu.codegen.writer import NumbaWriter
from emospike.kernels.ir.expressions import Node
from emospike.kernels.ir.plan import Scope, Synapses


class RuleWriter:
    """Writes the rule of `synapses`.

    Its terms either go directly into the weights, or are accumulated in `rule.change` and then committed.
    """

    def __init__(self, writer: NumbaWriter, synapses: Synapses) -> None:
        assert synapses.weights and synapses.rule
        self.writer = writer
        self.synapses = synapses
        self.rule = synapses.rule
        self.weights = synapses.weights
        self.access = WeightAccess(writer, synapses)
        self.shares_weights = synapses.positions > synapses.banks

    def write_pending_change(self) -> None:
        """Commit a `late` rule's change of the previous step. The spikes that caused it must still be listed."""
        if self.rule.timing == "late" and not self.writer.plan.one_step:
            self.writer.write_line(f"# {self.synapses.name}: apply the last step's change")
            self._write_commits(everywhere=self.rule.everywhere)

    def write_update(self) -> None:
        """Apply one step of the rule."""
        writer, rule = self.writer, self.rule
        writer.write_line(f"# {self.synapses.name}: learn")
        if rule.timing == "late" and writer.plan.one_step:
            self._write_commits(everywhere=True)
        if rule.timing == "visible" and rule.change:
            for vector in self.access.iterate_synapses():
                for batch_index in self._iterate_change_samples():
                    self.access.write_store(rule.change, vector._replace(batch_index=batch_index), "ZERO")
        if rule.timing != "now" or rule.everywhere or self.shares_weights or writer.plan.together:
            self._write_accumulation()
            if rule.timing != "late":
                self._write_commits(everywhere=rule.everywhere or rule.timing == "visible")
        else:
            self._write_direct_update()

    def _write_direct_update(self) -> None:
        """Add the terms directly to the weights, none of which is shared by positions or samples."""
        writer, rule, access = self.writer, self.rule, self.access
        if rule.on_pre and rule.on_post:
            fired_count = writer.assign("fired", "to_int64(0)")
            write_spike_count(writer, self.synapses.target, fired_count)
            with writer.open_if(f"{fired_count} > 0"):
                self._write_both_terms(rule.on_pre, rule.on_post)
            with writer.open_block("else"):
                self._write_term(rule.on_pre, access.iterate_changed_rows(rule.on_pre))
        elif rule.on_pre:
            self._write_term(rule.on_pre, access.iterate_changed_rows(rule.on_pre))
        elif rule.on_post:
            self._write_term(rule.on_post, access.iterate_fired_columns(rule.on_post))
        with writer.open_if("step == 0"):  # the bounds also hold for weights that no spike reaches
            for vector in access.iterate_synapses():
                self._write_weights(vector, gain="ZERO")

    def _write_term(self, term: Node, vectors: Iterator[SynapseSlice]) -> None:
        for vector in vectors:
            (change,) = self.access.evaluate([term], vector)
            self._write_weights(vector, gain=change + vector.scaling)

    def _write_both_terms(self, on_pre: Node, on_post: Node) -> None:
        """Rows intersect columns, so the rows' new weights wait in `rule.change` until the columns are updated."""
        writer, rule, access = self.writer, self.rule, self.access
        assert rule.change and rule.post_spikes
        for vector in access.iterate_fired_rows(on_pre, on_post):
            location, stride = access.lists.locate_features(rule.post_spikes, 0, vector.position, vector.feature)
            spikes = writer.assign("spikes", writer.print_load(location, vector.lanes, stride))
            pre, post = access.evaluate([on_pre, on_post], vector)
            gain = f"{pre}{vector.scaling} + where({spikes} != ZERO, {post} * {spikes}, ZERO)"
            (new_weights,) = access.evaluate([rule.settled], vector, gain)
            access.write_store(rule.change, vector, new_weights)
        self._write_term(on_post, access.iterate_fired_columns(on_post))
        for vector in access.iterate_fired_rows():
            access.write_store(self.weights, vector, access.print_load(rule.change, vector))

    def _write_accumulation(self) -> None:
        """Add each of the rule's terms to `rule.change`."""
        rule, access = self.rule, self.access
        if not rule.change:
            return
        for term, iterate_vectors in (
            (rule.on_pre, access.iterate_changed_rows),
            (rule.on_post, access.iterate_fired_columns),
            (rule.on_step, access.iterate_all_rows),
        ):
            if not term:
                continue
            for vector in iterate_vectors(term):
                (value,) = access.evaluate([term], vector)
                previous = access.print_load(rule.change, vector)
                access.write_store(rule.change, vector, f"{previous} + {value}{vector.scaling}")

    def _write_commits(self, everywhere: bool) -> None:
        """Commit the change of all synapses or, after the first step and if that suffices, of those with a spike."""
        visits_all = everywhere or self.shares_weights or not (self.rule.on_pre or self.rule.on_post)
        with self.writer.open_if(None if visits_all else "step == 0"):
            for vector in self.access.iterate_synapses():
                self._write_commit(vector)
        if not visits_all:
            with self.writer.open_block("else"):
                self._write_commits_at_spikes()

    def _write_commits_at_spikes(self) -> None:
        """A synapse may be visited twice, but the first visit commits its whole change."""
        rule, access = self.rule, self.access
        if rule.on_pre:
            # The neuron values that gave a late change may have been overwritten, so they can't select its rows.
            rows = access.iterate_changed_rows(rule.on_pre) if rule.timing == "now" else access.iterate_fired_rows()
            for vector in rows:
                self._write_commit(vector)
        if rule.on_post:
            for vector in access.iterate_fired_columns():
                self._write_commit(vector)

    def _write_commit(self, vector: SynapseSlice) -> None:
        """Update the rule's memory from `rule.change` at `vector`, and add the resulting gain to the weights."""
        writer, rule, access = self.writer, self.rule, self.access
        gain = writer.assign("gain", "ZERO")
        if rule.change:
            for batch_index in self._iterate_change_samples():
                sample_vector = vector._replace(batch_index=batch_index)
                *memory, sample_gain = access.evaluate([*rule.memory.values(), rule.gain], sample_vector)
                for array, value in zip(rule.memory, memory, strict=True):
                    access.write_store(array, sample_vector, value)
                if rule.timing != "visible":
                    access.write_store(rule.change, sample_vector, "ZERO")
                writer.write_line(f"{gain} = {gain} + {sample_gain}" if batch_index else f"{gain} = {sample_gain}")
        self._write_weights(vector, gain)

    def _write_weights(self, vector: SynapseSlice, gain: str) -> None:
        (new_weights,) = self.access.evaluate([self.rule.settled], vector, gain)
        self.access.write_store(self.weights, vector, new_weights)

    def _iterate_change_samples(self) -> Iterator[Index]:
        """Yield the `batch_index` of each sample that has a `rule.change` of its own, or else 0."""
        if self.rule.change and self.rule.change.scope is Scope.SAMPLE_SYNAPSE:
            with self.writer.iterate_samples() as batch_index:
                yield batch_index
        else:
            yield 0
