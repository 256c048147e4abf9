"""Element-wise arithmetic as a graph. Equal expressions are one object, and identities such as x + 0 are simplified."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

_MASKS = {"lt", "le", "eq", "ne", "and_", "or_", "xor", "invert", "truth", "spiked"}
_UNIFORM = {"number", "scalar", "spikes_in_row", "add", "sub", "mul"}
_FOLDED = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")}
_FOLDED |= {"minimum": min, "maximum": max}


@dataclass(frozen=True, eq=False)
class Node:
    """An `operation` on the nodes `arguments`, or a leaf of the kind `operation` with a `detail`.

    Leaves, and their `detail`:

    - `number`, `truth`: the constant's value.
    - `scalar`: the name of a number that is read before each launch.
    - `array`: an `Array`. In a rule, `pre` and `post` have an array of the source and of the target layer.
    - `total`: an array of any layer, which is summed over a sample's neurons.
    - `given`: the name of a value that the code generator supplies.
    - `random`: the index of the draw.
    - `spiked`, `spikes_in_row`: a layer's name.

    Besides arithmetic, `sum` adds its argument over the samples and rows that share a bank, and `excitation` marks its
    argument as non-negative.
    """

    operation: str
    arguments: tuple["Node", ...] = ()
    detail: Any = None

    @property
    def is_mask(self) -> bool:
        return self.operation in _MASKS

    @property
    def is_constant(self) -> bool:
        return self.operation in ("number", "truth")


_interned_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def _intern_node(operation: str, arguments: tuple[Node, ...], detail: Any) -> Node:
    return _interned_nodes.setdefault((operation, arguments, detail), Node(operation, arguments, detail))


def create_leaf(operation: str, detail: Any) -> Node:
    """Return the leaf of the kind `operation` with `detail`, as `Node` lists them."""
    return _intern_node(operation, (), detail)


def create_constant(value: float) -> Node:
    """Return a `truth` leaf for a bool, and otherwise a `number` leaf."""
    return create_leaf("truth", value) if isinstance(value, bool) else create_leaf("number", float(value))


ZERO, ONE, FALSE, TRUE = map(create_constant, (0.0, 1.0, False, True))


def as_number(node: Node) -> Node:
    """Return `node`, with a mask converted to zeros and ones."""
    return apply("where", node, ONE, ZERO) if node.is_mask else node


def as_mask(node: Node) -> Node:
    """Return `node`, with a number converted to the mask of where it is not zero."""
    return node if node.is_mask else apply("ne", node, ZERO)


def apply(operation: str, *arguments: Node) -> Node:
    """Return the simplified node of `operation` on `arguments`."""
    if operation in _FOLDED and all(argument.is_constant for argument in arguments):
        return create_constant(_FOLDED[operation](*(argument.detail for argument in arguments)))
    if operation in ("add", "sub", "mul") and (choice := _find_uniform_choice(arguments)):
        mask, *branches = choice.arguments
        results = [
            apply(operation, *(branch if argument is choice else argument for argument in arguments))
            for branch in branches
        ]
        return apply("where", mask, *results)
    return _simplify_operation(operation, *arguments) or _intern_node(operation, arguments, None)


def _find_uniform_choice(arguments: tuple[Node, ...]) -> Node | None:
    """Return the only `where` among `arguments`, if its branches and the other arguments are uniform over a row.

    Arithmetic on both of its branches can then be hoisted out of the loop over neurons.
    """
    choices = [argument for argument in arguments if argument.operation == "where"]
    if len(choices) != 1:
        return None
    (choice,) = choices
    operands = [*(argument for argument in arguments if argument is not choice), *choice.arguments[1:]]
    return choice if all(node.operation in _UNIFORM for node in walk(operands)) else None


def _get_source_mask(node: Node | None) -> Node | None:
    """Return `mask` if `node` is `as_number(mask)`."""
    if node and node.operation == "where" and node.arguments[1:] == (ONE, ZERO):
        return node.arguments[0]
    return None


def _simplify_operation(operation: str, a: Node, b: Node | None = None, c: Node | None = None) -> Node | None:
    """Return a simpler node that equals `operation(a, b, c)`, or None if no identity applies."""
    match operation:
        case "add" if a is ZERO:
            return b
        case "add" | "sub" if b is ZERO:
            return a
        case "truediv" if a is ZERO or b is ONE:
            return a
        case "mul" if b:
            return _simplify_product(a, b) or _simplify_product(b, a)
        case "minimum" | "maximum" if a.operation == "excitation" and b is ZERO:
            return ZERO if operation == "minimum" else a
        case "minimum" if b and b.is_constant and b.detail == math.inf:
            return a
        case "maximum" if b and b.is_constant and b.detail == -math.inf:
            return a
        case "and_" if b:
            return _simplify_logic(a, b, neutral=TRUE, absorbing=FALSE)
        case "or_" if b:
            return _simplify_logic(a, b, neutral=FALSE, absorbing=TRUE)
        case "exp" if a is ZERO:
            return ONE
        case "where" if a is TRUE or b is c:
            return b
        case "where" if a is FALSE:
            return c
        case "ne" | "lt" if a is ZERO:
            return _get_source_mask(b)
        case "ne" if b is ZERO:
            return _get_source_mask(a)
        case "sum" | "winner" | "floor" | "absolute" | "sqrt" if a is ZERO:
            return ZERO
        case "invert" if a.is_constant:
            return create_constant(not a.detail)
    return None


def _simplify_product(factor: Node, other: Node) -> Node | None:
    if factor is ZERO:
        return ZERO
    if factor is ONE:
        return other
    if mask := _get_source_mask(factor):
        return apply("where", mask, other, ZERO)
    if factor.is_constant and other.operation == "mul" and other.arguments[1].is_constant:
        variable, coefficient = other.arguments
        return apply("mul", variable, apply("mul", coefficient, factor))
    return None


def _simplify_logic(a: Node, b: Node, neutral: Node, absorbing: Node) -> Node | None:
    if absorbing in (a, b):
        return absorbing
    if a is neutral:
        return b
    return a if b is neutral else None


def walk(roots: Iterable[Node | None], stop: str = "") -> Iterator[Node]:
    """Yield each node under `roots` once, after its arguments. Those of `stop` operations are not visited."""
    visited: set[Node] = set()

    def visit(node: Node) -> Iterator[Node]:
        if node not in visited:
            visited.add(node)
            for argument in () if node.operation == stop else node.arguments:
                yield from visit(argument)
            yield node

    for root in filter(None, roots):
        yield from visit(root)


def replace_nodes(root: Node, replacements: Mapping[Node, Node], stop: Iterable[str] = ()) -> Node:
    """Return `root` with `replacements` made, except inside operations of the kinds `stop`."""
    rebuilt = dict(replacements)

    def rebuild(node: Node) -> Node:
        if node not in rebuilt:
            arguments = node.arguments if node.operation in stop else tuple(map(rebuild, node.arguments))
            rebuilt[node] = node if arguments == node.arguments else apply(node.operation, *arguments)
        return rebuilt[node]

    return rebuild(root)


def substitute(root: Node, old: Node, new: Node) -> Node:
    """Return `root` with the node `old` replaced by `new`."""
    return replace_nodes(root, {old: new})


def map_leaves(root: Node, convert: Callable[[Node], Node]) -> Node:
    """Return `root` with each leaf replaced by `convert(leaf)`."""
    return replace_nodes(root, {node: convert(node) for node in walk([root]) if not node.arguments})


def collect_details(roots: Iterable[Node | None], *operations: str, stop: str = "") -> set[Any]:
    """Return the `detail` of each leaf of the kinds `operations` that `walk(roots, stop)` yields."""
    return {node.detail for node in walk(roots, stop) if node.operation in operations}
