"""Split a rule's arithmetic into terms that a spike triggers, a dense term, and what is done with their sum."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from emospike.kernels.ir.expressions import ONE, ZERO, Node, apply, as_number, create_constant, substitute, walk
from emospike.snn.fusion.lowering.synapse_frame import SUMS


class Trigger(NamedTuple):
    """The leaf of one side's spikes, and whether they are all 0 or 1."""

    spikes: Node
    is_binary: bool


@dataclass
class Terms:
    """`base`, plus the sum over all contributions of `terms[None]` and of each side's term times its spikes."""

    base: Node = ZERO
    terms: dict[str | None, Node] = field(default_factory=dict)

    def add(self, side: str | None, term: Node) -> None:
        self.terms[side] = apply("add", self.terms.get(side, ZERO), term)


def has_activity(node: Node) -> bool:
    """Return whether `node` reads the neurons at the ends of a synapse."""
    return any(each.operation in ("pre", "post") for each in walk([node]))


def _has_sum(node: Node) -> bool:
    return any(each.operation in SUMS for each in walk([node]))


def _list_outer_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return the nodes that are not inside a sum, each after its arguments."""
    nodes: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in nodes:
            for argument in () if node.operation in SUMS else node.arguments:
                visit(argument)
            nodes[node] = None

    for root in roots:
        visit(root)
    return list(nodes)


def find_dominator(roots: list[Node]) -> Node | None:
    """Return the deepest node that lies on every path from `roots` to a neuron's value or a sum."""
    nodes = _list_outer_nodes(roots)
    paths_down: dict[Node, int] = {}
    for node in nodes:
        is_end = node.operation in ("pre", "post", *SUMS)
        paths_down[node] = 1 if is_end else sum(paths_down[argument] for argument in node.arguments)
    paths_up = Counter(roots)
    for node in reversed(nodes):
        for argument in () if node.operation in SUMS else node.arguments:
            paths_up[argument] += paths_up[node]
    total = sum(paths_down[root] for root in roots)
    return next((node for node in nodes if total and paths_up[node] * paths_down[node] == total), None)


class TermSplitter:
    """`lengths` has the number of contributions along each axis that the kernel sums over."""

    def __init__(self, triggers: Mapping[str, Trigger], lengths: Mapping[str, int]) -> None:
        self._triggers = triggers
        self._lengths = lengths

    def find_changes(self, roots: list[Node]) -> dict[Node, Terms]:
        """Return as few nodes as possible outside of which `roots` read no neuron, each with its terms."""
        roots = [root for root in dict.fromkeys(roots) if has_activity(root) or _has_sum(root)]
        dominator = find_dominator(roots)
        if dominator is None:
            return {node: terms for root in roots for node, terms in self.find_changes([root]).items()}
        terms = Terms()
        if self._expand(as_number(dominator), ONE, frozenset(), terms):
            return {dominator: terms}
        if dominator.operation in SUMS:  # what can't be split stays, for the caller to refuse
            return {}
        return {node: terms for each in dominator.arguments for node, terms in self.find_changes([each]).items()}

    def _expand(self, node: Node, scale: Node, summed: frozenset[str], terms: Terms) -> bool:
        """Add `scale * node`, summed over the axes in `summed`, to `terms`, if it is linear in its sums."""
        operation, arguments = node.operation, node.arguments
        if operation in SUMS:
            is_new = operation in self._lengths and operation not in summed
            return is_new and self._expand(arguments[0], scale, summed | {operation}, terms)
        if has_activity(node) or _has_sum(node):
            if operation in ("add", "sub"):
                second_scale = scale if operation == "add" else apply("mul", scale, create_constant(-1.0))
                is_linear = self._expand(arguments[0], scale, summed, terms)
                return is_linear and self._expand(arguments[1], second_scale, summed, terms)
            for inner, factor in _list_factorizations(node):
                if not _has_sum(factor) and (_has_sum(inner) or not has_activity(factor)):
                    return self._expand(inner, apply("mul", factor, scale), summed, terms)
            if _has_sum(node):
                return False
        self._add_term(apply("mul", node, scale), summed, terms)
        return True

    def _add_term(self, term: Node, summed: frozenset[str], terms: Terms) -> None:
        # The kernel also sums over the axes that the term is constant along.
        share = create_constant(1 / math.prod(length for name, length in self._lengths.items() if name not in summed))
        vanishing = [side for side, each in self._triggers.items() if substitute(term, each.spikes, ZERO) is ZERO]
        triggered = {}
        remainder = term
        for side in vanishing[:1] or self._triggers:
            silent = substitute(remainder, self._triggers[side].spikes, ZERO)
            if silent is not remainder:
                triggered[side] = _divide_by_spikes(apply("sub", remainder, silent), self._triggers[side])
                remainder = silent
        if has_activity(remainder):
            terms.add(None, apply("mul", term, share))
            return
        for side, response in triggered.items():
            terms.add(side, apply("mul", response, share))
        count = create_constant(math.prod(self._lengths[name] for name in summed))
        terms.base = apply("add", terms.base, apply("mul", remainder, count))


def _list_factorizations(node: Node) -> list[tuple[Node, Node]]:
    """Return the ways to write `node` as a product of two factors."""
    if node.operation == "truediv":
        return [(node.arguments[0], apply("truediv", ONE, node.arguments[1]))] if node.arguments[0] is not ONE else []
    if node.operation == "mul":
        return [(node.arguments[0], node.arguments[1]), (node.arguments[1], node.arguments[0])]
    if node.operation == "where" and node.arguments[2] is ZERO and node.arguments[1] is not ONE:
        return [(node.arguments[1], as_number(node.arguments[0])), (as_number(node.arguments[0]), node.arguments[1])]
    return []


def _divide_by_spikes(term: Node, trigger: Trigger) -> Node:
    """Return `term` divided by the size of the spike, for a neuron that has fired."""
    if trigger.is_binary:
        return substitute(term, trigger.spikes, ONE)
    return _remove_factor(term, trigger.spikes) or apply("truediv", term, trigger.spikes)


def _remove_factor(node: Node, factor: Node) -> Node | None:
    if node is factor:
        return ONE
    for inner, other in _list_factorizations(node):
        if quotient := _remove_factor(inner, factor):
            return apply("mul", quotient, other)
    return None


def is_idempotent(node: Node, weight: Node) -> bool:
    """Return whether `node` only clamps and masks `weight`, so that repeating it changes nothing."""
    if node is weight:
        return True
    if node.operation not in ("minimum", "maximum", "where"):
        return False
    dependent = [argument for argument in node.arguments if weight in walk([argument])]
    return len(dependent) == 1 and not dependent[0].is_mask and is_idempotent(dependent[0], weight)
