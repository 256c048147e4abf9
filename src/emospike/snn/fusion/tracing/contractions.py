"""torch's sums, matrix products, convolutions and paddings on symbolic tensors, by name."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import Node, apply, create_leaf
from emospike.snn.fusion.tracing.symbolic import (
    PADDING,
    Pooling,
    Reduction,
    SymbolicTensor,
    call_torch,
    create_access,
    create_reduction,
    get_bare_access,
    inline_access,
)
from emospike.snn.wiring import list_windows

Tensor = SymbolicTensor


def _get_axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    axes = list(range(len(x.shape))) if dim is None else [dim] if isinstance(dim, int) else list(dim)
    if any(not -max(len(x.shape), 1) <= axis < max(len(x.shape), 1) for axis in axes):
        raise FusionError(f"it sums a tensor of shape {x.shape} over the axis {dim}")
    return axes


def compute_sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Tensor:
    return x.sum(_get_axes(x, axis if dim is None else dim), keepdim)


def _compute_mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, axis: Any = None) -> Tensor:
    total = compute_sum(x, dim, keepdim, axis=axis)
    return total * (total.size / x.size)


def _count_nonzero(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return compute_sum(Tensor(apply("ne", (x + 0).node, create_leaf("number", 0.0)), x.shape), dim, keepdim)


def compute_any(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _count_nonzero(x, dim, keepdim) > 0


def _unsqueeze(x: Tensor, axis: int) -> Tensor:
    return x.rearrange(lambda index: index.unsqueeze(axis))


def _multiply_matrices(x: Tensor, other: Tensor) -> Tensor:
    if not x.shape or not other.shape or x.shape[-1] != other.shape[-min(2, len(other.shape))]:
        shapes = " and ".join("x".join(map(str, each.shape)) for each in (x, other))
        raise FusionError(f"its matrices' shapes cannot be multiplied ({shapes})")
    if len(other.shape) == 1:
        return (x * other).sum([-1])
    return (_unsqueeze(x, -1) * (_unsqueeze(other, -3) if len(x.shape) > 1 else other)).sum([-2])


def _multiply_outer(x: Tensor, other: Tensor) -> Tensor:
    if len(x.shape) != 1 or len(other.shape) != 1:
        raise FusionError(f"it takes the outer product of shapes {x.shape} and {other.shape}")
    return _unsqueeze(x, 1) * other


def _add_product(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, left, right, *, beta=1, alpha=1: x * beta + multiply(left, right) * alpha


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _multiply_matrices(x, weight.rearrange(torch.t))
    return product if bias is None else product + bias


def _compute_einsum(equation: str, *operands: Any) -> Tensor:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    is_plain = [len(set(each)) for each in subscripts] == [len(tensor.shape) for tensor in tensors]
    if not arrow or not is_plain or not inputs.replace(",", "").isalpha():
        raise FusionError(f"it uses the einsum equation {equation!r}")
    letters = "".join(dict.fromkeys(output + inputs.replace(",", "")))

    def align(tensor: Tensor, own: str) -> Tensor:
        ordered = tensor.rearrange(lambda x: x.permute([own.index(letter) for letter in letters if letter in own]))
        return ordered.reshape(*(tensor.shape[own.index(letter)] if letter in own else 1 for letter in letters))

    product = reduce(lambda left, right: left * right, map(align, tensors, subscripts))
    return product.sum(range(len(output), len(letters)))


def _unfold(x: Tensor, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    return _extract_patches(x, kernel_size, stride, padding, dilation)[0]


def _extract_patches(
    x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> tuple[Tensor, tuple[int, ...]]:
    """Return (batch, channels × taps, positions) patches of `x`, and the spatial shape of the positions."""
    windows, grid = call_torch(list_windows, x.shape[1:], kernel_size, stride, padding, dilation)
    return x.reshape(x.shape[0], -1).take(windows.flatten(0, 1).numpy()), grid


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if groups != 1 or len(x.shape) != len(weight.shape) or x.shape[1] != weight.shape[1]:
        raise FusionError(f"it convolves shape {x.shape} with weights of shape {weight.shape} in {groups} groups")
    patches, grid = _extract_patches(x, weight.shape[2:], stride, padding, dilation)
    result = (_unsqueeze(patches, 1) * weight.reshape(weight.shape[0], -1, 1)).sum([2])
    if bias is not None:
        result = result + bias.reshape(-1, 1)
    return result.reshape(x.shape[0], weight.shape[0], *grid)


def _compute_convolution_gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[None, Tensor, None]:
    """The weights' gradient is how BindsNET correlates pre- and post-synaptic activity in a convolution."""
    if transposed or groups != 1 or list(output_mask) != [False, True, False]:
        raise FusionError("it computes a convolution's gradient other than that of its weights")
    patches, _ = _extract_patches(x, weight.shape[2:], stride, padding, dilation)
    products = _unsqueeze(patches, 1) * gradient.reshape(*gradient.shape[:2], 1, -1)
    return None, products.sum([0, 3]).reshape(*weight.shape), None


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant" or value:
        raise FusionError(f"it pads in mode {mode!r} with the value {value}")
    outer, inner = x.shape[: -len(pad) // 2], x.shape[-len(pad) // 2 :]
    index = call_torch(functional.pad, torch.arange(math.prod(inner), device="cpu").view(inner), pad, value=PADDING)
    return x.reshape(*outer, -1).take(index.numpy())


def _pool_with_indices(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = True,
) -> tuple[Tensor, Tensor]:
    if ceil_mode:
        raise FusionError("it pools with ceil_mode")
    windows, grid = call_torch(list_windows, (1, *x.shape[2:]), kernel_size, stride or kernel_size, padding, dilation)
    shape = *x.shape[:2], *grid
    maxima = Pooling(shape, torch.float32, x, windows[0].numpy(), x)
    return maxima.read_all(), Pooling(shape, torch.int64, x, maxima.windows).read_all()


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    access = get_bare_access(index.node)
    pooling = access.source if access else None
    if isinstance(pooling, Pooling) and not pooling.values and dim in (2, -1):
        flat_rates = pooling.rates.reshape(*pooling.shape[:2], -1)
        if x.shape == flat_rates.shape and index == pooling.read_all().reshape(*pooling.shape[:2], -1):
            return Pooling(index.shape, torch.float32, pooling.rates, pooling.windows, x).read_all()
    raise FusionError("it gathers elements at indices that change from step to step")


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _concatenate([_unsqueeze(tensor, dim) for tensor in tensors], dim)


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors can be joined if they are the same expression of different elements, as in a loop over samples."""
    if len(tensors) == 1:
        return tensors[0]
    shapes = [tensor.shape for tensor in tensors]
    joined = call_torch(torch.cat, [torch.empty(shape, dtype=torch.bool, device="cpu") for shape in shapes], dim)
    axis = dim % joined.ndim

    def join_indices(indices: list[np.ndarray]) -> np.ndarray:
        indices = [index.reshape((1,) * (joined.ndim - index.ndim) + index.shape) for index in indices]
        common = list(np.broadcast_shapes(*((*index.shape[:axis], 1, *index.shape[axis + 1 :]) for index in indices)))
        if all(index.shape[axis] == 1 and np.array_equal(index, indices[0]) for index in indices):
            return indices[0]
        pieces = [
            np.broadcast_to(index, [*common[:axis], shape[axis], *common[axis + 1 :]])
            for index, shape in zip(indices, shapes, strict=True)
        ]
        return np.concatenate(pieces, axis)

    def join(nodes: Sequence[Node]) -> Node:
        first = nodes[0]
        if all(node.operation == first.operation for node in nodes):
            if first.arguments:
                return apply(first.operation, *map(join, zip(*(node.arguments for node in nodes), strict=True)))
            if first.operation != "element" and all(node is first for node in nodes):
                return first
            if first.operation == "element":
                return join_accesses([node.detail for node in nodes])
        raise FusionError("it concatenates tensors that are computed in different ways")

    def join_accesses(accesses: list[Any]) -> Node:
        source = accesses[0].source
        if all(access.source is source for access in accesses):
            rows = join_indices([access.rows for access in accesses])
            return create_access(source, rows, join_indices([access.columns for access in accesses]))
        if not all(isinstance(access.source, Reduction) and access.source.axis_count == 1 for access in accesses):
            raise FusionError("it concatenates different tensors")
        terms = [inline_access(each, each.source.body, 1, shape) for each, shape in zip(accesses, shapes, strict=True)]
        return create_reduction(_concatenate(terms, axis + 1), 1).node

    return Tensor(join([tensor.node for tensor in tensors]), tuple(joined.shape))


CONTRACTIONS: dict[str, Callable[..., Any]] = {
    "sum": compute_sum,
    "mean": _compute_mean,
    "any": compute_any,
    "count_nonzero": _count_nonzero,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _multiply_matrices),
    "outer": _multiply_outer,
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product(_multiply_matrices)),
    "addr": _add_product(_multiply_outer),
    "linear": _apply_linear,
    "einsum": _compute_einsum,
    "im2col": _unfold,
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolve),
    "convolution_backward": _compute_convolution_gradients,
    "pad": _pad,
    **{f"max_pool{rank}d_with_indices": _pool_with_indices for rank in (1, 2, 3)},
    "gather": _gather,
    "cat": _concatenate,
    "stack": _stack,
}
