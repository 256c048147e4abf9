"""Lower a connection's `update` to a `Rule`."""

from dataclasses import replace
from typing import Any

import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import (
    ZERO,
    Node,
    apply,
    as_mask,
    as_number,
    collect_details,
    create_leaf,
    map_leaves,
    replace_nodes,
    substitute,
    walk,
)
from emospike.kernels.ir.plan import CHANGE, GAIN, TRACE, Array, Rule, Scope, Stage, Synapses
from emospike.snn.fusion.lowering.context import Context
from emospike.snn.fusion.lowering.neuron_frame import PER_SAMPLE, NeuronFrame
from emospike.snn.fusion.lowering.projections import Projection
from emospike.snn.fusion.lowering.synapse_frame import SUMS, create_evaluator
from emospike.snn.fusion.lowering.terms import Terms, TermSplitter, Trigger, has_activity, is_idempotent
from emospike.snn.fusion.tracing.step import Phase

_NOT_SUMMED = "its update is not a function of sums over samples and shared positions"


class RuleBuilder:
    """A rule has one sum of terms. Each further sum gets one of the `extra_passes`, which stores it for the rule."""

    def __init__(self, context: Context, phase: Phase, projection: Projection) -> None:
        assert projection.frame and projection.weights and projection.synapses.weights
        self.context = context
        self.phase = phase
        self.projection = projection
        self.frame = projection.frame
        self.synapses = projection.synapses
        self.weights = projection.synapses.weights
        self.extra_passes: list[Synapses] = []
        # The source's pass runs before the target's. A recurrent connection has one pass.
        source, target = (frame.name for frame in self.frame.sides.values())
        post = NeuronFrame(context, target, context.get_update_time(phase.key, 1), phase.description)
        pre = (
            post
            if source == target
            else NeuronFrame(context, source, context.get_update_time(phase.key, 0), phase.description)
        )
        self.frame.sides = {"pre": pre, "post": post}
        self._stages = {pre.name: Stage(), post.name: Stage()}
        self._copies: dict[tuple[str, Node], Array] = {}

    def build(self) -> None:
        roots = self._lower_versions()
        if self.context.task.kind == "count":
            self._require_no_change(roots)
            return
        if any(array.scope is Scope.SAMPLE_SYNAPSE for array in [*roots, *collect_details(roots.values(), "array")]):
            rule = self._build_per_sample(roots)
        else:
            rule = self._build_shared(roots)
        gain_without_change = substitute(rule.gain, CHANGE, ZERO)
        is_at_rest = is_idempotent(
            substitute(rule.settled, GAIN, gain_without_change), create_leaf("array", self.weights)
        )
        rule.everywhere = bool(rule.memory or rule.on_step) or not is_at_rest
        self.synapses.rule = rule
        self._resolve_neuron_leaves()

    def _lower_versions(self) -> dict[Array, Node]:
        """Fill the passes over neurons, and return the new value of each per-synapse array."""
        context, frame = self.context, self.frame
        roots = {}
        for version in self.phase.versions:
            assert version.definition
            home = context.neuron_states.get(version.state)
            if home is None:
                node = as_number(frame.lower(frame.to_frame(version.definition)))
                roots[frame.get_array(version.state)] = node
                continue
            side = next((each for each in frame.sides.values() if each.name == home.layer_name), None)
            if side is None or version.state in context.spike_states.values():
                raise FusionError(f"it changes `{version.label}`")
            self._stages[side.name].writes[home.array] = side.lower_version(version)
        frame.bind_states()
        assert self.projection.weights
        # Weights that are computed from other arrays are kept up to date as one more array.
        new_values = {create_leaf("array", array): node for array, node in roots.items()}
        if (effective := replace_nodes(self.projection.weights, new_values)) is not self.projection.weights:
            roots[self.weights] = effective
        stored = self._find_stored_values()
        return {array: replace_nodes(node, stored) for array, node in roots.items()}

    def _find_stored_values(self) -> dict[Node, Node]:
        """Return the leaf that reads each of the rule's own traces, by the expression of its new value."""
        stored = {}
        for side, frame in self.frame.sides.items():
            for array, node in self._stages[frame.name].writes.items():
                lifted = map_leaves(node, lambda x, side=side: create_leaf(side, x) if x.operation == "array" else x)  # type: ignore[misc]
                is_zero_in_padding = map_leaves(node, lambda x: ZERO if x.operation == "array" else x) is ZERO
                is_composite = len(collect_details([node], "array")) > 1
                if _is_readable(array) and is_composite and is_zero_in_padding:
                    stored[lifted] = create_leaf(side, array)
        return stored

    def _require_no_change(self, roots: dict[Array, Node]) -> None:
        """Counting must not change the weights, but a mask that they already satisfy is harmless."""
        weights = roots.pop(self.weights, None)
        has_writes = roots or any(stage.writes for stage in self._stages.values())
        if (
            has_writes
            or weights is None
            or has_activity(weights)
            or collect_details([weights], "array").isdisjoint([self.weights])
        ):
            raise FusionError("it changes its state though it isn't learning")
        bindings = self.context.bindings
        evaluate, read = create_evaluator(weights, bindings), bindings.get_reader(self.weights)
        if not bindings.guards.add_check(lambda: evaluate().equal(read().reshape(-1))):
            raise FusionError("it changes its weights though it isn't learning")

    def _create_splitter(self, sums: Any) -> TermSplitter:
        triggers = {}
        for side in ("post", "pre"):
            name = self.frame.sides[side].name
            spikes = create_leaf(side, create_leaf("array", self.context.get_spike_array(name)))
            triggers[side] = Trigger(spikes, self.context.spike_states[name].dtype == torch.bool)
        return TermSplitter(triggers, {name: self.frame.shape[SUMS[name]] for name in sums})

    def _build_shared(self, roots: dict[Array, Node]) -> Rule:
        changes = self._create_splitter(SUMS).find_changes(list(roots.values()))
        readers = [CHANGE, *(self._add_pass(terms) for terms in list(changes.values())[1:])]
        memory = _replace_changes(roots, changes, readers)
        weights = memory.pop(self.weights, create_leaf("array", self.weights))
        rule = self._create_rule(next(iter(changes.values()), Terms()), weights, memory, Scope.SYNAPSE)
        if not rule.memory:  # a back end can then apply each term at once
            rule.settled, rule.gain = substitute(rule.gain, CHANGE, GAIN), CHANGE
        return rule

    def _build_per_sample(self, roots: dict[Array, Node]) -> Rule:
        """With a memory for each sample, `gain` is one sample's share, and the kernel sums those."""
        weights = roots.pop(self.weights, create_leaf("array", self.weights))
        totals = [node for node in walk([weights], stop="sum_samples") if node.operation == "sum_samples"]
        settled = replace_nodes(weights, dict.fromkeys(totals, GAIN))
        if len(totals) > 1 or has_activity(settled) or any(array.scope is Scope.SYNAPSE for array in roots):
            raise FusionError(_NOT_SUMMED)
        roots[self.weights] = totals[0].arguments[0] if totals else ZERO
        changes = self._create_splitter(["sum_positions"]).find_changes(list(roots.values()))
        if len(changes) > 1:
            raise FusionError("its state for each sample and synapse needs more than one sum of terms")
        memory = _replace_changes(roots, changes, [CHANGE])
        gain = memory.pop(self.weights)
        rule = self._create_rule(next(iter(changes.values()), Terms()), gain, memory, Scope.SAMPLE_SYNAPSE)
        rule.settled = settled
        return rule

    def _create_rule(self, terms: Terms, gain: Node, memory: dict[Array, Node], scope: Scope) -> Rule:
        on_pre, on_post, on_step = (terms.terms.get(side) for side in ("pre", "post", None))
        rule = Rule(GAIN, on_pre, on_post, on_step, gain=gain, memory=memory)
        if not self.extra_passes:
            _keep_change_in_memory(rule, self.weights)
        if rule.change is None and (terms.terms or rule.memory or scope is Scope.SAMPLE_SYNAPSE):
            rule.change = self._create_zeros("change", scope)
        if on_pre and on_post:
            rule.post_spikes = self.context.get_spike_array(self.frame.sides["post"].name)
        return rule

    def _create_zeros(self, word: str, scope: Scope) -> Array:
        sample_count = self.context.batch_size if scope is Scope.SAMPLE_SYNAPSE else 1
        zeros = torch.zeros(sample_count, *self.frame.weight_shape[1:], device=self.context.bindings.device)
        return self.context.bindings.add_constant(f"{self.synapses.name}_{word}", zeros, scope)

    def _add_pass(self, terms: Terms) -> Node:
        """Return the leaf that holds the sum of `terms` in each step."""
        on_pre, on_post, on_step = (terms.terms.get(side) for side in ("pre", "post", None))
        change, total = (self._create_zeros(word, Scope.SYNAPSE) for word in ("change", "total"))
        name = self.context.bindings.create_name(self.synapses.name, "pass")
        rule = Rule(GAIN, on_pre, on_post, on_step, change=change, everywhere=True)
        unread = Array(f"current_{name}", Scope.PRIVATE)
        self.extra_passes.append(
            replace(self.synapses, name=name, weights=total, rule=rule, before=None, amounts=None, current=unread)
        )
        return create_leaf("array", total)

    def _resolve_neuron_leaves(self) -> None:
        """Make each `pre` and `post` leaf name an array, and give the passes over neurons to the first rule."""
        rules = [each.rule for each in (*self.extra_passes, self.synapses) if each.rule]
        for rule in rules:
            if self.synapses.source is None and rule.on_post:
                trace = self.context.drawn_trace
                if (
                    trace
                    and (traced := substitute(rule.on_post, create_leaf("pre", trace.leaf), TRACE)) is not rule.on_post
                ):
                    rule.on_post, rule.pre_trace = traced, trace.parameters
            rule.on_pre, rule.on_post, rule.on_step = (
                x and map_leaves(x, self._resolve_leaf) for x in rule.get_terms()
            )
        if any(stage.writes for stage in self._stages.values()):
            if self.synapses.source is None:
                raise FusionError("it needs the input layer's own state")
            pre, post = (self._stages[frame.name] for frame in self.frame.sides.values())
            rules[0].tracing = Stage() if pre is post else pre, post

    def _resolve_leaf(self, node: Node) -> Node:
        """A value that isn't a per-sample array, or that this rule overwrites, is first copied to one."""
        if node.operation not in ("pre", "post") or isinstance(node.detail, Array):
            return node
        side, value = node.operation, node.detail
        if side == "pre" and self.synapses.source is None:
            raise FusionError("it needs the input layer's own state")
        name = self.frame.sides[side].name
        home_arrays = {array for layer_name, array in self.context.neuron_states.values() if layer_name == name}
        array = value.detail if value.operation == "array" else None
        if array in home_arrays and _is_readable(array) and array not in self._stages[name].writes:
            return create_leaf(side, array)
        if (name, value) not in self._copies:
            self._copies[name, value] = self.context.create_private_array(self.synapses.name, side)
            self._stages[name].writes[self._copies[name, value]] = value
        return create_leaf(side, self._copies[name, value])


