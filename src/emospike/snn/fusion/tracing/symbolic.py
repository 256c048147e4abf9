"""Symbolic tensors: element-wise expressions whose leaves say which element of which tensor they read.

A view, a transpose or an `unfold` changes only the leaves' indices. Lowering compares those indices with the neurons
and synapses of the network, so it needs no knowledge of how the user's code arranged its axes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import (
    ZERO,
    Node,
    apply,
    as_mask,
    as_number,
    create_constant,
    create_leaf,
    map_leaves,
    walk,
)

Shape = tuple[int, ...]
# The column index of an element of zero padding.
PADDING = -1
# Each logical operation as arithmetic on zeros and ones.
_LOGIC = {"and_": "mul", "or_": "maximum", "xor": "sub"}


class Source:
    """A tensor whose elements expressions read. It is indexed as (rows, columns): its first axis, and all others."""

    shape: Shape
    dtype: torch.dtype
    label: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def column_count(self) -> int:
        return math.prod(self.shape[1:])

    def read_all(self) -> "SymbolicTensor":
        """Return the symbolic tensor of all its elements, in their own order."""
        rows = np.arange(self.shape[0] if self.shape else 1).reshape(-1, *[1] * (len(self.shape) - 1))
        columns = np.arange(self.column_count).reshape(self.shape[1:])
        node = create_access(self, rows, columns)
        return SymbolicTensor(as_mask(node) if self.dtype == torch.bool else node, self.shape)


@dataclass(frozen=True, eq=False)
class Access:
    """The elements `source[rows, columns]`. Both index arrays broadcast to the shape of the reading tensor."""

    source: Source
    rows: np.ndarray
    columns: np.ndarray

    @property
    def is_uniform(self) -> bool:
        return not self.rows.ndim and not self.columns.ndim

    def get_flat_index(self) -> np.ndarray:
        index = self.rows * self.source.column_count + self.columns
        return compress_index(np.where(self.columns == PADDING, PADDING, index))


_accesses: WeakValueDictionary[tuple[Any, ...], Access] = WeakValueDictionary()


def compress_index(index: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to `index`."""
    index = index[tuple(slice(None) if stride else slice(1) for stride in index.strides)] if index.ndim else index
    for axis in range(index.ndim):
        slices = np.moveaxis(index, axis, 0)
        # Most axes that vary do so between their ends, which is quick to see.
        if len(slices) > 1 and np.array_equal(slices[0], slices[-1]) and (slices == slices[0]).all():
            index = np.moveaxis(slices[:1], 0, axis)
    while index.ndim and index.shape[0] == 1:
        index = index.reshape(index.shape[1:])
    return np.array(index, np.int64, order="C")


def create_access(source: Source, rows: np.ndarray, columns: np.ndarray) -> Node:
    """Return the leaf that reads `source[rows, columns]`. Equal accesses are one object."""
    rows, columns = compress_index(np.asarray(rows)), compress_index(np.asarray(columns))
    key = source, rows.shape, rows.tobytes(), columns.shape, columns.tobytes()
    return create_leaf("element", _accesses.setdefault(key, Access(source, rows, columns)))


def create_flat_access(source: Source, index: np.ndarray) -> Node:
    return create_access(source, *np.divmod(index, source.column_count))


def list_accesses(nodes: Iterable[Node]) -> list[Access]:
    return [node.detail for node in walk(nodes) if node.operation == "element"]


def map_accesses(node: Node, convert: Callable[[Access], Node]) -> Node:
    return map_leaves(node, lambda each: convert(each.detail) if each.operation == "element" else each)


def get_bare_access(node: Node) -> Access | None:
    """Return the access whose values `node` has, unchanged, if there is one."""
    accesses = list_accesses([node])
    if len(accesses) != 1:
        return None
    element = create_leaf("element", accesses[0])
    forms = [element, as_mask(element), as_number(as_mask(element))]
    return accesses[0] if node in (forms if accesses[0].source.dtype == torch.bool else forms[:1]) else None


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise FusionError(f"it combines tensors of shapes {' and '.join(map(str, shapes))}") from None


def call_torch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a torch function with arguments that the user's code chose, so that an exception is the user's."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise FusionError(f"torch raises {type(error).__name__}: {error}") from None


def _define_operator(operation: str, is_reflected: bool = False) -> Callable[[Any, Any], "SymbolicTensor"]:
    return lambda x, y: combine(operation, y, x) if is_reflected else combine(operation, x, y)


