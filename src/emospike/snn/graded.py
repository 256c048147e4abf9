"""Neurons that emit an integer number of spikes in each step."""

from collections.abc import Sequence
from typing import Any

import torch

from emospike.kernels.spec import Lif
from emospike.snn.modules.scan import LIF
from emospike.snn.surrogate import SurrogateLIFNodes


class GradedLIFNodes(SurrogateLIFNodes):
    """V ← decay · (V − threshold · S) + X, then S = clamp(round(V / threshold), 0, `max_count`).

    S is the spike count of a binary integrate-and-fire neuron that starts at V + threshold / 2, is reset by
    subtraction, and runs for `max_count` sub-steps. The gradient passes straight through the rounding.
    """

    def __init__(self, shape: Sequence[int], lif: Lif = LIF, max_count: int = 4, **options: Any) -> None:
        super().__init__(shape, lif, **options)
        self.max_count = max_count

    def step(self, s: torch.Tensor, v: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        v = self.lif.decay * (v - self.lif.threshold * s) + x
        return self._count_spikes(v), v

    def scan(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.lif.decay:  # the steps are independent
            return self._count_spikes(x), x
        states = [(self._count_spikes(x[0]), x[0])]
        for current in x[1:]:
            states.append(self.step(*states[-1], current))
        spikes, potentials = zip(*states, strict=True)
        return torch.stack(spikes), torch.stack(potentials)

    def _count_spikes(self, v: torch.Tensor) -> torch.Tensor:
        return _StraightThroughCount.apply(v, self.lif.threshold, self.max_count)


class _StraightThroughCount(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, v: torch.Tensor, threshold: float, max_count: int) -> torch.Tensor:
        ctx.save_for_backward(v)
        ctx.gain = 1 / threshold
        ctx.max_potential = threshold * max_count
        return (v * ctx.gain).clamp_(0, max_count).round_()

    @staticmethod
    def backward(ctx: Any, grad_spikes: torch.Tensor) -> Any:
        (v,) = ctx.saved_tensors
        # One pass that zeroes the gradient where the count is clamped.
        grad_v = torch.ops.aten.hardtanh_backward(grad_spikes, v, 0, ctx.max_potential)
        return grad_v.mul_(ctx.gain), None, None