def _is_readable(array: Any) -> bool:
    return array.scope in PER_SAMPLE and array.kind == "floats"


def _replace_changes(roots: dict[Array, Node], changes: dict[Node, Terms], readers: list[Node]) -> dict[Array, Node]:
    """Return `roots` with each of `changes` read from its sum of terms."""
    replacements = {}
    for (node, terms), reader in zip(changes.items(), readers, strict=False):
        value = apply("add", terms.base, reader if terms.terms else ZERO)
        replacements[node] = as_mask(value) if node.is_mask else value
    results = {array: replace_nodes(root, replacements, stop=SUMS) for array, root in roots.items()}
    if any(node.operation in ("pre", "post", *SUMS) for node in walk(results.values())):
        raise FusionError(_NOT_SUMMED)
    return results


def _keep_change_in_memory(rule: Rule, weights: Array) -> None:
    """If a memory is just the step's change, let the kernel gather the change there, which needs no dense pass."""
    array = next((array for array, node in rule.memory.items() if node is CHANGE), None)
    if (
        array is None
        or rule.on_step
        or not collect_details(rule.get_terms(), "array").isdisjoint([weights, *rule.memory])
    ):
        return
    others = {other: node for other, node in rule.memory.items() if other != array}
    nodes = set(walk([rule.gain, *others.values()]))
    previous = create_leaf("array", array)
    if previous in nodes and CHANGE in nodes:
        return
    rule.timing = "late" if previous in nodes else "visible"
    rule.change = array
    rule.gain = substitute(rule.gain, previous, CHANGE)
    rule.memory = {other: substitute(node, previous, CHANGE) for other, node in others.items()}
