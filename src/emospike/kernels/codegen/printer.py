"""The expression printer of both back ends, and the numbering of their random streams."""

from collections.abc import Callable, Iterable, Mapping

from emospike.kernels.codegen.source import SourceWriter
from emospike.kernels.ir.expressions import Node, walk
from emospike.kernels.ir.plan import Layer, Plan

OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and_": "&",
    "or_": "|",
    "xor": "^",
}
FUNCTIONS = ("invert", "absolute", "floor", "sqrt", "exp", "log", "sin", "cos", "minimum", "maximum", "where")
# The draw index of a layer's winner selection. Its `random` leaves count from 0.
WINNER_DRAW = -1


def print_expressions(
    writer: SourceWriter,
    roots: Iterable[Node],
    print_leaf: Callable[[Node], str],
    function_names: Mapping[str, str],
    stop: str = "",
) -> list[str]:
    """Write one assignment for each operation under `roots`, and return the variable that holds each root.

    `print_leaf` returns the variable that holds a leaf, or an operation of the kind `stop`. `function_names` gives the
    target's name for each of `FUNCTIONS`.
    """
    roots = list(roots)
    names: dict[Node, str] = {}
    for node in walk(roots, stop):
        if not node.arguments or node.operation == stop:
            names[node] = print_leaf(node)
            continue
        arguments = [names[argument] for argument in node.arguments]
        if node.operation in OPERATORS:
            names[node] = writer.assign("t", f" {OPERATORS[node.operation]} ".join(arguments))
        elif node.operation in ("sum", "excitation"):
            # A sum that is not a `stop` has one term, and `excitation` only marks its argument as non-negative.
            names[node] = arguments[0]
        else:
            names[node] = writer.assign("t", f"{function_names[node.operation]}({', '.join(arguments)})")
    return [names[root] for root in roots]


def print_random_stream(plan: Plan, layer: Layer, draw: int, key: str, sample: int | str, step: str) -> str:
    """Return the source of an integer that differs for each step, layer and `draw`, and in a run for each sample.

    `key`, `sample` and `step` are the source of 64-bit integers.
    """
    if plan.task == "run":
        key = f"{key} + {sample} * 2_147_001_325"
    return f"{key} + {step} * 715_136_305 + {1009 * plan.layers.index(layer) + draw}"
