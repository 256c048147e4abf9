"""Trace views, indexing and assignment: the operations that select elements without computing on them."""

from functools import partial
from typing import Any

import torch

from emospike.errors import FusionError
from emospike.snn.fusion.tracing import selections
from emospike.snn.fusion.tracing.elementwise import cast, select
from emospike.snn.fusion.tracing.evaluation import Evaluator
from emospike.snn.fusion.tracing.invariants import Invariant, SymbolicNumber, iterate_nested, map_nested
from emospike.snn.fusion.tracing.memory import get_symbolic
from emospike.snn.fusion.tracing.operands import convert_dtype, parse_name, to_operand
from emospike.snn.fusion.tracing.selections import Selection
from emospike.snn.fusion.tracing.symbolic import SymbolicTensor


def rearrange_tensor(evaluator: Evaluator, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """Return the traced view or copy that `function` makes of `args[0]`. Its other arguments must be invariant."""
    if function.__name__.endswith("_as"):
        evaluator.require_static_shape(args[1])
        other_args: Any = (torch.empty((), device="cpu").expand(args[1].shape),)
    else:
        other_args, kwargs = map_nested(partial(_get_constant, evaluator), (args[1:], kwargs))
    if any(isinstance(item, torch.dtype) for item in iterate_nested((other_args, kwargs))):
        raise FusionError("it reinterprets a tensor's bytes")

    def apply(function: Any, tensor: torch.Tensor) -> torch.Tensor:
        device_args = map_nested(lambda x: x.to(tensor.device) if isinstance(x, torch.Tensor) else x, other_args)
        return function(tensor, *device_args, **kwargs)

    # Index tensors have other strides than the real tensor, so a `view` of them may need a copy.
    copying = {"view": torch.Tensor.reshape, "view_as": torch.Tensor.reshape_as}.get(function.__name__, function)
    return evaluator.memory.create_rearranged(args[0], partial(apply, function), partial(apply, copying))


def _get_constant(evaluator: Evaluator, value: Any) -> Any:
    """Return the value of a size or an index, which must be the same in every step."""
    if type(value) is SymbolicNumber:
        return value.get_value()
    if not isinstance(value, torch.Tensor):
        return value
    content = evaluator.memory.read(value)
    if not isinstance(content, Invariant):
        raise FusionError("it uses indices that change from step to step")
    return evaluator.value_guards.get_index(content)


def _split_mask_index(index: Any) -> tuple[int, torch.Tensor] | None:
    """Return the first axis and the mask of an index of the form `[:, mask, :]`."""
    items = index if isinstance(index, tuple) else (index,)
    others = [axis for axis, item in enumerate(items) if not (isinstance(item, slice) and item == slice(None))]
    mask = items[others[0]] if len(others) == 1 else None
    if isinstance(mask, torch.Tensor) and mask.dtype in (torch.bool, torch.uint8) and mask.ndim:
        return others[0], mask
    return None


def _select_by_mask(evaluator: Evaluator, tensor: torch.Tensor, first_axis: int, mask: torch.Tensor) -> Selection:
    values, mask_values = (get_symbolic(evaluator.memory.read(each)) for each in (tensor, mask))
    return selections.create_selection(values, first_axis, cast(mask_values, torch.bool))


def get_item(evaluator: Evaluator, tensor: torch.Tensor, index: Any) -> Any:
    """Return the traced `tensor[index]`."""
    if not (axis_and_mask := _split_mask_index(index)):
        return rearrange_tensor(evaluator, torch.Tensor.__getitem__, (tensor, index), {})
    if evaluator.is_varying((tensor, index)):
        return evaluator.wrap_content(_select_by_mask(evaluator, tensor, *axis_and_mask), tensor)
    return evaluator.call(torch.Tensor.__getitem__, "getitem", False, False, (tensor, index), {})


def set_item(evaluator: Evaluator, tensor: torch.Tensor, index: Any, value: Any) -> None:
    """Trace `tensor[index] = value`."""
    items = index if isinstance(index, tuple) else (index,)
    if not evaluator.is_varying((tensor, index, value)):
        evaluator.call(_assign_item, "setitem", True, False, (tensor, index, value), {})
    elif not any(isinstance(item, torch.Tensor | list) for item in items):
        destination = get_item(evaluator, tensor, index)
        function = torch.Tensor.copy_ if torch.is_tensor(value) else torch.Tensor.fill_
        evaluator.call(function, *parse_name(function), (destination, value), {})
    else:
        values = to_operand(evaluator.get_content(value))
        if axis_and_mask := _split_mask_index(index):
            selection = _select_by_mask(evaluator, tensor, *axis_and_mask)
            mask, values = selection.mask, selection.align(values)
        elif isinstance(values, SymbolicTensor) and values.size == 1:
            mask, values = _get_index_mask(evaluator, tensor, items), values.reshape()
        else:
            raise FusionError("it assigns different values at a list of indices")
        values = convert_dtype(values, getattr(value, "dtype", torch.float32), tensor.dtype)
        result = select(mask, values, get_symbolic(evaluator.memory.read(tensor)))
        evaluator.memory.write(tensor, cast(result, tensor.dtype).expand(tuple(tensor.shape)))


def _get_index_mask(evaluator: Evaluator, tensor: torch.Tensor, items: tuple[Any, ...]) -> SymbolicTensor:
    if evaluator.is_varying(items):
        rows, columns, *_ = [*map(evaluator.get_content, items), None]
        return selections.get_winner_mask(rows, columns).expand(tuple(tensor.shape))
    mask = Invariant.from_constant(torch.zeros(tensor.shape, dtype=torch.bool, device=tensor.device))
    contents: Any = (mask, map_nested(evaluator.get_content, items), True), {}
    return evaluator.derive_invariant(_assign_item, "setitem", True, contents, None).symbolic


def set_attribute(evaluator: Evaluator, name: str, tensor: torch.Tensor, value: Any) -> None:
    """Trace `tensor.data = value`. Any other attribute `name` raises a `FusionError`."""
    if name != "data" or (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise FusionError(f"it sets a tensor's `{name}`, other than to data of the same shape and type")
    view, other = evaluator.memory.get_view(tensor), evaluator.memory.get_view(value)
    if other.buffer is not view.buffer:
        if other.buffer.slots or view.layout is not None:
            raise FusionError("it makes two tensors share their `data`")
        other.buffer.is_read_only = True
    evaluator.memory.write(tensor, evaluator.memory.read(value))


def _assign_item(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor
