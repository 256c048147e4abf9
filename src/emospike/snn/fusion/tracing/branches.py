"""Branches on data, such as `if spikes.any()`. One compiles if it only skips work that would have no effect."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import (
    FALSE,
    ONE,
    ZERO,
    Node,
    apply,
    as_mask,
    as_number,
    create_leaf,
    replace_nodes,
)
from emospike.snn.fusion.tracing.invariants import map_nested
from emospike.snn.fusion.tracing.symbolic import (
    Access,
    Reduction,
    SymbolicTensor,
    create_access,
    create_reduction,
    get_bare_access,
    map_accesses,
)

MAX_PATHS = 256


class Fact(NamedTuple):
    """`mask` is false everywhere. That is so if the predicate has the value `predicate_value`."""

    mask: Node
    predicate_value: bool

    def get_equality(self) -> tuple[Access, Node] | None:
        """Return an access and the constant that it equals, if the fact has that form."""
        if self.mask.operation == "ne" and self.mask.arguments[1].is_constant:
            subject, value = self.mask.arguments
            if subject.operation == "element":
                return subject.detail, value
        return None

    def apply_to(self, node: Node) -> Node:
        """Return `node`, simplified on the assumption that the fact holds."""
        known, value = self.get_equality() or (None, ZERO)
        is_whole_source = known is not None and _covers_source(known)

        def convert(access: Access) -> Node:
            source = access.source
            if known and (access is known or (is_whole_source and source is known.source)):
                return value
            if isinstance(source, Reduction):
                body = SymbolicTensor(self.apply_to(source.body.node), source.body.shape)
                total = get_bare_access(create_reduction(body, source.axis_count).node)
                return create_access(total.source, access.rows, access.columns) if total else ZERO
            return create_leaf("element", access)

        return map_accesses(replace_nodes(node, {self.mask: FALSE}), convert)


def _covers_source(access: Access) -> bool:
    index = access.get_flat_index()
    return np.array_equal(index.ravel(), np.arange(access.source.size))


def find_fact(predicate: Node) -> Fact:
    """Return what is known on the side of `predicate` on which nothing is active."""
    mask, value = as_mask(predicate), False
    while mask.operation in ("invert", "eq") or (mask.operation == "le" and mask.arguments[1] is ZERO):
        if mask.operation == "invert":
            mask = mask.arguments[0]
        else:
            mask = apply("ne", *mask.arguments) if mask.operation == "eq" else apply("lt", *mask.arguments[::-1])
        value = not value
    first, second = mask.arguments if len(mask.arguments) == 2 else (ONE, ONE)
    is_positive_test = (mask.operation, first) in (("lt", ZERO), ("le", ONE))
    subject = second if is_positive_test else first if (mask.operation, second) == ("ne", ZERO) else ONE
    access = get_bare_access(subject)
    if access and isinstance(access.source, Reduction) and access.source.size == 1:
        body = access.source.body.node
        term = get_bare_access(body)
        if as_number(as_mask(body)) is body or (term and term.source.dtype == torch.uint8):  # no term is negative
            mask = as_mask(body)
    return Fact(mask, value)


class BranchExplorer:
    """Runs an action along every path, and returns the outcome of the path on which every predicate is active."""

    def __init__(self) -> None:
        self._assumptions: Sequence[bool] = ()
        self._facts: list[Fact] = []
        self._path_count = 0

    def decide(self, fact: Fact) -> bool:
        """Return the value of a predicate on the current path."""
        index = len(self._facts)
        self._facts.append(fact)
        holds = index < len(self._assumptions) and self._assumptions[index]
        return fact.predicate_value == holds

    def explore(self, run: Callable[[], Any]) -> Any:
        """`run` starts from the same state each time, and returns nested symbolic tensors and plain values."""
        self._path_count = 0
        outcome = self._explore(run, [])
        return outcome if self._path_count == 1 else self._run_path(run, [])[0]

    def _run_path(self, run: Callable[[], Any], assumptions: list[bool]) -> tuple[Any, list[Fact]]:
        self._path_count += 1
        if self._path_count > MAX_PATHS:
            raise FusionError(f"its branches on data give more than {MAX_PATHS} paths")
        self._assumptions, self._facts = assumptions, []
        return run(), self._facts

    def _explore(self, run: Callable[[], Any], assumptions: list[bool]) -> Any:
        outcome, facts = self._run_path(run, assumptions)
        for index in reversed(range(len(assumptions), len(facts))):
            other_assumptions = [*assumptions, *[False] * (index - len(assumptions)), True]
            other = self._explore(run, other_assumptions)
            holding = [fact for fact, holds in zip(facts, other_assumptions, strict=False) if holds]
            if _assume(outcome, holding) != _assume(other, holding):
                raise FusionError("it branches on its data")
        return outcome


def _assume(outcome: Any, facts: list[Fact]) -> Any:
    def simplify(value: Any) -> Any:
        if not isinstance(value, SymbolicTensor):
            return value
        node = value.node
        for fact in facts:
            node = fact.apply_to(node)
        return SymbolicTensor(node, value.shape)

    return map_nested(simplify, outcome)
