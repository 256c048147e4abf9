"""Boolean indexing, whose result has a size that depends on the data, and the choice of one spike in each sample."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from emospike.errors import FusionError
from emospike.kernels.ir.expressions import apply, as_mask, as_number
from emospike.snn.fusion.tracing.contractions import compute_any
from emospike.snn.fusion.tracing.elementwise import select
from emospike.snn.fusion.tracing.symbolic import SymbolicTensor

_UNSUPPORTED = "it uses the result of boolean indexing in a way that depends on its size"


@dataclass(frozen=True)
class Selection:
    """`values[..., mask]`, kept at full size. `mask` broadcasts to `values`, and covers `axis_count` of its axes.

    `trailing_count` axes follow those.
    """

    values: SymbolicTensor
    mask: SymbolicTensor
    axis_count: int
    trailing_count: int

    def with_values(self, values: SymbolicTensor) -> "Selection":
        return Selection(values, self.mask, self.axis_count, self.trailing_count)

    def align(self, operand: Any) -> Any:
        """Return the full-size values of an operand that is combined with this selection."""
        if isinstance(operand, Selection):
            if operand.with_values(self.values) != self or len(operand.values.shape) != len(self.values.shape):
                raise FusionError(_UNSUPPORTED)
            return operand.values
        if isinstance(operand, SymbolicTensor) and len(operand.shape) > self.trailing_count:
            position = len(operand.shape) - self.trailing_count - 1
            if operand.shape[position] != 1:
                raise FusionError(_UNSUPPORTED)
            return operand.reshape(*operand.shape[:position], *[1] * self.axis_count, *operand.shape[position + 1 :])
        return operand

    def sum(self, dim: int | None = None) -> SymbolicTensor:
        rank = len(self.values.shape)
        axis = rank - self.trailing_count - 1
        if dim is not None and (self.axis_count != 1 or dim % rank != axis):
            raise FusionError(_UNSUPPORTED)
        return select(self.mask, self.values, 0).sum(range(rank) if dim is None else [axis])


def create_selection(values: SymbolicTensor, first_axis: int, mask: SymbolicTensor) -> Selection:
    trailing_count = len(values.shape) - first_axis - len(mask.shape)
    if values.shape[first_axis : first_axis + len(mask.shape)] != mask.shape:
        raise FusionError(f"it indexes a tensor of shape {values.shape} with a mask of shape {mask.shape}")
    return Selection(values, mask.reshape(*mask.shape, *[1] * trailing_count), len(mask.shape), trailing_count)


def map_selection(function: Callable[..., SymbolicTensor], args: Any, kwargs: dict[str, Any]) -> Selection:
    """Apply an element-wise function to operands of which at least one is a selection."""
    first = next(operand for operand in [*args, *kwargs.values()] if isinstance(operand, Selection))
    aligned = {name: first.align(operand) for name, operand in kwargs.items()}
    return first.with_values(function(*map(first.align, args), **aligned))


@dataclass(frozen=True)
class NonzeroIndices:
    """`mask.nonzero()`."""

    mask: SymbolicTensor


@dataclass(frozen=True)
class Winners:
    """`multinomial(candidates[candidates.any(1)], 1)`: a random true column of each row that has one."""

    candidates: SymbolicTensor


def choose_winners(weights: Any, num_samples: int) -> Winners:
    if isinstance(weights, Selection) and num_samples == 1 and len(weights.values.shape) == 2:
        candidates = weights.values
        is_binary = as_number(as_mask(candidates.node)) is candidates.node
        if is_binary and weights.mask == compute_any(candidates, 1, keepdim=True):
            return Winners(candidates)
    raise FusionError("it draws from `multinomial` other than to choose one spike in each sample")


def get_winner_mask(rows: Any, columns: Any) -> SymbolicTensor:
    """Return the mask of the elements at the index `[rows, columns]`."""
    if not isinstance(columns, Winners) or rows != NonzeroIndices(compute_any(columns.candidates, 1)):
        raise FusionError("it assigns at indices that change from step to step")
    return SymbolicTensor(as_mask(apply("winner", columns.candidates.node)), columns.candidates.shape)