@dataclass(frozen=True)
class SymbolicTensor:
    """An immutable tensor of `shape`, each of whose elements is `node`."""

    node: Node
    shape: Shape = ()

    __add__ = _define_operator("add")
    __sub__ = _define_operator("sub")
    __mul__ = _define_operator("mul")
    __truediv__ = _define_operator("truediv")
    __lt__ = _define_operator("lt")
    __radd__ = _define_operator("add", is_reflected=True)
    __rsub__ = _define_operator("sub", is_reflected=True)
    __rmul__ = _define_operator("mul", is_reflected=True)
    __rtruediv__ = _define_operator("truediv", is_reflected=True)
    __gt__ = _define_operator("lt", is_reflected=True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def exp(self) -> "SymbolicTensor":
        return combine("exp", self)

    def log(self) -> "SymbolicTensor":
        return combine("log", self)

    def sqrt(self) -> "SymbolicTensor":
        return combine("sqrt", self)

    def cos(self) -> "SymbolicTensor":
        return combine("cos", self)

    def rearrange(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "SymbolicTensor":
        """Return `function(self)`, for a torch function that only moves, repeats or drops elements."""

        def rearrange_index(index: np.ndarray) -> np.ndarray:
            return function(torch.from_numpy(index).expand(self.shape)).numpy() if index.ndim else index

        def convert(access: Access) -> Node:
            return create_access(access.source, rearrange_index(access.rows), rearrange_index(access.columns))

        shape = tuple(call_torch(function, torch.zeros((), dtype=torch.bool, device="cpu").expand(self.shape)).shape)
        return SymbolicTensor(map_accesses(self.node, convert), shape)

    def reshape(self, *shape: int) -> "SymbolicTensor":
        return self if shape == self.shape else self.rearrange(lambda x: x.reshape(shape))

    def expand(self, shape: Shape) -> "SymbolicTensor":
        if broadcast_shapes(self.shape, shape) != shape:
            raise FusionError(f"it assigns a tensor of shape {self.shape} to one of shape {shape}")
        return SymbolicTensor(self.node, shape)

    def take(self, index: np.ndarray) -> "SymbolicTensor":
        """Return `self[..., index]`, with zeros where `index` is `PADDING`."""
        is_padding = index == PADDING
        if is_padding.any() and not vanishes_with_accesses(self.node):
            raise FusionError("it pads a tensor that is not zero where its operands are zero")

        def take_index(old: np.ndarray) -> np.ndarray:
            old = np.atleast_1d(old)
            return old[..., index] if old.shape[-1] > 1 else old.reshape(*old.shape[:-1], *[1] * index.ndim)

        def convert(access: Access) -> Node:
            if access.is_uniform:
                return create_leaf("element", access)
            columns = np.where(is_padding, PADDING, take_index(access.columns))
            return create_access(access.source, take_index(access.rows), columns)

        return SymbolicTensor(map_accesses(self.node, convert), (*self.shape[:-1], *index.shape))

    def sum(self, axes: Sequence[int], keepdim: bool = False) -> "SymbolicTensor":
        summed = sorted({axis % len(self.shape) for axis in axes}) if self.shape else []
        kept = [axis for axis in range(len(self.shape)) if axis not in summed]
        if not kept and self.size > 1:  # a branch on the total can then recognise the summed expression
            total = create_reduction(self + 0, len(summed))
            return total.reshape(*[1] * len(summed)) if keepdim else total
        long_axes = [axis for axis in summed if self.shape[axis] > 1]
        body = combine("add", self, 0).rearrange(lambda x: x.permute([*summed, *kept]))
        body = body.reshape(*(self.shape[axis] for axis in [*long_axes, *kept]))
        result = create_reduction(body, len(long_axes))
        return result.reshape(*(1 if axis in summed else n for axis, n in enumerate(self.shape))) if keepdim else result


def to_symbolic(value: Any) -> SymbolicTensor:
    if isinstance(value, SymbolicTensor):
        return value
    return SymbolicTensor(create_constant(bool(value) if isinstance(value, bool | np.bool_) else float(value)))


def combine(operation: str, *operands: Any) -> SymbolicTensor:
    """Apply an operation of the IR to symbolic tensors and numbers, with broadcasting."""
    tensors = [to_symbolic(operand) for operand in operands]
    is_scalar = [all(access.is_uniform for access in list_accesses([x.node])) for x in tensors if operation in _LOGIC]
    if any(is_scalar):  # Triton's interpreter can't broadcast a comparison of scalars for a bitwise operation
        masks = [SymbolicTensor(as_mask(x.node), x.shape) for x in tensors]
        return combine("ne", combine(_LOGIC[operation], *masks), 0)
    mask_count = len(tensors) if operation in ("and_", "or_", "xor", "invert") else int(operation == "where")
    nodes = [(as_mask if index < mask_count else as_number)(tensor.node) for index, tensor in enumerate(tensors)]
    return SymbolicTensor(apply(operation, *nodes), broadcast_shapes(*(tensor.shape for tensor in tensors)))


def vanishes_with_accesses(node: Node) -> bool:
    """Return whether `node` is zero where all its non-uniform accesses read zero, as they do in padding."""
    return (
        as_number(map_accesses(node, lambda access: create_leaf("element", access) if access.is_uniform else ZERO))
        is ZERO
    )


class Reduction(Source):
    """The sum of `body` over its first `axis_count` axes."""

    dtype = torch.float32
    label = "a sum"

    def __init__(self, body: SymbolicTensor, axis_count: int) -> None:
        self.body = body
        self.axis_count = axis_count
        self.shape = body.shape[axis_count:]
        self.term_count = math.prod(body.shape[:axis_count])


_reductions: WeakValueDictionary[tuple[SymbolicTensor, int], Reduction] = WeakValueDictionary()


def create_reduction(body: SymbolicTensor, axis_count: int) -> SymbolicTensor:
    if not axis_count or body.node is ZERO:
        return SymbolicTensor(body.node, body.shape[axis_count:])
    inner = get_bare_access(body.node)
    if inner and isinstance(inner.source, Reduction) and not (inner.columns == PADDING).any():
        # A sum of sums is one sum, with the outer axes first.
        inner_count = inner.source.axis_count
        terms = inline_access(inner, inner.source.body, inner_count, body.shape)
        inner_axes = tuple(range(inner_count))
        body = terms.rearrange(lambda x: x.movedim(inner_axes, tuple(axis + axis_count for axis in inner_axes)))
        axis_count += inner_count
    return _reductions.setdefault((body, axis_count), Reduction(body, axis_count)).read_all()


def inline_access(access: Access, definition: SymbolicTensor, axis_count: int, shape: Shape) -> SymbolicTensor:
    """Return the elements of `definition` that `access` reads in a tensor of `shape`.

    `definition` has `axis_count` leading axes before those of the access's source. The result keeps them.
    """
    if (access.columns == PADDING).any():
        raise FusionError(f"it pads {access.source.label}")
    source_shape = access.source.shape
    coordinates = [access.rows][: len(source_shape)]
    for axis in range(1, len(source_shape)):
        coordinates.append(compress_index(access.columns // math.prod(source_shape[axis + 1 :]) % source_shape[axis]))
    first = np.zeros([1] * len(shape), np.int64)

    def gather(index: np.ndarray) -> np.ndarray:
        index = index.reshape((1,) * (len(definition.shape) - index.ndim) + index.shape)
        if not coordinates:
            return index.reshape(index.shape + first.shape)
        lengths = index.shape[axis_count:]
        positions = [first + each if length > 1 else first for each, length in zip(coordinates, lengths, strict=True)]
        return index[(..., *positions)]

    node = map_accesses(
        definition.node, lambda each: create_access(each.source, gather(each.rows), gather(each.columns))
    )
    return SymbolicTensor(node, (*definition.shape[:axis_count], *shape))


@dataclass(eq=False)
class StepInput(Source):
    """One step of a tensor that `read` returns, with time on its first axis."""

    shape: Shape
    dtype: torch.dtype
    label: str
    read: Callable[[], torch.Tensor]


@dataclass(eq=False)
class RandomDraw(Source):
    """Uniform random numbers: the `index`th draw in the `forward` of the layer `layer_name`."""

    shape: Shape
    layer_name: str
    index: int
    dtype: torch.dtype = torch.float32
    label: str = "random numbers"


@dataclass(eq=False)
class Pooling(Source):
    """For each window of `rates`, the index of the largest rate or, with `values`, the value at that index.

    `windows` is (taps, positions), and indexes the flattened spatial axes of one channel.
    """

    shape: Shape
    dtype: torch.dtype
    rates: SymbolicTensor
    windows: np.ndarray
    values: SymbolicTensor | None = None
    label: str = "a pooling"


@dataclass(eq=False)
class SparseProduct(Source):
    """The input that `spikes` give through the sparse or delayed weights of `connection`."""

    shape: Shape
    spikes: SymbolicTensor
    connection: Any
    dtype: torch.dtype = torch.float32
    label: str = "a sparse product"


def list_operands(source: Source) -> list[Node]:
    """Return the expressions that a sum or a pooling is computed from."""
    if isinstance(source, Reduction):
        return [source.body.node]
    if isinstance(source, Pooling):
        return [tensor.node for tensor in (source.rates, source.values) if tensor]
    return [source.spikes.node] if isinstance(source, SparseProduct) else []


def iterate_sources(nodes: Iterable[Node]) -> Iterator[Source]:
    """Yield every source that `nodes` read, also inside sums and poolings."""
    for source in dict.fromkeys(access.source for access in list_accesses(nodes)):
        yield source
        yield from iterate_sources(list_operands(source))
