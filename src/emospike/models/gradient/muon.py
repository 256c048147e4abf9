"""Muon (Jordan et al. 2024) for convolutions, and AdamW for all other parameters.

torch's own Muon takes only matrices, and always in bfloat16, which is many times slower on a processor without it.
"""

from functools import partial
from typing import Any

import torch

from emospike.snn.modules.cuda_graphs import run_concurrently

# The norm of a kernel's update, relative to the kernel's norm, is this multiple of the learning rate.
LEARNING_RATE_GAIN = 20
# The quintic polynomial that drives all singular values to about 1, and how many times it is applied.
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_ITERATIONS = 4
EPSILON = 1e-12


class Muon(torch.optim.AdamW):
    """A convolution's weights keep their norm, so they need no weight decay."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        kernels = [weight for weight in group["params"] if weight.ndim == 4 and weight.grad is not None]
        momentum = group["betas"][0]
        run_concurrently([partial(self._update_kernel, weight, momentum, group["lr"]) for weight in kernels])
        for weight in kernels:
            weight.grad = None  # so that AdamW skips it
        return super().step(closure)

    def _update_kernel(self, weight: torch.Tensor, momentum: float, learning_rate: float | torch.Tensor) -> None:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:  # AdamW expects a `step` in any state that it loads
            state.update(step=weight.new_zeros(()), velocity=torch.zeros_like(weight))
        velocity = state["velocity"].mul_(momentum).add_(weight.grad)
        nesterov_gradient = weight.grad.add(velocity, alpha=momentum)
        direction = orthogonalise_matrix(nesterov_gradient.flatten(1)).reshape(weight.shape).to(weight)
        weight_norm = weight.norm()
        weight.sub_(direction * (LEARNING_RATE_GAIN * learning_rate * weight_norm / (direction.norm() + EPSILON)))
        weight.mul_(weight_norm / (weight.norm() + EPSILON))


def orthogonalise_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Return `matrix` with its singular values brought near 1 by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / (matrix.norm() + EPSILON)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        # x ← a x + (b G + c G²) x, where G = x xᵀ
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
