"""Compare a kernel's results with the step loop's, allowing for float32 rounding."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

Results = dict[str, torch.Tensor]

# An element may differ by these fractions of its own value and of the largest change in its tensor. The second term
# keeps the tolerance below a small weight update.
VALUE_TOLERANCE = 3e-5
CHANGE_TOLERANCE = 1e-4


class Difference(NamedTuple):
    """The elements of one tensor that are outside the tolerance."""

    element_count: int
    total_error: float
    description: str


def find_differences(actual: Results, expected: Results, initial: Mapping[str, torch.Tensor]) -> dict[str, Difference]:
    """`initial` has the state before the run. A tensor that is missing from a result is unchanged."""
    differences = {}
    for name in expected | actual:
        before = initial.get(name)
        actual_tensor = actual.get(name, before)
        expected_tensor = expected.get(name, before)
        if actual_tensor is None or expected_tensor is None:  # a temporary that only one side stores
            continue
        if difference := _compare_tensors(name, actual_tensor, expected_tensor, before):
            differences[name] = difference
    return differences


def is_within_sensitivity(differences: Mapping[str, Difference], perturbed: list[dict[str, Difference]]) -> bool:
    """Whether the kernel is no further from the step loop than `perturbed` runs of the step loop are."""
    for name, difference in differences.items():
        references = [run[name] for run in perturbed if name in run]
        if difference.element_count > 2 * sum(reference.element_count for reference in references):
            return False
        if not difference.total_error <= 2 * sum(reference.total_error for reference in references):
            return False
    return True


def share_indices(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether both are sparse, with values that can be compared directly. Their dense forms may not fit in memory."""
    return tensor.is_sparse and other.is_sparse and tensor._indices().equal(other._indices())


def _compare_tensors(
    name: str, actual: torch.Tensor, expected: torch.Tensor, before: torch.Tensor | None
) -> Difference | None:
    if actual.numel() != expected.numel():
        description = f"{name} has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        return Difference(expected.numel(), torch.inf, description)
    if not expected.numel():
        return None
    if before is not None and share_indices(actual, expected) and share_indices(before, expected):
        actual, expected, before = actual._values(), expected._values(), before._values()
    actual, expected = _flatten(actual), _flatten(expected)
    change = expected - _flatten(before) if before is not None and before.numel() == len(expected) else expected
    largest_change = float(change.nan_to_num(0, 0, 0).abs().max())
    is_close = torch.isclose(actual, expected, VALUE_TOLERANCE, CHANGE_TOLERANCE * largest_change, equal_nan=True)
    if is_close.all():
        return None
    errors = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_close, 0)
    worst = int(errors.argmax())
    count = int((~is_close).sum())
    description = (
        f"{name} differs in {count} of {len(expected)} elements "
        f"(element {worst} is {float(actual[worst]):.7g}, expected {float(expected[worst]):.7g})"
    )
    return Difference(count, float(errors.sum()), description)


def _flatten(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_dense().flatten().float()
