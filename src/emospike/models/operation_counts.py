"""Count synaptic operations as NeuroBench does.

An operation counts only if neither its input nor its weight is zero. A layer whose inputs are all integers, which are
spike counts, performs accumulates (`acs`): n for a count of n. Any other layer performs multiply-accumulates (`macs`).
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# For each matrix product, the index of its first factor among its arguments. The second factor follows it.
FIRST_FACTOR_INDICES = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}


class _OperationCounter(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operator = func.overloadpacket
        if operator in FIRST_FACTOR_INDICES:
            index = FIRST_FACTOR_INDICES[operator]
            inputs, weights = args[index : index + 2]
            key, repetitions = _count_repetitions(inputs)
            self._add_operations(key, repetitions.sum(dim=-2) * (weights != 0).sum(dim=-1))
        elif operator is aten.convolution:
            inputs, weights, _, *geometry, groups = args
            fan_outs = (weights != 0).unflatten(0, (groups, -1)).sum(dim=1).float()
            key, repetitions = _count_repetitions(inputs)
            self._add_operations(key, func(repetitions, fan_outs, None, *geometry, groups).round())
        elif operator in (aten.relu, aten.relu_):
            self.counts.update(active=int(result.count_nonzero()), activations=result.numel())
        return result

    def _add_operations(self, key: str, operation_counts: torch.Tensor) -> None:
        self.counts[key] += int(operation_counts.sum(dtype=torch.float64))


def _count_repetitions(inputs: torch.Tensor) -> tuple[str, torch.Tensor]:
    """Return `acs` or `macs`, and how many such operations each of `inputs` causes at each of its synapses."""
    if (inputs == inputs.round()).all():
        return "acs", inputs.abs().float()
    return "macs", (inputs != 0).float()


@contextmanager
def disable_fused_layers() -> Iterator[None]:
    """Run recurrent and attention layers as plain matrix products, which a dispatch mode or a tracer can see."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        torch.backends.cudnn.flags(enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        BaseTorchFunctionMode(),  # any function mode disables the transformer's fused kernel
    ):
        yield


@contextmanager
def count_operations(counts: Counter[str]) -> Iterator[None]:
    """Add the block's `macs` and `acs` to `counts`, and its ReLU outputs: all `activations`, and the `active` ones."""
    with disable_fused_layers(), _OperationCounter(counts):
        yield


def measure_tensors(tensors: list[torch.Tensor]) -> dict[str, float]:
    """Return the size of `tensors` in bytes, and the fraction of their weights that are zero."""
    weights = [tensor for tensor in tensors if tensor.ndim > 1 and tensor.is_floating_point()]
    weight_count = sum(weight.numel() for weight in weights)
    zero_count = weight_count - sum(int(weight.count_nonzero()) for weight in weights)
    return {
        "footprint_bytes": sum(tensor.nbytes for tensor in tensors),
        "connection_sparsity": zero_count / max(weight_count, 1),
    }
