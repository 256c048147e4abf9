"""Build ONNX graphs from NumPy-like expressions.

`torch.onnx` exports the networks. The front ends are built with this module, since their lengths depend on the data.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
# The version of the file format that `torch.onnx` writes. Merged graphs must share it.
IR_VERSION = 10
FLOAT = onnx.TensorProto.FLOAT
DOUBLE = onnx.TensorProto.DOUBLE
INT64 = onnx.TensorProto.INT64
# A dimension is a size, or the name of a size that varies.
Shape = list[int | str]


class Graph:
    """A growing list of nodes. Its tensors' names start with `name`, so that two graphs can be merged."""

    def __init__(self, name: str) -> None:
        self.proto = helper.make_graph([], name, [], [])

    def add_input(self, name: str, shape: Shape) -> "Tensor":
        """Declare a float32 input."""
        self.proto.input.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return Tensor(self, name)

    def add_output(self, name: str, tensor: "Tensor", shape: Shape) -> None:
        """Declare the float32 `tensor` as the output `name`."""
        self.proto.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, FLOAT, shape))

    def add_constant(self, value: Any) -> "Tensor":
        """Return `value` as a tensor. Real numbers become float32, and integers int64."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"{self.proto.name}/constant{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(array, name))
        return Tensor(self, name)

    def add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> list["Tensor"]:
        """Apply `operator` to `inputs`, which are tensors, constants, or None for an omitted input."""
        input_names = ["" if value is None else self.add_constant(value).name for value in inputs]
        prefix = f"{self.proto.name}/{operator}{len(self.proto.node)}"
        output_names = [f"{prefix}_{index}" for index in range(output_count)]
        self.proto.node.append(helper.make_node(operator, input_names, output_names, **attributes))
        return [Tensor(self, name) for name in output_names]

    def create_model(self) -> onnx.ModelProto:
        return helper.make_model(self.proto, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in `graph`. ONNX promotes no types, so write `2.0` with a float tensor and `2` with an integer tensor."""

    graph: Graph
    name: str

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> "Tensor":
        """Return the result of `operator` on this tensor and then `inputs`."""
        return self.graph.add_node(operator, self, *inputs, **attributes)[0]

    def __add__(self, other: Any) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.apply("Sub", other)

    def __rsub__(self, other: Any) -> "Tensor":
        return self.graph.add_constant(other) - self

    def __mul__(self, other: Any) -> "Tensor":
        return self.apply("Mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Tensor":
        return self.apply("Div", other)

    # ONNX's integer division truncates, which equals the floor for the non-negative lengths that it is used on.
    __floordiv__ = __truediv__

    def __mod__(self, other: Any) -> "Tensor":
        return self.apply("Mod", other)

    def __matmul__(self, other: Any) -> "Tensor":
        return self.apply("MatMul", other)

    def __gt__(self, other: Any) -> "Tensor":
        return self.apply("Greater", other)

    def __ge__(self, other: Any) -> "Tensor":
        return self.apply("GreaterOrEqual", other)

    def __lt__(self, other: Any) -> "Tensor":
        return self.apply("Less", other)

    def __le__(self, other: Any) -> "Tensor":
        return self.apply("LessOrEqual", other)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.apply("And", other)

    def __or__(self, other: "Tensor") -> "Tensor":
        return self.apply("Or", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def cast(self, element_type: int) -> "Tensor":
        return self.apply("Cast", to=element_type)

    def sqrt(self) -> "Tensor":
        return self.apply("Sqrt")

    def square(self) -> "Tensor":
        return self * self

    def log10(self) -> "Tensor":
        return self.apply("Log") / np.log(10)

    def maximum(self, other: Any) -> "Tensor":
        return self.apply("Max", other)

    def minimum(self, other: Any) -> "Tensor":
        return self.apply("Min", other)

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.maximum(low).minimum(high)

    def select(self, if_true: Any, if_false: Any) -> "Tensor":
        """Return `numpy.where(self, if_true, if_false)`. ONNX Runtime doesn't select between Boolean tensors."""
        return self.apply("Where", if_true, if_false)

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("ReduceSum", axis, keepdims)

    def mean(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("ReduceMean", axis, keepdims)

    def max(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("ReduceMax", axis, keepdims)

    def min(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return self._reduce("ReduceMin", axis, keepdims)

    def any(self, axis: int | None = None) -> "Tensor":
        return self.cast(FLOAT).max(axis) > 0.0

    def argmax(self, axis: int = 0, last: bool = False) -> "Tensor":
        """Return the index of the first maximum, or with `last` of the last."""
        return self.apply("ArgMax", axis=axis, keepdims=0, select_last_index=int(last))

    def cumsum(self, exclusive: bool = False) -> "Tensor":
        """Return the cumulative sums along the first axis. With `exclusive`, each omits its own element."""
        return self.apply("CumSum", 0, exclusive=int(exclusive))

    def select_rank(self, rank: "Tensor") -> "Tensor":
        """Return `numpy.sort(self, axis=0)[rank]`."""
        smallest, _ = self.graph.add_node("TopK", self, (rank + 1).unsqueeze(0), output_count=2, axis=0, largest=0)
        return smallest.take(rank)

    def get_length(self) -> "Tensor":
        """Return the size of the first axis."""
        return self.apply("Shape").take(0)

    def arange(self) -> "Tensor":
        """Return the integers from 0 up to this scalar."""
        return self.graph.add_constant(0).apply("Range", self, 1)

    def take(self, indices: Any, axis: int = 0) -> "Tensor":
        return self.apply("Gather", indices, axis=axis)

    def slice(self, start: Any, stop: Any = 2**62, axis: int = 0) -> "Tensor":
        start, stop = (self.graph.add_constant(bound).unsqueeze(0) for bound in (start, stop))
        return self.apply("Slice", start, stop, [axis])

    def unsqueeze(self, axis: int) -> "Tensor":
        return self.apply("Unsqueeze", [axis])

    def transpose(self, *axes: int) -> "Tensor":
        return self.apply("Transpose", perm=axes)

    def pad(self, before: int, after: int, value: float = 0.0) -> "Tensor":
        """Add `before` and `after` elements of `value` to the first axis."""
        return self.apply("Pad", [before, after], value, [0])

    def extract_windows(self, size: int, mode: str = "reflect") -> "Tensor":
        """Return the (length, size, ...) windows along the first axis, centred and extended as in `scipy.ndimage`.

        `mode` is `reflect` or `nearest`.
        """
        length = self.get_length()
        indices = length.arange().unsqueeze(1) + (np.arange(size) - size // 2)
        if mode == "nearest":
            return self.take(indices.clip(0, length - 1))
        return self.take(reflect_indices(indices, length))

    def _reduce(self, operator: str, axis: int | None, keepdims: bool) -> "Tensor":
        return self.apply(operator, None if axis is None else [axis], keepdims=int(keepdims))


def reflect_indices(indices: Tensor, length: Tensor) -> Tensor:
    """Map `indices` into `range(length)` by reflecting them at both edges."""
    wrapped = indices % (2 * length)
    return wrapped.minimum(2 * length - 1 - wrapped)
